"""A sparse, differentiable grouped matmul in plain XLA.

`lax.ragged_dot` computes every expert for every row. This visits one tile of one group at a time, so the work
follows the rows, and only one quantized expert is ever decoded.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from jax import lax

from quantization.ops import dequantize
from tpu_models.kernels.dense import einsum


def tile_of(index: jax.Array, sizes: jax.Array, height: int) -> tuple[jax.Array, jax.Array]:
    """With each group cut into tiles of `height` rows: the group of that tile, and its first row in it."""
    counts = -(-sizes // height)
    ends = jnp.cumsum(counts)
    group = jnp.sum(ends <= index)
    return group, (index - (ends - counts)[group]) * height


def _fold_tiles(
    step: Callable[..., jax.Array], result: jax.Array, sizes: jax.Array, height: int
) -> jax.Array:
    starts = jnp.cumsum(sizes) - sizes

    def visit(index: jax.Array, result: jax.Array) -> jax.Array:
        group, offset = tile_of(index, sizes, height)
        owned = offset + jnp.arange(height) < sizes[group]
        return step(result, group, starts[group] + offset, owned[:, None])

    return lax.fori_loop(0, jnp.sum(-(-sizes // height)), visit, result)


def _height(rows: int, groups: int) -> int:
    return min(256, max(8, 1 << (rows // groups).bit_length()))


def _product(x: jax.Array, weight: Any, sizes: jax.Array, equation: str, width: int) -> jax.Array:
    height = _height(len(x), len(sizes))
    groups = len(sizes)
    padded = jnp.pad(x, ((0, height), (0, 0)))

    def step(result: jax.Array, group: jax.Array, start: jax.Array, owned: jax.Array) -> jax.Array:
        expert = jax.tree.map(
            lambda part: lax.dynamic_slice_in_dim(part, group * len(part) // groups, 1), weight
        )
        tile = einsum(
            equation, lax.dynamic_slice_in_dim(padded, start, height), dequantize(expert, x.dtype)[0]
        )
        # Rows past the group's end get zeros, which the next tile overwrites.
        return lax.dynamic_update_slice_in_dim(result, jnp.where(owned, tile, 0), start, 0)

    return _fold_tiles(step, jnp.zeros((len(padded), width), jnp.float32), sizes, height)[: len(x)]


def _weight_gradient(x: jax.Array, dy: jax.Array, weight: jax.Array, sizes: jax.Array) -> jax.Array:
    height = _height(len(x), len(sizes))
    padded = [jnp.pad(array, ((0, height), (0, 0))) for array in (x, dy)]

    def step(result: jax.Array, group: jax.Array, start: jax.Array, owned: jax.Array) -> jax.Array:
        tiles = (jnp.where(owned, lax.dynamic_slice_in_dim(array, start, height), 0) for array in padded)
        return lax.dynamic_update_index_in_dim(result, result[group] + einsum("ri,ro->io", *tiles), group, 0)

    return _fold_tiles(step, jnp.zeros(weight.shape, jnp.float32), sizes, height).astype(weight.dtype)


@jax.custom_vjp
def _grouped(x: jax.Array, weight: Any, sizes: jax.Array) -> jax.Array:
    return _product(x, weight, sizes, "ri,io->ro", weight.shape[2])


def _backward(saved: tuple[jax.Array, Any, jax.Array], dy: jax.Array) -> tuple[jax.Array, Any, None]:
    x, weight, sizes = saved
    dy = dy.astype(x.dtype)
    dx = _product(dy, weight, sizes, "ro,io->ri", weight.shape[1]).astype(x.dtype)
    return dx, None if isinstance(weight, qwix.QArray) else _weight_gradient(x, dy, weight, sizes), None


_grouped.defvjp(lambda *arguments: (_grouped(*arguments), arguments), _backward)
tiled_grouped_matmul = jax.jit(_grouped)
