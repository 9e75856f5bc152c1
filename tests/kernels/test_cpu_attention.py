"""Native paged attention, at every instruction set that runs here, against dense float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpu_models.cache import KV, CacheSpec, Chunked, Full, Latent, Sliding
from tpu_models.kernels import cpu
from tpu_models.kernels.base import Ragged
from tpu_models.kernels.cpu import library

pytestmark = [
    pytest.mark.skipif(not cpu.available(), reason=cpu.why_unavailable()),
    pytest.mark.parametrize("isa", library.supported() if cpu.available() else []),
]

LENGTHS = (300, 37, 1, 150)
ROWS = 384
GARBAGE = 0xFF  # A NaN in every float type.


def stored(x, dtype):
    """What comes back from a page of this type."""
    if dtype not in ("int8", "fp8"):
        return x.astype(jnp.dtype(dtype)).astype(np.float64)
    scale = np.abs(x).max(-1, keepdims=True) * np.float32(1 / (127 if dtype == "int8" else 448))
    codes = np.round(x / scale) if dtype == "int8" else (x / scale).astype(jnp.float8_e4m3fn)
    return codes.astype(np.float64) * scale


class World:
    """Some sequences, and a pool full of NaNs that they are fed to."""

    def __init__(self, isa, spec, heads, page_size=16, dtype="float32", sinks=False):
        rng, stores, backend = np.random.default_rng(0), spec.stores, cpu.CpuBackend(isa)
        self.spec, self.page_size, self.dtype, self.scale = spec, page_size, dtype, 2 / stores.dim**0.5
        self.latent = isinstance(stores, Latent)
        self.q, self.k, self.v = (
            [rng.standard_normal((length, count, stores.dim), np.float32) for length in LENGTHS]
            for count in (heads, stores.heads, stores.heads)
        )
        self.sinks = 3 * rng.standard_normal(heads, np.float32) if sinks else None
        width = max(LENGTHS) // page_size + 3
        self.table = 1 + rng.permutation(len(LENGTHS) * width).reshape(-1, width).astype(np.int32)
        shapes = backend.pages(spec, self.table.size + 1, page_size, dtype)
        self.pool = jax.tree.map(lambda leaf: jnp.full(leaf.shape, GARBAGE, leaf.dtype), shapes)
        attend = functools.partial(backend.attend, spec=spec, scale=self.scale, sinks_N=self.sinks)
        self.attend = jax.jit(attend, donate_argnums=3)

    def arguments(self, spans):
        """The step that computes `spans[s]` of each sequence s."""
        starts, lengths = np.zeros(len(LENGTHS) + 2, np.int32), np.zeros(len(LENGTHS) + 1, np.int32)
        table = np.zeros((len(lengths), self.table.shape[1]), np.int32)
        for i, (s, span) in enumerate(spans.items()):
            starts[i + 1 :], lengths[i] = starts[i] + span.stop - span.start, span.stop
            seen = slice(self.spec.reach.first(span.start) // self.page_size, -(-span.stop // self.page_size))
            table[i, seen] = self.table[s, seen]
        q, k, v = (
            np.concatenate([x[s][span] for s, span in spans.items()]) for x in (self.q, self.k, self.v)
        )
        q, k, v = (np.pad(x, ((0, ROWS - len(x)), (0, 0), (0, 0)), constant_values=np.nan) for x in (q, k, v))
        return q, k, None if self.latent else v, self.pool, Ragged(starts, lengths, table)

    def feed(self, seed):
        """Every sequence's output, computed in random steps that mix prefill and decode."""
        rng, done, outputs = np.random.default_rng(seed), [0] * len(LENGTHS), [[] for _ in LENGTHS]
        while waiting := [s for s, length in enumerate(LENGTHS) if done[s] < length]:
            chosen = rng.permutation(waiting)[: rng.integers(1, 5)]
            sizes = rng.choice([1, 1, 2, 7, 90], len(chosen))
            spans = {
                s: slice(done[s], min(LENGTHS[s], done[s] + n)) for s, n in zip(chosen, sizes, strict=True)
            }
            arguments = self.arguments(spans)
            out, self.pool = self.attend(*arguments)
            *parts, padding = np.split(np.asarray(out), arguments[-1].starts[1 : len(spans) + 1])
            assert not padding.any()
            for (s, span), part in zip(spans.items(), parts, strict=True):
                outputs[s].append(part)
                done[s] = span.stop
        return [np.concatenate(parts) for parts in outputs]

    def expected(self, s):
        q, k = self.q[s].astype(np.float64), stored(self.k[s], self.dtype)
        v = k[..., : self.spec.stores.value_dim] if self.latent else stored(self.v[s], self.dtype)
        k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1).swapaxes(0, 1) for x in (k, v))
        at = np.arange(len(q))
        visible = (at <= at[:, None]) & (at >= self.spec.reach.first(at)[:, None])
        scores, cap = q.swapaxes(0, 1) @ k.swapaxes(1, 2) * self.scale, self.spec.softcap
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores) * visible
        sink = 0 if self.sinks is None else np.exp(self.sinks.astype(np.float64))[:, None, None]
        return (weights / (weights.sum(-1, keepdims=True) + sink) @ v).swapaxes(0, 1)


