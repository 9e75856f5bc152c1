"""The parity suite: every entry of `FAMILIES` against transformers, dense and paged."""

import copy
import functools

import jax
import numpy as np
import pytest
from flax import nnx

import tpu_models as tm
from tests.families import FAMILIES, checkpoint, log_softmax, random_tokens, reference, reference_logits
from tpu_models.kernels import cpu

native = pytest.mark.skipif(not cpu.available(), reason="the native kernels are not built")

LENGTH = 40  # Beyond every family's window, chunk and original YaRN length.
SMALL = {
    "block_size": 4,
    "num_blocks": 15,
    "max_model_len": 60,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 12,
}

NEWER = ("gemma4", "gemma3", "smollm3", "gpt2", "ministral3", "mixtral", "phi3", "glm4-moe", "qwen3.5")

forward = jax.jit(lambda model, tokens, **inputs: model(tokens, **inputs))


def every_family(*quick):
    """Those that are named run in the quick lane, and the others in the slow one."""
    marked = (pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in FAMILIES)
    return pytest.mark.parametrize("name", list(marked))


@functools.cache
def model_of(name):
    return tm.load(checkpoint(name))


@every_family(*FAMILIES)
def test_logits_equal_transformers_with_padding_on_either_side(name):
    tokens, mask = random_tokens(3, LENGTH), np.ones((3, LENGTH), int)
    mask[1, :7] = mask[2, -9:] = 0
    logits = forward(model_of(name), tokens, attention_mask=mask)
    expected = reference_logits(reference(name), tokens, attention_mask=mask)
    assert logits.dtype == np.float32
    np.testing.assert_allclose(np.asarray(logits)[mask > 0], expected[mask > 0], atol=1e-4, rtol=0)
    assert tm.count_parameters(model_of(name)) == reference(name).num_parameters()


@every_family("gpt-oss")
def test_gradients_equal_transformers(name, tmp_path):
    """torch's gradients are saved as a checkpoint, so that the weight rules line them up with ours."""
    import torch

    tokens, cotangent = (
        random_tokens(2, 20),
        np.random.default_rng(1).normal(size=(2, 20, 131)).astype("f") / 50,
    )
    twin = copy.deepcopy(reference(name))
    (twin(torch.tensor(tokens), use_cache=False).logits * torch.tensor(cotangent)).sum().backward()
    for parameter in twin.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    twin.save_pretrained(tmp_path)
    ours = jax.jit(nnx.grad(lambda model: (model(tokens) * cotangent).sum()))(model_of(name))
    theirs = nnx.state(tm.load(tmp_path), nnx.Param)
    for (path, got), (_, want) in zip(*map(nnx.to_flat_state, (ours, theirs)), strict=True):
        np.testing.assert_allclose(got[...], want[...], atol=1e-4, rtol=1e-3, err_msg=str(path))


@every_family("llama", "qwen2", "qwen3", "qwen3-moe", "deepseek", "gpt-oss", "llama4", *NEWER)
@native
def test_paged_on_the_native_kernels(name):
    check_paged(name, "cpu")


@every_family("gpt-oss")
def test_paged_on_xla(name):
    check_paged(name, "xla")


def check_paged(name, backend):
    """Equal to transformers under chunking, prefix hits and preemption."""
    llm = tm.LLM(checkpoint(name), backend=backend, **SMALL)
    stem = random_tokens(26).tolist()
    prompts = [stem + random_tokens(n, seed=n).tolist() for n in (1, 4, 7)]
    prompts += [random_tokens(n, seed=n).tolist() for n in (2, 3, 11, 5)]
    params = tm.SamplingParams(temperature=0, max_tokens=26, logprobs=-1)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    for prompt, result in zip(prompts, results, strict=True):
        (output,) = result.outputs
        expected = reference_logits(reference(name), [prompt + output.token_ids])[0, len(prompt) - 1 : -1]
        found = [[step[token].logprob for token in sorted(step)] for step in output.logprobs]
        np.testing.assert_allclose(found, log_softmax(expected), atol=1e-4, rtol=0)
        assert output.token_ids == expected.argmax(-1).tolist()
    stats = llm.stats()
    assert stats["preemptions"] > 0 and stats["cached_tokens"] >= 24 and stats["used_pages"] == 0
