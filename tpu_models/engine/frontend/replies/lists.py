"""Formats whose calls follow a special token as JSON: Mistral's, Phi-4-mini's and Kimi's."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from tpu_models.engine.frontend.grammars import Grammar
from tpu_models.engine.frontend.prompts import text_of
from tpu_models.engine.frontend.replies.calls import parse_partial
from tpu_models.engine.frontend.replies.formats import DeepSeek, Format, Message, StringParameters, json_calls
from tpu_models.engine.frontend.replies.reader import Calls, Reader, Reading


class Mistral(Format):
    """Mistral Small 3.2, Ministral 3 and later: each call is a name and then its arguments."""

    signs: tuple[str, ...] = ("[ARGS]",)
    markers = ("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    thinking = ("[THINK]", "[/THINK]", "")
    opener = separator = "[TOOL_CALLS]"
    frame = ("NAME[ARGS]", "")
    _call = re.compile(r"\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", re.DOTALL)

    def read_calls(self, reader: Reader) -> Reading[None]:
        while (yield from reader.pour(reader.content, self.opener)):
            yield from reader.space()
            if (yield from reader.take("[")) or (yield from reader.until("{")):
                yield from reader.brackets()
            reader.call(self._decode)

    def decode_begun(self, text: str, tools: StringParameters) -> Calls:
        found = self._call.fullmatch(text.removeprefix(self.opener))
        return [(found[1], parse_partial(found[2]))] if found else super().decode_begun(text, tools)

    def adapt(self, messages: list[Message], tools: list[Any]) -> tuple[list[Message], list[Any]]:
        """Its templates take only ids of nine letters and digits."""
        _renumber(messages, lambda name, number: hashlib.sha256(b"%d" % number).hexdigest()[:9])
        return messages, [
            tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
        ]

    def _decode(self, text: str) -> Calls:
        text = text.removeprefix(self.opener)
        return [(found[1], found[2])] if (found := self._call.fullmatch(text)) else json_calls(text)


class MistralList(Mistral):
    """Mistral 7B v0.3, Mixtral 8x22B and Mistral NeMo: one list of all the calls."""

    signs = ("[TOOL_CALLS]",)
    lead_in = "["
    separator = ", "
    closer = "]"
    frame = ('{"name": "NAME", "arguments": ', "}")


class Phi4Mini(Format):
    signs = ("<|tool|>",)
    opener = "<|tool_call|>"
    lead_in = "["
    separator = ", "
    closer = "]<|/tool_call|>"
    markers = ("<think>", "</think>", opener, "<|/tool_call|>")
    frame = MistralList.frame

    def read_calls(self, reader: Reader) -> Reading[None]:
        while (yield from reader.pour(reader.content, self.opener)):
            yield from reader.code("<|/tool_call|>")
            reader.call(
                lambda text: json_calls(text.removeprefix(self.opener).removesuffix("<|/tool_call|>"))
            )

    def adapt(self, messages: list[Message], tools: list[Any]) -> tuple[list[Message], list[Any]]:
        """Its template takes the tools as JSON text in the system message."""
        if not tools:
            return messages, tools
        if messages[0]["role"] != "system":
            messages = [
                {"role": "system", "content": "You are a helpful assistant with some tools."},
                *messages,
            ]
        described = json.dumps(
            [tool.get("function", tool) for tool in tools], ensure_ascii=False, default=str
        )
        return [
            messages[0] | {"content": text_of(messages[0]["content"]), "tools": described},
            *messages[1:],
        ], []


class Kimi(DeepSeek):
    begin = "<|tool_call_begin|>"
    middle = "<|tool_call_argument_begin|>"
    end = "<|tool_call_end|>"
    opener = "<|tool_calls_section_begin|>"
    separator = ""
    closer = "<|tool_calls_section_end|>"
    frame = (f"{begin}functions.NAME:0{middle}", end)
    signs = (opener,)
    markers = ("<think>", "</think>", opener, begin, middle, end, closer)
    thinking = ("<think>", "</think>", "")
    head = re.compile(rf"{re.escape(begin)}\s*(?:functions\.)?([^\s<]+):\d+\s*{re.escape(middle)}")

    def call_rule(self, grammar: Grammar, name: str, schema: Mapping[str, Any]) -> str:
        """The model numbers its calls through the whole conversation."""
        literal = grammar.literal
        head = f"{literal(f'{self.begin}functions.{name}:')} /[0-9]{{1,6}}/ {literal(self.middle)}"
        return f"{head} {grammar.schema(schema)} {literal(self.end)}"

    def adapt(self, messages: list[Message], tools: list[Any]) -> tuple[list[Message], list[Any]]:
        """Its templates show a call's id in place of its name."""
        _renumber(messages, lambda name, number: f"functions.{name}:{number}")
        return super().adapt(messages, tools)


def _renumber(messages: list[Message], spell: Callable[[str, int], str]) -> None:
    """Give calls new ids, and their results the same. Results are in the order of their calls already."""
    count = 0
    unanswered: list[str] = []
    for message in messages:
        if message["role"] == "tool" and unanswered:
            message["tool_call_id"] = unanswered.pop(0)
        elif "tool_calls" in message:
            for number, call in enumerate(message["tool_calls"], count):
                call["id"] = spell(call["function"]["name"], number)
            unanswered = [call["id"] for call in message["tool_calls"]]
            count += len(unanswered)
