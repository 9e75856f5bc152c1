import json
from itertools import groupby

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.replies import WEATHER, tokens_of
from tests.server.scripted import ARGUMENTS, CALL, EVERYTHING, events_of, scripted
from tests.server.servers import refusal, until

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER}]
ASKED = {"model": "tiny", "input": "Hi"}


@pytest.fixture(scope="module")
def server():
    with scripted() as running:
        yield running


def test_thinking_text_and_calls_are_items_of_the_clients_types(server):
    server.says = EVERYTHING
    reply = Response.model_validate(server.http.post("/v1/responses", json=ASKED | {"tools": TOOLS}).json())
    thinking, message, *calls = reply.output
    assert (thinking.content[0].text, message.content[0].text) == ("Is it cold?", "Let me look.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", ARGUMENTS)] * 2
    assert reply.status == "completed" and calls[0].call_id != calls[1].call_id
    assert reply.usage.output_tokens_details.reasoning_tokens == len("Is it cold?")


def test_events_come_in_their_order_and_add_up(server):
    server.says = EVERYTHING
    events = events_of(server.http.post("/v1/responses", json=ASKED | {"tools": TOOLS, "stream": True}))
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(name, *, part):
        inner = [f"{name}.delta", f"{name}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert [name for name, _ in groupby(event["type"].removeprefix("response.") for event in events)] == [
        *("created", "in_progress", *item("reasoning_text", part=True), *item("output_text", part=True)),
        *(*item("function_call_arguments", part=False) * 2, "completed"),
    ]
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == output
    for each in output:
        pieces = [
            event["delta"] for event in events if event.get("item_id") == each["id"] and "delta" in event
        ]
        assert "".join(pieces) == (each.get("arguments") or each["content"][0]["text"])
    assert len(pieces) > 2


def test_the_stream_helper_parses_structured_output(server):
    class Sky(pydantic.BaseModel):
        is_clear: bool

    server.says = None
    no_thinking = {str(token): -100 for token in tokens_of("<think><")}
    prompt = {"extra_body": {"logit_bias": no_thinking, "seed": 0}, "max_output_tokens": 200}
    with server.client.responses.stream(**ASKED, text_format=Sky, **prompt) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        assert stream.get_final_response().output_parsed == Sky.model_validate_json(text)


def test_a_follow_up_reads_as_the_same_chat_does(server):
    create = server.client.responses.create
    server.says = f"Let me look.\n{CALL}"
    first = create(**ASKED, instructions="OLD RULES", tools=TOOLS)
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}
    server.says = "Cold."
    asked = {"model": "tiny", "instructions": "RULES", "tools": TOOLS}
    hi = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    create(**asked, input=[result], previous_response_id=first.id)
    create(**asked, input=[hi, *first.output, result], store=False)
    create(**asked, input=[hi, *({"id": item.id} for item in first.output), result])
    function = {"name": "weather", "arguments": call.arguments}
    messages = [
        {"role": "system", "content": "RULES"},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Let me look.", "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "Snow"},
    ]
    server.chat(messages=messages, tools=[{"function": {"name": "weather", "parameters": WEATHER}}])
    assert server.prompts[-4:] == [server.prompts[-1]] * 4 and "Snow" in server.prompts[-1]


def test_a_call_that_is_cut_short_is_incomplete(server):
    server.says = CALL
    asked = ASKED | {"tools": TOOLS, "stream": True, "max_output_tokens": 55}
    last = events_of(server.http.post("/v1/responses", json=asked))[-1]
    assert last["type"] == "response.incomplete"
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert {item["status"] for item in last["response"]["output"]} == {"incomplete"}


def test_responses_are_got_deleted_and_forgotten():
    with scripted(store_bytes=6000) as server:
        responses = server.client.responses
        server.says = "Hello"
        first = responses.create(**ASKED, metadata={"a": "b"})
        assert responses.retrieve(first.id) == first and first.metadata == {"a": "b"}
        responses.delete(first.id)
        unstored = responses.create(**ASKED, store=False)
        too_large = responses.create(**ASKED, metadata={"a": "b" * 6000})
        assert too_large.to_dict()["store"] is False
        oldest, *_, newest = (responses.create(**ASKED) for _ in range(6))
        assert responses.retrieve(newest.id).output_text == "Hello"
        for gone in (first, unstored, too_large, oldest):
            for call in (responses.retrieve, responses.delete):
                with pytest.raises(openai.NotFoundError):
                    call(gone.id)
            with pytest.raises(openai.NotFoundError):
                responses.create(**ASKED, previous_response_id=gone.id)
    with scripted(store_seconds=0.2) as server:
        server.says = "Hello"
        path = f"/v1/responses/{server.client.responses.create(**ASKED).id}"
        until(lambda: server.http.get(path).status_code == 404)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"tools": [{"type": "web_search"}]}, "'web_search' is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search' is not supported"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "x"}}, "not among"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"truncation": "auto"}, "truncation"),
        ({"input": []}, "`input` is required"),
        ({"input": [{"type": "computer_call"}]}, "computer_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": [{"type": "function_call_output", "call_id": "x", "output": ""}]}, "No earlier"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "/a.png"}]}]},
            "data: URL",
        ),
        ({"input": "\ud800"}, "Unicode"),
        ({"max_output_tokens": 10**6}, "maximum context"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, body, named):
    assert (
        named.lower() in refusal(server.http.post("/v1/responses", content=json.dumps(ASKED | body))).lower()
    )


def test_a_chat_streams_arguments_as_they_are_written(server):
    server.says = EVERYTHING
    tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
    messages = [{"role": "user", "content": "Hi"}]
    deltas = [chunk.choices[0].delta for chunk in server.chat(messages=messages, tools=tools, stream=True)]
    pieces = [call for delta in deltas for call in delta.tool_calls or () if call.index == 1]
    assert [call.function.name for call in pieces[:3]] == ["weather", None, None]
    assert "".join(call.function.arguments for call in pieces) == json.dumps(ARGUMENTS)