def case(spec, heads, **others):
    return {"spec": spec, "heads": heads, **others}


CASES = {
    "grouped": case(CacheSpec(KV(2, 64), Full()), 6, dtype="bfloat16"),
    "odd": case(CacheSpec(KV(3, 5), Full()), 3, page_size=3),
    "sliding": case(CacheSpec(KV(1, 80), Sliding(21)), 7, sinks=True, dtype="float16"),
    "wide-window": case(CacheSpec(KV(2, 16), Sliding(140)), 4, page_size=40, dtype="int8"),
    "chunked": case(CacheSpec(KV(2, 24), Chunked(50)), 2, page_size=4, dtype="fp8", sinks=True),
    "capped": case(CacheSpec(KV(2, 16), Sliding(140), softcap=3.0), 4, page_size=5, sinks=True),
    "latent": case(CacheSpec(Latent(72, 64), Full()), 52, page_size=32, dtype="bfloat16"),
    "latent-int8": case(CacheSpec(Latent(13, 9), Full()), 5, page_size=1, dtype="int8"),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_ragged_steps_equal_dense_attention(isa, case):
    world = World(isa, **case)
    outputs = world.feed(seed=0)
    for s, output in enumerate(outputs):
        np.testing.assert_allclose(output, world.expected(s), atol=1e-5)

    owned = [world.table[s, : -(-length // world.page_size)] for s, length in enumerate(LENGTHS)]
    assert (np.delete(np.asarray(world.pool.data), np.concatenate(owned), axis=0) == GARBAGE).all()

    for output, otherwise in zip(outputs, World(isa, **case).feed(seed=1), strict=True):
        np.testing.assert_array_equal(output, otherwise)


def test_a_donated_pool_is_updated_in_place(isa):
    world = World(isa, **CASES["grouped"])
    address = world.pool.data.unsafe_buffer_pointer()
    world.feed(seed=0)
    assert world.pool.data.unsafe_buffer_pointer() == address


@pytest.mark.parametrize(
    ("field", "index", "value", "message"),
    [
        ("table", (0, 1), 10_000, "outside the pool"),
        ("table", (0, 0), -1, "outside the pool"),
        ("lengths", 0, 10_000, "longer than its page table"),
        ("lengths", 0, 3, "shorter than its rows"),
        ("starts", -1, ROWS + 1, "within the step's rows"),
        ("starts", 2, 5, "must rise"),
    ],
)
def test_a_bad_batch_is_an_error(isa, field, index, value, message):
    world = World(isa, **CASES["odd"])
    arguments = world.arguments({0: slice(0, 20)})
    getattr(arguments[-1], field)[index] = value
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(world.attend(*arguments))
