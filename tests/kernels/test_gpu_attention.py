"""The GPU's paged attention against dense float64 NumPy: interpreted anywhere, and compiled on a card."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpu_models.cache import KV, CacheSpec, Chunked, Full, Latent, Sliding
from tpu_models.kernels.base import Ragged
from tpu_models.kernels.gpu import GpuBackend
from tpu_models.kernels.gpu.blocks import addressable

# Each step: its padded tokens and sequences, then how many tokens each sequence adds.
SHORT = [(96, 5, (70, 21, 0, 1)), (8, 8, (1, 3, 1, 1)), (96, 5, (1, 0, 66, 1))]
LONG = [(2048, 5, (1500, 300, 0, 1)), *SHORT[1:], (4, 4, (1, 1, 1, 1)), (256, 256, (150, 1, 1, 2))]

# The spec, query heads, page size, the dtypes of queries and of pages, and whether there are sinks.
SMALL = {
    "odd-sizes": (CacheSpec(KV(3, 6), Full()), 3, 3, "float32", "float32", False),
    "sliding-sinks": (CacheSpec(KV(1, 24), Sliding(21)), 7, 16, "bfloat16", "bfloat16", True),
    "chunked-fp8": (CacheSpec(KV(2, 16), Chunked(25)), 4, 4, "float32", "fp8", True),
    "latent-int8": (CacheSpec(Latent(40, 32), Full()), 5, 40, "float16", "int8", False),
}
REAL = {
    "llama": (CacheSpec(KV(8, 128), Full()), 32, 16, "bfloat16", "bfloat16", False),
    "llama-int8": (CacheSpec(KV(2, 128), Full()), 16, 16, "bfloat16", "int8", False),
    "llama4-fp8": (CacheSpec(KV(2, 128), Chunked(512)), 10, 32, "bfloat16", "fp8", False),
    "qwen2-float16": (CacheSpec(KV(2, 128), Full()), 14, 16, "float16", "float16", False),
    "gpt-oss": (CacheSpec(KV(2, 64), Sliding(128)), 16, 16, "bfloat16", "bfloat16", True),
    "wide-float32": (CacheSpec(KV(1, 256), Full()), 2, 16, "float32", "float32", False),
    "deepseek": (CacheSpec(Latent(576, 512), Full()), 128, 16, "bfloat16", "bfloat16", False),
    "deepseek-fp8": (CacheSpec(Latent(576, 512), Full()), 16, 64, "bfloat16", "fp8", False),
}
# Of the largest result. The softmax's weights and the result are each rounded once to the queries' dtype.
TOLERANCE = {"float32": 1e-5, "float16": 2**-10, "bfloat16": 2**-7}


def dense(q, k, v, positions, reach, scale, sinks):
    q, at = q.astype(np.float64).reshape(len(q), k.shape[1], -1, q.shape[-1]), np.arange(len(k))
    visible = (at <= positions[:, None]) & (at >= reach.first(positions)[:, None])
    weights = np.exp(np.einsum("tkgh,ckh->tkgc", q, k, optimize=True) * scale) * visible[:, None, None]
    total = weights.sum(-1, keepdims=True) + np.exp(sinks).reshape(*q.shape[1:3], 1)
    return np.einsum("tkgc,ckv->tkgv", weights / total, v, optimize=True).reshape(len(q), sinks.size, -1)


def held(store, pages, given):
    """What a pool holds for one sequence, which must be what it was given, up to its rounding."""
    values = np.asarray(store.data)[pages].astype(np.float64)
    values = values if store.scale is None else values * np.asarray(store.scale)[pages][..., None]
    values = values.reshape(-1, *values.shape[2:])[: len(given)]
    slack = 0 if store.scale is None else 1 / 16
    np.testing.assert_allclose(values, given.astype(np.float64), rtol=slack, atol=slack / 2)
    return values


def check(backend, steps, spec, heads, page_size, dtype, page_dtype, has_sinks):
    rng, stores = np.random.default_rng(0), spec.stores
    totals, scale = np.sum([counts for *_, counts in steps], axis=0), 2 / stores.dim**0.5
    q, k, v = (
        rng.standard_normal((len(totals), totals.max(), count, stores.dim), np.float32).astype(
            jnp.dtype(dtype)
        )
        for count in (heads, stores.heads, stores.heads)
    )
    sinks = 3 * rng.standard_normal(heads, np.float32) if has_sinks else np.full(heads, -np.inf)
    pages = 1 + rng.permutation(len(totals) * (totals.max() // page_size + 2)).reshape(len(totals), -1)
    pool = jax.tree.map(
        lambda like: jnp.full(like.shape, 99 if like.dtype == jnp.int8 else np.nan, like.dtype),
        backend.pages(spec, pages.size + 1, page_size, page_dtype),
    )
    attend = functools.partial(backend.attend, spec=spec, scale=scale, sinks_N=sinks if has_sinks else None)
    attend, done = jax.jit(attend, donate_argnums=3), np.zeros_like(totals)

    for tokens, sequences, counts in steps:
        spans = {s: np.arange(done[s], done[s] + count) for s, count in enumerate(counts) if count}
        batch = Ragged(
            *(np.zeros(n, np.int32) for n in (sequences + 1, sequences, (sequences, len(pages[0]))))
        )
        for row, (s, span) in enumerate(spans.items()):
            batch.starts[row + 1 :], batch.lengths[row] = batch.starts[row] + len(span), span[-1] + 1
            seen = slice(spec.reach.first(span[0]) // page_size, span[-1] // page_size + 1)
            batch.table[row, seen] = pages[s, seen]
        step = [np.full((tokens, *x.shape[2:]), np.nan, x.dtype) for x in (q, k, v)]
        for padded, x in zip(step, (q, k, v), strict=True):
            padded[: sum(counts)] = np.concatenate([x[s, span] for s, span in spans.items()])

        out, pool = attend(*step[:2], step[2] if isinstance(stores, KV) else None, pool, batch)
        done += counts
        assert out.dtype == q.dtype
        *results, padding = np.split(np.asarray(out, np.float64), batch.starts[1 : len(spans) + 1])
        assert not padding.any()
        for (s, span), result in zip(spans.items(), results, strict=True):
            keys, *values = (
                held(store, pages[s], x[s, : done[s]]) for store, x in zip(pool, (k, v), strict=False)
            )
            values = values[0] if values else keys[..., : stores.value_dim]
            some = slice(None, None, 1 + len(span) // 100)  # Keeps the reference quick at real sizes.
            expected = dense(q[s, span[some]], keys, values, span[some], spec.reach, scale, sinks)
            assert np.abs(result[some] - expected).max() <= TOLERANCE[dtype] * np.abs(expected).max()


@pytest.mark.parametrize("case", SMALL)
def test_interpreted_steps_equal_dense_attention(case):
    check(GpuBackend(interpret=True), SHORT, *SMALL[case])


@pytest.mark.gpu
@pytest.mark.parametrize("case", SMALL | REAL)
def test_compiled_steps_equal_dense_attention(case, caplog):
    check(GpuBackend(), LONG, *(SMALL | REAL)[case])
    assert "plain XLA" not in caplog.text


def test_keys_that_are_too_long_go_to_xla_with_one_notice(caplog):
    spec = CacheSpec(KV(1, 258), Full())
    with caplog.at_level(logging.WARNING, "tpu_models"):
        check(
            GpuBackend(interpret=True), [(4, 1, (3,)), (1, 1, (1,))], spec, 1, 4, "float32", "float32", False
        )
    assert [record.getMessage().endswith("258 numbers are too long.") for record in caplog.records] == [True]


@pytest.mark.parametrize(
    ("size", "dtype", "expected"),
    [
        (2**31, "int8", True),
        (2**31 + 1, "int8", False),
        (2**32 + 1, "int8", True),
        (2**31 + 1, "float16", True),
    ],
)
def test_offsets_that_would_overflow_are_known(size, dtype, expected):
    assert addressable(jax.ShapeDtypeStruct((size,), dtype)) == expected
