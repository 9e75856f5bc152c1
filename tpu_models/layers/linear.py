"""The layers that own a weight matrix. Only these are quantized or packed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx

from quantization.ops import dequantize, round_activations
from quantization.tensor import Activations
from tpu_models.kernels import matmul
from tpu_models.layers.arrays import concrete
from tpu_models.layers.params import Frozen, Init, Spec, axes_of
from tpu_models.layers.qat import rounded_by_rule
from tpu_models.sharding import align_groups, mesh_under
from weight_mapping.errors import InputError

Axis = tuple[str | None, int]
"""A logical name and a size."""


class Matrix(nnx.Module):
    """A `weight` that may be an array, a `qwix.QArray` or, inside an engine, a backend's `Packed`."""

    input_axis: int
    packable = True

    def __init__(self, init: Init, *axes: Axis) -> None:
        names, shape = zip(*axes, strict=True)
        self.weight = init(shape, Spec(names))
        self.activations: Activations | None = None
        # Set when the stored weight's inputs are permuted: its input i is the layer's input_order[i].
        self.input_order: Frozen | None = nnx.data(None)


class Adaptable(Matrix):
    """A layer that can take an adapter."""

    lora: Any = None
    """A module that gives a term to add to the result, from the input as the layer gets it."""
    gain: Frozen | None = None
    """In an engine, DoRA's factor for each output of the weight."""

    def matrix(self) -> jax.Array:
        """The plain float32 weight `[out, in]`, without any adapter."""
        raise NotImplementedError

    def merged(self) -> jax.Array:
        """The plain float32 weight `[out, in]` that the layer stands for, with its `LoRA` added in."""
        weight = self.matrix() if self.gain is None else self.matrix() * self.gain[...][:, None]
        return weight if self.lora is None else self.lora.merged(weight)

    def prepare_for_serving(self) -> None:
        """Compute DoRA's factors once, before the weight is packed. What stays is a plain adapter."""
        if getattr(self.lora, "magnitude", None) is None:
            return

        def fold(layer: Adaptable) -> tuple[jax.Array, jax.Array]:
            gain = layer.lora.gain(layer.matrix())
            return gain, layer.lora.b[...] * gain[:, None]

        abstract = isinstance(self.lora.b.get_value(), jax.ShapeDtypeStruct)
        gain, b = jax.eval_shape(fold, self) if abstract else fold(self)
        self.gain = nnx.data(Frozen(gain, spec=self.lora.magnitude.spec))
        self.lora.b.set_value(b)
        self.lora.magnitude = None

    def _adapted(self, y: jax.Array, term: jax.Array) -> jax.Array:
        """The result, from that of the weight alone and the adapter's term."""
        if self.gain is not None:
            return y * self.gain[...] + term
        if getattr(self.lora, "magnitude", None) is not None:
            return (y + term) * self.lora.gain(self.matrix())
        return y + term


