"""The TPU backend: tokamax's kernels where they serve, and XLA's, with a notice, where they do not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import qwix

from quantization.tensor import FP8, INT8, Activations
from tpu_models.cache import CacheSpec, Chunked, Indexed, StateSpec
from tpu_models.kernels.base import (
    AttentionShape,
    ExpertShape,
    Kernel,
    Pages,
    Ragged,
    Resumed,
    States,
    TileSizes,
    UpWeights,
    choose_tiles,
    notice,
)
from tpu_models.kernels.matmul import per_head_matmul
from tpu_models.kernels.recurrent.delta import GatedDelta
from tpu_models.kernels.tpu import attention, delta, expanded, experts, indexer, latent, library, limits
from tpu_models.kernels.tpu.chips import CHIPS, LANES, Chip
from tpu_models.kernels.tpu.chunks import by_chunk
from tpu_models.kernels.tpu.limits import Paging, Tiles
from tpu_models.kernels.tpu.matmul import Tiled
from tpu_models.kernels.xla import Store, XlaBackend, attend_to_written
from weight_mapping.errors import ConfigError

_SMALLEST_GROUP = 32


@dataclass(frozen=True)
class TpuBackend(XlaBackend):
    """Its kernels mask scores and not values, so a pool must start as zeros, as it does on an accelerator."""

    platform: str = "tpu"
    chip: Chip = CHIPS["v6e"]
    reference: bool = False
    """Calls tokamax's plain JAX form of each kernel, and interprets our own, on any device."""
    name = "tpu"

    def arrange(self, weight: Any, activations: Activations | None, axes: Sequence[str | None]) -> Any:
        if weight.ndim == 3:
            if Kernel.EXPERTS in self.failed:
                return weight
            if reason := _why_no_grouped_matmul(weight):
                notice(f"Experts run on plain XLA, which is slower than the TPU kernel: {reason}.")
                return weight
            return experts.Stack.of(weight, self.chip, reference=self.reference, tuned=self.tuned)
        if not isinstance(weight, qwix.QArray) or _suits_xla(weight) or Kernel.MATMUL in self.failed:
            return super().arrange(weight, activations, axes)
        if reason := _why_no_groups(weight):
            notice(f"XLA decodes some matrices whole, which is slower than the TPU kernel: {reason}.")
            return super().arrange(weight, activations, axes)
        has_fp4 = self.chip.generation >= 7
        return Tiled.of(
            weight, has_fp4=has_fp4, activations=activations, axes=tuple(axes), interpret=self.reference
        )

    def max_context(self, page_size: int) -> int:
        served = page_size >= limits.SMALLEST_PAGE
        return limits.MAX_PAGES * page_size if served else super().max_context(page_size)

    def why_no_attention(self, spec: CacheSpec, size: int, dtype: str) -> str | None:
        return _paging(spec, size, dtype).obstacle(self.chip, any_size=self.reference)

    def pages(self, spec: CacheSpec, count: int, size: int, dtype: str) -> Pages:
        if isinstance(spec.stores, Indexed):
            latents, keys = super().pages(spec, count, size, dtype)
            if reason := self.why_no_indexer(size, dtype):
                notice(f"The indexer runs on plain XLA, which is slower than the TPU kernel: {reason}.")
            elif Kernel.INDEXER not in self.failed:
                return latents, indexer.pages(spec.stores, count, size)
            return latents, keys
        if Kernel.attending(spec) in self.failed:
            return super().pages(spec, count, size, dtype)
        if reason := self.why_no_attention(spec, size, dtype):
            notice(f"Attention runs on plain XLA, which is slower than the TPU kernel: {reason}.")
            return super().pages(spec, count, size, dtype)
        paging = _paging(spec, size, dtype)
        if not paging.tokens_in_lanes and spec.stores.dim % LANES:
            notice(
                f"Heads of {spec.stores.dim} numbers are padded to a multiple of {LANES} in the cache. "
                f"A `block_size` of {LANES} or more avoids that."
            )
        return Pool(jax.ShapeDtypeStruct((count, *paging.shape), paging.dtype), size)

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
        if not isinstance(pages, Pool):
            return super().attend(q_TNH, k_TKH, v_TKH, pages, batch, spec=spec, scale=scale, sinks_N=sinks_N)
        if v_TKH is None and sinks_N is not None:
            raise ConfigError('The TPU kernel for latent attention takes no sinks. Use backend="xla".')
        batch = Ragged(*map(jnp.asarray, batch))
        live = jnp.arange(len(q_TNH)) < batch.starts[-1]
        if isinstance(spec.reach, Chunked):
            batch = by_chunk(batch, len(q_TNH), spec.reach.size, pages.page_size)
        shape = AttentionShape(spec, q_TNH.shape[1], pages.page_size, pages.dtype, decode=True)
        tiles = None if self.reference else (self._tiles(shape), self._tiles(shape._replace(decode=False)))
        how: dict[str, Any] = {"paging": pages.paging(spec), "scale": scale, "tiles": tiles}
        if v_TKH is None:
            result, data = latent.attend(q_TNH, k_TKH, pages.data, batch, **how)
        else:
            result, data = attention.attend(q_TNH, k_TKH, v_TKH, pages.data, batch, sinks_N=sinks_N, **how)
        return jnp.where(live[:, None, None], result, 0), Pool(data, pages.page_size)

    def attend_both_ways(
        self,
        q_TNH: jax.Array,
        k_TKH: jax.Array,
        v_TKH: jax.Array | None,
        pages: Pages,
        batch: Ragged,
        *,
        ahead_T: jax.Array | None,
        **how: Any,
    ) -> tuple[jax.Array, Pages]:
        """The kernel is causal. It writes the pages, and XLA attends to them."""
        if not isinstance(pages, Pool):
            return super().attend_both_ways(q_TNH, k_TKH, v_TKH, pages, batch, ahead_T=ahead_T, **how)
        notice("A step with an image that sees both ways attends on plain XLA, which is slower.")
        _, pages = self.attend(q_TNH, k_TKH, v_TKH, pages, batch, **how)
        read = partial(attention.read, pages.data, paging=pages.paging(how["spec"]), dtype=q_TNH.dtype)
        batch = Ragged(*map(jnp.asarray, batch))
        return attend_to_written(q_TNH, batch, ahead_T, read=read, size=pages.page_size, **how), pages

    def why_no_indexer(self, size: int, dtype: str) -> str | None:
        return indexer.obstacle(self.chip, size, dtype, any_size=self.reference)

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
        latents, keys = pages
        if isinstance(keys, Store):
            return super().pick(q_TNI, k_T1I, weights_TN, pages, batch, spec=spec)
        assert isinstance(spec.stores, Indexed)
        how: dict[str, Any] = {"top_k": spec.stores.top_k, "chip": self.chip, "reference": self.reference}
        batch = Ragged(*map(jnp.asarray, batch))
        picked, keys = indexer.pick(q_TNI, k_T1I[:, 0], weights_TN, keys, batch, **how)
        return picked, (latents, keys)

    def attend_picked(self, *arrays: Any, **how: Any) -> tuple[jax.Array, Pages]:
        notice(
            "Sparse attention runs on plain XLA: the TPU kernel takes only DeepSeek V4's latents of 448 + 64 "
            "numbers."
        )
        return XlaBackend(self.platform).attend_picked(*arrays, **how)

    def expands(self, q_TNH: Any, up: UpWeights, pages: Pages, batch: Ragged, spec: CacheSpec) -> bool:
        if not isinstance(pages, Pool) or Kernel.LATENT_PREFILL in self.failed:
            return False
        return expanded.serves(self.chip, pages.paging(spec), q_TNH, up, batch)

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
        def absorbed(q: jax.Array, k: jax.Array, data: jax.Array, batch: Ragged) -> tuple[jax.Array, Any]:
            plain, rotary = jnp.split(q, [up.keys.shape[1]], axis=-1)
            q = jnp.concatenate([per_head_matmul(plain, up.keys).astype(q.dtype), rotary], axis=-1)
            pool = Pool(data, pages.page_size)
            result, pool = self.attend(q, k, None, pool, batch, spec=spec, scale=scale, sinks_N=None)
            return per_head_matmul(result, up.values).astype(q.dtype), pool.data

        how: dict[str, Any] = {"scale": scale, "chip": self.chip, "interpret": self.reference}
        batch = Ragged(*map(jnp.asarray, batch))
        result, data = expanded.attend(q_TNH, k_T1H, up, pages.data, batch, absorbed=absorbed, **how)
        return result, Pool(data, pages.page_size)

    def why_no_recurrence(self, spec: StateSpec) -> str | None:
        return delta.obstacle(spec, any_size=self.reference)

    def states(self, spec: StateSpec, count: int) -> States:
        if isinstance(spec, GatedDelta) and self._recurs(spec):
            return delta.states(spec, count)
        return super().states(spec, count)

    def recur(
        self, inputs: Any, weights: Any, states: States, batch: Resumed, *, spec: StateSpec
    ) -> tuple[jax.Array, States]:
        if isinstance(spec, GatedDelta) and self._recurs(spec):
            return delta.recur(inputs, weights, states, batch, spec=spec, reference=self.reference)
        return super().recur(inputs, weights, states, batch, spec=spec)

    def tile_choices(self, shape: AttentionShape | ExpertShape) -> Sequence[TileSizes]:
        if isinstance(shape, ExpertShape):
            return experts.tile_choices(shape, self.chip)
        paging = _paging(shape.spec, shape.page_size, shape.page_dtype)
        heads = latent.padded_heads(shape.heads) if paging.latent else shape.heads
        if (usual := paging.default(self.chip, heads, decode=shape.decode)) is None:
            raise ConfigError(
                f"The TPU kernel cannot hold {heads} query heads on one device. Use a larger `model` axis, "
                'or backend="xla".'
            )
        others = [
            tiles
            for tiles in paging.choices(self.chip, heads, decode=shape.decode)
            if tiles != usual and 2 * tiles.queries >= usual.queries and 2 * tiles.batch >= usual.batch
        ]
        return [usual, *others]

    def seconds(
        self, make: Callable[[TileSizes], Any], choices: Sequence[TileSizes], arguments: Sequence[Any]
    ) -> dict[TileSizes, float]:
        """tokamax's autotuner compiles them side by side, and reads the times from the chip's profile."""
        library.load()
        from tokamax._src.autotuning.autotuner import Autotuner

        found = Autotuner().autotune(make, set(choices), *arguments, timeout=None).prune_errors()
        return {tiles: data.median_evaluation_time_ms / 1e3 for tiles, data in found.items()}

    def bandwidth(self) -> float:
        return self.chip.bandwidth or super().bandwidth()

    def _recurs(self, spec: StateSpec) -> bool:
        return Kernel.RECURRENCE not in self.failed and not self.why_no_recurrence(spec)

    def _tiles(self, shape: AttentionShape) -> Tiles:
        return Tiles(*choose_tiles(shape, self.tile_choices(shape), self.tuned))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Pool:
    data: Any
    """`[pages, *Paging.shape]`."""
    page_size: int = field(metadata={"static": True})

    @property
    def dtype(self) -> str:
        return "fp8" if self.data.dtype == FP8 else self.data.dtype.name

    def paging(self, spec: CacheSpec) -> Paging:
        return Paging(spec, self.page_size, self.data.dtype)


def _paging(spec: CacheSpec, size: int, dtype: str) -> Paging:
    return Paging(spec, size, FP8 if dtype == "fp8" else jnp.dtype(dtype))


def _why_no_grouped_matmul(weight: Any) -> str | None:
    if not isinstance(weight, qwix.QArray):
        return "it takes no float16" if weight.dtype == jnp.float16 else None
    if weight.zero_point is not None:
        return "it takes no zero points"
    if jnp.issubdtype(weight.qvalue.dtype, jnp.unsignedinteger):
        return "it takes no unsigned codes"
    return _why_no_groups(weight)


def _suits_xla(weight: qwix.QArray) -> bool:
    """The matrix unit reads int8 as it is, and one scale for each output applies to the result."""
    return weight.qvalue.dtype == INT8 and weight.scale.shape[1] == 1 and weight.zero_point is None


def _why_no_groups(weight: qwix.QArray) -> str | None:
    if weight.scale.shape[1] > 1 and weight.scale_tile_shape[1] % _SMALLEST_GROUP:
        return f"groups of {weight.scale_tile_shape[1]} inputs are no multiple of {_SMALLEST_GROUP}"
    return None
