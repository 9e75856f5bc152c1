"""Earlier calls and their results, from the shape that clients send to one that a template shows."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from tpu_models.engine.frontend.prompts import text_of
from tpu_models.engine.frontend.replies.formats import Format, Message, as_json
from weight_mapping.errors import InputError

_TEACHING = """You can call these tools:

{tools}

To call one, write this, with the tool's name and its arguments as a JSON object:

{example}

Its result comes in the next message. Where no tool helps, answer in plain text."""


def normalized(messages: list[Message]) -> list[Message]:
    """Copies, with arguments as dicts, no empty fields, and results in the order of their calls."""
    cleaned = [_cleaned(message) for message in messages]
    return [each for message, results in _turns(cleaned) for each in (message, *results)]


def serial(messages: list[Message]) -> Iterator[Message]:
    """One call to a message, each followed by its result."""
    for message, results in _turns(messages):
        calls = message.get("tool_calls")
        if not calls:
            yield from (message, *results)
            continue
        for index, (call, result) in enumerate(itertools.zip_longest(calls, results)):
            if call:
                yield ({"role": message["role"], "content": ""} if index else message) | {
                    "tool_calls": [call]
                }
            if result:
                yield result


def folded(messages: list[Message], markup: Format) -> Iterator[Message]:
    """For a template that knows no tools: calls as the assistant's text, and results as the user's."""
    for message, results in _turns(messages):
        if calls := [call["function"] for call in message.pop("tool_calls", ())]:
            written = markup.write([(call["name"], call["arguments"]) for call in calls])
            message["content"] = _joined(message["content"], written, "\n")
        yield message
        if results:
            texts = (f"<tool_response>\n{text_of(each['content'])}\n</tool_response>" for each in results)
            yield {"role": "user", "content": "\n".join(texts)}


def taught(messages: list[Message], tools: list[Any], markup: Format) -> list[Message]:
    """For a template that ignores `tools`: the system message describes them."""
    lesson = _TEACHING.format(
        tools="\n".join(as_json(tool.get("function", tool)) for tool in tools),
        example=markup.write([("tool_name", {"argument": "value"})]),
    )
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": lesson}, *messages]
    return [messages[0] | {"content": _joined(messages[0]["content"], lesson, "\n\n")}, *messages[1:]]


def _turns(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, and the results that follow it. Templates show no ids, so only order pairs them."""
    starts = [at for at, message in enumerate(messages) if message["role"] != "tool" or not at]
    for start, end in itertools.pairwise([*starts, len(messages)]):
        message, *results = messages[start:end]
        places = {str(call.get("id")): at for at, call in enumerate(message.get("tool_calls", ()))}
        yield (
            message,
            sorted(results, key=lambda each: places.get(str(each.get("tool_call_id")), len(places))),
        )


def _cleaned(message: Message) -> Message:
    """Templates ask whether a key is there, and clients send `null` and `[]`."""
    message = {key: value for key, value in message.items() if value is not None}
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if not all(isinstance(message.get(key, ""), str) for key in ("reasoning_content", "thinking")):
        raise InputError("A message's `reasoning_content` is a string.")
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise InputError(f"A message's `tool_calls` is a list, not {calls!r:.80}.")
        message["tool_calls"] = [_call(call) for call in calls]
    return message


def _call(call: Any) -> dict[str, Any]:
    """From OpenAI's shape, transformers' flat one, or a `ToolCall`."""
    if not isinstance(call, Mapping):
        call = {key: getattr(call, key, None) for key in ("id", "name", "arguments")}
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise InputError(f"A tool call needs a `function` with a `name`: {call!r:.80}.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # A malformed call is shown as it was made.
            arguments = json.loads(arguments)
    return {**call, "type": "function", "function": {"name": name, "arguments": arguments}}


def _joined(content: Any, text: str, gap: str) -> Any:
    if isinstance(content, str):
        return content + gap + text if content else text
    return [*content, {"type": "text", "text": gap + text}]