class Linear(Adaptable):
    """`x @ weight.T + bias`, with the weight `[out, in]` as in transformers."""

    input_axis = 1
    adaptable = True

    def __init__(self, init: Init, inputs: Axis, outputs: Axis, *, bias: bool = False) -> None:
        super().__init__(init, outputs, inputs)
        self.bias = init((outputs[1],), Spec((outputs[0],), "zeros")) if bias else None
        self.lora = nnx.data(None)

    def __call__(self, x: jax.Array, dtype: jax.typing.DTypeLike | None = None) -> jax.Array:
        """The result has the dtype of `x` unless another is asked for."""
        ordered = x if self.input_order is None else x[..., self.input_order[...]]
        weight = self.weight.get_value()
        if isinstance(weight, qwix.QArray) and (mesh := mesh_under(weight.qvalue)) is not None:
            weight = align_groups(mesh.shape, axes_of(self.weight), weight)
        return self.finish(x, matmul.matmul(ordered, weight, self.activations), dtype or x.dtype)

    def matrix(self) -> jax.Array:
        weight = dequantize(self.weight.get_value())
        return weight if self.input_order is None else weight[:, jnp.argsort(self.input_order[...])]

    def finish(self, x: jax.Array, y: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
        y = y if self.lora is None else self._adapted(y, self.lora(x))
        return (y if self.bias is None else y + self.bias[...]).astype(dtype)


def project(x: jax.Array, *layers: Linear) -> list[jax.Array]:
    """Apply several layers to one input: in one kernel call where their weights are packed."""
    weights = [layer.weight.get_value() for layer in layers]
    if not matmul.fusable(weights) or any(layer.input_order is not None for layer in layers):
        return [layer(x) for layer in layers]
    results = weights[0].matmuls(x, weights)
    return [layer.finish(x, y, x.dtype) for layer, y in zip(layers, results, strict=True)]


class Embedding(Adaptable):
    """A table of token vectors, which is also the output head of a tied model.

    An adapter and `scale` change what is looked up, and not the head. Looking up the token `padding` gives
    its row no gradient.
    """

    input_axis = 1

    def __init__(
        self, init: Init, tokens: int, width: int, scale: float = 1.0, padding: int | None = None
    ) -> None:
        super().__init__(init, ("vocab", tokens), ("embed", width))
        self.scale = scale
        self.padding = padding
        self.dtype = jnp.dtype(init.dtype)
        self.lora = nnx.data(None)

    def __call__(self, ids: jax.Array) -> jax.Array:
        x = matmul.rows(self.weight.get_value(), ids, self.dtype)
        if self.padding is not None:
            x = jnp.where((ids == self.padding)[..., None], jax.lax.stop_gradient(x), x)
        x = x if self.lora is None else self._adapted(x, self.lora.lookup(ids)).astype(self.dtype)
        return x if self.scale == 1 else x * self.scale

    def matrix(self) -> jax.Array:
        return dequantize(self.weight.get_value()).T

    def attend(self, x: jax.Array) -> jax.Array:
        """Float32 logits."""
        return matmul.matmul(x, self.weight.get_value(), self.activations)


class LearnedPositions(nnx.Module):
    """A vector for each position. It is no `Matrix`, so that no recipe quantizes it."""

    def __init__(self, init: Init, positions: int, width: int) -> None:
        self.weight = init((positions, width), Spec((None, "embed")))

    def __call__(self, positions: jax.Array) -> jax.Array:
        """NaN for a position outside the table."""
        return self.weight[...].at[positions].get(mode="fill", wrap_negative_indices=False)

    def check(self, length: int, position_ids: Any, segment_ids: Any) -> None:
        """Refuse a dense call's positions if they are known to lie outside."""
        given = segment_ids if position_ids is None else position_ids
        if not concrete(given):
            return
        positions = np.array([length - 1] if position_ids is None else position_ids)
        if position_ids is None and segment_ids is not None:
            begins = np.diff(np.asarray(segment_ids), axis=1, prepend=-1) != 0
            positions = np.arange(length) - np.maximum.accumulate(np.arange(length) * begins, axis=1)
        count = self.weight.shape[0]
        if (wrong := positions[(positions < 0) | (positions >= count)]).size:
            raise InputError(f"Position {wrong.max()} is outside the model's {count} learned positions.")


class GroupedLinear(Matrix):
    """One linear layer per expert, with the weight `[E, in, out]`."""

    input_axis = 1
    split: tuple[str, ...] = ()
    """Inside `shard_map`: the mesh axes over which its inputs are split, and its results then summed."""

    def __init__(self, init: Init, groups: Axis, inputs: Axis, outputs: Axis, *, bias: bool = False) -> None:
        super().__init__(init, groups, inputs, outputs)
        self.bias = init((groups[1], outputs[1]), Spec((groups[0], outputs[0]), "zeros")) if bias else None

    def __call__(self, x: jax.Array, sizes: jax.Array) -> jax.Array:
        """`x` is `[rows, in]`, sorted so that group e owns the next `sizes[e]` rows."""
        owner = jnp.searchsorted(jnp.cumsum(sizes)[:-1], jnp.arange(len(x)), "right", method="compare_all")
        activations = self.activations
        width = x.shape[1]
        # Permuting or rounding the inputs takes all of them.
        if whole := self.split and (activations or self.input_order is not None):
            x = jax.lax.all_gather(x, self.split, axis=1, tiled=True)
        if self.input_order is not None:
            x = jnp.take_along_axis(x, self.input_order[...][owner], axis=1)
        if whole:
            x = round_activations(x, activations) if activations else x
            activations = None
            x = jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(self.split) * width, width, axis=1)
        weight = self.weight.get_value()
        if hasattr(self, "qwix_path"):  # The mark of `qwix.quantize_model`.
            x, weight = rounded_by_rule(x, weight)
        y = matmul.grouped_matmul(x, weight, sizes, activations)
        if self.bias is not None:
            bias = self.bias[...][owner]
            y += jnp.where(jax.lax.axis_index(self.split) == 0, bias, 0) if self.split else bias
        return y.astype(x.dtype)


class PerHeadLinear(Matrix):
    """One linear layer per attention head, around an existing weight `[N, in, out]`."""

    input_axis = 1

    def __init__(self, init: Init, weight: jax.Array) -> None:
        super().__init__(init, *zip(("heads", None, None), weight.shape, strict=True))
        self.weight.set_value(weight)

    def __call__(self, x_TNI: jax.Array) -> jax.Array:
        return matmul.per_head_matmul(x_TNI, self.weight.get_value()).astype(x_TNI.dtype)
