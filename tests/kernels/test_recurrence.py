"""The recurrence's kernels against NumPy, token by token."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpu_models.kernels import cpu
from tpu_models.kernels.base import Resumed
from tpu_models.kernels.checks.cases import exact_normal
from tpu_models.kernels.checks.delta import DeltaCase, plain_delta
from tpu_models.kernels.cpu import library
from tpu_models.kernels.recurrent.delta import DeltaInputs, DeltaWeights, GatedDelta
from tpu_models.kernels.recurrent.scans import dense_scan, ragged_scan
from tpu_models.kernels.xla import XlaBackend
from tpu_models.layers import StateSpec

ODD = GatedDelta(heads=3, group=2, key_dim=7, value_dim=70, taps=3)
PUBLISHED = GatedDelta(heads=2, group=3, key_dim=128, value_dim=128, taps=4)


def check(backend, spec):
    steps = list(DeltaCase(spec, "float32").steps(backend))
    assert len(steps) == 3
    for found, expected in steps:
        np.testing.assert_allclose(found, expected, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("spec", [ODD, PUBLISHED], ids=["odd", "published"])
@pytest.mark.parametrize("isa", library.supported() if cpu.available() else [])
def test_the_native_kernel(isa, spec):
    check(cpu.CpuBackend(isa), spec)


def test_xla():
    check(XlaBackend(), ODD)


@pytest.mark.skipif(not cpu.available(), reason="the native kernels are not built")
def test_the_native_kernel_refuses_a_state_outside_its_pool():
    backend = cpu.CpuBackend()
    weights, inputs = arrays(2)
    states = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), backend.states(ODD, 3))
    batch = Resumed(*(np.array(x, np.int32) for x in ([0, 2], [2], [0], [0, 3])))
    with pytest.raises(Exception, match="outside the pool"):
        jax.block_until_ready(
            jax.jit(backend.recur, static_argnames="spec")(inputs, weights, states, batch, spec=ODD)
        )


def arrays(length):
    rng = np.random.default_rng(0)
    gates = (ODD.heads, ODD.group)
    rates = np.linspace(-7, 3, 6, dtype="f").reshape(gates)
    weights = DeltaWeights(
        exact_normal(rng, ODD.heads, ODD.taps, ODD.channels), rates, exact_normal(rng, *gates)
    )
    shapes = ((ODD.heads, ODD.channels), gates, gates)
    return weights, DeltaInputs(*(exact_normal(rng, length, *shape) for shape in shapes))


def test_the_dense_form_skips_padding_anywhere_and_forgets_where_sequences_meet():
    weights, inputs = arrays(200)
    ends = [1, 3, 64, 65, 140, 200]
    offsets = np.concatenate([np.arange(n) for n in np.diff(ends, prepend=0)])
    live = np.random.default_rng(1).random(200) > 0.2
    for mask in (None, live[None]):
        found = dense_scan(jax.tree.map(lambda x: x[None], inputs), weights, offsets[None], mask, spec=ODD)[0]
        for rows in np.split(np.arange(200), ends[:-1]):
            if len(rows := rows if mask is None else rows[live[rows]]):
                expected = plain_delta(ODD, weights, DeltaInputs(*(x[rows] for x in inputs)))
                np.testing.assert_allclose(found[rows], expected, atol=5e-6, rtol=1e-4)


def test_a_chunk_of_equal_keys_stays_exact():
    """Repeated tokens make the chunk's triangle all ones, where a series for its inverse would blow up."""
    weights, inputs = arrays(1)
    inputs = DeltaInputs(*(x.repeat(128, 0) for x in inputs))._replace(strength=np.full((128, 3, 2), 9, "f"))
    found = dense_scan(jax.tree.map(lambda x: x[None], inputs), weights, np.arange(128)[None], None, spec=ODD)
    np.testing.assert_allclose(found[0], plain_delta(ODD, weights, inputs), atol=1e-5, rtol=1e-4)


@dataclass(frozen=True)
class RunningSum(StateSpec):
    shapes = ((1,),)
    width = 1

    def advance(self, weights, state, inputs, offsets_C, count):
        index = jnp.arange(len(offsets_C))
        seen = (index <= index[:, None]) & (index >= (index - offsets_C)[:, None])
        sums = seen @ (weights * inputs) + jnp.where((offsets_C > index)[:, None], state[0], 0)
        return sums, (jnp.where(count > 0, sums[count - 1], state[0]),)


def test_another_rule_needs_only_its_spec():
    spec, weights = RunningSum(heads=2), np.array([[1.0], [3.0]], "f")
    x = exact_normal(np.random.default_rng(0), 150, 2, 1)
    expected = np.cumsum(weights * x, axis=0)
    np.testing.assert_allclose(
        dense_scan(x[None], weights, np.arange(150)[None], None, spec=spec)[0], expected
    )
    states = (jnp.full((2, 2, 1), np.nan),)
    for end in (75, 150):
        batch = Resumed(np.array([0, 75]), np.array([end]), np.array([1]), np.eye(75, dtype=int)[-1])
        found, states = ragged_scan(jnp.asarray(x[end - 75 : end]), weights, states, batch, spec=spec)
        np.testing.assert_allclose(found, expected[end - 75 : end])
