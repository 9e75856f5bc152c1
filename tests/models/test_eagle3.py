"""Drafts against the PyTorch version, over several steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_models as tm
from tests.drafts import DRAFTS, Reference, draft_checkpoint, load_draft
from tests.families import make_reference, random_tokens, scratch_folder
from tpu_models.layers.passes import DensePass

STEPS = 3


@pytest.fixture(scope="module")
def targets():
    """Deep enough for the default taps to be three different layers."""
    reference, folder = make_reference("llama", {"num_hidden_layers": 8}), scratch_folder("deep")
    reference.save_pretrained(folder)
    model, tokens = tm.load(folder), random_tokens(1, 9)
    streams, run = (
        [model.embed(jnp.asarray(tokens[:, :-1]))],
        jax.jit(lambda f, x: f(x, DensePass.of((1, 8)))),
    )
    for layer in model.layers:
        streams.append(run(layer, streams[-1]))
    return reference, model, tokens, streams


@jax.jit
def step(draft, target, tokens, hidden):
    embedded = (draft.embed_tokens or target.embed_tokens)(tokens)
    state, hidden = draft.step(embedded, hidden, DensePass.of(tokens.shape))
    return (target if draft.lm_head is None else draft).logits(state), hidden


@pytest.mark.parametrize("name", DRAFTS)
def test_logits_and_ids_over_several_steps(name, targets):
    reference, target, prompt, streams = targets
    expected, ids = Reference(DRAFTS[name], reference).propose(prompt[0], STEPS)
    draft = load_draft(draft_checkpoint(name), target)
    fused = draft.fuse(jnp.concatenate([streams[tap] for tap in draft.taps], axis=-1))
    tokens, hidden = np.pad(prompt[:, 1:], ((0, 0), (0, STEPS))), np.pad(fused, ((0, 0), (0, STEPS), (0, 0)))
    for n, last in enumerate(range(7, 7 + STEPS)):
        logits, following = step(draft, target, tokens, hidden)
        np.testing.assert_allclose(logits[0, last], expected[n], atol=1e-4)
        tokens[0, last + 1] = draft.target_ids(logits[0, last].argmax())
        hidden[0, last + 1] = following[0, last]
    assert tokens[0, 8:].tolist() == ids
