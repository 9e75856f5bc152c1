"""The XLA kernels against plain NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpu_models.cache import KV, CacheSpec, Chunked, Full, Latent, Sliding
from tpu_models.kernels.base import Ragged
from tpu_models.kernels.grouped import tiled_grouped_matmul
from tpu_models.kernels.xla import XlaBackend

HEADS, SIZE, ROWS = 4, 8, 700


def plain_attention(q, k, v, reach, sinks, cap=None):
    position = np.arange(len(q))
    seen = position <= position[:, None]
    if isinstance(reach, Sliding):
        seen &= position > position[:, None] - reach.size
    if isinstance(reach, Chunked):
        seen &= position // reach.size == position[:, None] // reach.size
    k, v = (np.repeat(x, HEADS // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("tnh,cnh->ntc", q, k) * 0.3
    odds = np.exp(cap * np.tanh(scores / cap) if cap else scores) * seen
    return np.einsum("ntc,cnh->tnh", odds / (odds.sum(-1, keepdims=True) + np.exp(sinks)[:, None, None]), v)


@pytest.mark.parametrize(
    "spec",
    [CacheSpec(KV(2, 6), Sliding(270)), CacheSpec(KV(4, 6), Chunked(300)), CacheSpec(Latent(10, 6), Full())],
    ids=str,
)
def test_paged_attention_over_many_blocks_in_a_pool_of_garbage(spec):
    rng, backend, stores = np.random.default_rng(0), XlaBackend(), spec.stores
    sequences = [
        [rng.normal(size=(620, n, stores.dim)) for n in (HEADS, stores.heads, stores.heads)] for _ in range(3)
    ]
    sinks = rng.normal(size=HEADS)
    expected = [
        plain_attention(q, k, v if isinstance(stores, KV) else k[..., :6], spec.reach, sinks)
        for q, k, v in sequences
    ]
    table = np.pad(1 + rng.permutation(240).reshape(3, 80), ((0, 1), (0, 0)))
    pages = jax.tree.map(lambda x: jnp.full(x.shape, jnp.nan), backend.pages(spec, 241, SIZE, "float32"))
    attend = jax.jit(partial(backend.attend, spec=spec, scale=0.3, sinks_N=jnp.asarray(sinks)))
    done = np.zeros(3, int)
    for counts in ([1, 400, 200], [299, 1, 390], [1, 150, 1], [1, 1, 1]):
        spans = [slice(start, start + count) for start, count in zip(done, counts, strict=True)]
        done += counts
        q, k, v = (
            np.concatenate([sequence[i][span] for sequence, span in zip(sequences, spans, strict=True)])
            for i in range(3)
        )
        q, k, v = (np.pad(x, ((0, ROWS - len(x)), (0, 0), (0, 0))).astype("f") for x in (q, k, v))
        batch = Ragged(np.cumsum([0, *counts, 0]), np.append(done, 0), table)
        result, pages = attend(q, k, v if isinstance(stores, KV) else None, pages, batch)
        wanted = np.concatenate([whole[span] for whole, span in zip(expected, spans, strict=True)])
        np.testing.assert_allclose(result[: sum(counts)], wanted, atol=2e-5)
        assert not np.any(result[sum(counts) :])


def test_the_grouped_matmul_and_its_gradients():
    rng, sizes = np.random.default_rng(0), np.array([70, 0, 1, 3, 0, 0, 9, 2])
    x, weight, dy = (rng.normal(size=shape).astype("f") for shape in ((90, 5), (8, 5, 7), (90, 7)))
    owns = np.pad(np.repeat(np.eye(8), sizes, axis=0), ((0, 5), (0, 0)))
    y, backward = jax.vjp(lambda x, weight: tiled_grouped_matmul(x, weight, sizes), x, weight)
    dx, dweight = backward(dy)
    np.testing.assert_allclose(y, np.einsum("re,ri,eio->ro", owns, x, weight), atol=1e-5)
    np.testing.assert_allclose(dx, np.einsum("re,ro,eio->ri", owns, dy, weight), atol=1e-5)
    np.testing.assert_allclose(dweight, np.einsum("re,ri,ro->eio", owns, x, dy), atol=1e-5)
