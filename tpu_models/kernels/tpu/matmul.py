"""A matmul that decodes a quantized weight tile by tile. For many rows XLA would decode all of it first."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import qwix
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec

from quantization.ops import round_activations
from quantization.tensor import FP4, Activations
from tpu_models import sharding
from tpu_models.kernels.base import Packed
from tpu_models.kernels.tpu.chips import LANES, to_lanes

_ROWS = 256
_DEPTH = 1024
_COLUMNS = 512


def widened(weight: qwix.QArray, *, has_fp4: bool) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Codes `[..., in, out]` that the chip reads, and float32 scales and zeros `[..., groups, 1, out]`."""

    def spread(part: jax.Array) -> jax.Array:
        for axis in (*range(weight.ndim - 2), -1):
            part = jnp.repeat(part, weight.shape[axis] // part.shape[axis], axis)
        return part[..., None, :].astype(jnp.float32)

    codes = weight.qvalue
    scale, zero_point = jax.tree.map(spread, (weight.scale, weight.zero_point))
    if codes.dtype == FP4 and not has_fp4:
        return _doubled(codes), scale / 2, None
    return codes, scale, zero_point


def readable(x: jax.Array) -> jax.Array:
    """A kernel cannot load float16."""
    return x.astype(jnp.float32) if x.dtype == jnp.float16 else x


@jax.jit
def _doubled(codes: jax.Array) -> jax.Array:
    """Twice any e2m1 number is a whole number."""
    return (codes.astype(jnp.bfloat16) * 2).astype(jnp.int8)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Tiled(Packed):
    parts: tuple[jax.Array, jax.Array, jax.Array | None]
    """As `widened` gives them, perhaps with columns of padding."""
    outputs: int = dataclasses.field(metadata={"static": True})
    activations: Activations | None = dataclasses.field(metadata={"static": True})
    axes: sharding.Axes = dataclasses.field(metadata={"static": True})
    interpret: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, weight: qwix.QArray, *, has_fp4: bool, **settings: Any) -> "Tiled":
        parts = widened(jax.tree.map(jnp.transpose, weight), has_fp4=has_fp4)
        outputs = weight.shape[0]
        # A TPU lays a width like DeepSeek's 576 out by column, and would copy it for the kernel.
        if outputs % LANES and settings["axes"][0] in (None, "embed"):  # No mesh splits these.
            parts = jax.tree.map(to_lanes, parts)
        return cls(parts, outputs, **settings)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outputs, self.parts[0].shape[0]

    @property
    def part_axes(self) -> list[tuple[int | None, ...]]:
        return [(1, 0), (1, None, 0), (1, None, 0)][: len(jax.tree.leaves(self.parts))]

    @classmethod
    def matmuls(cls, x: jax.Array, weights: Sequence["Tiled"]) -> list[jax.Array]:
        rows = x.reshape(-1, x.shape[-1])
        return [each.local_matmul(rows)[:, : each.outputs].reshape(*x.shape[:-1], -1) for each in weights]

    def local_matmul(self, x: jax.Array) -> jax.Array:
        x = readable(round_activations(x, self.activations) if self.activations else x)
        parts = jax.tree.leaves(self.parts)
        if (mesh := sharding.mesh_under(parts[0])) is None:
            return _product(x, parts, self.interpret)
        rows, outputs, inputs = sharding.partition(mesh.shape, ("batch", *self.axes), (len(x), *self.shape))

        def on_device(x: jax.Array, parts: list[jax.Array]) -> jax.Array:
            y = _product(x, parts, self.interpret)
            return jax.lax.psum(y, inputs) if inputs else y

        given = PartitionSpec(rows, inputs), sharding.part_partitions(mesh.shape, self.axes, self)
        result = PartitionSpec(rows, outputs)
        product = jax.shard_map(on_device, mesh=mesh, in_specs=given, out_specs=result, check_vma=False)
        return product(x, parts)


@partial(jax.jit, static_argnames="interpret")
def _product(x: jax.Array, parts: list[jax.Array], interpret: bool) -> jax.Array:
    inputs, outputs = parts[0].shape
    groups = len(parts[1])
    unit = LANES if groups == 1 else math.lcm(LANES, inputs // groups)
    depth = max((n for n in range(unit, max(unit, _DEPTH) + 1, unit) if inputs % n == 0), default=inputs)
    deep = depth > 4 * _DEPTH  # Where no tile divides the inputs, they go whole.
    rows = min(len(x), _ROWS // 4 if deep else _ROWS)
    columns = min(outputs, LANES if deep else _COLUMNS)
    scales = pl.BlockSpec(
        (max(1, groups * depth // inputs), 1, columns), lambda i, j, k: (k if groups > 1 else 0, 0, j)
    )
    return pl.pallas_call(
        _kernel,
        jax.ShapeDtypeStruct((len(x), outputs), jnp.float32),
        grid=(pl.cdiv(len(x), rows), pl.cdiv(outputs, columns), inputs // depth),
        in_specs=[
            pl.BlockSpec((rows, depth), lambda i, j, k: (i, k)),
            pl.BlockSpec((depth, columns), lambda i, j, k: (k, j)),
            *[scales] * len(parts[1:]),
        ],
        out_specs=pl.BlockSpec((rows, columns), lambda i, j, k: (i, j)),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary"), vmem_limit_bytes=48 * 2**20
        ),
        name="quantized_matmul",
        interpret=interpret,
    )(x, *parts)


def _kernel(x: Any, codes: Any, scale: Any, *rest: Any) -> None:
    *zero_point, result = rest

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        result[...] = jnp.zeros_like(result)

    values = codes[...].astype(jnp.float32).reshape(scale.shape[0], -1, codes.shape[1])
    values = (values - zero_point[0][...] if zero_point else values) * scale[...]
    values = values.reshape(codes.shape).astype(x.dtype)
    precision = "highest" if x.dtype == jnp.float32 else "default"
    result[...] += jnp.dot(x[...], values, precision=precision, preferred_element_type=jnp.float32)
