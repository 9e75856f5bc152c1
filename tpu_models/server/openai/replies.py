"""A job's output as OpenAI's objects, whole or as server-sent events."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, ClassVar

from starlette.responses import Response, StreamingResponse

from tpu_models.engine.requests.outputs import CompletionOutput, ToolCall
from tpu_models.server.errors import ApiError, json_response, to_json
from tpu_models.server.jobs import Job
from tpu_models.server.openai import bodies, logprobs
from tpu_models.server.openai.bodies import Object

_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Reply(ABC):
    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]
    """Of a whole reply, and of a chunk."""

    def __init__(self, body: Any, job: Job, speller: logprobs.Speller) -> None:
        self.body, self.job, self.speller = body, job, speller
        self._head: Object = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "object": self.objects[body.stream]}
        self._head |= {"created": int(time.time()), "model": body.model}
        self._begun: set[int] = set()
        self._tokens = 0

    async def response(self) -> Response:
        if self.body.stream:
            return StreamingResponse(self._events(), headers=_UNBUFFERED, media_type="text/event-stream")
        outputs = await self.job.whole()
        is_large = outputs[0].logprobs is not None or self.body.prompt_logprobs is not None
        return await asyncio.to_thread(self._whole, outputs) if is_large else self._whole(outputs)

    @abstractmethod
    def fields(self, index: int, output: CompletionOutput, is_first: bool) -> Object:
        """What a choice of this route has of its own."""

    def opening(self) -> Object:
        """What a whole reply and a stream's first chunk have beside their choices."""
        return {}

    def _whole(self, outputs: list[CompletionOutput]) -> Response:
        choices = [self._choice(index, output) for index, output in enumerate(outputs)]
        return json_response({**self._head, **self.opening(), "choices": choices, "usage": self._usage()})

    async def _events(self) -> AsyncIterator[str]:
        try:
            async for deltas in self.job:
                yield "".join(self._chunk(*each) for each in deltas)
            last = {**self._head, "choices": [], "usage": self._usage()}
            ending = _event(last) * self.body.stream_options.include_usage
        except ApiError as error:
            ending = _event(error.body)
        yield ending + "data: [DONE]\n\n"

    def _chunk(self, index: int, output: CompletionOutput) -> str:
        options, head = self.body.stream_options, self._head if self._begun else self._head | self.opening()
        chunk = {**head, "choices": [self._choice(index, output)]}
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return _event(chunk)

    def _choice(self, index: int, output: CompletionOutput) -> Object:
        body, is_first = self.body, index not in self._begun
        if body.max_tokens == 0:  # The engine made one token, in order to score the prompt.
            output = replace(output, text="", token_ids=[], finish_reason="length", stop_reason=None)
            output.logprobs = None if output.logprobs is None else []
        self._begun.add(index)
        self._tokens += len(output.token_ids)
        choice: Object = {"index": index, "logprobs": None, "finish_reason": output.finish_reason}
        choice |= self.fields(index, output, is_first)
        if output.stop_reason is not None:
            choice["stop_reason"] = output.stop_reason
        if body.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def about_prompt(self, index: int) -> Object:
        """vLLM's fields."""
        tokens, scores = self.prompt(index)
        about: Object = {"prompt_token_ids": tokens} if self.body.return_token_ids else {}
        if self.body.prompt_logprobs is not None:
            about["prompt_logprobs"] = logprobs.for_vllm(scores)
        return about

    def prompt(self, index: int) -> tuple[list[int], Any]:
        """The tokens that a choice continues, and their log-probabilities."""
        first = self.job.families[index // self.body.n][0]
        return first.tokens[: first.prompt_length], first.prompt_logprobs

    def _usage(self) -> Object:
        prompts = sum(family[0].prompt_length for family in self.job.families)
        cached = sum(family[0].cached or 0 for family in self.job.families)
        return {
            "prompt_tokens": prompts,
            "completion_tokens": self._tokens,
            "total_tokens": prompts + self._tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class CompletionReply(Reply):
    prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(
        self, body: bodies.Completion, job: Job, speller: logprobs.Speller, echoes: list[str]
    ) -> None:
        super().__init__(body, job, speller)
        self._echoes, self._columns = echoes, dict[int, logprobs.Columns]()

    def fields(self, index: int, output: CompletionOutput, is_first: bool) -> Object:
        echo = self._echoes[index // self.body.n] if is_first and self.body.echo else None
        fields: Object = {"text": (echo or "") + output.text} | (self.about_prompt(index) if is_first else {})
        if output.logprobs is not None:
            if is_first:
                self._columns[index] = logprobs.Columns(self.speller, self.body.skip_special_tokens)
            if echo is not None:
                self._columns[index].add(*self.prompt(index), echo)
            self._columns[index].add(output.token_ids, output.logprobs)
            fields["logprobs"] = self._columns[index].take()
        return fields


class ChatReply(Reply):
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: bodies.Chat, job: Job, speller: logprobs.Speller) -> None:
        super().__init__(body, job, speller)
        self._calling: set[int] = set()

    def opening(self) -> Object:
        return self.about_prompt(0)

    def fields(self, index: int, output: CompletionOutput, is_first: bool) -> Object:
        streams, message = self.body.stream, dict[str, Any](role="assistant", content="") if is_first else {}
        if output.content:
            message["content"] = output.content
        elif output.tool_calls and not streams:
            message["content"] = None
        if output.reasoning_content:
            message["reasoning_content"] = output.reasoning_content
        if output.tool_calls:
            message["tool_calls"] = [_call(call, streams) for call in output.tool_calls]
            self._calling.add(index)
        fields: Object = {"delta" if streams else "message": message}
        if output.finish_reason == "stop" and index in self._calling:
            fields["finish_reason"] = "tool_calls"
        if output.logprobs is not None:
            top = self.body.top_logprobs
            fields["logprobs"] = logprobs.for_chat(self.speller, output.token_ids, output.logprobs, top)
        return fields


def _event(value: Object) -> str:
    return f"data: {to_json(value)}\n\n"


def _call(call: ToolCall, streams: bool) -> Object:
    fields = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return {"index": call.index, **fields} if streams else fields
