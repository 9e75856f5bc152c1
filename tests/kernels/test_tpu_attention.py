"""Our calls of the TPU's attention kernels, against plain NumPy and the dense pass."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.test_xla import HEADS, plain_attention
from tests.kernels.tpu_backends import backend_for, both_ways
from tpu_models.cache import KV, CacheSpec, Chunked, Full, Latent, Sliding
from tpu_models.kernels.base import Ragged, UpWeights, notice
from tpu_models.kernels.tpu import limits
from tpu_models.kernels.tpu.backend import TpuBackend
from tpu_models.kernels.tpu.chips import CHIPS
from tpu_models.kernels.tpu.chunks import by_chunk
from tpu_models.kernels.tpu.flash import flash_attention
from tpu_models.kernels.xla import XlaBackend
from tpu_models.layers.passes import DensePass

SPECS = [
    CacheSpec(KV(2, 64), Sliding(70), softcap=2.0),
    CacheSpec(KV(1, 128), Chunked(128)),
    CacheSpec(Latent(192, 128), Full()),
]


def joined(wholes, spans, rows):
    x = np.concatenate([whole[span] for whole, span in zip(wholes, spans, strict=True)])
    return np.pad(x, ((0, rows - len(x)), (0, 0), (0, 0)))


def check_steps(backend, spec, dtype, pages_dtype, atol):
    rng = np.random.default_rng(0)
    stores = spec.stores
    latent = isinstance(spec.stores, Latent)
    rows = 384
    sequences = [
        [
            (rng.normal(size=(384, n, stores.dim)) / 2).astype(jnp.dtype(dtype)).astype("f")
            for n in (HEADS, stores.heads, stores.heads)
        ]
        for _ in range(3)
    ]
    sinks = np.full(HEADS, -np.inf) if latent else rng.normal(size=HEADS).astype("f")
    expected = [
        plain_attention(q, k, k[..., : stores.value_dim] if latent else v, spec.reach, sinks, spec.softcap)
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
        q, k, v = (jnp.asarray(joined(wholes, spans, rows), dtype) for wholes in zip(*sequences, strict=True))
        batch = Ragged(np.cumsum([0, *counts, 0]), np.append(done, 0), table)
        result, pages = attend(q, k, None if latent else v, pages, batch)
        np.testing.assert_allclose(np.asarray(result, "f"), joined(expected, spans, rows), atol=atol)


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


@both_ways
@pytest.mark.parametrize("spec", [*SPECS[:2], CacheSpec(KV(2, 80), Full())], ids=str)
def test_paged_attention_on_fp8_pages(real, spec):
    check_steps(backend_for(real), spec, "bfloat16", "fp8", atol=0.15)


@pytest.mark.parametrize("seed", range(8))
def test_every_row_keeps_its_slot_and_sees_its_own_chunk(seed):
    rng = np.random.default_rng(seed)
    chunk = 8
    size = 4
    counts = np.append(rng.choice([1, 1, 2, 8, 19], 4), 0)
    lengths = (counts + rng.integers(0, 20, 5)) * (counts > 0)
    starts = np.cumsum([0, *counts])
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


@pytest.mark.parametrize(
    ("spec", "size", "dtype", "chip", "reason"),
    [
        (CacheSpec(KV(1, 128), Full()), 256, "int8", "v6e", "no pages of int8"),
        (CacheSpec(KV(1, 128), Full()), 8, "bfloat16", "v6e", "power of two from 16"),
        (CacheSpec(KV(1, 128), Chunked(10)), 16, "bfloat16", "v6e", "attention chunks of 10"),
        (CacheSpec(KV(64, 256), Full()), 512, "float32", "v5p", "too large for the chip's vector memory"),
        (CacheSpec(Latent(576, 512), Full()), 256, "fp8", "tpu7x", "no latent pages of fp8"),
        (CacheSpec(Latent(576, 512), Full()), 256, "bfloat16", "v5p", "v6e or later"),
        (CacheSpec(Latent(576, 512), Full()), 16, "bfloat16", "v6e", "power of two from 128"),
    ],
)
def test_what_no_kernel_takes_goes_to_xla_with_a_notice(spec, size, dtype, chip, reason, caplog):
    notice.cache_clear()
    pool = TpuBackend(chip=CHIPS[chip]).pages(spec, 3, size, dtype)
    assert pool == XlaBackend("tpu").pages(spec, 3, size, dtype) and reason in caplog.text


@pytest.mark.parametrize("dim", [64, 80, 96, 128, 256])
def test_a_page_holds_no_padding(dim):
    (pool,) = jax.tree.leaves(TpuBackend().pages(CacheSpec(KV(3, dim), Full()), 1, 256, "bfloat16"))
    assert pool.size == 256 * 2 * 3 * dim and pool.shape[-1] % 128 == 0


@both_ways
def test_a_latent_page_table_too_large_for_scalar_memory_goes_in_parts(real, monkeypatch):
    monkeypatch.setattr(limits, "LATENT_TABLE", 15)  # Two of the four sequences at a time.
    dtype, atol = ("bfloat16", 0.03) if real else ("float32", 2e-5)
    check_steps(backend_for(real), SPECS[2], dtype, dtype, atol)


@both_ways
@pytest.mark.parametrize(
    "steps",
    [
        [[300, 1, 5, 0], [1, 256, 255, 1], [2, 1, 1, 1]],
        [[3, 130, 0, 0], [257, 1, 300, 2]],
        [[640, 0, 0, 0], [1, 0, 0, 0]],
    ],
)
def test_expanded_latents_equal_plain_attention(real, steps):
    """Long runs beside short ones, after a cached prefix, and before steps that read what they wrote."""
    rng = np.random.default_rng(0)
    spec = CacheSpec(Latent(144, 128), Full())
    backend = backend_for(real)
    dtype, atol = ("bfloat16", 0.03) if real else ("float32", 2e-5)
    keys, values = (rng.normal(size=(HEADS, *sides)) / 16 for sides in ((32, 128), (128, 64)))
    queries = rng.normal(size=(4, 641, HEADS, 48))
    latents = rng.normal(size=(4, 641, 1, 144))
    expected = []
    for q, latent, length in zip(queries, latents[:, :, 0], np.sum(steps, axis=0), strict=True):
        k = np.concatenate(
            [np.einsum("tl,nhl->tnh", latent[:, :128], keys), latent[:, None, 128:].repeat(HEADS, 1)], -1
        )
        v = np.einsum("tl,nlv->tnv", latent[:, :128], values)
        expected.append(plain_attention(q[:length], k[:length], v[:length], Full(), np.full(HEADS, -np.inf)))
    up = UpWeights(jnp.asarray(keys, dtype), jnp.asarray(values, dtype))
    table = 1 + rng.permutation(24)
    pages = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), backend.pages(spec, 25, 128, dtype))
    attend = jax.jit(partial(backend.attend_expanded, spec=spec, scale=0.3))
    done = np.zeros(4, int)
    for counts in steps:
        spans = [slice(start, start + count) for start, count in zip(done, counts, strict=True)]
        done += counts
        q, k, wanted = (joined(wholes, spans, 640) for wholes in (queries, latents, expected))
        batch = Ragged(np.cumsum([0, *counts]), done * np.sign(counts), table.reshape(4, 6))
        assert backend.expands(jnp.asarray(q, dtype), up, pages, batch, spec)
        result, pages = attend(jnp.asarray(q, dtype), jnp.asarray(k, dtype), up, pages, batch)
        np.testing.assert_allclose(np.asarray(result, "f"), wanted, atol=atol)


@pytest.mark.parametrize(
    "real", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.tpu)]
)
@pytest.mark.parametrize("reach", [Sliding(50), Chunked(60)], ids=str)
def test_flash_attention_and_its_gradients_equal_the_dense_reference(reach, real):
    rng = np.random.default_rng(0)
    length = 200
    index = np.arange(200)
    q, k, v, dy = (
        rng.normal(size=(2, length, n, size)).astype("f") for n, size in ((4, 64), (2, 64), (2, 32), (4, 32))
    )
    live = np.stack([index < 190, index >= 7])
    pass_ = DensePass.of((2, length), live, segment_ids=np.stack([index >= 83, index >= 7]))
    dy = dy * live[..., None, None]
    sinks = rng.normal(size=4).astype("f")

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
