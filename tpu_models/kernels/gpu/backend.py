"""The GPU backend: XLA's pages, with Pallas kernels that read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from quantization.tensor import FP8, Activations, QuantizedTensor, Weight
from tpu_models.cache import CacheSpec
from tpu_models.kernels.base import (
    AttentionShape,
    ExpertShape,
    Kernel,
    Packed,
    Ragged,
    TileSizes,
    choose_tiles,
    notice,
)
from tpu_models.kernels.gpu.attention import fits, paged_attention, tile_choices
from tpu_models.kernels.gpu.blocks import addressable
from tpu_models.kernels.gpu.matrix import CODES, read_matrix
from tpu_models.kernels.gpu.packed import GpuPacked
from tpu_models.kernels.xla import Store, XlaBackend, write

_NEEDS = {"bfloat16": 8.0, FP8.name: 8.9}
"""The compute capability from which Triton has each type. Nothing runs below the first."""


@dataclass(frozen=True)
class GpuBackend(XlaBackend):
    platform: str = "gpu"
    interpret: bool = False
    """Runs the kernels in Pallas's interpreter, on any device."""
    name = "gpu"
    packs = True

    def pack(self, weight: Weight, activations: Activations | None) -> Packed | None:
        if Kernel.multiplying(weight) in self.failed:
            return None
        data = weight.abstract.qvalue if isinstance(weight, QuantizedTensor) else weight
        if reason := self._obstacle(data) or _odd_codes(weight):
            notice(
                f"Some weights are multiplied by plain XLA, which is slower than the GPU kernels: {reason}."
            )
            return None
        return GpuPacked(read_matrix(weight), activations, self.interpret)

    def why_no_attention(self, spec: CacheSpec, size: int, dtype: str) -> str | None:
        too_wide = None if fits(spec.stores) else f"keys of {spec.stores.dim} numbers are too long"
        return self._obstacle(self.pages(spec, 1, size, dtype)[0].data) or too_wide

    def tile_choices(self, shape: AttentionShape | ExpertShape) -> Sequence[TileSizes]:
        return tile_choices(shape) if isinstance(shape, AttentionShape) else ()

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
        size = pages[0].data.shape[1]
        dtype = "fp8" if pages[0].numbers == FP8.name else pages[0].numbers
        if reason := self._obstacle(pages[0].data) or self.why_no_attention(spec, size, dtype):
            notice(f"Attention runs on plain XLA, which is slower than the GPU kernel: {reason}.")
        if reason or Kernel.attending(spec) in self.failed:
            return super().attend(q_TNH, k_TKH, v_TKH, pages, batch, spec=spec, scale=scale, sinks_N=sinks_N)
        batch = Ragged(*map(jnp.asarray, batch))
        pages = write(k_TKH, v_TKH, pages, batch)
        shape = AttentionShape(spec, q_TNH.shape[1], size, dtype, decode=len(q_TNH) <= len(batch.lengths))
        tiles = choose_tiles(shape, tile_choices(shape), self.tuned)
        settings: dict[str, Any] = {"spec": spec, "scale": scale, "tiles": tiles, "interpret": self.interpret}
        return paged_attention(q_TNH, pages, batch, sinks_N=sinks_N, **settings), pages

    def attend_both_ways(self, *arguments: Any, **how: Any) -> tuple[jax.Array, tuple[Store, ...]]:
        notice("A step with an image that sees both ways attends on plain XLA, which is slower.")
        return super().attend_both_ways(*arguments, **how)

    def _obstacle(self, array: Any) -> str | None:
        needed = _NEEDS.get(array.dtype.name, min(_NEEDS.values()))
        if not self.interpret and _capability() < needed:
            return f"{array.dtype.name} needs an NVIDIA card of compute capability {needed} or later"
        return None if addressable(array) else "Pallas cannot address 8-bit arrays of 2 to 4 GiB"


def _odd_codes(weight: Weight) -> str | None:
    if not isinstance(weight, QuantizedTensor):
        return None
    like = weight.abstract
    codes = like.qvalue.dtype
    outer, _, *inner = like.scale_tile_shape
    if codes not in CODES:
        return f"their codes are {codes.name}"
    if jax.dtypes.itemsize_bits(codes) == 4 and weight.shape[1] % 2:
        return "their 4-bit codes do not fill whole bytes"
    return None if {outer, *inner} == {1} else "several of their outputs share a scale"


def _capability() -> float:
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version.lower() else 0
