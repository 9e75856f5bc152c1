"""Our calls of the TPU's attention kernels, against plain NumPy and the dense pass."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_models as tm
from tests.kernels.test_xla import HEADS, plain_attention
from tests.kernels.tpu_backends import backend_for, both_ways
from tpu_models.cache import KV, CacheSpec, Chunked, Full, Latent, Sliding
from tpu_models.kernels.base import Ragged, notice
from tpu_models.kernels.tpu.backend import TpuBackend
from tpu_models.kernels.tpu.chunks import by_chunk
from tpu_models.kernels.tpu.flash import flash_attention
from tpu_models.kernels.xla import XlaBackend
from tpu_models.layers.passes import DensePass

SPECS = [
    CacheSpec(KV(2, 64), Sliding(70)),
    CacheSpec(KV(1, 128), Chunked(128)),
    CacheSpec(Latent(192, 128), Full()),
]


def check_steps(backend, spec, dtype, pages_dtype, atol):
    rng, stores, latent, rows = np.random.default_rng(0), spec.stores, isinstance(spec.stores, Latent), 384
    sequences = [
        [
            (rng.normal(size=(384, n, stores.dim)) / 2).astype(jnp.dtype(dtype)).astype("f")
            for n in (HEADS, stores.heads, stores.heads)
        ]
        for _ in range(3)
    ]
    sinks = np.full(HEADS, -np.inf) if latent else rng.normal(size=HEADS).astype("f")
    expected = [
        plain_attention(q, k, k[..., : stores.value_dim] if latent else v, spec.reach, sinks)
        for q, k, v in sequences
    ]
    table = np.pad(1 + rng.permutation(9).reshape(3, 3), ((0, 1), (0, 0)))
    pages = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), backend.pages(spec, 10, 128, pages_dtype))
    done = np.zeros(3, int)
    attend = jax.jit(
        partial(backend.attend, spec=spec, scale=0.3, sinks_N=None if latent else jnp.asarray(sinks))
    )
    for counts in ([1, 270, 100], [126, 1, 150], [1, 1, 30], [1, 1, 1]):
        spans = [slice(start, start + count) for start, count in zip(done, counts, strict=True)]
        done += counts

        def joined(wholes, spans=spans):
            x = np.concatenate([whole[span] for whole, span in zip(wholes, spans, strict=True)])
            return np.pad(x, ((0, rows - len(x)), (0, 0), (0, 0)))

        q, k, v = (jnp.asarray(joined(wholes), dtype) for wholes in zip(*sequences, strict=True))
        batch = Ragged(np.cumsum([0, *counts, 0]), np.append(done, 0), table)
        result, pages = attend(q, k, None if latent else v, pages, batch)
        np.testing.assert_allclose(np.asarray(result, "f"), joined(expected), atol=atol)


@both_ways
@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_paged_attention(real, spec):
    dtype, atol = ("bfloat16", 0.03) if real else ("float32", 2e-5)
    check_steps(backend_for(real), spec, dtype, dtype, atol)


@pytest.mark.parametrize(
    ("spec", "pages", "atol"), [(SPECS[0], "int8", 0.05), (SPECS[2], "float32", 2e-5)], ids=str
)
def test_the_xla_path_in_its_layout_for_a_tpu(spec, pages, atol):
    check_steps(XlaBackend("tpu"), spec, "float32", pages, atol)


@pytest.mark.tpu
@pytest.mark.parametrize("spec", SPECS[:2], ids=str)
def test_paged_attention_on_fp8_pages(spec):
    """tokamax's reference has no scales per token, so this runs on a TPU alone."""
    check_steps(backend_for(real=True), spec, "bfloat16", "fp8", atol=0.15)


@pytest.mark.parametrize("seed", range(8))
def test_every_row_keeps_its_slot_and_sees_its_own_chunk(seed):
    rng, chunk, size = np.random.default_rng(seed), 8, 4
    counts = np.append(rng.choice([1, 1, 2, 8, 19], 4), 0)
    lengths, starts = (counts + rng.integers(0, 20, 5)) * (counts > 0), np.cumsum([0, *counts])
    table = 1 + rng.permutation(50).reshape(5, 10)

    def seen(batch, reach):
        """For each row, the slots that it attends to."""
        return [
            [(pages[p // size], p % size) for p in range(reach.first(position), position + 1)]
            for count, length, pages in zip(np.diff(batch.starts), batch.lengths, batch.table, strict=True)
            for position in range(length - count, length)
        ]

    batch = Ragged(starts, lengths, table)
    found = jax.device_get(jax.jit(by_chunk, static_argnums=(1, 2, 3))(batch, 80, chunk, size))
    assert seen(found, Full()) == seen(batch, Chunked(chunk))
    assert np.all(np.diff((np.diff(found.starts) > 0).astype(int)) <= 0), "unused sequences come last"


def test_a_page_size_that_does_not_divide_the_chunk_is_refused():
    with pytest.raises(tm.Error, match="divides the model's attention chunks of 10"):
        by_chunk(Ragged(np.array([0, 1]), np.array([1]), np.zeros((1, 9), int)), 4, 10, 4)


@pytest.mark.parametrize(
    ("stores", "size", "dtype", "generation", "reason"),
    [
        (KV(1, 128), 256, "int8", 6, "no pages of int8"),
        (Latent(576, 512), 256, "fp8", 7, "no latent pages of fp8"),
        (Latent(576, 512), 256, "bfloat16", 5, "v6e or later"),
        (Latent(576, 512), 16, "bfloat16", 6, "power of two from 128"),
    ],
)
def test_what_no_kernel_takes_goes_to_xla_with_a_notice(stores, size, dtype, generation, reason, caplog):
    notice.cache_clear()
    pool = TpuBackend(generation=generation).pages(CacheSpec(stores, Full()), 3, size, dtype)
    assert pool[0].data.shape == (3, size, 128 if isinstance(stores, KV) else 640) and reason in caplog.text


@pytest.mark.parametrize(
    "real", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.tpu)]
)
@pytest.mark.parametrize("reach", [Sliding(50), Chunked(60)], ids=str)
def test_flash_attention_and_its_gradients_equal_the_dense_reference(reach, real):
    rng, length, index = np.random.default_rng(0), 200, np.arange(200)
    q, k, v, dy = (
        rng.normal(size=(2, length, n, size)).astype("f") for n, size in ((4, 64), (2, 64), (2, 32), (4, 32))
    )
    live = np.stack([index < 190, index >= 7])
    pass_ = DensePass.of((2, length), live, segment_ids=np.stack([index >= 83, index >= 7]))
    dy, sinks = dy * live[..., None, None], rng.normal(size=4).astype("f")

    def flash(q, k, v, sinks):
        q, k, v = (x.astype(jnp.bfloat16 if real else jnp.float32) for x in (q, k, v))
        how = {"reach": reach, "scale": 0.1, "sinks_N": sinks, "interpret": not real}
        return flash_attention(q, k, v, pass_.offsets, pass_.live, **how).astype(jnp.float32)

    def dense(q, k, v, sinks):
        return pass_.attend(q, k, v, spec=CacheSpec(KV(2, 64), reach), scale=0.1, sinks_N=sinks)

    def run(attend):
        y, backward = jax.vjp(attend, q, k, v, sinks)
        return y * live[..., None, None], *backward(dy)

    for got, want in zip(*(jax.jit(partial(run, attend))() for attend in (flash, dense)), strict=True):
        np.testing.assert_allclose(got, want, atol=(0.03 if real else 1e-5) * np.abs(want).max())
