"""Random and abstract weights, which need a config alone."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantization import formats
from quantization.tensor import Weight
from tpu_models.checkpoints.checkpoint import Config, Opened, create, declared_dtype
from tpu_models.checkpoints.formats import huggingface
from tpu_models.checkpoints.quantized import quantize
from tpu_models.checkpoints.variables import variables
from tpu_models.fields import NonNegative, read, section
from weight_mapping import arrays
from weight_mapping.tensor import Index, InMemory

_CONSTANTS = {"zeros": 0.0, "ones": 1.0, "inf": math.inf, "-inf": -math.inf}
_STARTS = 1_048_583  # A prime, so that the rows of a tensor all start at different places.


@dataclass(frozen=True, eq=False)
class Random:
    """Normal values at the speed of a copy: each row is a window into one pool, at a place of its own."""

    shape: tuple[int, ...]
    dtype: np.dtype
    seed: int
    deviation: float = 0.02

    def read(self, index: Index) -> np.ndarray:
        *leading, columns = arrays.bounded(index, self.shape) or (slice(0, 1),)
        rows = np.zeros((), np.int64)
        for span, size in zip(leading, self.shape, strict=False):
            rows = rows[..., None] * size + np.arange(span.start, span.stop)
        stride = 1 + self.seed % (_STARTS - 1)
        starts = (self.seed // 7 + rows.reshape(-1) * stride + columns.start) % _STARTS
        width = columns.stop - columns.start
        pool = _pool(self.dtype, self.deviation, 1 + math.ceil(width / _STARTS))
        windows = np.lib.stride_tricks.sliding_window_view(pool, width)[starts]
        return windows.view(self.dtype).reshape(arrays.extent(arrays.bounded(index, self.shape)))


@functools.lru_cache(8)
def _pool(dtype: np.dtype, deviation: float, repeats: int) -> np.ndarray:
    values = np.random.default_rng(0).standard_normal(_STARTS, np.float32) * deviation
    return np.tile(values.astype(dtype).view(f"u{dtype.itemsize}"), repeats)


def make(config: Config, dtype: str, seed: int = 0) -> Opened:
    """Lazy random weights, in the quantized format that the config names."""
    model = create(config, dtype, declared_dtype(config))
    text = _deviation(section(config, "text_config") or config)
    tower = _deviation(section(config, "vision_config") or {})

    def deviation(path: str) -> float:
        return tower if path.partition(".")[0] in model.towers else text

    weights = random_weights(model, deviation, seed)
    stored = declared_dtype(config) if dtype == "auto" else dtype
    opened = Opened(config, model, weights, stored, huggingface.usual_dialect(config))
    if form := formats.find(config):
        links = huggingface.plan_of(opened).links
        sources = {target: link.sources[0] for link in links for target in link.targets}
        opened.weights = quantize.imitate(model, weights, form, sources.__getitem__, deviation, seed)
    return opened


def random_weights(
    model: Any, deviation: Callable[[str], float] = lambda _: 0.02, seed: int = 0
) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for path, (_, variable) in variables(model).items():
        value, fill = variable.get_value(), variable.spec.fill
        if fill == "normal":
            weights[path] = Random(value.shape, value.dtype, zlib.crc32(path.encode(), seed), deviation(path))
        else:
            weights[path] = InMemory(np.broadcast_to(np.array(_CONSTANTS[fill], value.dtype), value.shape))
    return weights


@dataclass(frozen=True)
class _Initializer:
    initializer_range: NonNegative = 0.02


def _deviation(values: Mapping[str, Any]) -> float:
    return read(_Initializer, values).initializer_range
