"""A job's output as a message, whole or as its events."""

import json
import uuid
from collections.abc import AsyncIterator, Iterator

from starlette.responses import Response

from tpu_models.server.anthropic import bodies
from tpu_models.server.blocks import Block, Blocks, Change
from tpu_models.server.encoding import event_stream, json_response, named_event
from tpu_models.server.errors import ApiError
from tpu_models.server.jobs import Job
from tpu_models.server.parsing import Object

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"
"""Some clients drop thinking that has none. It is never checked."""


class Reply:
    def __init__(self, body: bodies.Create, job: Job) -> None:
        self._body = body
        self._job = job
        self._blocks = Blocks()
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": body.model,
        }

    async def response(self) -> Response:
        if self._body.stream:
            return event_stream(self._events())
        (delta,) = await self._job.whole()
        content = [_content(block) for what, block in self._blocks.changes(delta.output) if what == "close"]
        return json_response({**self._head, "content": content, **self._ending(), "usage": self._usage()})

    async def _events(self) -> AsyncIterator[str]:
        """The first event waits for the first token, since it says what the prefix cache had."""
        begun = False
        try:
            async for (delta,) in self._job:
                events = [
                    event for change in self._blocks.changes(delta.output) for event in _events_of(change)
                ]
                if not begun:
                    empty: Object = {"content": [], "stop_reason": None, "stop_sequence": None}
                    events.insert(
                        0,
                        {"type": "message_start", "message": {**self._head, **empty, "usage": self._usage()}},
                    )
                    begun = True
                if events:
                    yield "".join(map(named_event, events))
        except ApiError as error:
            yield named_event(error.anthropic_body)
        else:
            ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
            yield named_event(ending) + named_event({"type": "message_stop"})

    def _ending(self) -> Object:
        stop = self._blocks.stop_reason if isinstance(self._blocks.stop_reason, str) else None
        if self._blocks.finish_reason == "length":
            is_full = self._job.handle.generated < self._body.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif stop is not None:
            reason = "stop_sequence"
        else:
            reason = (
                "tool_use" if any(block.call and block.complete for block in self._blocks.all) else "end_turn"
            )
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Object:
        cached_tokens = self._job.handle.cached_tokens(0)
        return {
            "input_tokens": len(self._job.submissions[0].tokens) - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._job.handle.generated,
        }


def _content(block: Block) -> Object:
    if call := block.call:
        arguments = json.loads(block.text) if block.complete else {}
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "text", "text": block.text}


def _events_of(change: Change) -> Iterator[Object]:
    what, block = change
    if what == "open":
        empty = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}
    elif what == "add":
        kind, key = _DELTAS[block.kind]
        yield {
            "type": "content_block_delta",
            "index": block.index,
            "delta": {"type": kind, key: block.pieces[-1]},
        }
    else:
        if block.kind == "reasoning":
            signed = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": signed}
        yield {"type": "content_block_stop", "index": block.index}
