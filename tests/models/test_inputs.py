"""What a call of a model takes, and what it can return."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tpu_models as tm
from tests.checkpoints.folders import variant
from tests.families import checkpoint, random_tokens, reference, reference_logits
from tpu_models.layers import CausalLM

TOKENS = random_tokens(1, 4)


@pytest.fixture(scope="module")
def model():
    return tm.load(checkpoint("qwen3"))


def test_readouts_equal_the_states_of_transformers(model):
    with torch.no_grad():
        theirs = reference("qwen3").model(torch.tensor(TOKENS), output_hidden_states=True)
    hidden, taps = jax.jit(lambda m: (m(TOKENS, readout="hidden"), m(TOKENS, readout=["layers.0"])))(model)
    np.testing.assert_allclose(hidden, theirs.last_hidden_state, atol=1e-4)
    assert list(taps) == ["layers.0"]
    np.testing.assert_allclose(taps["layers.0"], theirs.hidden_states[1], atol=1e-4)
    np.testing.assert_allclose(model.decode(*model.prepare(TOKENS)), theirs.last_hidden_state, atol=1e-4)


@pytest.mark.parametrize("dtype", [bool, np.int32, np.float32])
def test_a_mask_of_zeros_and_ones_may_have_any_dtype(model, dtype):
    mask = np.array([[0, 0, 1, 1]])
    expected = reference_logits(reference("qwen3"), TOKENS, attention_mask=mask)
    for call in (model, jax.jit(lambda *inputs: model(*inputs))):
        np.testing.assert_allclose(call(TOKENS, mask.astype(dtype))[:, 2:], expected[:, 2:], atol=1e-4)


@pytest.mark.parametrize("hidden", [-1e9, -np.inf, -10000, np.nan])
def test_an_additive_mask_is_refused_and_gives_nan_when_traced(model, hidden):
    mask = [[hidden, hidden, 0, 0]]
    for call in (CausalLM.__call__, tm.loss, tm.log_probs):
        with pytest.raises(tm.Error, match="additive"):
            call(model, TOKENS, mask)
    assert np.isnan(jax.jit(CausalLM.__call__)(model, TOKENS, jnp.array(mask))).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"use_cache": True}, "`use_cache`: .*init_cache.*LLM"),
        ({"labels": TOKENS}, "`labels`: .*loss"),
        ({"pixel_values": TOKENS}, "reads text only"),
        ({"atention_mask": TOKENS}, r"takes no `atention_mask`\.$"),
        ({"readout": "hiden"}, "`readout` must be"),
        ({"readout": ["layers.2"]}, 'to "layers.1"'),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_explained(model, arguments, message):
    with pytest.raises(tm.Error, match=message):
        model(TOKENS, **arguments)


def test_a_cache_may_be_declined(model):
    expected = reference_logits(reference("qwen3"), TOKENS)
    np.testing.assert_allclose(model(TOKENS, use_cache=False), expected, atol=1e-4)


def test_the_loss_of_a_subclass_with_a_call_of_its_own_equals_transformers():
    class Own(CausalLM):
        def __call__(self, input_ids):
            return super().__call__(input_ids)

    model = tm.load(checkpoint("qwen3"))
    model.__class__ = Own
    expected = reference("qwen3")(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.item()
    assert tm.loss(model, TOKENS) == pytest.approx(expected, rel=1e-5)


def test_training_warns_once_that_attention_dropout_is_not_applied(model, tmp_path, caplog):
    dropping = tm.load(variant("qwen3", tmp_path, attention_dropout=0.1))
    jax.eval_shape(lambda m: m(TOKENS), dropping)
    jax.eval_shape(lambda m: tm.loss(m, TOKENS), model)
    assert "attention_dropout" not in caplog.text
    for _ in range(2):
        jax.eval_shape(lambda m: tm.loss(m, TOKENS), dropping)
    assert caplog.text.count("`attention_dropout` of 0.1") == 1
