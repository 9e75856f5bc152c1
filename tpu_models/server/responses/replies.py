"""A job's output as a response, whole or as its events."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from starlette.responses import Response

from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.server.blocks import Block, Blocks, Change
from tpu_models.server.encoding import event_stream, json_response, named_event
from tpu_models.server.errors import ApiError
from tpu_models.server.jobs import Job
from tpu_models.server.parsing import Object
from tpu_models.server.responses import bodies
from tpu_models.server.responses.store import Store

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED = {
    *("model", "instructions", "previous_response_id", "max_output_tokens", "tools", "tool_choice", "text"),
    *("parallel_tool_calls", "reasoning", "metadata", "store", "background", "truncation"),
}


class Reply:
    def __init__(
        self, body: bodies.Create, items: list[Any], job: Job, tokenizer: Tokenizer, store: Store
    ) -> None:
        self._body = body
        self._items = items
        self._job = job
        self._tokenizer = tokenizer
        self._store = store
        self._blocks = Blocks()
        self._key = store.new_key()
        self._numbers = itertools.count()
        params = job.submissions[0].params
        self._begun: Object = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **body.model_dump(include=_ECHOED, by_alias=True),
            "temperature": params.temperature,
            "top_p": params.top_p,
        }

    async def response(self) -> Response:
        if self._body.stream:
            return event_stream(self._events())
        (delta,) = await self._job.whole()
        list(self._blocks.changes(delta.output))
        return json_response(await asyncio.to_thread(self._finish))

    async def _events(self) -> AsyncIterator[str]:
        yield "".join(self._event(name, response=self._begun) for name in ("created", "in_progress"))
        try:
            async for (delta,) in self._job:
                changes = self._blocks.changes(delta.output)
                if text := "".join(event for change in changes for event in self._events_of(change)):
                    yield text
        except ApiError as error:
            failure = {
                "code": "server_error" if error.status >= 500 else "invalid_prompt",
                "message": str(error),
            }
            ended = {"status": "failed", "error": failure, "output": list(map(self._item, self._blocks.all))}
            yield self._event("failed", response=self._begun | ended)
        else:
            response = await asyncio.to_thread(self._finish)
            yield self._event(response["status"], response=response)

    def _events_of(self, change: Change) -> Iterator[str]:
        what, block = change
        name = _EVENTS[block.kind]
        has_part = block.call is None
        where: Object = {"item_id": self._id(block), "output_index": block.index}
        if has_part:
            where["content_index"] = 0
        scores: Object = {"logprobs": []} if block.kind == "text" else {}
        if what == "open":
            item: Object = (
                self._item(block) | {"status": "in_progress"} | ({"content": []} if has_part else {})
            )
            yield self._event("output_item.added", output_index=block.index, item=item)
            if has_part:
                yield self._event("content_part.added", **where, part=_part(block))
        elif what == "add":
            yield self._event(f"{name}.delta", **where, delta=block.pieces[-1], **scores)
        else:
            whole = {"name": block.call.name, "arguments": block.text} if block.call else {"text": block.text}
            yield self._event(f"{name}.done", **where, **whole, **scores)
            if has_part:
                yield self._event("content_part.done", **where, part=_part(block))
            yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _event(self, name: str, /, **fields: Any) -> str:
        return named_event({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}_{block.index}"

    def _item(self, block: Block) -> Object:
        item = {"id": self._id(block), "status": "completed" if block.complete else "incomplete"}
        if call := block.call:
            return {
                **item,
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": block.text,
            }
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}

    def _finish(self) -> Object:
        """It is stored before the client hears of its end, so that a follow-up always finds it."""
        response = self._begun | {"output": list(map(self._item, self._blocks.all)), "usage": self._usage()}
        if self._blocks.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        if self._body.store:
            response["store"] = self._store.put(response, [item.model_dump() for item in self._items])
        return response

    def _usage(self) -> Object:
        handle = self._job.handle
        prompt_tokens = len(self._job.submissions[0].tokens)
        thinking = "".join(block.text for block in self._blocks.all if block.kind == "reasoning")
        thinking_tokens = self._tokenizer.loaded.encode(thinking, add_special_tokens=False, verbose=False)
        return {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": handle.cached_tokens(0), "cache_write_tokens": 0},
            "output_tokens": handle.generated,
            "output_tokens_details": {"reasoning_tokens": min(len(thinking_tokens), handle.generated)},
            "total_tokens": prompt_tokens + handle.generated,
        }


def _part(block: Block) -> Object:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
