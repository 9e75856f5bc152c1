"""Stacked experts as tokamax's grouped matmul takes them, so that a step converts and copies nothing."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import qwix

from tpu_models.kernels.base import Packed
from tpu_models.kernels.tpu import library
from tpu_models.kernels.tpu.chips import LANES, round_up
from tpu_models.kernels.tpu.matmul import widened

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
    reference: bool = dataclasses.field(metadata={"static": True})

    rounds_activations = False

    @classmethod
    def of(cls, weight: jax.Array | qwix.QArray, *, has_fp4: bool, reference: bool) -> "Stack":
        if not isinstance(weight, qwix.QArray):
            return cls(weight, None, reference)
        return cls(*widened(weight, has_fp4=has_fp4)[:2], reference)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def part_axes(self) -> list[tuple[int | None, ...]]:
        return [(0, 1, 2)] if self.scale is None else [(0, 1, 2), (0, 1, None, 2)]

    def grouped_matmul(self, x: jax.Array, sizes: jax.Array) -> jax.Array:
        tokamax, scale = library.load(), self.scale
        if self.reference:
            weight = self.data if scale is None else qwix.QArray(self.data, scale[:, :, 0])
            return tokamax.ragged_dot(
                x, weight, sizes, preferred_element_type=jnp.float32, implementation="xla"
            )
        rows = round_up(len(x), _SUBLANES)
        kernel = tokamax.ops.tpu.V2RaggedDot(config=tokamax.ops.tpu.V2RaggedDotConfig(**self._tiles(rows)))
        return tokamax.ragged_dot(
            jnp.pad(x, ((0, rows - len(x)), (0, 0))),
            self.data if scale is None else qwix.QArray(self.data, scale),
            sizes,
            preferred_element_type=jnp.float32,
            implementation=[kernel],
            zero_initialize=True,
        )[: len(x)]

    def _tiles(self, rows: int) -> dict[str, int]:
        """tokamax would unroll a whole expert for several counts of rows, which takes minutes to compile."""
        _, inputs, outputs = self.shape
        group = 1 if self.scale is None else inputs // self.scale.shape[1]
        depth = inputs if round_up(inputs, LANES) % group else round_up(inputs, LANES)
        pieces = -(-inputs * outputs // _TILE)
        return {
            "tile_m": min(rows, LANES),
            "tile_k": depth,
            "tile_n": round_up(-(-outputs // pieces), 2 * LANES if pieces > 1 else LANES),
        }
