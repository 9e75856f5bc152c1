"""SmolLM2-135M-Instruct from the hub, against transformers."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import tpu_models as tm
from tests.families import log_softmax, reference_logits
from tpu_models.cli.options import DEFAULT_MODEL

pytestmark = pytest.mark.slow

QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about rain 🌧.",
    "Explain binary search briefly.",
]
TEXT = (
    "A canal lock lifts a boat without a pump. The keeper closes the lower gates behind it and opens a small "
    "paddle in the upper ones, and water from the higher reach runs in until both sides are level. Only then "
    "can the upper gates be pushed open, since a difference of a few centimetres presses on them with the "
    "weight of a car. Every passage sends one chamber of water downhill, so a canal over a ridge needs "
    "a reservoir at its summit. In dry summers, boats were made to wait and share a lock, one going up as "
    "another came down, which halved the loss. Railways had no such trouble, and by 1850 they had taken most "
    "of the trade. Today the same gates are worked by people on holiday, who are rarely in a hurry."
)


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)


def test_greedy_tokens_equal_transformers(reference):
    import torch

    llm = tm.LLM(DEFAULT_MODEL, dtype="float32")
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    results = llm.chat(conversations, tm.SamplingParams(temperature=0, max_tokens=24))
    for conversation, result in zip(conversations, results, strict=True):
        prompt = llm.get_tokenizer().apply_chat_template(conversation, add_generation_prompt=True)[
            "input_ids"
        ]
        expected = reference.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)[0].tolist()
        assert result.prompt_token_ids + result.outputs[0].token_ids == expected


def test_the_default_engine_is_within_003_of_float32(reference):
    (result,) = tm.LLM(DEFAULT_MODEL).generate(TEXT, tm.SamplingParams(max_tokens=1, prompt_logprobs=0))
    tokens = result.prompt_token_ids
    expected = log_softmax(reference_logits(reference, [tokens])[0])[np.arange(len(tokens) - 1), tokens[1:]]
    found = [
        entry[token].logprob for entry, token in zip(result.prompt_logprobs[1:], tokens[1:], strict=True)
    ]
    print("mean error", np.abs(found - expected).mean())
    assert np.abs(found - expected).mean() < 0.03


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_sampled_log_probabilities_agree_with_the_dense_pass(dtype, bound):
    """As reinforcement learning compares them."""
    model = tm.load(DEFAULT_MODEL, dtype=dtype)
    params = tm.SamplingParams(n=4, seed=0, temperature=1, max_tokens=48, ignore_eos=True, logprobs=0)
    (result,) = tm.LLM(model).generate("A canal lock", params)
    tokens = np.array([result.prompt_token_ids + output.token_ids for output in result.outputs])
    sampled = [[at[t].logprob for at, t in zip(o.logprobs, o.token_ids, strict=True)] for o in result.outputs]
    gap = np.abs(np.asarray(jax.jit(tm.log_probs)(model, tokens))[:, -48:] - sampled)
    print(dtype, "gap to the dense pass: mean", gap.mean(), "largest", gap.max())
    assert gap.mean() < bound


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory_is_the_weights_and_pages_and_700_mb():
    script = f"""
import re, sys
sys.modules["torch"] = None  # As in the base install.
import tpu_models as tm
llm = tm.LLM({DEFAULT_MODEL!r})
llm.generate([{TEXT!r} * 4, "Hello", "Why"], tm.SamplingParams(max_tokens=20, top_p=0.9))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], llm.stats()["peak_used_pages"])
"""
    kilobytes, pages = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    weights, page = 2 * 134_515_008, 16 * 30 * 2 * 3 * 64 * 2
    print("MB beyond weights and pages", (kilobytes * 1024 - weights - pages * page) / 1e6)
    assert kilobytes * 1024 <= weights + pages * page + 700e6
