"""Positions and attention for one forward call. The pass is all that differs between training and serving."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from tpu_models.cache import CacheSpec, Indexed, StateSpec
from tpu_models.kernels.base import Backend, Pages, Ragged, Resumed, notice
from tpu_models.kernels.dense import dense_attention
from tpu_models.kernels.recurrent.scans import dense_scan
from tpu_models.kernels.sparse import dense_pick
from tpu_models.kernels.tpu import flash
from tpu_models.layers.remat import call_block
from tpu_models.sharding import constrain, constrain_tokens, sequence_shards

Layer = Callable[[jax.Array, "Pass"], jax.Array]
FINAL = -1
"""Among a step's streams: the hidden state after the final norm."""
PICKED = "picked"


class Pass(ABC):
    positions: jax.Array
    """The rotary position of each token."""
    live: jax.Array | None
    """Which tokens are not padding; None if all."""
    additions: dict[int, jax.Array]
    """By a layer's index, a term to add to its output."""
    shared: dict[str, Any]
    """Arrays, by name, that the model or a layer leaves for the layers that follow."""
    tokens: jax.Array | None
    """The ids that the embeddings came from, for the model's `decode`."""
    ahead: jax.Array | None
    """How many later tokens each token sees in a `two_way` layer; None if none does."""

    def add_after(self, layer: int, term: jax.Array) -> None:
        self.additions[layer] = self.additions[layer] + term if layer in self.additions else term

    @abstractmethod
    def attend(
        self,
        q_TNH: jax.Array,
        k_TKH: jax.Array,
        v_TKV: jax.Array | None,
        *,
        spec: CacheSpec,
        scale: float,
        sinks_N: jax.Array | None = None,
    ) -> jax.Array:
        """Attention within `spec.reach`, causal but for `ahead`, as `[..., T, N, V]`."""

    def recur(self, inputs: Any, weights: Any, *, spec: StateSpec) -> jax.Array:
        """The recurrence of `spec` over each sequence, as float32 `[..., T, heads, width]`."""
        raise TypeError(f"A {type(self).__name__} keeps no state.")

    def pick(self, q_TNI: jax.Array, k_T1I: jax.Array, weights_TN: jax.Array, *, spec: CacheSpec) -> None:
        """Choose what each token attends to in `Indexed` layers, from this one until the next that picks.

        An earlier token's score is the weighted sum, over heads, of the ReLU of the query times its key.
        """
        raise TypeError(f"A {type(self).__name__} picks no keys.")

    def picked(self, spec: CacheSpec) -> Any:
        """The positions `[..., T, P]` that such a layer attends to, or None if it sees all in its reach."""
        return self.shared.get(PICKED) if isinstance(spec.stores, Indexed) else None

    def run(self, index: int, layer: Layer, x: jax.Array) -> jax.Array:
        """Apply the decoder's layer of that index."""
        # Without this, parameters that are split over the batch's axes would split the stream's width.
        return constrain_tokens(layer(constrain_tokens(x), self))


@jax.tree_util.register_dataclass
@dataclass
class DensePass(Pass):
    """Whole `[B, T]` sequences with no cache. Differentiable."""

    positions: jax.Array
    offsets: jax.Array
    """How far into its own sequence each token lies."""
    live: jax.Array | None = None
    remat: bool = field(default=False, metadata={"static": True})
    additions: dict[int, jax.Array] = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)
    tokens: jax.Array | None = None
    ahead: jax.Array | None = None

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        attention_mask: Any = None,
        position_ids: Any = None,
        segment_ids: Any = None,
        remat: bool = False,
    ) -> "DensePass":
        """As in transformers, positions that jump mark packed sequences unless there is a mask."""
        index = jnp.broadcast_to(jnp.arange(shape[1]), shape)
        live = None if attention_mask is None else jnp.asarray(attention_mask) != 0
        positions = index if position_ids is None else jnp.broadcast_to(jnp.asarray(position_ids), shape)
        if segment_ids is not None:
            begins = jnp.asarray(segment_ids) != jnp.roll(jnp.asarray(segment_ids), 1, axis=1)
        elif live is not None:
            begins = index == jnp.argmax(live, axis=1, keepdims=True)
        else:
            begins = positions != jnp.roll(positions, 1, axis=1) + 1
        offsets = index - jax.lax.cummax(index * begins, axis=1)
        positions = offsets if segment_ids is not None and position_ids is None else positions
        return cls(positions, offsets, live, bool(remat))

    def run(self, index: int, layer: Layer, x: jax.Array) -> jax.Array:
        return super().run(index, partial(call_block, f"layers.{index}", layer, remat=self.remat), x)

    def recur(self, inputs: Any, weights: Any, *, spec: StateSpec) -> jax.Array:
        if sequence_shards(jax.tree.leaves(inputs)[0]) > 1:
            notice("A recurrence runs over whole rows on each device of the mesh's `sequence` axis.")
        return dense_scan(inputs, weights, self.offsets, self.live, spec=spec)

    def pick(self, q_TNI: jax.Array, k_T1I: jax.Array, weights_TN: jax.Array, *, spec: CacheSpec) -> None:
        assert isinstance(spec.stores, Indexed)
        if (top_k := spec.stores.top_k) < self.offsets.shape[1]:
            first = self.first_visible(spec)
            self.shared[PICKED] = dense_pick(q_TNI, k_T1I[:, :, 0], weights_TN, first, self.live, top_k=top_k)

    def first_visible(self, spec: CacheSpec) -> jax.Array:
        """The earliest token of its row that each token sees."""
        return jnp.arange(self.offsets.shape[1]) - self.offsets + spec.reach.first(self.offsets)

    def last_visible(self, spec: CacheSpec) -> jax.Array | None:
        """The latest token of its row that each token sees, if any sees past itself."""
        if self.ahead is None or not spec.two_way:
            return None
        return jnp.arange(self.offsets.shape[1]) + self.ahead

    def join(self, chosen: jax.Array) -> None:
        """Let each run of chosen tokens in a sequence see itself both ways."""
        index = jnp.arange(chosen.shape[1])
        goes_on = chosen & jnp.roll(chosen & (self.offsets > 0), -1, axis=1)
        self.ahead = jax.lax.cummin(jnp.where(goes_on, index[-1], index), axis=1, reverse=True) - index

    def attend(
        self,
        q_TNH: jax.Array,
        k_TKH: jax.Array,
        v_TKV: jax.Array | None,
        *,
        spec: CacheSpec,
        scale: float,
        sinks_N: jax.Array | None = None,
    ) -> jax.Array:
        values = k_TKH[..., : spec.stores.value_dim] if v_TKV is None else v_TKV
        how: dict[str, Any] = {"scale": scale, "sinks_N": sinks_N, "softcap": spec.softcap}
        last = self.last_visible(spec)
        if (picked := self.picked(spec)) is not None:
            how["picked_BTP"] = picked
        elif flash.serves(q_TNH):
            if last is None:
                return flash.flash_attention(
                    q_TNH, k_TKH, values, self.offsets, self.live, reach=spec.reach, **how
                )
            notice("Dense attention over images that see both ways runs on plain XLA, which is slower.")
        return dense_attention(q_TNH, k_TKH, values, self.first_visible(spec), self.live, last_BT=last, **how)


