"""Adapters held beside the model's weights, unmerged, so that each row of a step can have its own."""

import functools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from tpu_models.checkpoints.formats.peft import linears, read_adapter
from tpu_models.engine.device.batches import Placed
from tpu_models.engine.device.inputs import StepInput
from tpu_models.engine.device.programs import Batch
from tpu_models.engine.requests.adapter import Adapter
from tpu_models.engine.settings import Settings
from tpu_models.layers.decoder import CausalLM
from tpu_models.layers.linear import Linear
from tpu_models.layers.params import axes_of
from tpu_models.layers.passes import PagedPass
from tpu_models.sharding import attention_ranks, named
from weight_mapping import hub
from weight_mapping.errors import ConfigError

Factors = dict[str, tuple[Any, Any]]
"""By a layer's path: `a [slots, rank, in]` and `b [slots, rank, out]`."""


class _Mixture(nnx.Module):
    """What a `Linear` takes for its `lora`. Every slot is computed for every row, which costs less than
    gathering an adapter for each."""

    def __init__(self, a: jax.Array, b: jax.Array, chosen_T: jax.Array, own: nnx.Module | None) -> None:
        self.a = nnx.data(a)
        self.b = nnx.data(b)
        self.chosen_T = nnx.data(chosen_T)
        self.own = nnx.data(own)

    def __call__(self, x: jax.Array) -> jax.Array:
        slots, rank, _ = self.a.shape
        a, b = (factor.reshape(slots * rank, -1) for factor in (self.a, self.b))
        mine = self.chosen_T.reshape(-1, *[1] * (x.ndim - 1)) == np.arange(slots).repeat(rank)
        y = jnp.dot(jnp.where(mine, x.astype(a.dtype) @ a.T, 0), b, preferred_element_type=jnp.float32)
        return y if self.own is None else y + self.own(x)


class Selection(NamedTuple):
    factors: Factors
    chosen: Any
    """The slot of each row, or -1."""

    def apply(self, model: CausalLM, x_TD: jax.Array, pass_: PagedPass) -> jax.Array:
        for path, layer in _linears(model).items():
            layer.lora = _Mixture(*self.factors[path], self.chosen, layer.lora)
        return x_TD


class AdapterSlots(StepInput):
    """A fixed number of places for adapters on the device, so that a new adapter compiles nothing."""

    def __init__(
        self, model: CausalLM, shapes: Mapping[str, tuple[int, ...]], settings: Settings, mesh: Mesh | None
    ) -> None:
        """`shapes` are those of the linear layers before the model took its serving form."""
        self._count = settings.max_loras * attention_ranks(mesh)
        self._rank = settings.max_lora_rank
        self._shapes = shapes
        self._like = factor_shapes(model, shapes, settings, mesh)
        self._held: OrderedDict[Adapter, int] = OrderedDict()
        self.reset()

    def reset(self) -> None:
        self._held.clear()
        self._factors: Factors = {}  # Freed before the new ones are made.
        self._factors = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), self._like)

    def read(self, source: hub.Source) -> Adapter:
        """An adapter that the slots can hold."""
        found = read_adapter(source, self._shapes)
        for path, (a, _, _) in found.items():
            if path not in self._like:
                raise ConfigError(
                    f"The engine has no slot for an adapter on `{path}`. Put it on the model with "
                    "`load_lora`, and give that to `LLM` or `update_weights`."
                )
            if len(a) > self._rank:
                raise ConfigError(f"The adapter has rank {len(a)}, and `max_lora_rank` is {self._rank}.")
        return Adapter.of({path: (a, b * scale) for path, (a, b, scale) in found.items()})

    def fill(self, batch: Batch, placed: Placed) -> Batch:
        """The batch with its requests' adapters, which take the slots that have been unused the longest."""
        spans = [
            (row, end - start, adapter)
            for row, (request, start, end) in placed
            if (adapter := request.submission.adapter)
        ]
        if not spans:
            return batch
        wanted = dict.fromkeys(adapter for _, _, adapter in spans)
        for adapter in sorted(wanted, key=lambda each: each not in self._held):
            if adapter not in self._held:
                full = len(self._held) == self._count
                self._held[adapter] = self._held.popitem(last=False)[1] if full else len(self._held)
                self._install(self._held[adapter], adapter.factors)
            self._held.move_to_end(adapter)
        chosen = np.full(len(batch.tokens), -1, np.int32)
        for row, count, adapter in spans:
            chosen[row : row + count] = self._held[adapter]
        return batch.with_payload(Selection(self._factors, chosen))

    def blank(self, batch: Batch) -> Batch:
        """The batch in the shapes that it has with adapters."""
        return batch.with_payload(Selection(self._factors, np.full(len(batch.tokens), -1, np.int32)))

    def warmup(self, max_length: int) -> None:
        if not self._held:
            self._install(0, {})

    def _install(self, slot: int, factors: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> None:
        def padded(like: jax.ShapeDtypeStruct, values: np.ndarray | None) -> np.ndarray:
            result = np.zeros(like.shape[1:], like.dtype)
            if values is not None:
                result[: len(values)] = values
            return result

        for path, held in self._factors.items():
            a, b = factors.get(path, (None, None))
            self._factors[path] = tuple(
                _setter(like.sharding)(old, slot, padded(like, new))
                for like, old, new in zip(self._like[path], held, (a, b if b is None else b.T), strict=True)
            )


def factor_shapes(
    model: CausalLM, shapes: Mapping[str, tuple[int, ...]], settings: Settings, mesh: Mesh | None
) -> Factors:
    def like(axis: str | None, width: int) -> jax.ShapeDtypeStruct:
        shape = (settings.max_loras * attention_ranks(mesh), settings.max_lora_rank, width)
        return jax.ShapeDtypeStruct(
            shape, model.embed_tokens.dtype, sharding=named(mesh, (None, None, axis), shape)
        )

    return {
        path: tuple(map(like, axes_of(layer.weight)[::-1], shapes[path][::-1]))
        for path, layer in _linears(model).items()
    }


@functools.lru_cache(maxsize=64)
def _setter(sharding: jax.sharding.Sharding) -> Any:
    return jax.jit(lambda old, slot, new: old.at[slot].set(new), out_shardings=sharding, donate_argnums=0)


def _linears(model: CausalLM) -> dict[str, Linear]:
    """Those of the decoder's layers."""
    return {path: layer for path, layer in linears(model).items() if path.startswith("layers.")}
