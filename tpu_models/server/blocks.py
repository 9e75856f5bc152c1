"""An answer as blocks that follow each other, which is how the Responses and Messages APIs show it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from tpu_models.engine.requests.outputs import CompletionOutput, ToolCallDelta

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCallDelta | None = None
    """Its first delta."""
    pieces: list[str] = field(default_factory=list)
    complete: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Change = tuple[Literal["open", "add", "close"], Block]
"""After `add`, the block's last piece is the new one."""


class Blocks:
    def __init__(self) -> None:
        self.all: list[Block] = []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self._open: Block | None = None

    def changes(self, output: CompletionOutput) -> Iterator[Change]:
        """Text that shares a delta with an open call has come after that call."""
        self.finish_reason = output.finish_reason
        self.stop_reason = output.stop_reason
        begun = self._open and self._open.call
        continuing = [each for each in output.tool_call_deltas if begun and each.index == begun.index]
        for call in continuing:
            yield from self._add("call", call.arguments, call)
        if output.reasoning_content:
            yield from self._add("reasoning", output.reasoning_content)
        if output.content:
            yield from self._add("text", output.content)
        for call in output.tool_call_deltas[len(continuing) :]:
            yield from self._add("call", call.arguments, call)
        if output.finish_reason is not None:
            yield from self._close(complete=output.finish_reason == "stop")

    def _add(self, kind: Kind, text: str, call: ToolCallDelta | None = None) -> Iterator[Change]:
        block = self._open
        if block is None or block.kind != kind or (call and block.call and call.id != block.call.id):
            yield from self._close(complete=True)
            block = self._open = Block(len(self.all), kind, call)
            self.all.append(block)
            yield "open", block
        block.pieces.append(text)
        yield "add", block
        if call and call.complete:
            block.complete = True
            yield from self._close(complete=True)

    def _close(self, complete: bool) -> Iterator[Change]:
        """Only its own last delta completes a call."""
        if (block := self._open) is not None:
            self._open = None
            block.complete |= complete and block.kind != "call"
            yield "close", block
