"""The engine's boundary: submissions as data, handles, and additions to a step from outside."""

from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

import tpu_models as tm
from tests.texts import text_checkpoint, text_reference
from tpu_models.distributed import hosts
from tpu_models.engine.device.inputs import StepInput
from tpu_models.engine.requests import serialization
from tpu_models.engine.requests.adapter import Adapter
from tpu_models.engine.requests.attachments import Attachments, Piece

SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 4, "max_model_len": 96}
PROMPT = list(b"Once upon a time, upon a hill")
GREEDY = tm.SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


@pytest.fixture(scope="module")
def llm():
    return tm.LLM(text_checkpoint(), **SIZES)


def outputs(llm, submissions):
    deltas = sorted(llm.engine.complete(submissions), key=lambda delta: (delta.prompt, delta.output.index))
    return [delta.output for delta in deltas]


def sent(submissions, known=()):
    data = hosts.encode(serialization.to_data(submissions, known))
    return serialization.from_data(hosts.decode(data), known), len(data)


def test_a_submission_gives_the_same_output_after_a_trip_as_data(llm):
    params = tm.SamplingParams(
        n=2, top_k=2**70, stop="\ud800", logit_bias={np.int64(97): 3}, min_tokens=np.int32(2)
    )
    tools = [{"type": "function", "function": {"name": "f"}}]
    submissions = [
        llm.frontend.prepare("Hi", params),
        llm.frontend.prepare("Hi", tm.SamplingParams(structured_outputs={"regex": "[a-z]{9}"})),
        llm.frontend.prepare_chat([{"role": "user", "content": "Hi"}], None, tools=tools),
    ]
    assert outputs(llm, sent(submissions)[0]) == outputs(llm, submissions)


def test_arrays_survive_the_trip_and_a_known_adapter_is_not_sent(llm):
    adapter = Adapter.of({"layers.0.mlp.up_proj": (np.ones((8, 512), "f4"), np.ones((512, 8), "f4"))})
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    attachments = Attachments([Piece(1, 3, "image", pixels, b"key")], np.arange(6).reshape(2, 3))
    submission = replace(llm.frontend.prepare("Hi"), adapter=adapter, attachments=attachments)
    (copy,), size = sent([submission])
    assert Adapter.of(copy.adapter.factors) == adapter and copy.cache_key == submission.cache_key
    assert copy.attachments.identity(0, 3) == attachments.identity(0, 3)
    np.testing.assert_array_equal(copy.attachments.pieces[0].pixels, pixels)
    assert sent([submission], [adapter])[1] < 2000 < size


def test_a_submission_can_end_without_sampling(llm):
    submission = replace(llm.frontend.prepare(PROMPT), max_length=len(PROMPT), readout="states")
    before = llm.stats()["generated_tokens"]
    (delta,) = llm.engine.complete([submission])
    assert (delta.output.token_ids, delta.output.finish_reason) == ([], "length")
    assert llm.stats()["generated_tokens"] == before and llm.stats()["used_pages"] == 0
    with torch.no_grad():
        expected = text_reference().model(torch.tensor([PROMPT])).last_hidden_state[0]
    np.testing.assert_allclose(
        np.concatenate([rows[:, 0] for _, rows in delta.readouts]), expected, atol=1e-4
    )


class Offsets(NamedTuple):
    rows: Any

    def apply(self, model, x, pass_):
        return x + self.rows


class AddToEmbeddings(StepInput):
    def set_model(self, model, weights):
        self.width = model.config.hidden_size

    def fill(self, batch, placed):
        wanted = [(row, work) for row, work in placed if "offset" in work[0].submission.extras]
        batch = self.blank(batch) if wanted else batch
        for row, (request, start, end) in wanted:
            batch.payloads[-1].rows[row : row + end - start] = request.submission.extras["offset"]
        return batch

    def blank(self, batch):
        return batch.with_payload(Offsets(np.zeros((len(batch.tokens), self.width), np.float32)))


def test_a_step_input_from_outside_changes_only_its_own_requests():
    llm, reference = tm.LLM(text_checkpoint(), **SIZES), text_reference()
    llm.engine.add_input(AddToEmbeddings())
    offsets = np.random.default_rng(0).normal(size=(2, reference.config.hidden_size)).astype(np.float32)
    plain = llm.frontend.prepare(PROMPT, GREEDY)
    found = outputs(llm, [plain, *(replace(plain, extras={"offset": each}) for each in offsets)])
    for output, offset in zip(found, [0 * offsets[0], *offsets], strict=True):
        embeddings = reference.get_input_embeddings()(torch.tensor([PROMPT + output.token_ids]))
        logits = reference(inputs_embeds=embeddings + torch.tensor(offset)).logits
        assert logits[0, len(PROMPT) - 1 : -1].argmax(-1).tolist() == output.token_ids
    assert len({tuple(output.token_ids) for output in found}) == 3 and llm.stats()["cached_tokens"] == 0


def test_a_decoding_step_sends_only_the_table_entries_that_changed(llm, monkeypatch):
    runner, sizes = llm.engine._runner, []
    forward = runner.forward

    def counted(plans):
        sizes.append(len(plans[0].table_changes[0]) if plans[0].table_changes else 0)
        return forward(plans)

    monkeypatch.setattr(runner, "forward", counted)
    llm.generate([1, 2], replace(GREEDY, max_tokens=10))
    assert sizes[1:] == [0, 0, 1, 0, 0, 0, 1, 0, 0]


def test_the_host_runs_at_most_one_step_ahead_in_a_long_prompt(monkeypatch):
    llm, steps = tm.LLM(text_checkpoint(), **SIZES | {"max_num_batched_tokens": 4}), []
    runner = llm.engine._runner
    sample = runner.sample

    def slow(plans, computed):
        steps.append(hidden := mock.Mock(wraps=computed.hidden))
        return sample(plans, computed._replace(hidden=hidden))

    monkeypatch.setattr(runner, "sample", slow)
    running = llm.engine.run([llm.engine.add(llm.frontend.prepare(PROMPT))])
    for _ in range(4):
        next(running)
    assert [hidden.block_until_ready.called for hidden in steps[:3]] == [True] * 3
