"""Whole models on a GPU, against transformers on the CPU. One also runs through the interpreter."""

import jax
import numpy as np
import pytest
from flax import nnx

import tpu_models as tm
from tests import families
from tpu_models.engine import build
from tpu_models.evaluation.scoring import log_probs
from tpu_models.kernels.gpu import GpuBackend

gpu = pytest.mark.gpu
TOKENS = families.random_tokens(2, 40)
SMALL = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 4}


def expected_log_probs(name, tokens):
    return families.log_softmax(families.reference_logits(families.reference(name), [tokens])[0])


def engine(source, **settings):
    llm = tm.LLM(source, **SMALL, **settings)
    assert llm.engine.backend.name == "gpu"
    return llm


def check_generation(llm, name):
    """Prompts of several lengths, so that steps mix chunks of prefill with decode."""
    prompts = [TOKENS[0].tolist(), TOKENS[1, :3].tolist(), TOKENS[1, 5:25].tolist()]
    params = tm.SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
    for prompt, result in zip(
        prompts, llm.generate([{"prompt_token_ids": p} for p in prompts], params), strict=True
    ):
        (output,) = result.outputs
        expected = expected_log_probs(name, prompt + list(output.token_ids))[len(prompt) - 1 : -1]
        assert list(output.token_ids) == expected.argmax(-1).tolist()
        found = [entry[token].logprob for entry, token in zip(output.logprobs, output.token_ids, strict=True)]
        np.testing.assert_allclose(found, expected.max(-1), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "deepseek"])
def test_the_interpreted_engine_equals_transformers(name, monkeypatch):
    monkeypatch.setattr(build, "choose_backend", lambda *_, **__: GpuBackend(interpret=True))
    check_generation(engine(families.checkpoint(name), num_blocks=32), name)


@gpu
@pytest.mark.parametrize("name", families.FAMILIES)
def test_dense_logits_equal_transformers(name):
    logits = jax.jit(lambda model, tokens: model(tokens))(tm.load(families.checkpoint(name)), TOKENS)
    assert {device.platform for device in logits.devices()} == {"gpu"}
    np.testing.assert_allclose(logits, families.reference_logits(families.reference(name), TOKENS), atol=1e-4)


@gpu
@pytest.mark.parametrize("name", families.FAMILIES)
def test_the_engine_equals_transformers(name, caplog):
    check_generation(engine(families.checkpoint(name)), name)
    assert "plain XLA" not in caplog.text


@gpu
@pytest.mark.parametrize("name", ["llama", "gpt-oss", "deepseek"])
def test_bfloat16_is_as_close_to_float32_as_in_transformers(name):
    rounded = families.make_reference(*families.FAMILIES[name]).bfloat16()
    expected = expected_log_probs(name, TOKENS[0])
    theirs = families.log_softmax(families.reference_logits(rounded, TOKENS[:1])[0])
    ours = log_probs(engine(families.checkpoint(name), dtype="bfloat16"), TOKENS[0].tolist())
    # The median, since a router that rounding has tipped changes a few rows a lot.
    assert np.median(np.abs(ours - expected)) < 1.5 * np.median(np.abs(theirs - expected))


@gpu
@pytest.mark.parametrize(
    ("name", "recipe"), [("llama", "int4:g32"), ("qwen3-moe", "fp8"), ("gpt-oss", "mxfp4-moe")]
)
def test_a_quantized_engine_equals_the_dense_pass_on_the_cpu(name, recipe, caplog):
    with jax.default_device(jax.devices("cpu")[0]):
        model = tm.load(families.checkpoint(name), quantization=recipe)
        expected = families.log_softmax(model(TOKENS[:1])[0])
    found = log_probs(engine(families.checkpoint(name), quantization=recipe), TOKENS[0].tolist())
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert np.abs(found - expected_log_probs(name, TOKENS[0])).max() > 1e-2
    assert "plain XLA" not in caplog.text


@gpu
def test_samples_follow_the_filtered_distribution():
    prompt, draws = TOKENS[0, :5].tolist(), 2000
    odds = np.exp(expected_log_probs("llama", prompt)[-1] / 0.7)
    top = np.argsort(-odds)[:10]
    top = top[np.cumsum(odds[top]) - odds[top] < 0.8 * odds[top].sum()]
    params = [
        tm.SamplingParams(temperature=0.7, top_k=10, top_p=0.8, max_tokens=1, seed=n) for n in range(draws)
    ]
    results = engine(families.checkpoint("llama")).generate([{"prompt_token_ids": prompt}] * draws, params)
    counts = np.bincount([result.outputs[0].token_ids[0] for result in results], minlength=families.VOCAB)
    expected = draws * odds[top] / odds[top].sum()
    assert counts[top].sum() == draws
    assert (np.abs(counts[top] - expected) < 4 * np.sqrt(expected)).all()


@gpu
def test_a_gradient_equals_that_of_transformers():
    import torch

    theirs, tokens = families.make_reference(*families.FAMILIES["qwen3-moe"]), torch.tensor(TOKENS)
    theirs(tokens, labels=tokens).loss.backward()

    def loss(model):
        scores = jax.nn.log_softmax(model(TOKENS)[:, :-1])
        return -jax.numpy.take_along_axis(scores, TOKENS[:, 1:, None], axis=-1).mean()

    ours = jax.jit(nnx.grad(loss))(tm.load(families.checkpoint("qwen3-moe")))
    experts = ours["layers"][1]["mlp"]["experts"]["down_proj"]["weight"][...]
    np.testing.assert_allclose(
        ours["embed_tokens"]["weight"][...], theirs.model.embed_tokens.weight.grad, atol=1e-5
    )
    np.testing.assert_allclose(experts, theirs.model.layers[1].mlp.experts.down_proj.grad.mT, atol=1e-5)
