"""The native CPU backend."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp

from quantization.tensor import Activations, QuantizedTensor, Weight
from tpu_models.cache import CacheSpec, Chunked, Full, Indexed, Latent, Sliding, StateSpec
from tpu_models.kernels.base import Backend, Kernel, Packed, Pages, Ragged, Resumed, States, Tuned, notice
from tpu_models.kernels.cpu import fusion, library, packing
from tpu_models.kernels.cpu.arena import Arena
from tpu_models.kernels.cpu.calls import TYPES, Call, float_bits
from tpu_models.kernels.policy import Policy
from tpu_models.kernels.recurrent.delta import GatedDelta
from tpu_models.kernels.recurrent.scans import abstract_states, ragged_scan
from tpu_models.kernels.xla import NO_SPARSE_KERNEL, XlaBackend
from weight_mapping.arrays import round_up
from weight_mapping.errors import ConfigError

T = TypeVar("T")
_UNIT = 16
_PAGE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "fp8": 1}
_REACHES = (Full, Sliding, Chunked)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Pool:
    data: jax.Array | jax.ShapeDtypeStruct
    """Bytes `[pages, heads, units, bytes]`, as `Pool` in native/kernels.h describes."""
    page_size: int = dataclasses.field(metadata={"static": True})
    dtype: str = dataclasses.field(metadata={"static": True})


class CpuBackend(Backend):
    """C++ kernels for `isa`: by default `$TPU_MODELS_CPU_ISA`, or the fastest that this CPU has.

    Integer weights meet float inputs as 16-bit fixed point, or with `exact` as the sum of two such numbers.
    """

    name = "cpu"
    packs = True
    activation_dtype = "float32"

    def __init__(self, isa: str | None = None, *, exact: bool = False) -> None:
        self.isa = library.choose(isa)
        self._exact = exact
        self._arena = Arena()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CpuBackend) and (other.isa, other.failed) == (self.isa, self.failed)

    def __hash__(self) -> int:
        return hash(self.isa)

    def __repr__(self) -> str:
        return f"CpuBackend({self.isa!r})"

    def adjusted(self, *, failed: frozenset[str] = frozenset(), tuned: Tuned = ()) -> Self:
        """It has no tiles to tune."""
        other = type(self)(self.isa, exact=self._exact)
        other.failed = failed
        return other

    @property
    def policy(self) -> Policy:
        """With many rows the kernels need every core, and lose more to the host's work than overlap saves.
        A draft only guesses, and its time is that of reading its weights."""
        return dataclasses.replace(
            super().policy, skips_padding=True, max_overlapped_tokens=8, draft_quantization="int8"
        )

    def pack(self, weight: Weight, activations: Activations | None) -> Packed | None:
        if Kernel.multiplying(weight) in self.failed:
            return None
        packed = packing.pack(weight, activations, self.isa, self._arena)
        if packed is None:
            kind = weight.abstract.qvalue.dtype if isinstance(weight, QuantizedTensor) else weight.dtype
            notice(
                f"The native CPU kernels cannot run some {kind} weights, which take the much slower XLA path."
            )
        return packed and dataclasses.replace(packed, exact=self._exact)

    def fuse(self, layer: Callable[[jax.Array], T], x: jax.Array) -> T:
        return fusion.fuse(layer, x)

    def pages(self, spec: CacheSpec, count: int, size: int, dtype: str) -> Pages:
        if Kernel.attending(spec) in self.failed or isinstance(spec.stores, Indexed):
            return XlaBackend().pages(spec, count, size, dtype)
        if dtype not in _PAGE_BYTES:
            raise ConfigError(f"Pages cannot be {dtype!r}. Use one of {', '.join(_PAGE_BYTES)}.")
        stores = spec.stores
        width = _PAGE_BYTES[dtype]
        numbers = stores.dim + (0 if isinstance(stores, Latent) else round_up(stores.dim, _UNIT))
        unit_bytes = round_up(_UNIT * (numbers * width + (8 if width == 1 else 0)), 64)
        shape = (count, stores.heads, round_up(size, _UNIT) // _UNIT, unit_bytes)
        return Pool(jax.ShapeDtypeStruct(shape, jnp.uint8), size, dtype)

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
        how: dict[str, Any] = {"spec": spec, "scale": scale, "sinks_N": sinks_N}
        return self.attend_both_ways(q_TNH, k_TKH, v_TKH, pages, batch, ahead_T=None, **how)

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
        if not isinstance(pages, Pool):
            how: dict[str, Any] = {"spec": spec, "scale": scale, "sinks_N": sinks_N, "ahead_T": ahead_T}
            return XlaBackend().attend_both_ways(q_TNH, k_TKH, v_TKH, pages, batch, **how)
        latent = isinstance(spec.stores, Latent)
        if latent != (v_TKH is None):
            raise ConfigError("A latent cache takes no values, and every other cache needs them.")
        reach = _REACHES.index(type(spec.reach)), getattr(spec.reach, "size", 1)
        floats = float_bits(scale), float_bits(spec.softcap or 0)
        settings = (TYPES.index(pages.dtype), pages.page_size, latent, *reach, ahead_T is not None, *floats)
        results = (
            jax.ShapeDtypeStruct((*q_TNH.shape[:2], spec.stores.value_dim), jnp.float32),
            jax.ShapeDtypeStruct(pages.data.shape, jnp.uint8),
        )
        q, k, *rest = (x.astype(jnp.float32) for x in (q_TNH, k_TKH, v_TKH, sinks_N) if x is not None)
        rest = rest if ahead_T is None else [ahead_T, *rest]
        call = Call(self.isa, "attend", settings, results, in_place=((0, 1),))
        out, data = call(pages.data, q, k, *batch, *rest)
        return out.astype(q_TNH.dtype), dataclasses.replace(pages, data=data)

    def pick(self, *arrays: Any, **how: Any) -> tuple[jax.Array, Pages]:
        return XlaBackend().pick(*arrays, **how)

    def attend_picked(self, *arrays: Any, **how: Any) -> tuple[jax.Array, Pages]:
        notice(NO_SPARSE_KERNEL)
        return XlaBackend().attend_picked(*arrays, **how)

    def why_no_recurrence(self, spec: StateSpec) -> str | None:
        return None if type(spec) is GatedDelta else super().why_no_recurrence(spec)

    def states(self, spec: StateSpec, count: int) -> States:
        return abstract_states(spec, count)

    def recur(
        self, inputs: Any, weights: Any, states: States, batch: Resumed, *, spec: StateSpec
    ) -> tuple[jax.Array, States]:
        if reason := self.why_no_recurrence(spec):
            notice(f"The recurrent layers run on plain XLA, which is slower than a kernel: {reason}.")
        if reason or Kernel.RECURRENCE in self.failed:
            return ragged_scan(inputs, weights, states, batch, spec=spec)
        assert isinstance(spec, GatedDelta)
        decays, shares = spec.gates(weights, inputs)
        arrays = (inputs.channels, weights.taps, jnp.exp(decays), shares)
        results = (
            jax.ShapeDtypeStruct((len(shares), spec.heads, spec.width), jnp.float32),
            *abstract_states(spec, len(states[0])),
        )
        call = Call(self.isa, "delta", (), results, in_place=((0, 1), (1, 2)))
        out, *updated = call(*states, *(x.astype(jnp.float32) for x in arrays), *batch)
        return out, tuple(updated)
