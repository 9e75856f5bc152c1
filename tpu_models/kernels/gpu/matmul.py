"""Matmuls that read each weight once, as it is stored: several weights in a launch, or a stack of experts.

The weight is the left operand, which the matrix units take from registers, where it is decoded. With few rows
the inputs are split among programs too, so that every multiprocessor is reading.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from tpu_models.kernels.gpu.blocks import Tiling, divide, dot, launch, load, ragged_tiles, side, store
from tpu_models.kernels.gpu.matrix import Matrix


def choose_tiling(x: jax.Array, weights: Sequence[Matrix], groups: int) -> Tiling:
    rows = side(pl.cdiv(len(x), groups) * min(groups, 2), 128)
    inputs = weights[0].plane_inputs
    if x.dtype == jnp.float32:
        return Tiling(16, 32, stages=1, depth=32)
    if rows == 128:
        return Tiling(rows, 128, warps=8, depth=side(inputs, 64))
    depth = side(inputs, 128 if rows * weights[0].planes <= 64 else 64)
    tiles = max(pl.cdiv(len(x), rows), min(groups, len(x)))
    programs = tiles * sum(pl.cdiv(weight.outputs, 64) for weight in weights)
    splits = max(1, min(8, 256 // programs, inputs // (4 * depth)))
    return Tiling(rows, 64, splits, stages=4, depth=depth)


def matmuls(
    x: jax.Array, weights: Sequence[Matrix], sizes: jax.Array | None, interpret: bool
) -> list[jax.Array]:
    """Float32 `x[rows, in]` times each weight. In a stack, expert e takes the next `sizes[e]` rows."""
    count = len(x)
    tiling = choose_tiling(x, weights, 1 if sizes is None else len(sizes))
    tiles = None if sizes is None else ragged_tiles(sizes, count, tiling.rows)
    tile_count = pl.cdiv(count, tiling.rows) if tiles is None else len(tiles)
    edges = [0, *accumulate(pl.cdiv(weight.outputs, tiling.columns) for weight in weights)]

    def matmul(x: Any, weights: Sequence[Matrix], tiles: Any, *results: Any) -> None:
        rest, split = divide(pl.program_id(0), tiling.splits)
        # Neighbours share the larger operand's block, so that they find it in the cache.
        if tiles is None:
            panel, tile = divide(rest, tile_count)
            expert = []
            start = tile * tiling.rows
            end = count
        else:
            tile, panel = divide(rest, edges[-1])
            *expert, start, end = (tiles[tile, field] for field in range(3))

        def run(weight: Matrix, result: Any, first_panel: int) -> None:
            rows = start + jnp.arange(tiling.rows)
            outputs = (panel - first_panel) * tiling.columns + jnp.arange(tiling.columns)[:, None]
            block = _product(x, rows, rows < end, weight, expert, outputs, split, tiling)
            owned = (rows < end)[None] & (outputs < weight.outputs)
            store(result, split, rows[None], outputs, value=block, mask=owned)

        for weight, result, low, high in zip(weights, results, edges, edges[1:], strict=False):
            pl.when((start < end) & (panel >= low) & (panel < high))(partial(run, weight, result, low))

    shapes = [jax.ShapeDtypeStruct((tiling.splits, count, w.outputs), jnp.float32) for w in weights]
    call = launch(matmul, shapes, tile_count * edges[-1] * tiling.splits, tiling, interpret)
    # Plain additions, unlike a reduction, fuse into whatever comes next.
    results = [sum(parts[1:], parts[0]) for parts in call(x, list(weights), tiles)]
    if sizes is None:
        return results
    return [jnp.where(jnp.arange(count)[:, None] < sizes.sum(), result, 0) for result in results]


def _product(
    x: Any,
    rows: jax.Array,
    owned: jax.Array,
    weight: Matrix,
    expert: list[jax.Array],
    outputs: jax.Array,
    split: jax.Array,
    tiling: Tiling,
) -> jax.Array:
    """One split's share of `[outputs, rows]`."""
    depth = tiling.depth
    width = weight.plane_inputs
    turns = pl.cdiv(width, depth * tiling.splits)
    exact = turns * depth * tiling.splits == width
    # Outputs past the end repeat the last, and are never stored.
    outputs = outputs if weight.outputs % tiling.columns == 0 else divide(outputs, weight.outputs)[1]
    groups = 1 if weight.scale is None else weight.scale.shape[-1]
    group = weight.inputs // groups
    run = depth if groups == 1 else math.gcd(depth, group, 0 if weight.planes == 1 else width)

    def per_run(ref: Any, first: Any) -> jax.Array:
        """The scales or zero points from input `first` on: one for each `run` inputs."""
        index = divide(first + run * jnp.arange(depth // run)[None], group)[0]
        return load(ref, *expert, outputs, index if exact else jnp.minimum(index, groups - 1))

    def by_run(block: jax.Array) -> jax.Array:
        return block.reshape(tiling.columns, depth // run, run)

    def step(turn: jax.Array, total: jax.Array) -> jax.Array:
        first = (split * turns + turn) * depth
        inputs = first + jnp.arange(depth)[None]
        inside = None if exact else inputs < width
        index = (inputs, outputs) if weight.inputs_first else (outputs, inputs)
        for plane, codes in enumerate(weight.decode(load(weight.data, *expert, *index, mask=inside))):
            offset = plane * width
            codes = codes.astype(x.dtype)
            mask = owned[:, None] if inside is None else owned[:, None] & inside
            x_block = load(x, rows[:, None], inputs + offset, mask=mask)
            if weight.zero_point is not None:
                zero = per_run(weight.zero_point, first + offset).astype(x.dtype)
                codes = (
                    codes - zero if run == depth else (by_run(codes) - zero[..., None]).reshape(codes.shape)
                )
            if groups == 1:
                total += dot(codes, x_block, transposed=True)
            elif run == depth:
                total += dot(codes, x_block, transposed=True) * per_run(weight.scale, first + offset)
            else:
                values = by_run(codes) * per_run(weight.scale, first + offset)[..., None]
                total += dot(values.astype(x.dtype).reshape(codes.shape), x_block, transposed=True)
        return total

    total = lax.fori_loop(0, turns, step, jnp.zeros((tiling.columns, tiling.rows), jnp.float32))
    return total * per_run(weight.scale, 0) if groups == 1 and weight.scale is not None else total
