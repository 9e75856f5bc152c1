"""Speculation changes nothing but the number of steps, and Eagle3 drafts what an independent version does."""

import itertools
import os
import random
import subprocess
import sys

import jax
import numpy as np
import pytest
from scipy.stats import chisquare

import tpu_models as tm
from tests.compiles import compilations
from tests.drafts import DRAFTS, Reference, draft_checkpoint
from tests.engine.handmade import requests_of, submission
from tests.families import checkpoint, log_softmax, random_tokens, reference, reference_logits
from tests.texts import EOS, text_checkpoint, text_reference
from tpu_models.engine.device.sampler import Sampler
from tpu_models.engine.device.speculation.ngram import NgramProposer
from tpu_models.engine.device.speculation.pace import Pace
from tpu_models.engine.requests.params import SamplingParams

SIZES = {
    "max_num_seqs": 4,
    "max_num_batched_tokens": 16,
    "block_size": 4,
    "max_model_len": 96,
    "num_blocks": 24,
}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
FEW = dict.fromkeys(b"abc", 12)
"""A bias that leaves three likely tokens, so that guesses are often right and often wrong."""


@pytest.fixture(scope="module")
def engines():
    return tm.LLM(text_checkpoint(), **SIZES), tm.LLM(text_checkpoint(), **SIZES, speculative_config=NGRAM)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 0, "frequency_penalty": 0.3, "repetition_penalty": 1.1},
        {"temperature": 0.7, "top_p": 0.9, "presence_penalty": 0.5},
        {"stop": "aaaa"},
        {"min_tokens": 30, "logit_bias": FEW | {EOS: 13}},
    ],
    ids=str,
)
def test_outputs_are_those_of_plain_decoding(engines, settings):
    prompts = ["abcabc" * n for n in (1, 5, 2, 6)]
    params = [
        SamplingParams(**{"logit_bias": FEW} | settings, seed=n, max_tokens=40, logprobs=1) for n in range(4)
    ]
    before = engines[1].stats()
    for plain, fast in zip(
        *([r.outputs[0] for r in llm.generate(prompts, params)] for llm in engines), strict=True
    ):
        assert (fast.token_ids, fast.text, fast.finish_reason) == (
            plain.token_ids,
            plain.text,
            plain.finish_reason,
        )
        assert fast.cumulative_logprob == pytest.approx(plain.cumulative_logprob, abs=1e-3)
    drafted, accepted = (
        engines[1].stats()[name] - before[name] for name in ("drafted_tokens", "accepted_tokens")
    )
    assert 0 < accepted < drafted and engines[1].stats()["used_pages"] == 0


def p_value(llm):
    """Of three sampled tokens, against their exact joint distribution under transformers."""
    prompt, triples = [*b"abcacbbaab"], list(itertools.product(FEW, repeat=3))
    logits = reference_logits(text_reference(), [[*prompt, *triple] for triple in triples])[
        :, -4:-1, list(FEW)
    ]
    odds = np.exp(
        [
            sum(row[n, t - 97] for n, t in enumerate(triple))
            for row, triple in zip(log_softmax(logits / 2), triples, strict=True)
        ]
    )
    params = SamplingParams(n=500, seed=0, temperature=2, top_k=3, max_tokens=3, logit_bias=FEW)
    seen = [tuple(output.token_ids) for output in llm.generate(prompt, params)[0].outputs]
    return chisquare([seen.count(triple) for triple in triples], odds / odds.sum() * len(seen)).pvalue


def accept_unseen(monkeypatch, when):
    fair = Sampler.sample

    def lenient(self, logits, rows, errors):
        tokens, reported = fair(self, logits, rows, errors)
        tokens = np.array(tokens)
        for row, (request, depth) in enumerate(rows):
            if request.drafts[depth:] and when(request):
                tokens[row] = request.drafts[depth]
        self._pending.write(np.array(self._pending.indices(rows)), tokens[: len(rows)])
        return jax.device_put(tokens), reported

    monkeypatch.setattr(Sampler, "sample", lenient)


def test_sampling_keeps_the_targets_distribution_and_a_biased_sampler_would_show(engines, monkeypatch):
    before = engines[1].stats()["accepted_tokens"]
    assert p_value(engines[1]) > 0.001
    assert engines[1].stats()["accepted_tokens"] > before + 50
    accept_unseen(monkeypatch, lambda request: request.completion.index % 2)
    assert p_value(engines[1]) < 0.001


