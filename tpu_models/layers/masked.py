"""Dense passes whose tokens see what a mask allows: the caller's own, or that of a cache."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.cache import CacheSpec, Indexed, StateSpec
from tpu_models.kernels.dense import masked_attention, picked_mask
from tpu_models.kernels.recurrent.scans import resumed_scan
from tpu_models.kernels.sparse import masked_pick
from tpu_models.layers.passes import PICKED, DensePass, Layer
from weight_mapping.errors import InputError


@jax.tree_util.register_dataclass
@dataclass(kw_only=True)
class MaskedPass(DensePass):
    allowed: jax.Array
    """`[B, T, keys]`. It replaces the causal mask and every layer's window."""
    on_weights: Callable[[jax.Array], jax.Array] | None = field(default=None, metadata={"static": True})

    @classmethod
    def around(cls, plain: DensePass, mask: Any) -> "MaskedPass":
        """Positions may repeat, as in a tree, without marking a new sequence."""
        batch, length = plain.offsets.shape
        mask = jnp.asarray(mask)
        if mask.shape not in ((batch, 1, length, length), (1, 1, length, length)):
            wanted = [batch, 1, length, length]
            raise InputError(f"A mask of one's own must be {wanted}, not {list(mask.shape)}.")
        if mask.dtype != bool:
            raise InputError(
                f"A mask of one's own must be bool, not {mask.dtype}. If it is additive, pass `mask == 0`."
            )
        offsets = jnp.broadcast_to(jnp.arange(length), (batch, length))
        allowed = jnp.broadcast_to(mask[:, 0], (batch, length, length))
        return cls(**vars(dataclasses.replace(plain, offsets=offsets)), allowed=allowed)

    def visible(self, spec: CacheSpec) -> jax.Array:
        return self.allowed

    def recur(self, inputs: Any, weights: Any, *, spec: StateSpec) -> jax.Array:
        raise InputError(
            "A recurrent layer reads its tokens in order, so it cannot take a mask of one's own."
        )

    def pick(self, q_TNI: jax.Array, k_T1I: jax.Array, weights_TN: jax.Array, *, spec: CacheSpec) -> None:
        assert isinstance(spec.stores, Indexed)
        if (top_k := spec.stores.top_k) < k_T1I.shape[1]:
            self.shared[PICKED] = masked_pick(q_TNI, k_T1I[:, :, 0], weights_TN, self.visible(spec), top_k)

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
        visible = self.visible(spec)
        if (picked := self.picked(spec)) is not None:
            visible &= picked_mask(picked, visible.shape[-1])
        values = k_TKH[..., : spec.stores.value_dim] if v_TKV is None else v_TKV
        return masked_attention(q_TNH, k_TKH, values, visible, scale, sinks_N, spec.softcap, self.on_weights)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """What `init_cache` gives. Every array has the batch as its first axis, except for `length`."""

    layers: tuple[dict[str, Any], ...]
    offsets: jax.Array
    """`[B, max_length]`: how far into its sequence each stored token lies, or -1 where there is none."""
    next_position: jax.Array
    length: jax.Array
    """How many columns are used, padding included."""

    @classmethod
    def empty(cls, layers: int, batch_size: int, max_length: int) -> "Cache":
        """A layer adds its arrays when it first runs."""
        offsets = jnp.full((batch_size, max_length), -1, jnp.int32)
        return cls(({},) * layers, offsets, jnp.zeros(batch_size, jnp.int32), jnp.zeros((), jnp.int32))


_OWN = "the layer's cache"


