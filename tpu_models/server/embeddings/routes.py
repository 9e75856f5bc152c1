"""OpenAI's `/v1/embeddings`, and vLLM's `/classify`."""

import asyncio
import base64
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from tpu_models.engine.requests.handle import Delta
from tpu_models.engine.requests.submission import Submission
from tpu_models.server.encoding import in_chunks, json_pieces
from tpu_models.server.errors import ApiError
from tpu_models.server.media import read_messages
from tpu_models.server.openai import bodies, prompts
from tpu_models.server.parsing import Body, Object, Several
from tpu_models.server.service import Route, Service

MAX_INPUTS = 2048
"""As OpenAI has it, since its clients cut their batches to that."""


class Pooled(Body):
    input: str | Several[int] | Several[str] | Several[Several[int]] | None = None
    messages: bodies.Messages | None = None
    truncate_prompt_tokens: int | None = None
    user: str = ""


class Embed(Pooled):
    dimensions: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = None


class Embeddings:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._pooler = service.frontend.pooler
        self.routes: list[Route] = [
            ("POST", "/v1/embeddings", self.embed),
            ("POST", "/classify", self.classify),
        ]

    async def embed(self, request: Request) -> Response:
        body = await self._service.body(request, Embed)
        self._pooler.check_dimensions(body.dimensions)
        deltas = await self._run(request, body, task="embed", prompt_name=body.prompt_name)

        def entry(delta: Delta) -> Object:
            vector = self._pooler.embedding(delta, body.dimensions)
            is_text = body.encoding_format == "base64"
            encoded = (
                base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_text else _finite(vector)
            )
            return {"object": "embedding", "index": delta.prompt, "embedding": encoded}

        return _listing(body, deltas, map(entry, deltas))

    async def classify(self, request: Request) -> Response:
        body = await self._service.body(request, Pooled)
        deltas = await self._run(request, body, task="classify")

        def entry(delta: Delta) -> Object:
            found = self._pooler.classification(delta)
            scores = {"probs": _finite(found.probs), "logits": _finite(found.logits)}
            return {"index": delta.prompt, "label": found.label, "num_classes": len(found.probs), **scores}

        return _listing(body, deltas, map(entry, deltas))

    async def _run(self, request: Request, body: Pooled, **options: Any) -> list[Delta]:
        service = self._service
        if (body.input is None) == (body.messages is None):
            raise ApiError("Give either `input` or `messages`.", param="input")
        given: Any = body.input
        given = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
        if len(given) > MAX_INPUTS:
            raise ApiError(f"`input` may have {MAX_INPUTS:,} texts.", param="input")

        def prepare() -> list[Submission]:
            prepared = service.frontend.prepare_pooled(given, truncate=body.truncate_prompt_tokens, **options)
            return list(prompts.counted(service.frontend, prepared))

        with service.driver.reserve(len(given)):
            if body.messages:
                given = [await read_messages(body.messages, service.options)]
            submissions = await asyncio.to_thread(prepare)
        return await service.start(request, body, submissions).whole()


def _listing(body: Pooled, deltas: list[Delta], data: Iterator[Object]) -> Response:
    tokens = sum(len(submission.tokens) for submission in deltas[0].handle.submissions)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    reply = {
        "id": f"embd-{uuid.uuid4().hex}",
        "object": "list",
        "model": body.model,
        "data": data,
        "usage": usage,
    }
    return StreamingResponse(in_chunks(json_pieces(reply)), media_type="application/json")


def _finite(values: Any) -> list[float | None]:
    """JSON has no NaN."""
    numbers: Any = np.asarray(values, object)
    numbers[~np.isfinite(values)] = None
    return numbers.tolist()
