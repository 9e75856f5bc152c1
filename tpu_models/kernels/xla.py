"""Paged attention in plain XLA: the reference for every backend, and the path that runs anywhere.

It walks the context block by block with a running softmax, so time follows the sequences' real lengths and
memory does not depend on them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import qwix
from jax import lax

from quantization.tensor import Activations
from tpu_models.cache import KV, CacheSpec, Indexed, Latent, StateSpec
from tpu_models.kernels import sparse
from tpu_models.kernels.base import Backend, Pages, Ragged, Resumed, States, Tuned, notice
from tpu_models.kernels.columns import Columns
from tpu_models.kernels.dense import MASKED, capped, einsum
from tpu_models.kernels.grouped import tile_of
from tpu_models.kernels.recurrent.scans import abstract_states, ragged_scan
from tpu_models.kernels.tpu.chips import LANES
from tpu_models.kernels.tpu.table import Table
from weight_mapping.arrays import round_up

NO_SPARSE_KERNEL = "The indexer and sparse attention have no native kernel, and run on plain XLA."

_QUERY_TILE = 128
_CONTEXT_BLOCK = 256
_LARGEST = {"int8": 127.0, "float8_e4m3fn": 448.0}

# On a CPU, XLA scatters into these types through a float32 copy of the whole pool, so it holds their bits.
_BITS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8"}
_NUMBERS = {bits: numbers for numbers, bits in _BITS.items()}


class Store(NamedTuple):
    """The keys, or the values, of a pool: `[pages, size, K, H]`, with a scale per token and head if 8-bit.

    On a TPU a token's heads are one row, padded to whole lanes. Else XLA copies the pool to reorder its axes.
    """

    data: Any
    scale: Any

    @property
    def numbers(self) -> str:
        return _NUMBERS.get(self.data.dtype.name, self.data.dtype.name)

    def write(self, page_T: jax.Array, slot_T: jax.Array, x_TKH: jax.Array) -> "Store":
        scales = None
        if self.scale is not None:
            limit = _LARGEST[self.numbers]
            x_TKH = x_TKH.astype(jnp.float32)
            largest = jnp.abs(x_TKH).max(-1)
            scale = jnp.where(largest > 0, largest / limit, 1.0)
            x_TKH = jnp.clip(x_TKH / scale[..., None], -limit, limit)
            x_TKH = jnp.round(x_TKH) if self.numbers == "int8" else x_TKH
            scales = self.scale.at[page_T, slot_T].set(scale, mode="drop")
        bits = lax.bitcast_convert_type(x_TKH.astype(self.numbers), self.data.dtype)
        if self.data.ndim == 3:
            bits = jnp.pad(bits.reshape(len(bits), -1), ((0, 0), (0, self.data.shape[2] - bits[0].size)))
        return Store(self.data.at[page_T, slot_T].set(bits, mode="drop"), scales)

    def read(self, pages_SP: jax.Array, stores: KV | Latent, dtype: jax.typing.DTypeLike) -> jax.Array:
        # A TPU gathers token by token: for slices as large as a page, XLA first cuts up the whole pool.
        where = (pages_SP[..., None], jnp.arange(self.data.shape[1])) if self.data.ndim == 3 else pages_SP
        x = self._at(where, stores)
        return x.astype(dtype).reshape(len(pages_SP), -1, *x.shape[-2:])

    def tokens(
        self, page: jax.Array, slot: jax.Array, stores: KV | Latent, dtype: jax.typing.DTypeLike
    ) -> jax.Array:
        return self._at((page, slot), stores).astype(dtype)

    def _at(self, where: Any, stores: KV | Latent) -> jax.Array:
        x = lax.bitcast_convert_type(self.data[where], jnp.dtype(self.numbers))
        if self.data.ndim == 3:
            x = x[..., : stores.heads * stores.dim].reshape(*x.shape[:-1], stores.heads, stores.dim)
        return x if self.scale is None else x.astype(jnp.float32) * self.scale[where][..., None]


@dataclass(frozen=True)
class XlaBackend(Backend):
    platform: str = "cpu"
    failed: frozenset[str] = field(default=frozenset(), kw_only=True)
    tuned: Tuned = field(default=(), kw_only=True)
    name = "xla"

    def why_no_attention(self, spec: CacheSpec, size: int, dtype: str) -> str | None:
        return "plain XLA was chosen"

    def arrange(self, weight: Any, activations: Activations | None, axes: Sequence[str | None]) -> Any:
        turned = self.platform == "tpu" and isinstance(weight, qwix.QArray) and weight.ndim == 2
        return Columns.of(weight, activations) if turned else weight

    def arrange_table(self, weight: Any) -> Any:
        padded = self.platform == "tpu" and isinstance(weight, jax.Array) and weight.shape[1] % LANES
        return Table.of(weight) if padded else weight

    def pages(self, spec: CacheSpec, count: int, size: int, dtype: str) -> tuple[Store, ...]:
        if isinstance(spec.stores, Indexed):
            parts = (Latent(dim, dim) for dim in (spec.stores.dim, spec.stores.index_dim))
            return tuple(
                XlaBackend.pages(self, CacheSpec(part, spec.reach), count, size, dtype)[0] for part in parts
            )
        numbers = "float8_e4m3fn" if dtype == "fp8" else dtype
        held = _BITS.get(numbers, numbers) if self.platform == "cpu" else numbers
        shape = (count, size, spec.stores.heads)
        scale = jax.ShapeDtypeStruct(shape, jnp.float32) if numbers in _LARGEST else None
        row = round_up(spec.stores.heads * spec.stores.dim, LANES)
        whole = (count, size, row) if self.platform == "tpu" else (*shape, spec.stores.dim)
        store = Store(jax.ShapeDtypeStruct(whole, jnp.dtype(held)), scale)
        return (store, store) if isinstance(spec.stores, KV) else (store,)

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
        assert isinstance(spec.stores, Indexed)
        batch = Ragged(*map(jnp.asarray, batch))
        (keys,) = write(k_T1I, None, pages[1:], batch)
        return sparse.paged_pick(q_TNI, weights_TN, keys, batch, spec.stores), (pages[0], keys)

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
        assert isinstance(spec.stores, Indexed)
        if self.name != XlaBackend.name:
            notice(NO_SPARSE_KERNEL)
        batch = Ragged(*map(jnp.asarray, batch))
        (latents,) = write(k_T1H, None, pages[:1], batch)
        owner, _ = _locate(jnp.arange(len(q_TNH)), batch)
        return sparse.paged_attend(q_TNH, picked_TP, owner, latents, batch, spec.stores, scale), (
            latents,
            pages[1],
        )

    def states(self, spec: StateSpec, count: int) -> States:
        return abstract_states(spec, count)

    def recur(
        self, inputs: Any, weights: Any, states: States, batch: Resumed, *, spec: StateSpec
    ) -> tuple[jax.Array, States]:
        if self.name != XlaBackend.name and (reason := self.why_no_recurrence(spec)):
            notice(f"The recurrent layers run on plain XLA, which is slower than a kernel: {reason}.")
        return ragged_scan(inputs, weights, states, batch, spec=spec)

    def attend(
        self,
        q_TNH: jax.Array,
        k_TKH: jax.Array,
        v_TKH: jax.Array | None,
        pages: tuple[Store, ...],
        batch: Ragged,
        *,
        spec: CacheSpec,
        scale: float,
        sinks_N: jax.Array | None,
    ) -> tuple[jax.Array, tuple[Store, ...]]:
        how: dict[str, Any] = {"spec": spec, "scale": scale, "sinks_N": sinks_N}
        return XlaBackend.attend_both_ways(self, q_TNH, k_TKH, v_TKH, pages, batch, ahead_T=None, **how)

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
        batch = Ragged(*map(jnp.asarray, batch))
        pages = write(k_TKH, v_TKH, pages, batch)

        def read(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
            k, *v = (store.read(ids, spec.stores, q_TNH.dtype) for store in pages)
            return k, v[0] if v else k[..., : spec.stores.value_dim]

        how: dict[str, Any] = {"spec": spec, "scale": scale, "sinks_N": sinks_N}
        return attend_to_written(q_TNH, batch, ahead_T, read=read, size=pages[0].data.shape[1], **how), pages


def attend_to_written(q_TNH: jax.Array, batch: Ragged, ahead_T: jax.Array | None, **how: Any) -> jax.Array:
    """A step's attention, once its keys and values are in pages of any layout. `how` is for `_attend`."""
    starts, lengths, table = batch
    rows = jnp.arange(len(q_TNH))
    counts = jnp.diff(starts)
    owner, positions = _locate(rows, batch)
    attend: Callable[..., jax.Array] = partial(_attend, **how)

    # Sequences with one new token go together, and the others one tile of queries at a time.
    single = counts == 1
    decoded = attend(q_TNH[starts[:-1], None], jnp.where(single, lengths - 1, -1)[:, None], table)
    result = jnp.where((single[owner] & (rows < starts[-1]))[:, None, None], decoded[owner, 0], 0)
    height = min(_QUERY_TILE, len(q_TNH))
    longer = jnp.where(single, 0, counts)

    def visit(index: jax.Array, result: jax.Array) -> jax.Array:
        sequence, offset = tile_of(index, longer, height)
        tile = starts[sequence] + offset + jnp.arange(height)
        owned = tile < starts[sequence + 1]
        own = jnp.where(owned, positions[tile], -1)[None]
        last = None if ahead_T is None else own + ahead_T[tile] * owned
        heads = attend(q_TNH[tile][None], own, table[sequence, None], last)
        return result.at[jnp.where(owned, tile, len(result))].set(heads[0], mode="drop")

    if height > 1:
        result = lax.fori_loop(0, jnp.sum(-(-longer // height)), visit, result)
    return result.astype(q_TNH.dtype)


def write(
    k_TKH: jax.Array, v_TKH: jax.Array | None, pages: tuple[Store, ...], batch: Ragged
) -> tuple[Store, ...]:
    """The pool, with a step's keys and values in their pages."""
    page, slot = slots(len(k_TKH), batch, *pages[0].data.shape[:2])
    written = [k_TKH] if v_TKH is None else [k_TKH, v_TKH]
    return tuple(store.write(page, slot, x) for store, x in zip(pages, written, strict=True))


def slots(tokens: int, batch: Ragged, count: int, size: int) -> tuple[jax.Array, jax.Array]:
    """Each row's page, and its place there. Padding gets page `count`, which is past the pool's end."""
    rows = jnp.arange(tokens)
    owner, positions = _locate(rows, batch)
    return jnp.where(rows < batch.starts[-1], batch.table[owner, positions // size], count), positions % size


def _locate(rows: jax.Array, batch: Ragged) -> tuple[jax.Array, jax.Array]:
    """The sequence of each row, and its position there."""
    owner = jnp.sum(rows[:, None] >= batch.starts[1:-1], axis=1)
    return owner, batch.lengths[owner] - batch.starts[owner + 1] + rows


def _attend(
    q_STNH: jax.Array,
    positions_ST: jax.Array,
    table_SP: jax.Array,
    last_ST: jax.Array | None = None,
    *,
    read: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    size: int,
    spec: CacheSpec,
    scale: float,
    sinks_N: jax.Array | None,
) -> jax.Array:
    """Attention in float32 for queries at these positions, which see up to `last_ST`. One at -1 is unused.

    `read` gives the keys and values `[S, P * size, K, H]` that the pages `[S, P]` hold.
    """
    last_ST = positions_ST if last_ST is None else last_ST
    dtype = q_STNH.dtype
    stride = min(max(1, _CONTEXT_BLOCK // size), table_SP.shape[1])
    q_STKGH = q_STNH.reshape(*q_STNH.shape[:2], spec.stores.heads, -1, q_STNH.shape[-1])
    first_ST = spec.reach.first(jnp.maximum(positions_ST, 0))
    first_S = first_ST[:, :1]
    last_S = last_ST.max(axis=1, keepdims=True)

    def block(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, result = state
        start = first_S // size + index * stride
        ids = jnp.take_along_axis(table_SP, start + jnp.arange(stride), axis=1, mode="clip")
        context_SC = start * size + jnp.arange(stride * size)
        k, v = read(ids)
        # Unwritten slots may hold NaN, which a weight of zero would not remove.
        v = jnp.where(((context_SC >= first_S) & (context_SC <= last_S))[..., None, None], v, 0)
        seen = (context_SC[:, None] >= first_ST[..., None]) & (context_SC[:, None] <= last_ST[..., None])
        scores = capped(einsum("stkgh,sckh->sktgc", q_STKGH, k) * scale, spec.softcap)
        scores = jnp.where(seen[:, None, :, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_peak)
        decay = jnp.exp(peak - new_peak)
        result = result * decay + einsum("sktgc,sckv->sktgv", weights.astype(dtype), v)
        return new_peak, total * decay + weights.sum(-1, keepdims=True), result

    shape = q_STKGH.swapaxes(1, 2).shape[:-1]
    # A sink starts the softmax with one logit. Without one, the first real score wipes out the stand-in.
    peak = MASKED if sinks_N is None else sinks_N.astype(jnp.float32).reshape(shape[1], 1, -1, 1)
    state = tuple(
        jnp.full((*shape, width), value, jnp.float32)
        for width, value in ((1, peak), (1, 1), (spec.stores.value_dim, 0))
    )
    blocks = jnp.max((last_S // size - first_S // size) // stride) + 1
    _, total, result = lax.fori_loop(0, blocks, block, state)
    return (result / total).swapaxes(1, 2).reshape(*q_STNH.shape[:3], -1)
