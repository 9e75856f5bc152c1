"""Formats that write a call's arguments one by one, with strings as plain text."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tpu_models.engine.frontend.grammars import ANY_TEXT, Grammar
from tpu_models.engine.frontend.prompts import text_of
from tpu_models.engine.frontend.replies.calls import parse_partial
from tpu_models.engine.frontend.replies.formats import Format, Message, StringParameters
from tpu_models.engine.frontend.replies.reader import Calls, Reader, Reading
from tpu_models.engine.frontend.replies.tools import SIMPLE_KEYWORDS, is_plain_string
from weight_mapping.errors import InputError

_PYTHON_WORDS = {"True": True, "False": False, "None": None}


class KeyValues(Format):
    key: str
    """What stands before a value, with `KEY` for its name."""
    quotes = ("", "")
    """What stands around a string, and around no other value."""
    value_end = ""
    value_gap = ""
    """What follows each value's end."""
    between = ""
    """What stands between two arguments."""
    call_end: str

    def read_calls(self, reader: Reader) -> Reading[None]:
        while (yield from reader.pour(reader.content, self.opener)):
            yield from self.read_call(reader)
            reader.call(lambda text: self.decode(text.removeprefix(self.opener), reader.tools))

    def read_call(self, reader: Reader) -> Reading[None]:
        """Through the call's end. That marker does not count inside a value."""
        raise NotImplementedError

    def decode(self, text: str, tools: StringParameters) -> Calls:
        raise NotImplementedError

    def label(self, key: str, is_string: bool) -> str:
        """What stands before a value that is plain text, or before one that is JSON."""
        return self.key.replace("KEY", key)

    def spelled(self, arguments: Any) -> str:
        pairs = arguments.items() if isinstance(arguments, Mapping) else [("arguments", arguments)]
        return self.between.join(
            self.label(key, isinstance(value, str))
            + (value.join(self.quotes) if isinstance(value, str) else super(KeyValues, self).spelled(value))
            + self.value_end
            + self.value_gap
            for key, value in pairs
        )

    def call_rule(self, grammar: Grammar, name: str, schema: Mapping[str, Any]) -> str:
        """Arguments come in the schema's order. A value that is not a plain string is JSON."""
        before, after = map(grammar.literal, self.around(name))
        if schema == {"type": "object"}:
            return f"{before} {grammar.unconstrained(self.markers, self.call_end)}"
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        known = schema.keys() <= {*SIMPLE_KEYWORDS, "additionalProperties"} and isinstance(
            properties, Mapping
        )
        if (
            not known
            or not isinstance(required, list | tuple)
            or not all(str(x) in properties for x in required)
        ):
            raise InputError(
                f"This model's calls can be held only to a schema that lists its `properties`, and that "
                f"of `{name}` does more. Move the rest into a property."
            )
        definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        between = grammar.literal(self.between)
        first = later = ""  # The arguments from here on: if none has been written yet, and if one has.
        for key, value in reversed(list(properties.items())):
            label = grammar.literal(self.label(key, is_plain_string(value)))
            pair = f"{label} {self._value_rule(grammar, value, definitions)}"
            if key in required:
                first = grammar.rule(f"{pair} {later}")
                later = grammar.rule(f"{between} {first}")
            else:
                first = f"({grammar.rule(f'{pair} {later}')}{f' | {first})' if first else ')?'}"
                first = grammar.rule(first)
                later = grammar.rule(f"({between} {pair})? {later}")
        return f"{before} {first} {after}"

    def _value_rule(self, grammar: Grammar, schema: Any, definitions: Mapping[str, Any]) -> str:
        literal = grammar.literal
        if not is_plain_string(schema):
            own = schema if isinstance(schema, Mapping) else {"allOf": [schema]}
            refers = "$ref" in json.dumps(own, default=str)
            value = grammar.schema({**definitions, **own} if refers else own)
            return f"{value} {literal(self.value_end)} {literal(self.value_gap)}"
        end = self.quotes[1] or self.value_end
        if "enum" in schema:
            text = f"{grammar.choice(schema['enum'])} {literal(end)}"
        elif schema.keys() & {"minLength", "maxLength"}:
            text = grammar.through(
                f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/", end
            )
        else:
            text = grammar.through(ANY_TEXT, end)
        return f"{literal(self.quotes[0])} {text} {literal(self.value_gap)}"


