"""The trainers' bfloat16 gradients, against JAX's own rule in float32."""

import jax
import numpy as np
import pytest

import tpu_models as tm
from tests.families import checkpoint, random_tokens
from tpu_models.planning.traces import equations
from tpu_models.training.tuning.halves import keep_halves

TOKENS = random_tokens(2, 24)


def loss(model):
    return tm.loss(keep_halves(jax.tree.map(lambda x: x, model)), TOKENS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "deepseek-lite"])
def test_gradients_are_as_near_float32_as_without_the_rule(name):
    def flat(function, model):
        parts = jax.tree.leaves(jax.jit(jax.grad(function))(model))
        return np.concatenate([np.asarray(part, "f").ravel() for part in parts])

    half = tm.load(checkpoint(name), dtype="bfloat16")
    expected = flat(lambda model: tm.loss(model, TOKENS), tm.load(checkpoint(name), dtype="float32"))
    plain = flat(lambda model: tm.loss(model, TOKENS), half)
    assert np.linalg.norm(flat(loss, half) - expected) < 1.5 * np.linalg.norm(plain - expected)


def test_no_weight_meets_a_float32_gradient():
    model = tm.load(checkpoint("llama"), dtype="bfloat16")
    products = [
        [x.aval for x in each.invars]
        for each in equations(jax.jit(jax.grad(loss)).trace(model).jaxpr.jaxpr)
        if each.primitive.name == "dot_general"
    ]
    wide = [pair for pair in products if any(96 in x.shape for x in pair)]
    assert wide and {x.dtype.name for pair in wide for x in pair} == {"bfloat16"}
