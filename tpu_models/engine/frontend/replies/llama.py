"""Llama's calls: JSON objects or a Python list, at the start of the answer or after a special token."""

import ast
import re
import warnings
from typing import Any

from tpu_models.engine.frontend.replies.formats import Format, Message, json_calls
from tpu_models.engine.frontend.replies.reader import Calls, Reader, Reading

_JSON_WORDS = {"true": True, "false": False, "null": None}


class Llama3(Format):
    signs = ("<|start_header_id|>",)
    markers: tuple[str, ...] = ("<|python_tag|>",)
    ends = ("<|eom_id|>",)
    opener = "<|python_tag|>"
    separator = "; "
    frame = ('{"name": "NAME", "parameters": ', "}")
    bare = serial_history = True

    def read_calls(self, reader: Reader) -> Reading[None]:
        while True:
            yield from reader.space()
            if (yield from reader.take("{", "[")):
                yield from reader.brackets(quotes="\"'")
                if reader.call(_decode):
                    yield from reader.space()
                    if (yield from reader.take(";", ",")):
                        reader.release()
                    continue
            if not (yield from reader.pour(reader.content, *self.markers)):
                return
            reader.release()

    def adapt(self, messages: list[Message], tools: list[Any]) -> tuple[list[Message], list[Any]]:
        """Llama 3's templates drop the text beside a call, so it gets a message of its own."""
        shown = []
        for message in messages:
            if self.serial_history and "tool_calls" in message and message["content"]:
                shown.append({"role": message["role"], "content": message["content"]})
                message["content"] = ""
            shown.append(message)
        return shown, tools


class Llama4(Llama3):
    signs = ("<|header_start|>",)
    markers = ("<|python_start|>", "<|python_end|>")
    ends = ("<|eom|>",)
    opener = "<|python_start|>"
    separator = ""
    serial_history = False


def _decode(text: str) -> Calls:
    if not re.match(r"\s*\[\s*\w", text):
        return json_calls(text)
    with warnings.catch_warnings(action="ignore"):  # About escapes such as "\d".
        tree = ast.parse(text.strip(), mode="eval").body
    return [_call(node) for node in tree.elts] if isinstance(tree, ast.List) else []


def _call(node: ast.expr) -> tuple[str, Any]:
    """Nothing is run: the arguments are literals, given by name."""
    match node:
        case ast.Call(func=name, args=[], keywords=keywords) if all(each.arg for each in keywords):
            return ast.unparse(name), {each.arg: _value(each.value) for each in keywords}
        case ast.BinOp(left=left, op=ast.Sub(), right=right):  # A name with a hyphen.
            last, arguments = _call(right)
            return f"{ast.unparse(left).replace(' ', '')}-{last}", arguments
    raise ValueError("Not a call.")


def _value(node: Any) -> Any:
    match node:
        case ast.Name(id=word):
            return _JSON_WORDS[word]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return dict(zip(map(_value, keys), map(_value, values), strict=True))
    return ast.literal_eval(node)
