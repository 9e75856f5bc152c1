"""A family with a block, experts and a head of its own, written outside the package."""

import numpy as np
import pytest

import tpu_models as tm
from tests.checkpoints.folders import bits_of, differences
from tests.families import log_softmax, make_reference, random_tokens, reference_logits
from tests.models.granite import GRANITE
from tpu_models import models

GAINS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4}
GAINS |= {"logits_scaling": 2.5}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("granite", {"tie_word_embeddings": False}),
        ("granitemoe", {"num_local_experts": 4, "tie_word_embeddings": True}),
    ],
)
def test_it_scores_serves_and_exports_as_transformers_does(kind, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_KNOWN", list(models._KNOWN))
    tm.register(GRANITE)
    theirs = make_reference(kind, GAINS | settings)
    theirs.save_pretrained(source := tmp_path / "source")
    tokens = random_tokens(1, 12)
    expected = log_softmax(reference_logits(theirs, tokens))[0, np.arange(11), tokens[0, 1:]]

    model = tm.load(source)
    np.testing.assert_allclose(tm.log_probs(model, tokens)[0, 1:], expected, atol=1e-4)
    (result,) = tm.LLM(source).generate(tokens[0], tm.SamplingParams(max_tokens=1, prompt_logprobs=0))
    served = [
        each[token].logprob for each, token in zip(result.prompt_logprobs[1:], tokens[0, 1:], strict=True)
    ]
    np.testing.assert_allclose(served, expected, atol=1e-4)
    tm.save(model, tmp_path / "copy", format="safetensors")
    assert not differences(bits_of(source), bits_of(tmp_path / "copy"))