@pytest.mark.parametrize("seed", range(40))
def test_ngram_continues_the_latest_longest_match(seed):
    rng, proposer = random.Random(seed), NgramProposer(2, 3)
    (request,) = requests_of(submission(rng.choices([0, 55296, 200000], k=5)))
    for _ in range(10):
        fresh = rng.choices([0, 55296, 200000], k=rng.randint(1, 2))
        tokens = request.tokens + fresh
        ends = [
            end
            for n in (3, 2)
            for end in range(len(tokens) - 1, n - 1, -1)
            if tokens[end - n : end] == tokens[-n:]
        ]
        assert proposer.propose([], None, {request: fresh}, 4)[request] == (
            (tokens[ends[0] :] * 4)[:4] if ends else []
        )
        request.tokens = tokens


@pytest.mark.parametrize(
    ("rate", "per_draft", "least"), [(0, 0.15, 0.97), (0.6, 0.1, 1.4), (0.6, 1.0, 0.97), (0.95, 0.1, 2.9)]
)
def test_the_pace_gains_where_drafts_pay_and_loses_little_elsewhere(rate, per_draft, least):
    rng, pace, count, tokens, seconds = random.Random(0), Pace(4, fixed=False), 0, 0, 0
    for _ in range(1000):
        accepted, cost = next((n for n in range(count) if rng.random() >= rate), count), 1 + per_draft * count
        pace.verified(1, count, accepted, accepted < count, cost * rng.uniform(1, 1.1))
        tokens, seconds, count = tokens + accepted + 1, seconds + cost, pace.choose(1)
    assert tokens / seconds > least


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("ngram", "is a dict"),
        ({"method": "medusa"}, "medusa"),
        ({"method": "eagle3"}, "needs `model`"),
        ({"method": "ngram", "model": "x"}, "takes no `model`"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
    ],
    ids=str,
)
def test_a_bad_config_is_named(config, message):
    with pytest.raises(tm.Error, match=message):
        tm.LLM(text_checkpoint(), speculative_config=config)


@pytest.mark.parametrize(
    ("family", "draft", "backend"),
    [
        ("gpt-oss", "original", "auto"),
        pytest.param("deepseek", "angelslim", "auto", marks=pytest.mark.slow),
        pytest.param("llama4", "speculators-qwen3", "auto", marks=pytest.mark.slow),
        pytest.param("qwen3", "speculators-headless", "xla", marks=pytest.mark.slow),
    ],
)
def test_eagle_drafts_on_pages_what_the_reference_drafts(family, draft, backend, monkeypatch):
    """Through chunks, prefix hits, preemption and windows, and after drafts both accepted and refused."""
    config = {"method": "eagle3", "model": draft_checkpoint(draft), "num_speculative_tokens": 3}
    sizes = SIZES | {"num_blocks": 10, "max_model_len": 40, "max_num_batched_tokens": 12}
    llm = tm.LLM(checkpoint(family), speculative_config=config, backend=backend, **sizes)
    proposer, rng, made = llm.engine._runner.proposer, random.Random(0), []
    propose = proposer.propose

    def with_some_right(plans, tapped, sampled, count):
        """A random draft is never right, so the target's own next tokens stand in for some."""
        propose(plans, tapped, sampled, count)
        drafts = proposer.reveal()
        for request, tokens in drafts.items():
            known = request.tokens + sampled[request]
            made.append((known, list(tokens)))
            for depth in range(rng.randint(0, 3)):
                tokens[depth] = int(
                    reference_logits(reference(family), [known + tokens[:depth]])[0, -1].argmax()
                )
        return drafts

    monkeypatch.setattr(proposer, "propose", with_some_right)
    stem = random_tokens(16).tolist()
    prompts = [[*stem, 1, 2], [*stem, 3, 4], [5, 6, 7], [*stem, 1, 9], [8, 9]]
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=34))
    for prompt, result in zip(prompts, results, strict=True):
        tokens = result.outputs[0].token_ids
        assert (
            reference_logits(reference(family), [prompt + tokens])[0, len(prompt) - 1 : -1]
            .argmax(-1)
            .tolist()
            == tokens
        )
    theirs = Reference(DRAFTS[draft], reference(family))
    assert len(made) > 25 and all(theirs.propose(known, 3)[1] == tokens for known, tokens in made)
    stats = llm.stats()
    assert min(stats["preemptions"], stats["cached_tokens"], stats["accepted_tokens"]) > 0


