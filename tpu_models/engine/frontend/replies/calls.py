"""Tool calls as deltas, so that a client sees the arguments while they are written."""

import json
import secrets
import string
from typing import Any

import jiter

from tpu_models.engine.requests.outputs import ToolCall, ToolCallDelta

_UNSETTLED = '"}].eE+-' + string.digits
"""What closes an unfinished value, and what spells a number whose digits may go on."""


def new_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def as_arguments(value: Any) -> str:
    value = json.loads(value, strict=False) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise TypeError("Arguments are an object.")
    # Encoding refuses a lone surrogate, which no client could be sent.
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def parse_partial(text: str) -> Any:
    """The value that an unfinished JSON text has so far."""
    return jiter.from_json(text.encode(), partial_mode="trailing-strings")


class CallStream:
    """The deltas of one answer's calls. Those of a well-formed call add up to its `arguments`."""

    def __init__(self) -> None:
        self.deltas: list[ToolCallDelta] = []
        self._count = 0
        self._begun: list[_Begun] = []
        """The calls of the text that the reader holds."""

    def advance(self, calls: list[tuple[str, str]]) -> None:
        """Take the names and arguments in the held text, of which the last are unfinished."""
        for place, (name, arguments) in enumerate(calls):
            call = self._call(place, name)
            if place < len(calls) - 1:
                self._end(call, arguments)
            elif (settled := arguments.rstrip(_UNSETTLED)).startswith(call.sent) and settled != call.sent:
                self._send(call, settled[len(call.sent) :], complete=False)
                call.closing = arguments[len(settled) :]

    def finish(self, calls: list[tuple[str, str]], first_index: int) -> list[ToolCall]:
        """The held text has ended as these calls. Any other that it began stays incomplete."""
        made = []
        for place, (name, arguments) in enumerate(calls):
            call = self._call(place, name)
            self._end(call, arguments)
            made.append(ToolCall(first_index + place, call.id, name, arguments))
        self._begun = []
        return made

    def _call(self, place: int, name: str) -> "_Begun":
        if place == len(self._begun) or self._begun[place].name != name:
            self._begun[place:] = [_Begun(self._count, name)]
            self._count += 1
        return self._begun[place]

    def _end(self, call: "_Begun", arguments: str) -> None:
        if call.complete:
            return
        rest = arguments[len(call.sent) :]
        if not arguments.startswith(
            call.sent
        ):  # The model has written a key twice, and the later one counts.
            rest = f"{call.closing[:-1]}, {arguments[1:]}"
        self._send(call, rest, complete=True)

    def _send(self, call: "_Begun", text: str, complete: bool) -> None:
        call.sent += text
        call.complete = complete
        self.deltas.append(ToolCallDelta(call.index, call.id, call.name, text, complete))


class _Begun:
    def __init__(self, index: int, name: str) -> None:
        self.index = index
        self.id = new_id()
        self.name = name
        self.sent = ""
        self.closing = ""
        """What would make JSON of the text that was sent."""
        self.complete = False
