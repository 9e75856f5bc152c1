"""Stacked experts as tokamax's grouped matmul takes them, so that a step converts and copies nothing."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import qwix

from tpu_models.kernels.base import ExpertShape, Packed, TileSizes, Tuned, choose_tiles
from tpu_models.kernels.tpu import library
from tpu_models.kernels.tpu.chips import LANES, Chip
from tpu_models.kernels.tpu.matmul import readable, widened
from weight_mapping.arrays import round_up

_SUBLANES = 16
_TILE = 2**20
"""About how many weights the kernel fetches at a time."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Stack(Packed):
    data: jax.Array
    """`[E, in, out]`: numbers, or codes."""
    scale: jax.Array | None
    """Float32 `[E, groups, 1, out]`."""
    chip: Chip = dataclasses.field(metadata={"static": True})
    reference: bool = dataclasses.field(metadata={"static": True})
    tuned: Tuned = dataclasses.field(metadata={"static": True})

    rounds_activations = False

    @classmethod
    def of(cls, weight: jax.Array | qwix.QArray, chip: Chip, **settings: Any) -> "Stack":
        if not isinstance(weight, qwix.QArray):
            return cls(weight, None, chip, **settings)
        return cls(*widened(weight, has_fp4=chip.generation >= 7)[:2], chip, **settings)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def part_axes(self) -> list[tuple[int | None, ...]]:
        return [(0, 1, 2)] if self.scale is None else [(0, 1, 2), (0, 1, None, 2)]

    @property
    def tiled(self) -> ExpertShape:
        _, inputs, outputs = self.shape
        groups = 1 if self.scale is None else self.scale.shape[1]
        return ExpertShape(inputs, outputs, groups, self.data.dtype.name)

    def with_tiles(self, tuned: Tuned) -> "Stack":
        return dataclasses.replace(self, tuned=tuned)

    def grouped_matmul(self, x: jax.Array, sizes: jax.Array) -> jax.Array:
        tokamax = library.load()
        scale = self.scale
        if self.reference:
            weight = self.data if scale is None else qwix.QArray(self.data, scale[:, :, 0])
            return tokamax.ragged_dot(
                x, weight, sizes, preferred_element_type=jnp.float32, implementation="xla"
            )
        x = readable(x)
        rows = round_up(len(x), _SUBLANES)
        height, depth, width = choose_tiles(self.tiled, tile_choices(self.tiled, self.chip), self.tuned)
        config = tokamax.ops.tpu.V2RaggedDotConfig(tile_m=min(rows, height), tile_k=depth, tile_n=width)
        # The backend has chosen by the chip that the program is for, which need not be this machine's.
        with tokamax.config.cross_compile(True), library.precision_for(x):
            return tokamax.ragged_dot(
                jnp.pad(x, ((0, rows - len(x)), (0, 0))),
                self.data if scale is None else qwix.QArray(self.data, scale),
                sizes,
                preferred_element_type=jnp.float32,
                implementation=[tokamax.ops.tpu.V2RaggedDot(config=config)],
                zero_initialize=True,
            )[: len(x)]


def tile_choices(shape: ExpertShape, chip: Chip) -> list[TileSizes]:
    """Rows, inputs and outputs, the default first.

    tokamax's own would unroll a whole expert for several counts of rows, which takes minutes to compile.
    """
    inputs = shape.inputs
    outputs = shape.outputs
    group = 1 if shape.groups == 1 else inputs // shape.groups
    unit = math.lcm(LANES, group)

    def tiles(rows: int, weights: int) -> TileSizes:
        pieces = -(-inputs * outputs // weights)
        width = round_up(-(-outputs // pieces), 2 * LANES if pieces > 1 else LANES)
        depth = inputs if round_up(inputs, LANES) % (inputs // shape.groups) else round_up(inputs, LANES)
        # For each input: three buffers of weights and one decoded, and two of rows, at four bytes each.
        while depth > unit and depth * (4 * width + 2 * rows) * 4 > 0.75 * chip.vector_memory:
            depth = round_up(depth // 2, unit)
        return rows, depth, width

    sizes = [(rows, weights) for rows in (LANES, 64, 256) for weights in (_TILE, 2 * _TILE, 4 * _TILE)]
    return list(dict.fromkeys(tiles(*size) for size in sizes))