class _Tagged(KeyValues):
    """Values stand between tags, so only a tool's schema tells the string "1" from the number."""

    opener = "<tool_call>"
    separator = "\n<tool_call>"
    call_end = "</tool_call>"
    padded = True
    value_tags: tuple[str, str]
    head: re.Pattern[str]
    argument: re.Pattern[str]
    tail: re.Pattern[str]

    def read_call(self, reader: Reader) -> Reading[None]:
        begin, end = self.value_tags
        while (yield from reader.until(begin, self.call_end)) == begin:
            yield from reader.until(end)

    def decode(self, text: str, tools: StringParameters) -> Calls:
        name, pairs, rest = self._split(text)
        return [(name, _typed(pairs, tools[name]))] if self.tail.fullmatch(rest) else []

    def decode_begun(self, text: str, tools: StringParameters) -> Calls:
        """An unfinished value shows only if it must be a string, and without what may be its end tag."""
        name, pairs, rest = self._split(text.removeprefix(self.opener))
        if (begun := self.argument.match(rest + self.value_end)) and tools[name].get(begun[1]):
            pairs.append((begun[1], begun[2][: -len(self.value_end)]))
        return [(name, _typed(pairs, tools[name]))] if pairs or rest else []

    def _split(self, text: str) -> tuple[str, list[tuple[str, ...]], str]:
        """The name, the finished arguments, and what follows them."""
        if not (head := self.head.match(text)):
            raise ValueError("Not a call.")
        pairs = []
        at = head.end()
        while argument := self.argument.match(text, at):
            pairs.append(argument.groups())
            at = argument.end()
        return head[1], pairs, text[at:]


class Glm(_Tagged):
    signs = ("<arg_key>",)
    markers = (
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    )
    ends = ("<|observation|>",)
    thinking = ("<think>", "</think>", "")
    frame = ("NAME\n", "</tool_call>")
    key = "<arg_key>KEY</arg_key>\n<arg_value>"
    value_end = "</arg_value>"
    value_gap = "\n"
    value_tags = ("<arg_value>", value_end)
    head = re.compile(r"\s*([^\s<]+)")
    argument = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
    tail = re.compile(r"\s*(?:</tool_call>)?")


class QwenXml(_Tagged):
    signs = ("<function=",)
    markers = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    frame = ("\n<function=NAME>\n", "</function>\n</tool_call>")
    key = "<parameter=KEY>\n"
    value_end = "\n</parameter>"
    value_gap = "\n"
    value_tags = ("<parameter=", "</parameter>")
    head = re.compile(r"\s*<function=([^>]+)>")
    argument = re.compile(r"\s*<parameter=([^>]*)>\n?(.*?)\n?</parameter>", re.DOTALL)
    tail = re.compile(r"\s*</function>\s*(?:</tool_call>)?")


class Gemma4(KeyValues):
    quote = '<|"|>'
    opener = separator = "<|tool_call>"
    call_end = "<tool_call|>"
    signs = (opener,)
    markers = ("<|channel>", "<channel|>", opener, call_end, quote)
    ends = ("<|tool_response>",)
    thinking = ("<|channel>thought\n", "<channel|>", "")
    frame = ("call:NAME{", "}<tool_call|>")
    key = "KEY:"
    quotes = (quote, quote)
    between = ","
    # A string in Gemma's quotes, one in JSON's, or a key without any.
    _words = re.compile(
        r'<\|"\|>(.*?)<\|"\|>|("(?:[^"\\]|\\.)*")|(?<=[{,])\s*([^\s"<{}\[\],:][^"<{}\[\],:]*):|\bNone\b',
        re.DOTALL,
    )

    def read_call(self, reader: Reader) -> Reading[None]:
        while (yield from reader.until(self.quote, self.call_end)) == self.quote:
            yield from reader.until(self.quote)

    def decode(self, text: str, tools: StringParameters) -> Calls:
        def as_json(found: re.Match[str]) -> str:
            quoted, plain, key = found.groups()
            return plain or (f"{json.dumps(key.strip())}:" if key else json.dumps(quoted))

        name, brace, rest = text.removesuffix(self.call_end).strip().removeprefix("call:").partition("{")
        return [(name, self._words.sub(as_json, brace + rest))]

    def decode_begun(self, text: str, tools: StringParameters) -> Calls:
        closed = text.removeprefix(self.opener) + self.quote * (text.count(self.quote) % 2)
        return [(name, parse_partial(arguments)) for name, arguments in self.decode(closed, tools)]

    def adapt(self, messages: list[Message], tools: list[Any]) -> tuple[list[Message], list[Any]]:
        """Its template shows calls, their results and then the answer in one message of the model."""
        shown: list[Message] = []
        for message in messages:
            last = shown[-1] if shown and "tool_calls" in shown[-1] and not shown[-1]["content"] else None
            if message["role"] == "tool" and last:
                results = last.setdefault("tool_responses", [])
                call = last["tool_calls"][min(len(results), len(last["tool_calls"]) - 1)]
                results.append({"name": call["function"]["name"], "response": text_of(message["content"])})
            elif "tool_calls" in message:
                if message["content"]:
                    shown.append({"role": message["role"], "content": message["content"]})
                shown.append(message | {"content": ""})
            elif message["role"] == "assistant" and last:
                last["content"] = message["content"]
            else:
                shown.append(message)
        return shown, [
            tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
        ]


def _typed(pairs: Iterable[tuple[str, ...]], strings: Mapping[str, bool]) -> dict[str, Any]:
    """`strings` has the parameters that may be strings: True for those that can be nothing else."""
    arguments = {}
    for key, text in pairs:
        try:
            value = _PYTHON_WORDS[text] if text in _PYTHON_WORDS else json.loads(text, strict=False)
        except ValueError:
            value = text
        is_text = strings.get(key) or (key in strings and not isinstance(value, str | None))
        arguments[key] = text if is_text else value
    return arguments
