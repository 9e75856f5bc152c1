"""What a family's markup must say about itself, and the two that put calls between tags."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from tpu_models.engine.frontend.grammars import Grammar
from tpu_models.engine.frontend.replies.calls import parse_partial
from tpu_models.engine.frontend.replies.reader import Calls, Reader, Reading
from tpu_models.engine.requests.submission import Opening
from weight_mapping.errors import InputError

Message = dict[str, Any]
StringParameters = Mapping[str, Mapping[str, bool]]
"""As `Markup.tools`."""


class Format(ABC):
    signs: tuple[str, ...]
    """A chat template with one of these is in this format."""
    markers: tuple[str, ...]
    """What the parser must see, even as special tokens."""
    ends: tuple[str, ...] = ()
    """Tokens that end a turn of calls, which generation_config.json may not list."""

    thinking = ("<think>", "</think>", "\n\n")
    """What opens it, what closes it, and what follows."""
    answer = ""
    """What comes before the content."""

    # Calls are written as: opener, lead-in, each one's framed arguments with the separator between, closer.
    opener = ""
    lead_in = ""
    separator = ""
    closer = ""
    frame: tuple[str, str]
    """What stands before and after the arguments, with `NAME` for the tool's."""
    bare = False
    """Whether calls may begin without the opener."""
    padded = False
    """Whether line breaks may come before the thinking and before the answer."""
    parallel = True
    """Whether a turn can make several calls."""
    serial_history = False
    """Whether the template shows only one call in a message."""

    def read(self, reader: Reader, opening: Opening) -> Reading[None]:
        if opening != "answer":
            yield from reader.space()
            if (yield from reader.take(self.thinking[0])) or opening == "thinking":
                reader.release()
                yield from reader.pour(reader.reasoning, self.thinking[1])
                yield from reader.take("\n\n", "\n")
                reader.release()
        if reader.tools:
            yield from self.read_calls(reader)
        yield from reader.pour(reader.content)

    @abstractmethod
    def read_calls(self, reader: Reader) -> Reading[None]:
        """Read content and calls to the end."""

    def decode_begun(self, text: str, tools: StringParameters) -> Calls:
        """The calls in an unfinished text, with their arguments so far. By default the names are JSON too."""
        value = parse_partial(text.removeprefix(self.opener))
        return [
            (call["name"], call[key])
            for call in (value if isinstance(value, list) else [value])
            for key in ("arguments", "parameters")
            if isinstance(call, dict) and isinstance(call.get(key), dict) and next(reversed(call)) != "name"
        ]

    def around(self, name: str) -> tuple[str, str]:
        return self.frame[0].replace("NAME", name), self.frame[1]

    def spelled(self, arguments: Any) -> str:
        """A call's arguments as they stand in its frame."""
        return as_json(arguments)

    def write(self, calls: Calls) -> str:
        framed = (self.spelled(arguments).join(self.around(name)) for name, arguments in calls)
        return ("" if self.bare else self.opener) + self.lead_in + self.separator.join(framed) + self.closer

    def call_rule(self, grammar: Grammar, name: str, schema: Mapping[str, Any]) -> str:
        """The Lark for one framed call whose arguments fit the schema."""
        return f" {grammar.schema(schema)} ".join(map(grammar.literal, self.around(name)))

    def adapt(self, messages: list[Message], tools: list[Any]) -> tuple[list[Message], list[Any]]:
        """A conversation and its tools as this family's templates take them."""
        return messages, tools


class Qwen(Format):
    """Also the format that models without one are taught."""

    signs = ("<tool_call>",)
    markers = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    opener = "<tool_call>"
    separator = "\n<tool_call>"
    frame = ('\n{"name": "NAME", "arguments": ', "}\n</tool_call>")

    def read_calls(self, reader: Reader) -> Reading[None]:
        while (yield from reader.pour(reader.content, self.opener)):
            yield from reader.space()
            if (yield from reader.take("{")):
                yield from reader.code("</tool_call>")
            reader.call(lambda text: json_calls(text.removeprefix(self.opener).removesuffix("</tool_call>")))


def _tag(name: str) -> str:
    return f"<\N{FULLWIDTH VERTICAL LINE}{name.replace(' ', '▁')}\N{FULLWIDTH VERTICAL LINE}>"


class DeepSeek(Format):
    begin = _tag("tool call begin")
    middle = _tag("tool sep")
    end = _tag("tool call end")
    opener = _tag("tool calls begin")
    separator = "\n"
    closer = _tag("tool calls end")
    frame = (f"{begin}function{middle}NAME\n```json\n", f"\n```{end}")
    signs: tuple[str, ...] = (opener,)
    markers: tuple[str, ...] = ("<think>", "</think>", opener, begin, middle, end, closer)

    # V3.1 writes the name before the middle tag, and no fence.
    head = re.compile(rf"{begin}(?:function{middle}(\S+)\s+```(?:json)?|([^\s<]+){middle})")

    def read_calls(self, reader: Reader) -> Reading[None]:
        while found := (yield from reader.pour(reader.content, self.opener, self.begin)):
            yield from reader.space()
            if found == self.begin or (yield from reader.take(self.begin)):
                yield from reader.code(self.end)
            if reader.call(self._decode):
                yield from reader.space()
                if (yield from reader.take(self.closer)):
                    reader.release()

    def decode_begun(self, text: str, tools: StringParameters) -> Calls:
        return [(name, parse_partial(arguments)) for name, arguments in self._decode(text)]

    def adapt(self, messages: list[Message], tools: list[Any]) -> tuple[list[Message], list[Any]]:
        """Its templates take the arguments as text."""
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return messages, tools

    def _decode(self, text: str) -> Calls:
        text = text.removeprefix(self.opener).lstrip().removesuffix(self.end).rstrip().removesuffix("```")
        head = self.head.match(text)
        return [(next(filter(None, head.groups())), text[head.end() :])] if head else []


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"Tools and their arguments must be JSON: {error}") from None


def json_calls(text: str) -> Calls:
    """From `{"name": ..., "arguments": ...}` or a list of such. Llama says `parameters`."""
    value = json.loads(text, strict=False)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        name = call["name"]
        key, *others = call.keys() - {"name", "type", "id"} or {"arguments"}
        if others or key not in ("arguments", "parameters"):
            return []
        calls.append((name, call.get(key, {})))
    return calls
