"""The official client against `tpu-models serve` on SmolLM2-135M-Instruct."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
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


def test_the_three_chat_routes_give_one_answer_whole_and_streamed(server):
    expected = server.chat(**ASKED).choices[0].message.content
    responses, messages = server.client.responses, server.anthropic.messages
    asked = {"model": DEFAULT_MODEL, "input": QUESTION[0]["content"], "temperature": 0}
    with responses.stream(**asked) as stream:
        assert stream.get_final_response().output_text == responses.create(**asked).output_text == expected
    asked = ASKED | {"max_tokens": 100, "extra_body": {"temperature": 0}}
    with messages.stream(**asked) as stream:
        assert "".join(stream.text_stream) == messages.create(**asked).content[0].text == expected


@pytest.mark.parametrize("streams", [False, True])
def test_an_agent_calls_its_tool_and_answers(server, streams, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_tracing_disabled(True)
    cities = []

    @agents.function_tool
    def weather(city: Literal["Paris", "Oslo"]) -> str:
        """Today's weather in a city."""
        cities.append(city)
        return "Snow"

    async def run():
        plain = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="none", http_client=plain
        ) as client:
            settings = agents.ModelSettings(tool_choice="weather", temperature=0, max_tokens=48)
            model = agents.OpenAIResponsesModel(DEFAULT_MODEL, client)
            agent = agents.Agent("forecaster", tools=[weather], model=model, model_settings=settings)
            if not streams:
                return await agents.Runner.run(agent, "What is the weather in Oslo?")
            result = agents.Runner.run_streamed(agent, "What is the weather in Oslo?")
            assert [event async for event in result.stream_events()]
            return result

    result = asyncio.run(run())
    kinds = [item.type for item in result.new_items]
    assert kinds[:2] == ["tool_call_item", "tool_call_output_item"] and kinds[-1] == "message_output_item"
    assert cities[0] == "Oslo" and result.final_output


def test_closing_a_stream_stops_its_work(server):
    before = server.metric("generated_tokens_total")
    with server.chat(**ASKED, stream=True, max_tokens=4000, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    until(lambda: server.metric("used_pages") == 0)
    assert server.metric("generated_tokens_total") - before < 50
