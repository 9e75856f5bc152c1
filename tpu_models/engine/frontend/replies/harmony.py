"""GPT-OSS's answers: a series of messages, whose headers name a channel and may name a tool."""

import re
from collections.abc import Collection
from typing import Any

from tpu_models.engine.frontend.prompts import text_of
from tpu_models.engine.frontend.replies.calls import parse_partial
from tpu_models.engine.frontend.replies.formats import Format, Message, Opening, StringParameters
from tpu_models.engine.frontend.replies.reader import Calls, Reader, Reading

_START = "<|start|>"
_CHANNEL = "<|channel|>"
_MESSAGE = "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
# Models put the recipient before or after the channel, repeat the channel, and leave out `to=` or spaces.
_RECIPIENT = re.compile(r"(?:to=\s*functions\.|functions\.|to=\s*(?!assistant\b))([^\s<]+)")
_HEADER = re.compile(r"<\|start\|>\s*(?:assistant)?|<\|channel\|>\s*(?:analysis|commentary|final)?|<\|\w+\|>")


class Harmony(Format):
    signs = (_CHANNEL,)
    markers = (_START, _CHANNEL, _MESSAGE, "<|constrain|>", *_ENDS)
    ends = ("<|call|>",)
    thinking = (f"{_CHANNEL}analysis{_MESSAGE}", "<|end|>", f"{_START}assistant")
    answer = f"{_CHANNEL}final{_MESSAGE}"
    frame = (f"{_CHANNEL}commentary to=functions.NAME <|constrain|>json{_MESSAGE}", "")
    parallel = False
    serial_history = True

    def read(self, reader: Reader, opening: Opening) -> Reading[None]:
        if opening == "answer":
            yield from reader.pour(reader.content, _START, _CHANNEL, *_ENDS)
        yield from self.read_calls(reader)

    def read_calls(self, reader: Reader) -> Reading[None]:
        while (yield from reader.until(_MESSAGE)):
            if _RECIPIENT.search(reader.held):
                yield from reader.code(*_ENDS)
                reader.call(lambda text: _decode(text, reader.tools))
                continue
            header = reader.release()
            stray = re.split(r"<\|(?:start|channel|message)\|>", header, maxsplit=1)[0]
            reader.content.write(_HEADER.sub("", stray).strip())
            field = reader.reasoning if re.search(r"<\|channel\|>\s*analysis", header) else reader.content
            field.write("\n" * field.begun)
            yield from reader.pour(field, _START, _CHANNEL, *_ENDS)
        reader.content.write(_HEADER.sub("", reader.release()))

    def decode_begun(self, text: str, tools: StringParameters) -> Calls:
        return [(name, parse_partial(body)) for name, body in _decode(text, tools) if body]

    def adapt(self, messages: list[Message], tools: list[Any]) -> tuple[list[Message], list[Any]]:
        """Its template shows one system message, wants descriptions, and says `thinking` for reasoning."""
        for message in messages:
            thoughts = [message.get("thinking") or message.get("reasoning_content")]
            if "tool_calls" in message:
                thoughts = [*thoughts, text_of(message["content"])]
                message["content"] = ""
            if any(thoughts):
                message["thinking"] = "\n\n".join(filter(None, thoughts))
        turns = [message for message in messages if message["role"] not in ("system", "developer")]
        rules = [text_of(each["content"]) for each in messages if each["role"] in ("system", "developer")]
        system = [{"role": "system", "content": "\n\n".join(rules)}] if rules else []
        functions = [tool.get("function", tool) for tool in tools]
        return system + turns, [
            {"type": "function", "function": {**each, "description": each.get("description") or ""}}
            for each in functions
        ]


def _decode(text: str, tools: Collection[str]) -> Calls:
    header, _, body = text.partition(_MESSAGE)
    name = _RECIPIENT.findall(header)[0]
    for end in _ENDS:
        body = body.removesuffix(end)
    return [(name if name in tools else re.sub(r"\.?(?:commentary|json)+$", "", name), body.strip() or {})]
