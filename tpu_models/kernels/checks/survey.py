"""Every kernel of this machine, on the formats that published models use."""

from collections.abc import Iterator
from dataclasses import replace

import jax

from quantization.tensor import FP4, FP8, Activations
from tpu_models.cache import KV, CacheSpec, Chunked, Full, Indexed, Latent, Sliding
from tpu_models.kernels import select
from tpu_models.kernels.base import Backend
from tpu_models.kernels.checks.cases import AttentionCase, Case, MatmulCase
from tpu_models.kernels.checks.delta import DeltaCase
from tpu_models.kernels.checks.dense import DenseAttentionCase
from tpu_models.kernels.checks.indexer import IndexerCase
from tpu_models.kernels.cpu import CpuBackend, library
from tpu_models.kernels.recurrent.delta import GatedDelta


def backends() -> dict[str, Backend]:
    """By a name for the report. A CPU has one for each of its instruction sets.

    Raises:
        ConfigError: If the device's native kernels cannot be used.
    """
    platform = jax.local_devices()[0].platform
    if platform == "cpu" and library.available():
        return {f"cpu {isa}": CpuBackend(isa) for isa in reversed(library.supported())}
    return {platform: select.choose_backend(platform, None)}


def cases(backend: Backend) -> list[Case]:
    dtype = backend.activation_dtype or "bfloat16"
    delta = DeltaCase(GatedDelta(heads=2, group=3, key_dim=128, value_dim=128, taps=4), dtype)
    page_size = backend.policy.block_size
    indexer = IndexerCase(Indexed(576, 512, 128, 256), 64, page_size, "fp8", dtype)
    return [*_attention(dtype, page_size), indexer, delta, *_matmuls(dtype), DenseAttentionCase()]


def _attention(dtype: str, page_size: int) -> Iterator[AttentionCase]:
    usual = AttentionCase(CacheSpec(KV(2, 128), Full()), 8, page_size, "bfloat16", dtype)
    yield usual
    yield replace(usual, spec=CacheSpec(KV(1, 64), Sliding(128)), sinks=True)
    yield replace(usual, spec=CacheSpec(KV(1, 256), Chunked(256)), heads=5)
    yield replace(usual, dtype="float32", page_dtype="float32")
    yield from (replace(usual, page_dtype=name) for name in ("float16", "fp8", "int8"))
    latent = replace(usual, spec=CacheSpec(Latent(576, 512), Full()), heads=4)
    yield latent
    yield replace(latent, expanded=(128, 128))


def _matmuls(dtype: str) -> Iterator[MatmulCase]:
    for stacked in (False, True):
        yield MatmulCase(stacked, "float32", "float32")
        yield MatmulCase(stacked, dtype, "bfloat16")
        yield MatmulCase(stacked, dtype, "int8", "float32")
        yield MatmulCase(stacked, dtype, "int8", "bfloat16", 32, activations=Activations("int8", 32))
        yield MatmulCase(stacked, dtype, "int4", "bfloat16", 32)
        yield MatmulCase(stacked, dtype, "int4", "float16", 128, zero_points=True)
        yield MatmulCase(stacked, dtype, FP8.name, "float32", 128)
        yield MatmulCase(stacked, dtype, FP4.name, "bfloat16", 32)
        yield MatmulCase(stacked, dtype, FP4.name, "float32", 16)
