import json
from itertools import groupby

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from tests.replies import HI, WEATHER, tokens_of
from tests.server.scripted import ARGUMENTS, CALL, EVERYTHING, events_of, scripted

TOOLS = [{"name": "weather", "description": "The sky.", "input_schema": WEATHER}]
ASKED = {"model": "tiny", "messages": HI, "max_tokens": 400}
HINT = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def server():
    with scripted(api_key="secret") as running:
        running.http.headers["x-api-key"] = "secret"
        yield running


def shown(message):
    return [getattr(block, {"tool_use": "input"}.get(block.type, block.type)) for block in message.content]


def test_a_whole_message_and_the_stream_helper_have_the_same_blocks(server):
    server.says = EVERYTHING
    whole = Message.model_validate(server.http.post("/v1/messages", json=ASKED | {"tools": TOOLS}).json())
    with server.anthropic.messages.stream(**ASKED, tools=TOOLS) as stream:
        streamed = stream.get_final_message()
    count = server.anthropic.messages.count_tokens(model="tiny", messages=HI, tools=TOOLS).input_tokens
    assert count == len(tokens_of(server.prompts[-1]))
    for message in (whole, streamed):
        assert shown(message) == ["Is it cold?", "Let me look.", ARGUMENTS, ARGUMENTS]
        assert (message.stop_reason, message.usage.output_tokens) == (
            "tool_use",
            len(tokens_of(EVERYTHING)) + 1,
        )
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
    assert streamed.usage.cache_read_input_tokens


def test_events_come_in_their_order(server):
    server.says = EVERYTHING
    events = events_of(server.http.post("/v1/messages", json=ASKED | {"tools": TOOLS, "stream": True}))
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    names = [name for name, _ in groupby(event["type"] for event in events)]
    assert names == ["message_start", *block * 4, "message_delta", "message_stop"]
    assert sum("partial_json" in event.get("delta", {}) for event in events) > 4


def test_blocks_read_as_the_same_chat_does(server):
    server.says = f"Let me look.\n{CALL}"
    first = server.anthropic.messages.create(**ASKED, tools=TOOLS)
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "Snow", **HINT}
    turns = [*HI, {"role": "assistant", "content": first.content}]
    turns.append({"role": "user", "content": [result, {"type": "text", "text": "Well?", **HINT}]})
    system = [{"type": "text", "text": "ONE"}, {"type": "text", "text": "TWO", **HINT}]
    server.anthropic.messages.create(**ASKED | {"messages": turns}, system=system, tools=[TOOLS[0] | HINT])
    call = {"id": "1", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
    messages = [
        {"role": "system", "content": "ONE\n\nTWO"},
        *HI,
        {"role": "assistant", "content": "Let me look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Snow"},
        {"role": "user", "content": "Well?"},
    ]
    function = {"name": "weather", "description": "The sky.", "parameters": WEATHER}
    server.chat(messages=messages, tools=[{"function": function}])
    assert server.prompts[-1] == server.prompts[-2] and "Snow" in server.prompts[-1]


def test_each_way_to_end_has_its_reason(server):
    def ending(**changes):
        message = server.anthropic.messages.create(**ASKED | changes, timeout=60)
        return shown(message), message.stop_reason, message.stop_sequence

    server.says = "one two three"
    assert ending(max_tokens=10**6) == (["one two three"], "end_turn", None)
    assert ending(max_tokens=3) == (["one"], "max_tokens", None)
    assert ending(stop_sequences=[" two"]) == (["one"], "stop_sequence", " two")
    full = [{"role": "user", "content": "x" * (4096 - 3 - len("_user:;assistant:"))}]
    assert ending(messages=full) == (["one"], "model_context_window_exceeded", None)
    ending(messages=[*HI, {"role": "assistant", "content": "Zero"}])
    assert server.prompts[-1].endswith("assistant:Zero")


def test_a_named_tool_is_enforced(server):
    server.says = None
    no_thinking = {"logit_bias": {str(tokens_of("<think>")[0]): -100}, "temperature": 0}
    choice = {"type": "tool", "name": "weather"}
    message = server.anthropic.messages.create(
        **ASKED, tools=TOOLS, tool_choice=choice, extra_body=no_thinking
    )
    assert message.stop_reason == "tool_use" and "city" in message.content[-1].input


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"max_tokens": None}, 400, "`max_tokens` is required"),
        ({"model": "other"}, 404, "other"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "web_search_20250305"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, 400, "document"),
        (
            {"messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "x"}]}]},
            400,
            "'x'",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, 400, "thinking"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, 400, "not among"),
    ],
)
def test_errors_have_anthropics_shape(server, body, status, named):
    response = server.http.post("/v1/messages", json=ASKED | body)
    error = ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, named in error.message) == (status, True), error
    assert error.type == {400: "invalid_request_error", 404: "not_found_error"}[status]


def test_a_wrong_key_is_refused(server):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        server.anthropic.with_options(api_key="wrong").messages.create(**ASKED)
    assert ErrorResponse.model_validate(caught.value.body).error.type == "authentication_error"
