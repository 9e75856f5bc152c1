"""Any attention kernel on a mesh: each device runs it on its own sequences and its own heads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from tpu_models import sharding
from tpu_models.cache import KV, CacheSpec, StateSpec
from tpu_models.kernels.base import Backend, Pages, Ragged, Resumed, States, UpWeights, notice


@dataclass(frozen=True)
class Heads:
    """Deals heads out evenly. Too few key heads are repeated, sharing out their queries; the rest is padding.

    This happens to activations, so weights keep their shapes. Where the counts divide, it does nothing.
    """

    keys: int
    devices: int

    @property
    def copies(self) -> int:
        return max(1, self.devices // self.keys)

    @property
    def keys_each(self) -> int:
        return -(-self.keys // self.devices)

    def queries_each(self, heads: int) -> int:
        return self.keys_each * -(-heads // self.keys // self.copies)

    def share(self, spec: CacheSpec) -> CacheSpec:
        """What one device stores."""
        return (
            replace(spec, stores=KV(self.keys_each, spec.stores.dim)) if isinstance(spec.stores, KV) else spec
        )

    def deal(self, q: jax.Array, k: jax.Array, v: jax.Array | None, sinks_N: jax.Array | None) -> Any:
        sinks_N = None if sinks_N is None else self.deal_queries(sinks_N[:, None])[:, 0]
        return self.deal_queries(q), *jax.tree.map(self.deal_keys, (k, v)), sinks_N

    def deal_keys(self, k_TKH: jax.Array) -> jax.Array:
        return _pad(jnp.repeat(k_TKH, self.copies, axis=-2), -2, self.devices)

    def deal_queries(self, q_TNH: jax.Array) -> jax.Array:
        *lead, _, size = q_TNH.shape
        q_TKGH = _pad(q_TNH.reshape(*lead, self.keys, -1, size), -2, self.copies)
        q_TKGH = _pad(q_TKGH.reshape(*lead, self.keys * self.copies, -1, size), -3, self.devices)
        return q_TKGH.reshape(*lead, -1, size)

    def collect(self, y_TNV: jax.Array, heads: int) -> jax.Array:
        """Undoes `deal_queries`."""
        *lead, _, size = y_TNV.shape
        y_TKGV = y_TNV.reshape(*lead, self.keys_each * self.devices, -1, size)
        y_TKGV = y_TKGV[..., : self.keys * self.copies, :, :].reshape(*lead, self.keys, -1, size)
        return y_TKGV[..., : heads // self.keys, :].reshape(*lead, heads, size)


def state_share(spec: StateSpec, devices: int) -> StateSpec:
    """One device's heads of a recurrence. It has them all if they cannot be dealt out evenly."""
    return spec if spec.heads % devices else replace(spec, heads=spec.heads // devices)


def _pad(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths) if widths[axis][1] else x


def on_each_device(
    attend: Callable[..., tuple[jax.Array, Pages]],
    mesh: Any,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array | None,
    sinks: jax.Array | None,
    batch: Any,
    pages: Pages = None,
) -> tuple[jax.Array, Pages]:
    """Runs `attend(q, k, v, sinks, batch, pages)`. Axis 0 of `q`, `k`, `v` and `batch` is the batch.

    A kernel over whole rows `[B, T]` needs all their tokens, so the devices of `sequence` trade their shares
    of the tokens for shares of the heads, as in DeepSpeed Ulysses.
    """
    sizes = mesh.shape
    over = tuple(name for name in ("model", "sequence")[: q.ndim - 2] if sizes.get(name, 1) > 1)
    heads = Heads(k.shape[-2], sharding.shards(sizes, over))
    count = q.shape[-2]
    q, k, v, sinks = heads.deal(q, k, v, sinks)
    (rows,) = sharding.partition(sizes, ("batch",), q.shape[:1])
    by_head = PartitionSpec(rows, *[None] * (q.ndim - 3), over or None, None)
    by_device = sharding.partition(sizes, ("device",), (mesh.size,))
    inputs = (by_head, by_head, by_head, PartitionSpec(by_head[-2]), PartitionSpec(by_head[0]), by_device)
    result, pages = jax.shard_map(
        attend, mesh=mesh, in_specs=inputs, out_specs=(by_head, by_device), check_vma=False
    )(q, k, v, sinks, batch, pages)
    return heads.collect(result, count), pages


def along_sequence(
    attend: Callable[..., jax.Array],
    mesh: Any,
    q_BTNH: jax.Array,
    k_BTKH: jax.Array,
    v_BTKV: jax.Array,
    sinks_N: jax.Array | None,
    of_queries_BT: Any,
    of_keys_BT: Any,
) -> jax.Array:
    """Runs `attend` with these arguments on each device's own queries, and on the keys of whole rows.

    The backward pass gathers the keys and values again, so that a device keeps only its own.
    """
    batch, length, count, _ = q_BTNH.shape
    heads = Heads(k_BTKH.shape[2], mesh.shape.get("model", 1))
    q, k, v, sinks = heads.deal(q_BTNH, k_BTKH, v_BTKV, sinks_N)
    q, k, v, of_queries, of_keys = jax.tree.map(
        lambda x: sharding.pad_tokens(x, mesh.shape["sequence"]), (q, k, v, of_queries_BT, of_keys_BT)
    )

    def on_device(q: Any, k: Any, v: Any, *rest: Any) -> jax.Array:
        return attend(q, *jax.lax.all_gather((k, v), "sequence", axis=1, tiled=True), *rest)

    by_head = sharding.partition(mesh.shape, ("batch", "sequence", "heads"), (batch, *q.shape[1:3]))
    rows, tokens, own_heads = by_head
    others = PartitionSpec(own_heads), PartitionSpec(rows, tokens), PartitionSpec(rows)
    result = jax.shard_map(
        jax.checkpoint(on_device),
        mesh=mesh,
        in_specs=(by_head, by_head, by_head, *others),
        out_specs=by_head,
        check_vma=False,
    )(q, k, v, sinks, of_queries, of_keys)
    return heads.collect(result[:, :length], count)


@dataclass(frozen=True)
class ShardedBackend(Backend):
    """A pool joins the devices' own along axis 0, whatever their layout, and a batch joins the ranks'."""

    each: Backend
    mesh: Mesh
    name = "sharded"

    def pages(self, spec: CacheSpec, count: int, size: int, dtype: str) -> Pages:
        return self._joined(self.each.pages(self._share(spec), count, size, dtype))

    def states(self, spec: StateSpec, count: int) -> States:
        return self._joined(self.each.states(state_share(spec, self.mesh.shape.get("model", 1)), count))

    def recur(
        self, inputs: Any, weights: Any, states: States, batch: Resumed, *, spec: StateSpec
    ) -> tuple[jax.Array, States]:
        by_head = sharding.partition(self.mesh.shape, ("batch", "heads"), (len(batch.keeps), spec.heads))
        by_device = sharding.partition(self.mesh.shape, ("device",), (self.mesh.size,))
        return jax.shard_map(
            partial(self.each.recur, spec=state_share(spec, self.mesh.shape.get("model", 1))),
            mesh=self.mesh,
            in_specs=(by_head, PartitionSpec(by_head[1]), by_device, PartitionSpec(by_head[0])),
            out_specs=(by_head, by_device),
            check_vma=False,
        )(inputs, weights, states, batch)

    def attend(
        self,
        q_TNH: jax.Array,
        k_TKH: jax.Array,
        v_TKH: jax.Array | None,
        pages: Pages,
        batch: Ragged,
        *,
        spec: CacheSpec,
        scale: float,
        sinks_N: jax.Array | None,
    ) -> tuple[jax.Array, Pages]:
        def attend(q: Any, k: Any, v: Any, sinks: Any, batch: Ragged, pages: Pages) -> Any:
            return self.each.attend(q, k, v, pages, batch, spec=self._share(spec), scale=scale, sinks_N=sinks)

        return on_each_device(attend, self.mesh, q_TNH, k_TKH, v_TKH, sinks_N, batch, pages)

    def attend_both_ways(
        self,
        q_TNH: jax.Array,
        k_TKH: jax.Array,
        v_TKH: jax.Array | None,
        pages: Pages,
        batch: Ragged,
        *,
        spec: CacheSpec,
        scale: float,
        sinks_N: jax.Array | None,
        ahead_T: jax.Array | None,
    ) -> tuple[jax.Array, Pages]:
        def attend(q: Any, k: Any, v: Any, sinks: Any, rows: Any, pages: Pages) -> Any:
            how: dict[str, Any] = {"spec": self._share(spec), "scale": scale, "sinks_N": sinks}
            return self.each.attend_both_ways(q, k, v, pages, rows[0], ahead_T=rows[1], **how)

        return on_each_device(attend, self.mesh, q_TNH, k_TKH, v_TKH, sinks_N, (batch, ahead_T), pages)

    def pick(
        self,
        q_TNI: jax.Array,
        k_T1I: jax.Array,
        weights_TN: jax.Array,
        pages: Pages,
        batch: Ragged,
        *,
        spec: CacheSpec,
    ) -> tuple[jax.Array, Pages]:
        """The devices of a rank all pick alike, as they all hold its latents."""
        by_rank = sharding.partition(self.mesh.shape, ("batch",), q_TNI.shape[:1])
        by_device = sharding.partition(self.mesh.shape, ("device",), (self.mesh.size,))
        return jax.shard_map(
            partial(self.each.pick, spec=spec),
            mesh=self.mesh,
            in_specs=(by_rank, by_rank, by_rank, by_device, by_rank),
            out_specs=(by_rank, by_device),
            check_vma=False,
        )(q_TNI, k_T1I, weights_TN, pages, batch)

    def attend_picked(
        self,
        q_TNH: jax.Array,
        k_T1H: jax.Array,
        picked_TP: jax.Array,
        pages: Pages,
        batch: Ragged,
        *,
        spec: CacheSpec,
        scale: float,
    ) -> tuple[jax.Array, Pages]:
        def attend(q: Any, k: Any, v: Any, sinks: Any, rows: Any, pages: Pages) -> Any:
            return self.each.attend_picked(q, k, rows[1], pages, rows[0], spec=spec, scale=scale)

        return on_each_device(attend, self.mesh, q_TNH, k_T1H, None, None, (batch, picked_TP), pages)

    def expands(self, q_TNH: Any, up: UpWeights, pages: Pages, batch: Ragged, spec: CacheSpec) -> bool:
        tokens, heads, size = q_TNH.shape
        share = jax.ShapeDtypeStruct((tokens // sharding.attention_ranks(self.mesh), 1, size), q_TNH.dtype)
        return heads % self.mesh.shape.get("model", 1) == 0 and self.each.expands(
            share, up, pages, batch, spec
        )

    def attend_expanded(
        self,
        q_TNH: jax.Array,
        k_T1H: jax.Array,
        up: UpWeights,
        pages: Pages,
        batch: Ragged,
        *,
        spec: CacheSpec,
        scale: float,
    ) -> tuple[jax.Array, Pages]:
        by_head = sharding.partition(self.mesh.shape, ("batch", "heads"), q_TNH.shape)
        by_device = sharding.partition(self.mesh.shape, ("device",), (self.mesh.size,))
        by_rank = PartitionSpec(by_head[0])
        return jax.shard_map(
            partial(self.each.attend_expanded, spec=spec, scale=scale),
            mesh=self.mesh,
            in_specs=(by_head, by_rank, PartitionSpec(by_head[1]), by_device, by_rank),
            out_specs=(by_head, by_device),
            check_vma=False,
        )(q_TNH, k_T1H, up, pages, batch)

    def _joined(self, pool: Any) -> Any:
        return jax.tree.map(lambda x: x.update(shape=(self.mesh.size * x.shape[0], *x.shape[1:])), pool)

    def _share(self, spec: CacheSpec) -> CacheSpec:
        return Heads(spec.stores.heads, self.mesh.shape.get("model", 1)).share(spec)


def across(backend: Backend, mesh: Mesh | None) -> Backend:
    if mesh is not None and mesh.shape.get("sequence", 1) > 1:
        notice("The engine does not split along `sequence`: the devices of that axis repeat the same work.")
    return backend if mesh is None or mesh.size == 1 else ShardedBackend(backend, mesh)
