"""A job's output as OpenAI's objects, whole or as server-sent events."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any, ClassVar

from starlette.concurrency import iterate_in_threadpool
from starlette.responses import Response, StreamingResponse

from tpu_models.engine.frontend.spelling import Spellings
from tpu_models.engine.requests.handle import Delta
from tpu_models.engine.requests.outputs import ToolCall, ToolCallDelta
from tpu_models.server.encoding import event_stream, in_chunks, json_pieces, to_json
from tpu_models.server.errors import ApiError
from tpu_models.server.jobs import Job
from tpu_models.server.openai import bodies, logprobs
from tpu_models.server.parsing import Object

_SMALL = 2048
"""Tokens and log-probabilities that the event loop writes itself. More go to a thread, a chunk at a time, so
that a reply is never held whole and a hang-up ends the work."""


class Reply(ABC):
    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]
    """Of a whole reply, and of a chunk."""

    def __init__(self, body: Any, job: Job, spellings: Spellings) -> None:
        self.body = body
        self.job = job
        self.spellings = spellings
        self._head: Object = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "object": self.objects[body.stream],
            "created": int(time.time()),
            "model": body.model,
        }
        self._begun: set[int] = set()
        self._completion_tokens = 0
        params = job.submissions[0].params
        self._entries_per_token = 1 + max(params.logprobs or 0, params.prompt_logprobs or 0)
        self._shows_prompt = body.echo or body.return_token_ids or params.prompt_logprobs is not None

    async def response(self) -> Response:
        if self.body.stream:
            return event_stream(self._events())
        deltas = await self.job.whole()
        self._completion_tokens = self.job.handle.generated
        choices = map(self._choice, deltas)
        pieces = json_pieces({**self._head, **self.opening(), "choices": choices, "usage": self._usage()})
        if self._is_small(deltas):
            return Response("".join(pieces), media_type="application/json")
        return StreamingResponse(in_chunks(pieces), media_type="application/json")

    @abstractmethod
    def fields(self, index: int, delta: Delta, is_first: bool) -> Object:
        """What a choice of this route has of its own."""

    def opening(self) -> Object:
        """What a whole reply and a stream's first chunk have beside their choices."""
        return {}

    def about_prompt(self, prompt: int) -> Object:
        """vLLM's fields."""
        about: Object = {}
        if self.body.prompt_logprobs is not None:
            scores = self.job.handle.prompt_logprobs(prompt) or ()
            about["prompt_logprobs"] = logprobs.for_vllm(self.spellings, scores)
        if self.body.return_token_ids:
            about["prompt_token_ids"] = self.job.submissions[prompt].tokens
        return about

    async def _events(self) -> AsyncIterator[str]:
        try:
            async for deltas in self.job:
                if self._is_small(deltas):
                    yield "".join(self._chunks(deltas))
                else:
                    async for text in iterate_in_threadpool(in_chunks(self._chunks(deltas))):
                        yield text
            last = {**self._head, "choices": [], "usage": self._usage()}
            ending = _event(last) * self.body.stream_options.include_usage
        except ApiError as error:
            ending = _event(error.body)
        yield ending + "data: [DONE]\n\n"

    def _is_small(self, deltas: list[Delta]) -> bool:
        tokens = sum(len(delta.output.token_ids) for delta in deltas)
        if self._shows_prompt:
            first = [delta for delta in deltas if self._index(delta) not in self._begun]
            tokens += sum(len(self.job.submissions[delta.prompt].tokens) for delta in first)
        return tokens * self._entries_per_token <= _SMALL

    def _chunks(self, deltas: list[Delta]) -> Iterator[str]:
        options = self.body.stream_options
        for delta in deltas:
            self._completion_tokens += len(delta.output.token_ids)
            head = self._head if self._begun else self._head | self.opening()
            chunk = {**head, "choices": [self._choice(delta)]}
            if options.include_usage:
                chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            yield "data: "
            yield from json_pieces(chunk)
            yield "\n\n"

    def _index(self, delta: Delta) -> int:
        return delta.prompt * self.body.n + delta.output.index

    def _choice(self, delta: Delta) -> Object:
        index = self._index(delta)
        output = delta.output
        choice: Object = {"index": index, "logprobs": None, "finish_reason": output.finish_reason}
        choice |= self.fields(index, delta, is_first=index not in self._begun)
        self._begun.add(index)
        if output.stop_reason is not None:
            choice["stop_reason"] = output.stop_reason
        if self.body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _usage(self) -> Object:
        submissions = self.job.submissions
        prompt_tokens = sum(len(submission.tokens) for submission in submissions)
        cached_tokens = sum(map(self.job.handle.cached_tokens, range(len(submissions))))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


class CompletionReply(Reply):
    prefix = "cmpl"
    objects = ("text_completion", "text_completion")

    def __init__(self, body: bodies.Completion, job: Job, spellings: Spellings, echoes: list[str]) -> None:
        super().__init__(body, job, spellings)
        self._echoes = echoes
        self._columns: dict[int, logprobs.Columns] = {}

    def fields(self, index: int, delta: Delta, is_first: bool) -> Object:
        echo = self._echoes[delta.prompt] if is_first and self.body.echo else None
        fields: Object = {"text": (echo or "") + delta.output.text}
        if is_first:
            fields |= self.about_prompt(delta.prompt)
        if delta.logprobs is not None:
            if is_first:
                self._columns[index] = logprobs.Columns(self.spellings, self.body.skip_special_tokens)
            columns = self._columns[index]
            if echo is not None:
                scores = self.job.handle.prompt_logprobs(delta.prompt) or ()
                columns.add(self.job.submissions[delta.prompt].tokens, scores, echo)
            columns.add(delta.output.token_ids, delta.logprobs)
            fields["logprobs"] = columns.take()
        return fields


class ChatReply(Reply):
    prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: bodies.Chat, job: Job, spellings: Spellings) -> None:
        super().__init__(body, job, spellings)
        self._calling: set[int] = set()
        self._named: set[str] = set()

    def opening(self) -> Object:
        return self.about_prompt(0)

    def fields(self, index: int, delta: Delta, is_first: bool) -> Object:
        output = delta.output
        streams = self.body.stream
        message: Object = {"role": "assistant", "content": ""} if is_first else {}
        if output.content:
            message["content"] = output.content
        elif output.tool_calls and not streams:
            message["content"] = None
        if output.reasoning_content:
            message["reasoning_content"] = output.reasoning_content
        if output.tool_call_deltas:
            deltas = (self._call_delta(call) for call in output.tool_call_deltas)
            message["tool_calls"] = list(deltas if streams else map(_call, output.tool_calls))
        if output.tool_calls:
            self._calling.add(index)
        fields: Object = {"delta" if streams else "message": message}
        if output.finish_reason == "stop" and index in self._calling:
            fields["finish_reason"] = "tool_calls"
        if delta.logprobs is not None:
            fields["logprobs"] = logprobs.for_chat(self.spellings, delta.logprobs, self.body.top_logprobs)
        return fields

    def _call_delta(self, call: ToolCallDelta) -> Object:
        """Clients join every string of a call's deltas, so only the first has its id and name."""
        if call.id in self._named:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._named.add(call.id)
        return {"index": call.index, **_call(call)}


def _call(call: ToolCall | ToolCallDelta) -> Object:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _event(value: Object) -> str:
    return f"data: {to_json(value)}\n\n"
