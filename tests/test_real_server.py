"""The official client against `tpu-models serve` on SmolLM2-135M-Instruct."""

import json
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

from tests.families import log_softmax, reference_logits
from tests.server.servers import command, until, when_ready
from tpu_models.cli.options import DEFAULT_MODEL

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ASKED = {"model": DEFAULT_MODEL, "messages": QUESTION}


@pytest.fixture(scope="module")
def server():
    with command(DEFAULT_MODEL, "--port", 0, "--dtype", "float32", "--max-num-batched-tokens", 64) as process:
        yield when_ready(process)
        process.terminate()
        assert process.wait(30) == 0


@pytest.fixture(scope="module")
def reference():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(DEFAULT_MODEL)


def test_the_answer_is_that_of_transformers_whole_and_streamed(server, reference):
    model, tokenizer = reference
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=32)[0, length:]
    expected = tokenizer.decode(tokens, skip_special_tokens=True)
    (choice,) = server.chat(**ASKED).choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop") and "Paris" in expected
    *chunks, last = server.chat(**ASKED, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (length, len(tokens))
    assert last.usage.prompt_tokens_details.cached_tokens == (length - 1) // 16 * 16


def test_an_echo_has_the_scores_of_transformers_and_the_offsets_of_its_tokenizer(server, reference):
    model, tokenizer = reference
    text = "Rain 🌧 fell on the café's roof."
    encoded = tokenizer(text, return_offsets_mapping=True)
    tokens = encoded["input_ids"]
    reply = server.complete(model=DEFAULT_MODEL, prompt=tokens, echo=True, max_tokens=0, logprobs=1)
    (choice,), rows = reply.choices, log_softmax(reference_logits(model, [tokens])[0])
    assert choice.text == text
    assert choice.logprobs.text_offset == [start for start, _ in encoded["offset_mapping"]]
    expected = rows[range(len(tokens) - 1), tokens[1:]]
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)


def test_a_schema_a_tool_and_a_plain_chat_share_a_batch(server):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=12)
        is_large: bool

    tools = [{"type": "function", "function": {"name": "look_up", "parameters": Capital.model_json_schema()}}]
    forced = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "look_up"}}}
    with ThreadPoolExecutor(3) as pool:
        parsed = pool.submit(
            server.client.chat.completions.parse, **ASKED, response_format=Capital, temperature=0
        )
        called, plain = (
            pool.submit(server.chat, **ASKED, **forced),
            pool.submit(server.chat, **ASKED, logprobs=True),
        )
    assert parsed.result().choices[0].message.parsed.city == "Paris"
    (call,) = called.result().choices[0].message.tool_calls
    assert call.function.name == "look_up" and Capital(**json.loads(call.function.arguments))
    (choice,) = plain.result().choices
    spelled = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode()
    assert spelled == choice.message.content + "<|im_end|>"


def test_closing_a_stream_stops_its_work(server):
    before = server.metric("generated_tokens_total")
    with server.chat(**ASKED, stream=True, max_tokens=4000, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    until(lambda: server.metric("used_pages") == 0)
    assert server.metric("generated_tokens_total") - before < 50
