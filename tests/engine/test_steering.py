"""Steering, capture and processed log-probabilities on the engine, against transformers with hooks."""

import contextlib
import functools

import numpy as np
import pytest
import torch
import transformers

import tpu_models as tm
from tests.families import checkpoint, random_tokens, reference

SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 4, "max_model_len": 64}
MODEL = reference("llama")
TAPS = [f"layers.{len(MODEL.model.layers) - 1}", "layers.0"]
VECTORS = np.random.default_rng(0).normal(size=(2, MODEL.config.hidden_size)).astype(np.float32)
PROMPT = [*random_tokens(7).tolist()] * 3


@functools.cache
def engine(**changes):
    speculation = {"method": "ngram", "num_speculative_tokens": 3} if changes.pop("drafts", False) else None
    return tm.LLM(checkpoint("llama"), taps=TAPS, speculative_config=speculation, **SIZES | changes)


def steered_reference(tokens, steer):
    """The logits, and each tapped block's output."""
    seen = {}

    def hook(name, module, inputs, output):
        seen[name] = output + torch.tensor(steer.get(name, 0.0))
        return seen[name]

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for name in TAPS:
            hooks.enter_context(
                MODEL.model.get_submodule(name).register_forward_hook(functools.partial(hook, name))
            )
        return MODEL(torch.tensor([tokens]), use_cache=False).logits[0], seen


@pytest.mark.parametrize("changes", [{}, {"num_blocks": 13, "max_model_len": 40}, {"drafts": True}], ids=str)
def test_requests_with_other_vectors_share_a_batch_and_no_page(changes):
    steers = [{}, {TAPS[1]: VECTORS[0]}, {TAPS[1]: VECTORS[1]}, dict(zip(TAPS, VECTORS, strict=True))]
    llm = engine(**changes)
    for capture in (None, TAPS):
        greedy = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "capture": capture}
        results = llm.generate([PROMPT] * 4, [tm.SamplingParams(steer=steer, **greedy) for steer in steers])
        for steer, result in zip(steers, results, strict=True):
            (output,) = result.outputs
            logits, seen = steered_reference(PROMPT + output.token_ids[:-1], steer)
            assert output.token_ids == logits[len(PROMPT) - 1 :].argmax(-1).tolist()
            for name in capture or ():
                np.testing.assert_allclose(output.activations[name], seen[name][0], atol=1e-4)
    assert len({tuple(result.outputs[0].token_ids) for result in results}) > 2
    assert llm.stats()["preemptions"] or "num_blocks" not in changes
    assert llm.stats()["drafted_tokens"] or "drafts" not in changes


def test_a_streams_activations_add_up():
    params = tm.SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, capture="layers.0")
    deltas = list(engine(drafts=True).stream(PROMPT, params))
    _, seen = steered_reference(PROMPT + [token for delta in deltas for token in delta.token_ids][:-1], {})
    found = np.concatenate([delta.activations["layers.0"] for delta in deltas])
    np.testing.assert_allclose(found, seen["layers.0"][0], atol=1e-4)


def test_mistakes_are_named():
    for given, named in (
        ({"steer": {"layers.9": VECTORS[0]}}, "taps"),
        ({"capture": ["norm"]}, "taps"),
        ({"steer": {"layers.0": VECTORS}}, "finite numbers"),
        ({"steer": {"layers.0": VECTORS[0] * np.nan}}, "finite numbers"),
        ({"steer": VECTORS[0]}, "dict"),
    ):
        with pytest.raises(tm.Error, match=named):
            engine().generate(PROMPT, tm.SamplingParams(**given))
    for given in ({"taps": ["layers.99"]}, {"logprobs_mode": "raw_logits"}):
        with pytest.raises(tm.Error, match=next(iter(given))):
            tm.LLM(checkpoint("llama"), **given)


@pytest.mark.parametrize(
    "filters", [{}, {"top_p": 0.6}, {"top_k": 9, "top_p": 0.8, "repetition_penalty": 1.5}]
)
def test_processed_logprobs_are_those_after_transformers_processors(filters):
    params = tm.SamplingParams(temperature=0.7, seed=0, max_tokens=4, ignore_eos=True, logprobs=-1, **filters)
    (output,) = engine(logprobs_mode="processed_logprobs").generate(PROMPT, params)[0].outputs
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty)),
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(params.top_k or 10**6),
        transformers.TopPLogitsWarper(params.top_p),
    ]
    for step, found in enumerate(output.logprobs):
        tokens = PROMPT + output.token_ids[:step]
        scores = steered_reference(tokens, {})[0][-1:]
        expected = transformers.LogitsProcessorList(processors)(torch.tensor([tokens]), scores)[
            0
        ].log_softmax(-1)
        np.testing.assert_allclose(
            [found[token].logprob for token in range(len(expected))], expected, atol=1e-4
        )


def test_neighbouring_seeds_share_no_completion_and_the_first_keeps_its_stream():
    def sampled(seed, n):
        params = tm.SamplingParams(n=n, seed=seed, temperature=1, max_tokens=8, ignore_eos=True)
        return [tuple(output.token_ids) for output in engine().generate(PROMPT, params)[0].outputs]

    assert len({*sampled(0, 4), *sampled(1, 4)}) == 8
    assert sampled(1, 4)[:1] == sampled(1, 1)
