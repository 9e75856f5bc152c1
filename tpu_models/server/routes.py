"""The routes."""

import asyncio
import time
import uuid
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tpu_models.engine.frontend.frontend import Frontend
from tpu_models.engine.frontend.moderation import STANDARD, Asking, judging, read_categories
from tpu_models.engine.requests.handle import Delta
from tpu_models.engine.requests.submission import Submission
from tpu_models.server.driver import Driver
from tpu_models.server.encoding import json_response
from tpu_models.server.errors import ApiError
from tpu_models.server.gate import Gate
from tpu_models.server.jobs import Job
from tpu_models.server.lockstep import Adapters
from tpu_models.server.media import read_messages
from tpu_models.server.openai import bodies, moderation, prompts
from tpu_models.server.openai.bodies import Object
from tpu_models.server.openai.replies import ChatReply, CompletionReply
from tpu_models.server.options import Options
from weight_mapping.errors import Error

B = TypeVar("B", bound=bodies.Body)
_SMALL_BODY = 2**16
"""Checking one of this size takes less than handing it to a thread."""


class Routes:
    def __init__(self, frontend: Frontend, adapters: Adapters, driver: Driver, options: Options) -> None:
        self._frontend = frontend
        self._adapters = adapters
        self._driver = driver
        self._options = options
        self._names = [*options.names, *adapters]
        self._spellings = frontend.tokenizer.spellings
        self._created = int(time.time())
        self._parsing = asyncio.Lock()
        """One large body at a time, since each can take ten times its size."""

    def app(self, on_loopback: bool) -> ASGIApp:
        api = FastAPI(openapi_url=None, redirect_slashes=False)
        for method, path, route in (
            ("POST", "/v1/chat/completions", self.chat),
            ("POST", "/v1/completions", self.complete),
            ("POST", "/v1/moderations", self.moderate),
            ("POST", "/tokenize", self.tokenize),
            ("POST", "/detokenize", self.detokenize),
            ("GET", "/v1/models", self.models),
            ("GET", "/v1/models/{name:path}", self.model),
            ("GET", "/health", self.health),
            ("GET", "/metrics", self.metrics),
        ):
            api.add_route(path, route, [method])
        for kind in (Error, HTTPException, RecursionError, Exception):
            api.add_exception_handler(kind, _refuse)
        app: ASGIApp = Gate(api, self._options, self._driver.metrics, on_loopback)
        origins = self._options.origins
        return CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"]) if origins else app

    async def chat(self, request: Request) -> Response:
        body = await self._body(request, bodies.Chat)
        with self._driver.reserve(body.n):
            messages = await read_messages(body.messages, self._options)
            submissions = await asyncio.to_thread(prompts.for_chat, self._frontend, body, messages)
        return await ChatReply(body, self._start(request, body, submissions), self._spellings).response()

    async def complete(self, request: Request) -> Response:
        body = await self._body(request, bodies.Completion)
        with self._driver.reserve(body.n * len(prompts.prompts_of(body))):
            submissions = await asyncio.to_thread(prompts.for_completion, self._frontend, body)
            echoes = await asyncio.to_thread(prompts.echoes, self._frontend, body) if body.echo else []
        job = self._start(request, body, submissions)
        return await CompletionReply(body, job, self._spellings, echoes).response()

    async def moderate(self, request: Request) -> Response:
        body = await self._body(request, bodies.Moderation)
        frontend = self._frontend
        if "unsafe" not in prompts.template_of(frontend).lower():
            raise ApiError(f"Moderation needs a Llama Guard model, which {body.model} is not.", param="model")
        given = moderation.conversations_of(body)
        standard = read_categories(body.categories).items() <= STANDARD.items()
        with self._driver.reserve(len(given)):
            conversations = [await read_messages(each, self._options) for each in given]
            asking = judging(frontend, conversations, body.categories)
            submissions, verdicts = await asyncio.to_thread(_advance, frontend, asking, None)
        while submissions:
            deltas = await self._start(request, body, submissions).whole()
            submissions, verdicts = await asyncio.to_thread(_advance, frontend, asking, deltas)
        shown = list(map(partial(moderation.result, standard=standard), verdicts, conversations))
        return json_response({"id": f"modr-{uuid.uuid4().hex}", "model": body.model, "results": shown})

    async def tokenize(self, request: Request) -> Response:
        body = await self._body(request, bodies.Tokenize)
        messages = await read_messages(body.messages or [], self._options)
        return json_response(await asyncio.to_thread(prompts.tokenize, self._frontend, body, messages))

    async def detokenize(self, request: Request) -> Response:
        body = await self._body(request, bodies.Detokenize)
        return json_response(await asyncio.to_thread(prompts.detokenize, self._frontend, body))

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._card, self._names))})

    async def model(self, request: Request) -> Response:
        return json_response(self._card(self._known(request.path_params["name"])))

    async def health(self, request: Request) -> Response:
        self._driver.check_health()
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(self._driver.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def _body(self, request: Request, kind: type[B]) -> B:
        request.scope["arrived"] = time.perf_counter()
        data = request.scope.pop("body")
        if len(data) < _SMALL_BODY:
            body = kind.parse(data)
        else:
            async with self._parsing:
                body = await asyncio.to_thread(kind.parse, data)
        body.model = self._known(body.model or self._names[0])
        return body

    def _start(self, request: Request, body: bodies.Body, submissions: list[Submission]) -> Job:
        if adapter := self._adapters.get(body.model):
            submissions = [replace(submission, adapter=adapter) for submission in submissions]
        job = Job(submissions, streams=getattr(body, "stream", False), arrived=request.scope["arrived"])
        return self._driver.submit(job)

    def _known(self, name: str) -> str:
        if name not in self._names:
            message = f"The model {name!r:.200} does not exist. This server has {', '.join(self._names)}."
            raise ApiError(message, 404, param="model", code="model_not_found")
        return name

    def _card(self, name: str) -> Object:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "tpu-models"}
        parent = self._names[0] if name in self._adapters else None
        return card | {"parent": parent, "max_model_len": self._frontend.max_length}


def _advance(
    frontend: Frontend, asking: Asking[Any], deltas: list[Delta] | None
) -> tuple[list[Submission], Any]:
    """What moderation needs generated next, or else its verdicts."""
    outputs = None if deltas is None else [delta.expanded(frontend.tokenizer.spell) for delta in deltas]
    try:
        wanted, params = asking.send(outputs)
    except StopIteration as end:
        return [], end.value
    return list(frontend.prepare_each(wanted, params)), None


async def _refuse(request: Request, error: Exception) -> Response:
    return ApiError.of(error).response()