@dataclass(kw_only=True)
class RecordingPass(DensePass):
    """Keeps the output of each layer. The layers themselves get the plain pass."""

    plain: DensePass
    outputs: dict[int, jax.Array] = field(default_factory=dict)

    @classmethod
    def around(cls, plain: DensePass) -> "RecordingPass":
        return cls(**{each.name: getattr(plain, each.name) for each in fields(DensePass)}, plain=plain)

    def run(self, index: int, layer: Layer, x: jax.Array) -> jax.Array:
        self.outputs[index] = self.plain.run(index, layer, x)
        return self.outputs[index]


@dataclass
class PagedPass(Pass):
    """One engine step: ragged `[T]` tokens, whose keys and values go to pages. Replaces its `pools`."""

    positions: jax.Array
    live: jax.Array
    backend: Backend
    batches: Sequence[Any]
    """A `Ragged` for each group of layers that shares a page table, and last a `Resumed` for any states."""
    pools: list[Pages]
    places: Sequence[tuple[int, int]] = ((0, 0),)
    """The group and the pool of each layer."""
    streams: dict[int, jax.Array] = field(default_factory=dict)
    """The input of each layer that has run, and the output of the last."""
    additions: dict[int, jax.Array] = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)
    tokens: jax.Array | None = None
    ahead: jax.Array | None = None

    def run(self, index: int, layer: Layer, x: jax.Array) -> jax.Array:
        group, pool = self.places[index]
        self.streams[index] = x
        with jax.named_scope(f"layers.{index}"):
            step = (self.positions, self.live, self.backend, self.batches[group])
            x, self.pools[pool], self.shared = _run_layer(
                layer, x, *step, self.pools[pool], self.shared, self.ahead
            )
        self.streams[index + 1] = x
        return x

    def attend(
        self,
        q_TNH: jax.Array,
        k_TKH: jax.Array,
        v_TKV: jax.Array | None,
        *,
        spec: CacheSpec,
        scale: float,
        sinks_N: jax.Array | None = None,
    ) -> jax.Array:
        (batch,) = self.batches
        (pages,) = self.pools
        if (picked := self.picked(spec)) is not None:
            result, self.pools[0] = self.backend.attend_picked(
                q_TNH, k_TKH, picked, pages, batch, spec=spec, scale=scale
            )
            return result
        attend = self.backend.attend
        if spec.two_way and self.ahead is not None:
            attend = partial(self.backend.attend_both_ways, ahead_T=self.ahead)
        # A layer with a `source` writes that layer's keys and values again, which changes nothing.
        result, self.pools[0] = attend(
            q_TNH, k_TKH, v_TKV, pages, batch, spec=spec, scale=scale, sinks_N=sinks_N
        )
        return result

    def recur(self, inputs: Any, weights: Any, *, spec: StateSpec) -> jax.Array:
        (batch,) = self.batches
        (states,) = self.pools
        result, self.pools[0] = self.backend.recur(inputs, weights, states, batch, spec=spec)
        return result

    def pick(self, q_TNI: jax.Array, k_T1I: jax.Array, weights_TN: jax.Array, *, spec: CacheSpec) -> None:
        (batch,) = self.batches
        (pages,) = self.pools
        self.shared[PICKED], self.pools[0] = self.backend.pick(
            q_TNI, k_T1I, weights_TN, pages, batch, spec=spec
        )


@partial(jax.jit, static_argnames="backend")
def _run_layer(
    layer: Layer,
    x: jax.Array,
    positions: jax.Array,
    live: jax.Array,
    backend: Backend,
    batch: Ragged | Resumed,
    pages: Pages,
    shared: dict[str, Any],
    ahead: jax.Array | None,
) -> tuple[jax.Array, Pages, dict[str, Any]]:
    """Jitted so that layers of one kind are traced once. Padding stays zero, which kernels skip."""

    def run(x: jax.Array) -> tuple[jax.Array, Pages, dict[str, Any]]:
        pass_ = PagedPass(positions, live, backend, [batch], [pages], shared=shared, ahead=ahead)
        x = jnp.where(live[:, None], layer(constrain(x, ("batch",)), pass_), 0)
        return constrain(x, ("batch",)), pass_.pools[0], pass_.shared

    return backend.fuse(run, x)
