"""Random weights that are born in a published format, far faster than floats could be quantized."""

import zlib
from functools import cache

import numpy as np

from quantization import views
from quantization.formats.base import Layout
from quantization.rounding import RANGES
from quantization.tensor import INT4, INT8, Stored
from weight_mapping.arrays import extent
from weight_mapping.tensor import Index, Tensor

_PERIOD = 1_000_003
_SIGMAS = 3


def random_weight(
    name: str, shape: tuple[int, ...], axis: int, layout: Layout, deviation: float = 0.02, seed: int = 0
) -> Stored:
    """Normal values, in the form that `layout` gives a matrix whose inputs lie along `axis`."""
    inputs = shape[axis]
    key = np.uint64(zlib.crc32(name.encode(), seed))

    def codes(index: Index) -> np.ndarray:
        # Each row is a window on one long random sequence, at an offset hashed from the row's number.
        rows = np.ravel_multi_index(np.ogrid[index[:-1]], shape[:-1]).astype(np.uint64)
        mixed = (rows + (key << np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        offsets = (mixed ^ mixed >> np.uint64(29)) % np.uint64(_PERIOD)
        windows = np.lib.stride_tricks.sliding_window_view(_sequence(layout.codes, shape[-1]), shape[-1])
        return windows[offsets.astype(np.intp), index[-1]].view(layout.codes)

    def along_inputs(size: int, others: tuple[int, ...]) -> tuple[int, ...]:
        return (*others[:axis], size, *others[axis + 1 :])

    groups = along_inputs(inputs // layout.group(inputs), shape)
    step = deviation * _SIGMAS / RANGES[layout.codes][1]
    if step and layout.exponents:
        step = 2.0 ** round(np.log2(step))
    per_input = along_inputs(inputs, (*shape[:-2], 1, 1))
    identity = np.arange(inputs, dtype=np.int32).reshape(along_inputs(inputs, (1,) * len(shape)))
    return Stored(
        views.View(shape, layout.codes, codes),
        _constant(groups, step, layout.scale),
        _constant(groups, 0, layout.codes) if layout.zero_point else None,
        views.View(per_input, identity.dtype, lambda index: np.broadcast_to(identity, per_input)[index])
        if layout.ordered
        else None,
    )


def _constant(shape: tuple[int, ...], value: float, dtype: np.dtype) -> Tensor:
    return views.View(shape, dtype, lambda index: np.full(extent(index), value, dtype))


@cache
def _sequence(dtype: np.dtype, width: int) -> np.ndarray:
    limit = RANGES[dtype][1]
    values = np.random.default_rng(0).normal(0, limit / _SIGMAS, _PERIOD + width).clip(-limit, limit)
    return (
        (values.round() if dtype in (INT4, INT8) else values).astype(np.float32).astype(dtype).view(np.uint8)
    )
