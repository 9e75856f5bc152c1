"""Soft caps and images that see both ways, on every backend that runs here, against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.tpu_backends import backend_for, both_ways
from tpu_models.cache import KV, CacheSpec, Full, Sliding
from tpu_models.kernels import cpu
from tpu_models.kernels.base import Ragged
from tpu_models.kernels.gpu.backend import GpuBackend
from tpu_models.kernels.tpu.flash import flash_attention
from tpu_models.kernels.xla import XlaBackend
from tpu_models.layers.passes import DensePass

LENGTH, CAP = 300, 1.5
Q, K, V = (np.random.default_rng(n).normal(size=(LENGTH, n, 16)).astype("f") for n in (4, 2, 1))
V = np.concatenate([V, -V], axis=1)
IMAGES = np.zeros(LENGTH, int)
IMAGES[5:9], IMAGES[100:270] = 1, 2  # The second crosses the kernels' tiles.


def expected(window, two_way):
    at = np.arange(LENGTH)
    seen = (at <= at[:, None]) | (two_way & (IMAGES[:, None] == IMAGES) & (IMAGES > 0))
    scores = np.einsum("tnh,snh->nts", Q, K.repeat(2, axis=1)) * 0.5
    odds = np.exp(CAP * np.tanh(scores / CAP)) * seen * (at > at[:, None] - window)
    return np.einsum("nts,snh->tnh", odds / odds.sum(-1, keepdims=True), V.repeat(2, axis=1))


def paged(backend, spec, ahead=None, size=16, dtype="float32"):
    pages = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), backend.pages(spec, 20, size, dtype))
    parts = []
    for span in (slice(0, 20), slice(20, LENGTH)):
        attend = backend.attend if ahead is None else partial(backend.attend_both_ways, ahead_T=ahead[span])
        batch = Ragged(*map(np.int32, ([0, span.stop - span.start], [span.stop], [range(1, 20)])))
        step = jax.jit(partial(attend, spec=spec, scale=0.5, sinks_N=None))
        result, pages = step(Q[span], K[span], V[span], pages, batch)
        parts.append(result)
    return np.concatenate(parts)


@pytest.mark.parametrize("name", ["xla", "cpu", "gpu"])
def test_images_see_both_ways_within_a_window(name):
    if name == "cpu" and not cpu.available():
        pytest.skip(cpu.why_unavailable())
    kinds = {"xla": XlaBackend, "cpu": cpu.CpuBackend, "gpu": GpuBackend}
    spec = CacheSpec(KV(2, 16), Sliding(40), softcap=CAP, two_way=True)
    pass_ = DensePass.of((1, LENGTH))
    pass_.join(jnp.asarray(IMAGES > 0)[None])
    np.testing.assert_allclose(paged(kinds[name](), spec, pass_.ahead[0]), expected(40, True), atol=1e-5)
    if name == "xla":
        dense = pass_.attend(Q[None], K[None], V[None], spec=spec, scale=0.5)
        np.testing.assert_allclose(dense[0], expected(40, True), atol=1e-5)


@both_ways
@pytest.mark.parametrize(
    ("size", "dtype", "atol"),
    [
        (16, "float32", 1e-5),
        (128, "float32", 1e-5),
        (16, "bfloat16", 0.03),
        (128, "bfloat16", 0.03),
        (128, "fp8", 0.2),
    ],
)
def test_images_on_each_layout_of_a_tpus_pages(real, size, dtype, atol):
    pass_ = DensePass.of((1, LENGTH))
    pass_.join(jnp.asarray(IMAGES > 0)[None])
    spec = CacheSpec(KV(2, 16), Sliding(40), softcap=CAP, two_way=True)
    found = paged(backend_for(real), spec, pass_.ahead[0], size, dtype)
    np.testing.assert_allclose(found, expected(40, True), atol=0.03 + atol if real else atol)


@pytest.mark.slow
def test_the_gpu_and_flash_kernels_cap_their_scores():
    wanted = expected(LENGTH, False)
    spec = CacheSpec(KV(2, 16), Full(), softcap=CAP)
    np.testing.assert_allclose(paged(GpuBackend(interpret=True), spec), wanted, atol=1e-5)
    how = {"reach": Full(), "scale": 0.5, "sinks_N": None, "softcap": CAP, "interpret": True}
    flash = flash_attention(Q[None], K[None], V[None], np.arange(LENGTH)[None], None, **how)
    np.testing.assert_allclose(flash[0], wanted, atol=1e-5)
