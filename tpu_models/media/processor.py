"""What the engine asks of a tower's preprocessing, and the settings that all kinds share."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from PIL import Image

from tpu_models.fields import Positive, read, section
from weight_mapping.errors import ConfigError, InputError
from weight_mapping.files import read_json

Vocabulary = Callable[[str], int | None]
"""The id of a special token, if the model has a tokenizer that knows it."""


@dataclass(frozen=True)
class Item:
    """An image or a video, resized and cut into the pieces that the tower encodes one by one."""

    kind: str
    pieces: Sequence[np.ndarray]
    """Each is uint8 `[frames, height, width, 3]`."""
    rows: int
    """The tokens that each piece fills."""
    grid: tuple[int, ...]
    seconds: float = 0.0
    """That a piece of a video lasts."""
    times: Sequence[float] = ()
    """The middle of each piece of a video, in seconds."""


class Processor(ABC):
    axes = 1
    """Of a rotary position."""
    options: Mapping[str, Any] = {}
    """Those that an engine applies to every prompt, and so decide the `shapes`."""
    two_way = False
    """Whether a piece's tokens see each other both ways, so that one step must compute them all."""
    step_tokens = 2**31
    """The most that a step holds. The engine sets it."""
    tokenize: Callable[[str], list[int]]
    """The model's tokenizer, for text that stands between an item's pieces. The engine sets it."""

    def __init__(self, tokens: Mapping[str, int], folder: Path | None) -> None:
        self.tokens = tokens
        """For each kind that the tower takes, `image` or `video`: the token whose row it replaces."""
        self.stored = functools.cache(functools.partial(_stored_settings, folder))
        """The checkpoint's settings for a kind."""

    @abstractmethod
    def read(self, kind: str, source: Any, options: Mapping[str, Any], max_tokens: int) -> Item:
        """`options` override the checkpoint's settings. Refuses what would take more than `max_tokens`."""

    @abstractmethod
    def expand(self, item: Item) -> list[int]:
        """The tokens that take the placeholder's place."""

    @abstractmethod
    def inputs(self, kind: str, piece: np.ndarray) -> tuple[np.ndarray, ...]:
        """The arguments of the model's `encode`, in one of a few shapes."""

    @abstractmethod
    def shapes(self, max_tokens: int) -> Iterator[tuple[np.ndarray, ...]]:
        """Blank arguments of each of those shapes, for items of up to `max_tokens` tokens."""

    def placeholder(self, kind: str) -> int | None:
        """The token that stands for one item in a prompt."""
        return self.tokens[kind]

    def require_one_step(self, rows: int) -> None:
        if self.two_way and rows > self.step_tokens:
            raise InputError(
                f"Its {rows} tokens see each other, so one step must hold them all, and "
                f"`max_num_batched_tokens` is {self.step_tokens}. Raise it."
            )

    def unwrap(self, kind: str, tokens: list[int]) -> list[int]:
        """The prompt without tokens around a placeholder that `expand` writes itself."""
        return tokens

    def positions(self, tokens: np.ndarray, items: Sequence[Item]) -> np.ndarray | None:
        """The rotary positions of an expanded prompt, if they are not its indices."""
        return None


@dataclass(frozen=True, kw_only=True)
class PixelSettings:
    """Under the names of preprocessor_config.json."""

    resample: Annotated[int, 0, 5]
    image_mean: tuple[float, ...]
    image_std: tuple[Positive, ...]
    rescale_factor: Positive = 1 / 255
    do_rescale: bool = True
    do_normalize: bool = True
    do_resize: Literal[True] = True

    def resize(self, image: Image.Image, height: int, width: int) -> np.ndarray:
        return np.asarray(image.resize((width, height), self.resample))

    def normalize(self, pixels: np.ndarray, dtype: Any = np.float32) -> np.ndarray:
        """Float32, with each step rounded to `dtype`. There are only 256 values, so they are looked up."""
        table = np.repeat(np.arange(256.0)[:, None], 3, axis=1)
        table = (table * (self.rescale_factor if self.do_rescale else 1)).astype(dtype)
        if self.do_normalize:
            table = (table - np.array(self.image_mean, dtype)) / np.array(self.image_std, dtype)
        return table.astype(np.float32)[pixels, np.arange(3)]


S = TypeVar("S", bound=PixelSettings)


def _stored_settings(folder: Path | None, kind: str) -> Mapping[str, Any]:
    """From the first file that has them, in transformers' order."""

    def file(name: str) -> Mapping[str, Any]:
        return read_json(folder / name) if folder and (folder / name).is_file() else {}

    return (
        section(file("processor_config.json"), f"{kind}_processor")
        or (file("video_preprocessor_config.json") if kind == "video" else {})
        or file("preprocessor_config.json")
    )


def require_stored(stored: Mapping[str, Any], name: str, *spellings: Any) -> None:
    """Refuse a preprocessor's setting that differs from the model's own, which may have several spellings."""
    if (value := stored.get(name)) not in (None, *spellings):
        raise ConfigError(f"The preprocessor's `{name}` is {value!r:.80}, and the model's is {spellings[0]}.")


def read_settings(
    cls: type[S], values: Mapping[str, Any], options: Mapping[str, Any], free: Sequence[str]
) -> S:
    """The checkpoint's `values` with a user's `options`, which may set only the `free` fields."""
    if unknown := [name for name in options if name not in free]:
        raise InputError(f"`mm_processor_kwargs` has {unknown[0]!r}. This model takes {', '.join(free)}.")
    values = {**values, **options}
    for name in ("image_mean", "image_std"):
        if isinstance(values.get(name), int | float):
            values[name] = [values[name]]
    try:
        settings = read(cls, values)
        if {len(settings.image_mean), len(settings.image_std)} - {1, 3}:
            raise ConfigError("`image_mean` and `image_std` need three values each.")
    except ConfigError as error:
        raise ConfigError(f"In the preprocessor's settings or `mm_processor_kwargs`: {error}") from None
    return settings


def require_fit(tokens: int, max_tokens: int, remedy: str) -> None:
    if tokens > max_tokens:
        raise InputError(
            f"It takes {tokens} tokens, and `max_model_len` leaves room for {max(max_tokens, 0)}. "
            f"Lower {remedy} in `mm_processor_kwargs`."
        )
