"""Models with a recurrent state or with sparse attention in the engine, against transformers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tpu_models as tm
from tests import families
from tests.families import FAMILIES, checkpoint, log_softmax, random_tokens, reference, reference_logits
from tpu_models.cache import CacheSpec, Full, Indexed
from tpu_models.engine.device import runner
from tpu_models.engine.device.speculation.ngram import NgramProposer
from tpu_models.evaluation.scoring import log_probs
from tpu_models.kernels.base import Ragged
from tpu_models.kernels.xla import XlaBackend

SIZES = {"block_size": 4, "max_model_len": 120, "max_num_seqs": 2, "max_num_batched_tokens": 16}
BACKENDS = ["auto", pytest.param("xla", marks=pytest.mark.slow)]
STATE_BYTES = 2 * 4 * (3 * 168 + 6 * 12 * 20)  # Two layers, each a convolution's inputs and six matrices.


def generate(llm, prompts, theirs=None, **params):
    """Checks every log-probability of every token."""
    theirs = theirs or reference("qwen3.5")
    params = tm.SamplingParams(**{"temperature": 0, "max_tokens": 6, "logprobs": -1} | params)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    for prompt, result in zip(prompts, results, strict=True):
        for output in result.outputs:
            expected = reference_logits(theirs, [prompt + output.token_ids])[0, len(prompt) - 1 : -1]
            found = [[step[token].logprob for token in sorted(step)] for step in output.logprobs]
            np.testing.assert_allclose(found, log_softmax(expected), atol=1e-4, rtol=0)
    return results


@pytest.mark.parametrize("backend", BACKENDS)
def test_prompts_cut_at_every_offset_in_slots_that_others_used(backend):
    """A first prompt of each length leaves the second another share of the step."""
    llm = tm.LLM(checkpoint("qwen3.5"), backend=backend, **SIZES)
    for length in range(1, 17):
        generate(llm, [random_tokens(n, seed=100 * n + length).tolist() for n in (length, 21)], max_tokens=2)


@pytest.mark.slow
def test_prompts_of_several_chunks_on_xla():
    llm = tm.LLM(
        checkpoint("qwen3.5"), backend="xla", **SIZES | {"max_num_batched_tokens": 128, "block_size": 128}
    )
    for length in (63, 64, 65, 110):
        generate(llm, [random_tokens(length, seed=length).tolist(), [5]])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_second_turn_and_several_completions_resume_from_snapshots(backend):
    llm = tm.LLM(checkpoint("qwen3.5"), backend=backend, **SIZES)
    prompt = random_tokens(23).tolist()
    (first,) = generate(llm, [prompt], max_tokens=20)
    assert llm.stats()["cached_tokens"] == 0
    generate(llm, [prompt + first.outputs[0].token_ids + [1, 2, 3]])
    assert llm.stats()["cached_tokens"] == 40
    (several,) = generate(llm, [prompt], n=3, temperature=1, seed=0)
    assert llm.stats()["cached_tokens"] == 40 + 3 * 20
    assert len({tuple(output.token_ids) for output in several.outputs}) == 3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("glm5", marks=pytest.mark.slow)])
def test_drafts_rejected_at_every_depth_leave_no_trace(name, backend, monkeypatch):
    prompts = [random_tokens(n, seed=n).tolist() for n in (5, 14)]
    texts = [list(prompt) for prompt in prompts]
    for text in texts:
        for _ in range(34):
            text.append(int(reference_logits(reference(name), [text])[0, -1].argmax()))

    depths = itertools.cycle([0, 1, 2, 3, 1])

    def guess(self, request, fresh, count):
        length = len(request.tokens) + len(fresh)
        right = texts[request.prompt][length : length + count]
        wrong = next(depths)
        return [(token + (depth == wrong)) % families.VOCAB for depth, token in enumerate(right)]

    monkeypatch.setattr(NgramProposer, "_guess", guess)
    drafting = {"method": "ngram", "num_speculative_tokens": 3}
    llm = tm.LLM(checkpoint(name), backend=backend, speculative_config=drafting, **SIZES)
    generate(llm, prompts, reference(name), max_tokens=30)
    stats = llm.stats()
    assert 10 < stats["accepted_tokens"] < stats["drafted_tokens"] - 10
    generate(llm, [text[:-4] for text in texts], reference(name), max_tokens=2)
    assert llm.stats()["cached_tokens"] >= 28 + 40


def test_new_weights_forget_the_snapshots(tmp_path):
    llm = tm.LLM(checkpoint("qwen3.5"), **SIZES)
    prompts = [random_tokens(19).tolist()]
    generate(llm, prompts)
    newer = families.make_reference(*FAMILIES["qwen3.5"], seed=1)
    newer.save_pretrained(tmp_path)
    llm.update_weights(tm.load(tmp_path))
    generate(llm, prompts, newer)


@pytest.mark.slow
def test_a_model_with_no_attention_at_all(tmp_path):
    theirs = families.make_reference(
        "qwen3_5_text", families.DELTA | {"layer_types": ["linear_attention"] * 3}
    )
    theirs.save_pretrained(tmp_path)
    llm = tm.LLM(tmp_path, **SIZES)
    llm.warmup()
    for _ in range(2):
        generate(llm, [random_tokens(19).tolist()], theirs)
    assert llm.stats()["cached_tokens"] == 16


@pytest.mark.slow
def test_states_and_pages_stay_within_the_budget(monkeypatch):
    monkeypatch.setattr(runner, "cache_budget", lambda devices: 9 * STATE_BYTES)
    held = []
    allocate = runner.allocate
    monkeypatch.setattr(runner, "allocate", lambda like: held.append(allocate(like)) or held[-1])
    llm = tm.LLM(checkpoint("qwen3.5"), **SIZES | {"max_model_len": 32, "max_num_seqs": 4})
    page = 2 * 16 * 2 * 32 * 4  # The one that is nobody's.
    assert 4 * STATE_BYTES < sum(x.nbytes for x in held) <= 9 * STATE_BYTES + page
    generate(llm, [random_tokens(n, seed=n).tolist() for n in range(9, 15)])
    monkeypatch.setattr(runner, "cache_budget", lambda devices: 3 * STATE_BYTES)
    with pytest.raises(tm.Error, match="recurrent state takes"):
        tm.LLM(checkpoint("qwen3.5"), **SIZES)


@pytest.mark.parametrize("name", ["qwen3.5", pytest.param("glm5", marks=pytest.mark.slow)])
def test_packed_sequences_do_not_see_each_other(name):
    tokens, segments = random_tokens(1, 100), np.repeat([[0, 1, 2]], [3, 67, 30], axis=1)
    found = jax.jit(lambda model: model(tokens, segment_ids=segments))(tm.load(checkpoint(name)))
    expected = [reference_logits(reference(name), part) for part in np.split(tokens, [3, 70], axis=1)]
    np.testing.assert_allclose(found, np.concatenate(expected, axis=1), atol=1e-4, rtol=0)


def test_sparse_attention_picks_the_best_keys_of_a_long_context_and_reads_no_others():
    """Every latent that no row picked is NaN."""
    rng = np.random.default_rng(0)
    backend, spec, length, rows = XlaBackend(), CacheSpec(Indexed(24, 16, 8, 300), Full()), 1500, 3
    latents, keys, q, index_q, weights = (
        rng.standard_normal(shape, "f")
        for shape in ((length, 24), (length, 8), (rows, 2, 24), (rows, 16, 8), (rows, 16))
    )
    scores = np.einsum("tn,tnc->tc", weights, np.maximum(index_q @ keys.T, 0))
    scores[np.arange(length) > np.arange(length - rows, length)[:, None]] = -np.inf
    best = np.argsort(-scores)[:, :300]
    poisoned = np.where(np.isin(np.arange(length), best)[:, None], latents, np.nan)
    pages = backend.pages(spec, length // 4, 4, "float32")
    pages = tuple(
        store._replace(data=jnp.asarray(x.reshape(store.data.shape)))
        for store, x in zip(pages, (poisoned, keys), strict=True)
    )
    batch = Ragged(np.array([0, rows]), np.array([length]), np.arange(length // 4)[None])

    @jax.jit
    def step(pages, q, index_q, weights):
        picked, pages = backend.pick(index_q, keys[-rows:, None], weights, pages, batch, spec=spec)
        return backend.attend_picked(q, poisoned[-rows:, None], picked, pages, batch, spec=spec, scale=0.2)[0]

    odds = np.exp(np.einsum("tnh,tph->tnp", q, latents[best]) * 0.2)
    expected = odds / odds.sum(-1, keepdims=True) @ latents[best][..., :16]
    np.testing.assert_allclose(step(pages, q, index_q, weights), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3-next", {"quantization": "int8"}),
        ("qwen3.5", {"dtype": "bfloat16"}),
        ("glm5", {"kv_cache_dtype": "int8"}),
    ],
    ids=str,
)
def test_rounded_weights_and_pages_stay_near_transformers(name, options):
    """By the median, since rounding may change a token's experts or its picks."""
    tokens = random_tokens(30)
    expected = log_softmax(reference_logits(reference(name), [tokens])[0])
    errors = np.abs(log_probs(tm.LLM(checkpoint(name), **SIZES | options), tokens) - expected)
    assert 1e-5 < np.median(errors) < 0.1 < np.median(np.abs(expected - np.roll(expected, 1, 0))) / 5