def test_drafts_that_stay_on_the_device_change_nothing(monkeypatch):
    """The pace changes at random, so that steps with and without drafts follow one another in every order."""
    sizes, rng, seen = SIZES | {"num_blocks": 14, "max_model_len": 40}, random.Random(0), []
    llm = tm.LLM(checkpoint("llama"), speculative_config={"model": draft_checkpoint("original")}, **sizes)
    runner, theirs = llm.engine._runner, Reference(DRAFTS["original"], reference("llama"))
    lengths, reveal = [0, 0, 1, 3], runner.proposer.reveal

    def checked():
        drafts = reveal()
        seen.extend(theirs.propose(r.tokens, len(each))[1] == each for r, each in drafts.items() if r.drafts)
        return drafts

    monkeypatch.setattr(runner.speculator, "choose", lambda step: rng.choice(lengths))
    monkeypatch.setattr(runner.proposer, "reveal", checked)
    accept_unseen(monkeypatch, lambda request: rng.random() < 0.6)  # A random draft is never right.
    prompts = [random_tokens(n, seed=n).tolist() for n in (9, 2, 14)]
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=24, logprobs=0))
    for prompt, (output,) in zip(prompts, (result.outputs for result in results), strict=True):
        expected = log_softmax(reference_logits(reference("llama"), [prompt + output.token_ids]))[0]
        found = [each[token].logprob for token, each in zip(output.token_ids, output.logprobs, strict=True)]
        np.testing.assert_allclose(
            found, expected[np.arange(24) + len(prompt) - 1, output.token_ids], atol=1e-4
        )
    assert len(seen) > 10 and all(seen) and llm.stats()["accepted_tokens"] > 10


def test_a_draft_is_quantized_beside_a_target_that_is_not_float32():
    def size(dtype, **config):
        config["model"] = draft_checkpoint("original")
        llm = tm.LLM(checkpoint("llama"), dtype=dtype, speculative_config=config, **SIZES)
        return sum(x.nbytes for x in jax.tree.leaves(llm.engine._runner.proposer._draft))

    assert size("bfloat16") == size("bfloat16", quantization="int8") < size("bfloat16", quantization="none")
    assert size("float32") == size("float32", quantization="none")


@pytest.mark.slow
def test_a_quantized_target_with_a_paced_draft_gives_its_own_tokens_and_compiles_nothing_after_warmup():
    sizes, prompts = SIZES | {"quantization": "int8"}, [random_tokens(n, seed=n).tolist() for n in (30, 2, 9)]
    llm = tm.LLM(checkpoint("llama"), speculative_config={"model": draft_checkpoint("original")}, **sizes)
    params = SamplingParams(temperature=0, max_tokens=60)
    llm.warmup()
    with compilations() as compiled:
        found = llm.generate(prompts, params) + llm.generate(prompts[1], params)
    assert compiled == [] and 0 < llm.stats()["verifications"] < llm.stats()["steps"]
    expected = tm.LLM(checkpoint("llama"), **sizes).generate([*prompts, prompts[1]], params)
    assert [result.outputs for result in found] == [result.outputs for result in expected]


@pytest.mark.slow
def test_a_sharded_engine_drafts_and_answers_as_one_device_does():
    script = """
import sys
import tpu_models as tm
config = {"model": sys.argv[2], "num_speculative_tokens": 2}
for mesh in ({"model": 1}, {"data": 2, "model": 2}):
    options = {"speculative_config": config, "max_num_batched_tokens": 8, "max_model_len": 40}
    llm = tm.LLM(sys.argv[1], mesh=mesh, **options)
    proposer, made = llm.engine._runner.proposer, set()
    def spy(reveal=proposer.reveal):
        drafts = reveal()
        made.update((*request.tokens, *guesses) for request, guesses in drafts.items() if request.drafts)
        return drafts
    proposer.reveal = spy
    results = llm.generate([[1, 2, 3, 4, 5, 9, 8, 7, 6], [6]], tm.SamplingParams(temperature=0, max_tokens=9))
    print([result.outputs[0].token_ids for result in results], sorted(x for x in made if len(x) > 8))
"""
    command = [sys.executable, "-c", script, checkpoint("llama"), draft_checkpoint("original")]
    alone, sharded = subprocess.check_output(
        command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    ).splitlines()
    assert alone == sharded and alone.count(b"(") > 4
