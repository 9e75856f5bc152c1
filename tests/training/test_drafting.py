"""The parts of draft training, each against the PyTorch version or a count by hand."""

import jax
import numpy as np
import pytest
import torch

import tpu_models as tm
from tests.drafts import DRAFTS, Reference, draft_checkpoint, load_draft
from tests.families import checkpoint, random_tokens, reference
from tpu_models.training.drafting import recording, start, unrolling
from tpu_models.training.drafting.examples import Batches, Example, Rows, joined


@torch.no_grad()
def states_of(model, tokens, taps):
    """`[positions, n, H]`, as an example holds them."""
    streams = model(torch.tensor([list(tokens[:-1])]), output_hidden_states=True).hidden_states
    return torch.stack([streams[n][0] for n in (0, *taps, -1)], dim=1).numpy()


def example(path, tokens, prompt_length, states):
    path.write_bytes(b"".join(Example.encode(tokens, prompt_length, states)))
    return Example(path)


def test_unrolled_steps_equal_drafting_from_each_position(tmp_path):
    expected = Reference(DRAFTS["original"], reference("llama"))
    draft = load_draft(draft_checkpoint("original"), tm.load(checkpoint("llama"), weights="abstract"))
    texts = [random_tokens(length, seed=length).tolist() for length in (7, 11)]
    parts = [
        example(tmp_path / str(n), text, 2, states_of(expected.target, text, draft.taps)).rows()
        for n, text in enumerate(texts)
    ]
    packed = Rows(*(column[None] for column in joined(parts, 16)))
    logits = np.array(jax.jit(lambda draft, rows: list(unrolling.unroll(draft, rows, 4)))(draft, packed))
    for first, text in zip((0, 5), texts, strict=True):
        for row in range(len(text) - 5):
            wanted, _ = expected.propose(text[: row + 2], 4, forced=text[row + 2 :])
            np.testing.assert_allclose(logits[range(4), 0, first + row + np.arange(4)], wanted, atol=1e-4)
    assert packed.label[0, :14].tolist() == texts[0][2:] + texts[1][2:]


def test_verifications_are_counted_as_an_engine_would_take_them():
    hits = np.array([[1, 0, 1, 1, 1, 1], [0, 1, 0, 1, 0, 1]], bool)
    # One draft a step starts at rows 0, 2 and 4. Two start at 0 (both right), 3 (one right) and 5.
    assert unrolling.tokens_per_verification([hits], 1) == 6 / 3
    assert unrolling.tokens_per_verification([hits[:, :3], hits], 2) == 9 / 4
    assert unrolling.tokens_per_verification([hits & False], 2) == 1


def test_the_vocabulary_prefers_tokens_that_many_answers_have():
    answers = [np.array([90, 70, *[80] * 50]), *[np.array([90, 70])] * 9]
    ids, counts = start.vocabulary(answers, 3, 100)
    assert (ids.tolist(), counts.tolist()) == ([0, 70, 90], [0, 10, 10])


def test_an_epoch_is_shuffled_once_and_takes_each_example_once(tmp_path, monkeypatch):
    examples = [example(tmp_path / str(n), [n] * 6, 2, np.zeros((5, 3, 2))) for n in range(1, 14)]
    seeds, make = [], np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed: seeds.append(seed) or make(seed))
    assert sorted(next(Batches(examples, 4 * 13)).label[0, ::4]) == list(range(1, 14))
    assert seeds == [0]


def test_batches_are_full_and_resume(tmp_path):
    examples = [example(tmp_path / str(n), [n] * n, 2, np.zeros((n - 1, 3, 2))) for n in range(5, 12)]
    batches = Batches(examples, 32)
    first = next(batches)
    assert first.label.shape == (1, 32) and first.label.all()
    resumed = Batches(examples, 32, batches.taken)
    for _ in range(3):
        np.testing.assert_array_equal(next(resumed).label, next(batches).label)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt-oss", "deepseek"])
def test_recorded_states_survive_chunks_prefix_hits_and_preemption(family):
    sizes = {"max_num_seqs": 3, "max_num_batched_tokens": 16, "block_size": 4, "num_blocks": 14}
    llm, model = tm.LLM(checkpoint(family), max_model_len=40, **sizes), reference(family)
    prompts = [[*range(8), *random_tokens(n, seed=n).tolist()] for n in (12, 3, 9, 5, 10)]
    params = tm.SamplingParams(temperature=0, max_tokens=18)
    jobs = [(n, {"prompt_token_ids": prompt}, params) for n, prompt in enumerate(prompts)]
    found = list(recording.answers(llm, (1,), jobs))
    assert sorted(n for n, *_ in found) == list(range(5))
    assert llm.stats()["cached_tokens"] and llm.stats()["preemptions"]
    for n, prompt, answer, states in found:
        assert prompt == prompts[n] and len(answer) == 18 and len(states) >= len(prompt + answer) - 9
        wanted = states_of(model, prompt + answer, (1,))[-len(states) :]
        np.testing.assert_allclose(states.astype(np.float32), wanted, rtol=2**-8, atol=1e-4)
    ids = np.array([3, 77])
    layers = model.get_input_embeddings(), model.lm_head
    for rows, layer in zip(recording.tables(llm.engine.model, ids), layers, strict=True):
        np.testing.assert_allclose(rows, layer.weight.detach()[ids], atol=1e-6)
