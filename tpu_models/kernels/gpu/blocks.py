"""What the kernels share: tiles of ragged rows, masked blocks, and the launch.

Every block's sides are powers of two, so any other size is padded and masked. Blocks are indexed by arrays
alone, which is the form that both Triton and the interpreter take.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from tpu_models.kernels.grouped import tile_of

NARROWEST = 16
"""The shortest side of a product on the matrix units."""


@dataclass(frozen=True)
class Tiling:
    """How one kernel's work is cut: blocks of `rows` by `columns`, summed over `splits` programs."""

    rows: int
    columns: int
    splits: int = 1
    warps: int = 4
    stages: int = 3
    depth: int = 0
    """The inputs that a matmul takes in one turn of its loop."""


def side(size: int, maximum: int = 2**30) -> int:
    return min(maximum, max(NARROWEST, pl.next_power_of_2(size)))


def ragged_tiles(sizes: jax.Array, rows: int, height: int) -> jax.Array:
    """For each tile of consecutive rows: its group, first row and group's end. Spare tiles are empty."""
    count = min(rows, (rows + len(sizes) * (height - 1)) // height)
    group, offset = jax.vmap(tile_of, (0, None, None))(jnp.arange(count), sizes, height)
    used = group < len(sizes)
    group = jnp.minimum(group, len(sizes) - 1)
    end = jnp.cumsum(sizes)[group]
    return jnp.stack([group, jnp.where(used, end - sizes[group] + offset, end), end], axis=1)


def addressable(array: Any) -> bool:
    """Pallas counts elements in a signed 32-bit integer until an array passes 4 GiB."""
    size = math.prod(array.shape)
    return size <= 2**31 or size * array.dtype.itemsize > 2**32


def divide(x: jax.Array, by: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` of what is never negative, without the instructions that round down."""
    return lax.div(x, jnp.int32(by)), lax.rem(x, jnp.int32(by))


def load(ref: Any, *index: Any, mask: jax.Array | None = None) -> jax.Array:
    """Zero outside the mask, where nothing is read."""
    block = ref.at[tuple(jnp.broadcast_arrays(*index))]
    return triton.load(block, mask=mask, other=None if mask is None else jnp.zeros((), ref.dtype))


def store(ref: Any, *index: Any, value: jax.Array, mask: jax.Array) -> None:
    triton.store(ref.at[tuple(jnp.broadcast_arrays(*index))], value.astype(ref.dtype), mask=mask)


def dot(a: jax.Array, b: jax.Array, *, transposed: bool = False) -> jax.Array:
    """`a @ b`, or `a @ b.T`, in float32. Float32 inputs stay whole."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return lax.dot_general(a, b, (((1,), (int(transposed),)), ((), ())), precision, jnp.float32)


def launch(
    kernel: Callable[..., None], results: Any, programs: int, tiling: Tiling, interpret: bool
) -> Callable[..., Any]:
    """Each program sees every array whole."""
    params = triton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages)
    return pl.pallas_call(kernel, results, grid=(programs,), compiler_params=params, interpret=interpret)
