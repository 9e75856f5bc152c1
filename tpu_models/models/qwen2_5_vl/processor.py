"""Qwen2.5-VL's inputs: frames near their own size, cut into patches."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from einops import rearrange

from tpu_models.fields import Positive, Size, section
from tpu_models.layers.vision.grids import Run, rotary_positions
from tpu_models.media.images import read_image
from tpu_models.media.processor import (
    Item,
    PixelSettings,
    Processor,
    read_settings,
    require_fit,
    require_stored,
)
from tpu_models.media.sources import is_file
from tpu_models.media.video import Video, open_video
from weight_mapping.errors import InputError

MAX_ASPECT = 200
_OPTIONS = (
    "min_pixels",
    "max_pixels",
    "size",
    "fps",
    "num_frames",
    "min_frames",
    "max_frames",
    "do_sample_frames",
)


@dataclass(frozen=True, kw_only=True)
class Settings(PixelSettings):
    resample: Annotated[int, 0, 5] = 3
    image_mean: tuple[float, ...] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[Positive, ...] = (0.26862954, 0.26130258, 0.27577711)
    min_pixels: Size
    max_pixels: Size
    fps: Positive = 2.0
    """A file is sampled at this rate, and frames that state no rate are taken to have it."""
    num_frames: Size | None = None
    min_frames: Size = 4
    max_frames: Size = 768
    do_sample_frames: bool = False
    cap_pixels_per_frame: bool = False
    max_video_tokens: Size = 128_000


class PatchProcessor(Processor):
    axes = 3
    defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "image": {"min_pixels": 56 * 56, "max_pixels": 1280 * 28 * 28},
        "video": {"min_pixels": 128 * 28 * 28, "max_pixels": 768 * 28 * 28},
    }

    def __init__(self, tower: Any, tokens: Mapping[str, int], folder: Path | None) -> None:
        super().__init__(tokens, folder)
        self._tower = tower
        self._cell = tower.patch_size * tower.spatial_merge_size

    def read(self, kind: str, source: Any, options: Mapping[str, Any], max_tokens: int) -> Item:
        settings = self._settings(kind, options)
        step = self._tower.temporal_patch_size
        cell = self._cell
        if kind == "image":
            image = read_image(source)
            height, width = fitted_size(
                image.height, image.width, cell, settings.min_pixels, settings.max_pixels
            )
            require_fit(rows := height * width // cell**2, max_tokens, "`max_pixels`")
            return Item(
                kind, [settings.resize(image, height, width)[None]], rows, (1, height // cell, width // cell)
            )
        with open_video(source) as video:
            indices = self._sampled(video, settings, is_file(source) or settings.do_sample_frames)
            frames: list[np.ndarray] = []
            for frame in video.frames(indices):
                if not frames:  # The first frame sets the size.
                    height, width = self._frame_size(frame.height, frame.width, len(indices), settings)
                    rows = height * width // cell**2
                    require_fit(rows * -(-len(indices) // step), max_tokens, "`max_pixels` or `fps`")
                frames.append(settings.resize(frame, height, width))
        if len(frames) < len(indices):
            raise InputError("The video is damaged: some of its frames cannot be decoded.")
        rate = len(indices) / video.length * (video.rate or settings.fps)
        frames += frames[-1:] * (-len(frames) % step)
        pieces = [np.stack(frames[first : first + step]) for first in range(0, len(frames), step)]
        seconds = np.pad(indices, (0, -len(indices) % step), "edge") / (video.rate or settings.fps)
        times = ((seconds[::step] + seconds[step - 1 :: step]) / 2).tolist()
        return Item(kind, pieces, rows, (len(pieces), height // cell, width // cell), step / rate, times)

    def expand(self, item: Item) -> list[int]:
        return [self.tokens[item.kind]] * math.prod(item.grid)

    def patches(self, kind: str, piece: np.ndarray) -> np.ndarray:
        """transformers' `pixel_values` for one piece. An image fills every frame of its step."""
        tower = self._tower
        pixels = self._settings(kind, {}).normalize(piece)
        sizes = dict.fromkeys("ij", tower.spatial_merge_size) | dict.fromkeys("pq", tower.patch_size)
        frames = np.broadcast_to(pixels, (tower.temporal_patch_size, *piece.shape[1:]))
        return rearrange(frames, "t (y i p) (x j q) c -> (y x i j) (c t p q)", **sizes)

    def inputs(self, kind: str, piece: np.ndarray) -> tuple[np.ndarray, ...]:
        height, width = (size // self._cell for size in piece.shape[1:3])
        padded = self._blank(_bucket(height * width))
        patches = self.patches(kind, piece)
        padded[: len(patches)] = patches
        return padded, np.array([[1, height, width]], np.int32)

    def shapes(self, max_tokens: int) -> Iterator[tuple[np.ndarray, ...]]:
        pixels = max(self._settings(kind, self.options).max_pixels for kind in self.tokens)
        max_tokens = min(max_tokens, pixels // self._cell**2)
        for tokens in sorted({_bucket(max(1, max_tokens >> shift)) for shift in range(32)}):
            yield self._blank(tokens), np.ones((1, 3), np.int32)

    def positions(self, tokens: np.ndarray, items: Sequence[Item]) -> np.ndarray:
        runs = []
        for kind, token in self.tokens.items():
            if own := [item for item in items if item.kind == kind]:
                runs.append(
                    Run(tokens[None] == token, np.array([item.grid for item in own]), self._intervals(own))
                )
        return rotary_positions(np.ones((1, len(tokens)), bool), runs)[0]

    def _intervals(self, items: Sequence[Item]) -> np.ndarray | None:
        return np.array([item.seconds * self._tower.tokens_per_second for item in items], np.float32)

    def _sampled(self, video: Video, settings: Settings, thinned: bool) -> list[int]:
        """Evenly spaced frames that fill whole steps."""
        step = self._tower.temporal_patch_size
        count = video.length
        if thinned and settings.num_frames:
            count = min(round(settings.num_frames / step) * step, count) or count
        elif thinned:
            wanted = max(count / (video.rate or settings.fps) * settings.fps, settings.min_frames)
            count = int(min(wanted, settings.max_frames, count)) // step * step or 1
        return [index * video.length // count for index in range(count)]

    def _frame_size(self, height: int, width: int, frames: int, settings: Settings) -> tuple[int, ...]:
        max_pixels = settings.max_pixels
        if settings.cap_pixels_per_frame:
            share = (
                int(settings.max_video_tokens * self._cell**2 * 0.9)
                * self._tower.temporal_patch_size
                // frames
            )
            max_pixels = max(min(max_pixels, share), int(settings.min_pixels * 1.05))
        return fitted_size(height, width, self._cell, settings.min_pixels, max_pixels)

    def _blank(self, tokens: int) -> np.ndarray:
        return np.zeros((tokens * self._tower.spatial_merge_size**2, self._tower.patch_width), np.float32)

    def _settings(self, kind: str, options: Mapping[str, Any]) -> Settings:
        stored = self.stored(kind)
        tower = self._tower
        require_stored(stored, "patch_size", tower.patch_size)
        require_stored(stored, "merge_size", tower.spatial_merge_size)
        require_stored(stored, "temporal_patch_size", tower.temporal_patch_size)
        return read_settings(
            Settings, self.defaults[kind] | _with_limits(stored), _with_limits(options), _OPTIONS
        )


def fitted_size(
    height: int, width: int, cell: int, min_pixels: int, max_pixels: int, frames: int = 1
) -> tuple[int, ...]:
    """Whole cells, as near the given shape as the limits on the pixels of all `frames` together allow."""
    if max(height, width) > MAX_ASPECT * min(height, width):
        raise InputError(
            f"The image is {width} x {height}, and one side may be at most {MAX_ASPECT} times the other."
        )
    pixels = frames * height * width
    cells = [round(side / cell) for side in (height, width)]
    if frames * math.prod(cells) * cell**2 > max_pixels:
        cells = [max(1, math.floor(side / math.sqrt(pixels / max_pixels) / cell)) for side in (height, width)]
    elif frames * math.prod(cells) * cell**2 < min_pixels:
        cells = [math.ceil(side * math.sqrt(min_pixels / pixels) / cell) for side in (height, width)]
    return tuple(count * cell for count in cells)


def _with_limits(values: Mapping[str, Any]) -> dict[str, Any]:
    """`size` is another spelling of the two limits on the area. Its "edges" are areas too."""
    size = section(values, "size") or {}
    limits = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
    given = {name: size.get(edge, size.get(name)) for name, edge in limits.items()}
    return {name: value for name, value in (*given.items(), *values.items()) if value is not None}


def _bucket(tokens: int) -> int:
    """Each is a compilation: 64, then the powers of two from 256."""
    return 64 if tokens <= 64 else max(256, 1 << (tokens - 1).bit_length())