@jax.tree_util.register_dataclass
@dataclass(kw_only=True)
class CachedPass(MaskedPass):
    """New tokens after those in a cache. `allowed` marks the columns that hold a token."""

    cache: Cache
    start: jax.Array
    """The first new column."""

    @classmethod
    def resuming(cls, plain: DensePass, cache: Cache, *, has_positions: bool) -> "CachedPass":
        """Unless the caller gave positions, each row counts on from its last token and skips padding."""
        shape = plain.offsets.shape
        _check_fit(cache, *shape)
        live = jnp.ones(shape, bool) if plain.live is None else plain.live
        counted = jnp.maximum(jnp.cumsum(live, axis=1, dtype=jnp.int32) - 1, 0)
        positions = plain.positions
        if not has_positions:  # Only images give positions on several axes.
            positions = ((counted if positions.ndim == 2 else positions).T + cache.next_position).T
        furthest = jnp.where(live, positions.reshape(*shape, -1).max(-1), -1).max(-1)
        offsets = counted + cache.offsets.max(axis=1, keepdims=True) + 1
        stored = jax.lax.dynamic_update_slice_in_dim(
            cache.offsets, jnp.where(live, offsets, -1), cache.length, 1
        )
        next_position = jnp.maximum(cache.next_position, furthest + 1).astype(jnp.int32)
        return cls(
            **vars(dataclasses.replace(plain, positions=positions, offsets=offsets)),
            allowed=(stored >= 0)[:, None],
            cache=Cache(cache.layers, stored, next_position, cache.length + shape[1]),
            start=cache.length,
        )

    def run(self, index: int, layer: Layer, x: jax.Array) -> jax.Array:
        """The layer's call gets its own arrays alone, so that layers of one kind share a trace."""
        layers = list(self.cache.layers)
        self.shared[_OWN] = layers[index]
        self.cache = dataclasses.replace(self.cache, layers=())
        x = super().run(index, layer, x)
        layers[index] = self.shared.pop(_OWN)
        self.cache = dataclasses.replace(self.cache, layers=tuple(layers))
        return jnp.where(self.cache.length <= self.cache.offsets.shape[1], x, jnp.nan)

    def visible(self, spec: CacheSpec) -> jax.Array:
        last = self.last_visible(spec)
        last = self.start + (jnp.arange(self.offsets.shape[1]) if last is None else last)
        in_reach = self.cache.offsets[:, None] >= spec.reach.first(self.offsets)[..., None]
        return self.allowed & in_reach & (jnp.arange(self.allowed.shape[-1]) <= last[..., None])

    def recur(self, inputs: Any, weights: Any, *, spec: StateSpec) -> jax.Array:
        state = self.shared[_OWN].get("state")
        result, state = resumed_scan(inputs, weights, state, self.offsets[:, 0], self.live, spec=spec)
        self.shared[_OWN] = {"state": state}
        return result

    def pick(self, q_TNI: jax.Array, k_T1I: jax.Array, weights_TN: jax.Array, *, spec: CacheSpec) -> None:
        super().pick(q_TNI, self._appended("index_keys", k_T1I), weights_TN, spec=spec)

    def attend(self, q_TNH: jax.Array, k_TKH: jax.Array, v_TKV: jax.Array | None, **how: Any) -> jax.Array:
        values = None if v_TKV is None else self._appended("values", v_TKV)
        return super().attend(q_TNH, self._appended("keys", k_TKH), values, **how)

    def _appended(self, name: str, new: jax.Array) -> jax.Array:
        own = self.shared[_OWN]
        old = own[name] if name in own else jnp.zeros((*self.cache.offsets.shape, *new.shape[2:]), new.dtype)
        joined = jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), self.start, 1)
        self.shared[_OWN] = {**own, name: joined}
        return joined


def _check_fit(cache: Cache, batch: int, length: int) -> None:
    """A traced length cannot be checked: a cache that overflows gives NaN."""
    rows, capacity = cache.offsets.shape
    if rows != batch:
        raise InputError(f"The cache has a `batch_size` of {rows}, and the tokens have {batch} rows.")
    used = 0 if isinstance(cache.length, jax.core.Tracer) else int(np.asarray(cache.length))
    if used + length > capacity:
        raise InputError(f"{used + length} tokens do not fit the cache's `max_length` of {capacity}.")
