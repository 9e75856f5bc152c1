"""DeepSeek V3.2's markup, in which each argument says whether it is a string or JSON."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tpu_models.engine.frontend.grammars import ANY_TEXT, Grammar
from tpu_models.engine.frontend.replies.formats import StringParameters
from tpu_models.engine.frontend.replies.key_values import KeyValues
from tpu_models.engine.frontend.replies.reader import Calls, Reader, Reading

_MARK = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"
"""One token, inside every tag."""
_INVOKE = f"<{_MARK}invoke"
_PARAMETER = f"<{_MARK}parameter"


class Dsml(KeyValues):
    signs = (_MARK,)
    markers = ("<think>", "</think>", _MARK)
    thinking = ("<think>", "</think>", "")
    padded = True
    opener = f"<{_MARK}function_calls>"
    lead_in = separator = value_gap = "\n"
    closer = f"\n</{_MARK}function_calls>"
    call_end = f"</{_MARK}invoke>"
    frame = (f'{_INVOKE} name="NAME">\n', call_end)
    value_end = f"</{_MARK}parameter>"

    _head = re.compile(rf'(?:{opener})?\s*{_INVOKE} name="([^"]+)">')
    _argument = re.compile(
        rf'\s*{_PARAMETER} name="([^"]*)" string="(true|false)">(.*?){value_end}', re.DOTALL
    )

    def label(self, key: str, is_string: bool) -> str:
        return f'{_PARAMETER} name="{key}" string="{json.dumps(is_string)}">'

    def call_rule(self, grammar: Grammar, name: str, schema: Mapping[str, Any]) -> str:
        if schema != {"type": "object"}:
            return super().call_rule(grammar, name, schema)
        before, after = map(grammar.literal, self.around(name))
        (begin, text), (_, other) = (
            map(grammar.literal, self.label("KEY", x).split("KEY")) for x in (True, False)
        )
        value = grammar.through(ANY_TEXT, self.value_end)
        gap = grammar.literal(self.value_gap)
        # DeepSeek writes an empty line where there are no arguments.
        return f'{before} (({begin} /[^"]+/ ({text} | {other}) {value} {gap})* | {gap}) {after}'

    def read_calls(self, reader: Reader) -> Reading[None]:
        while found := (yield from reader.pour(reader.content, self.opener, _INVOKE)):
            yield from reader.space()
            if found == _INVOKE or (yield from reader.take(_INVOKE)):
                yield from self.read_call(reader)
            if reader.call(lambda text: self.decode(text, reader.tools)):
                yield from reader.space()
                if (yield from reader.take(self.closer.lstrip())):
                    reader.release()

    def read_call(self, reader: Reader) -> Reading[None]:
        while (yield from reader.until(_PARAMETER, self.call_end)) == _PARAMETER:
            yield from reader.until(self.value_end)

    def decode(self, text: str, tools: StringParameters) -> Calls:
        name, arguments, rest = self._split(text)
        return [(name, arguments)] if rest.strip() == self.call_end else []

    def decode_begun(self, text: str, tools: StringParameters) -> Calls:
        """An unfinished value shows only if it is a string, and without what may be its end tag."""
        name, arguments, rest = self._split(text)
        if (begun := self._argument.match(rest + self.value_end)) and begun[2] == "true":
            arguments[begun[1]] = begun[3][: -len(self.value_end)]
        return [(name, arguments)]

    def _split(self, text: str) -> tuple[str, dict[str, Any], str]:
        """The name, the finished arguments, and what follows them."""
        if not (head := self._head.match(text)):
            raise ValueError("Not a call.")
        arguments = {}
        at = head.end()
        while argument := self._argument.match(text, at):
            key, is_string, value = argument.groups()
            arguments[key] = value if is_string == "true" else json.loads(value, strict=False)
            at = argument.end()
        return head[1], arguments, text[at:]
