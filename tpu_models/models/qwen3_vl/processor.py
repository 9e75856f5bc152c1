"""Qwen3-VL's inputs. Images are as in Qwen2.5-VL. A video has one budget of pixels, and times as text."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from tpu_models.media.processor import Item
from tpu_models.media.video import Video
from tpu_models.models.qwen2_5_vl.processor import PatchProcessor, Settings, fitted_size

_START = "<|vision_start|>"
_END = "<|vision_end|>"


class TimedProcessor(PatchProcessor):
    defaults: ClassVar[dict[str, dict[str, Any]]] = PatchProcessor.defaults | {
        "video": {
            "min_pixels": 128 * 32 * 32,
            "max_pixels": 768 * 32 * 32,
            "max_video_tokens": 768,
            "image_mean": 0.5,
            "image_std": 0.5,
        }
    }

    def unwrap(self, kind: str, tokens: list[int]) -> list[int]:
        """A video's steps each get the two markers, in place of those that the template wrote."""
        if kind != "video":
            return tokens
        wrapped = [*self.tokenize(_START), self.tokens[kind], *self.tokenize(_END)]
        starts = [
            at for at, token in enumerate(tokens) if token == wrapped[0] and tokens[at : at + 3] == wrapped
        ]
        markers = {*starts, *(at + 2 for at in starts)}
        return [token for at, token in enumerate(tokens) if at not in markers]

    def expand(self, item: Item) -> list[int]:
        if item.kind == "image":
            return super().expand(item)
        step = [self.tokens[item.kind]] * item.rows + self.tokenize(_END)
        return [
            token for time in item.times for token in self.tokenize(f"<{time:.1f} seconds>{_START}") + step
        ]

    def _intervals(self, items: Sequence[Item]) -> None:
        return None

    def _sampled(self, video: Video, settings: Settings, thinned: bool) -> list[int]:
        if not thinned:
            return list(range(video.length))
        wanted = int(video.length / (video.rate or settings.fps) * settings.fps)
        count = settings.num_frames or min(max(wanted, settings.min_frames), settings.max_frames)
        return np.linspace(0, video.length - 1, min(count, video.length)).round().astype(int).tolist()

    def _frame_size(self, height: int, width: int, frames: int, settings: Settings) -> tuple[int, ...]:
        max_pixels = settings.max_pixels
        if settings.cap_pixels_per_frame:
            each = min(settings.max_video_tokens * self._cell**2, max_pixels // frames)
            max_pixels = frames * max(each, int(settings.min_pixels * 1.05))
        if (scale := self._cell / min(height, width)) > 1:
            height = int(height * scale)
            width = int(width * scale)
        step = self._tower.temporal_patch_size
        return fitted_size(
            height, width, self._cell, settings.min_pixels, max_pixels, math.ceil(frames / step) * step
        )
