"""Chats, completions, moderations, tokens and the list of models."""

import asyncio
import time
import uuid
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from tpu_models.engine.frontend.frontend import Frontend
from tpu_models.engine.frontend.moderation import STANDARD, Asking, judging, read_categories
from tpu_models.engine.requests.handle import Delta
from tpu_models.engine.requests.submission import Submission
from tpu_models.server.encoding import json_response
from tpu_models.server.errors import ApiError
from tpu_models.server.media import read_messages
from tpu_models.server.openai import bodies, moderation, prompts
from tpu_models.server.openai.replies import ChatReply, CompletionReply
from tpu_models.server.parsing import Object
from tpu_models.server.service import Route, Service


class Completions:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._frontend = service.frontend
        self._spellings = service.frontend.tokenizer.spellings
        self._created = int(time.time())
        self.routes: list[Route] = [
            ("POST", "/v1/chat/completions", self.chat),
            ("POST", "/v1/completions", self.complete),
            ("POST", "/v1/moderations", self.moderate),
            ("POST", "/tokenize", self.tokenize),
            ("POST", "/detokenize", self.detokenize),
            ("GET", "/v1/models", self.models),
            ("GET", "/v1/models/{name:path}", self.model),
        ]

    async def chat(self, request: Request) -> Response:
        body = await self._service.body(request, bodies.Chat)
        job = self._service.start(request, body, await self._service.prepare_chat(body))
        return await ChatReply(body, job, self._spellings).response()

    async def complete(self, request: Request) -> Response:
        body = await self._service.body(request, bodies.Completion)
        with self._service.driver.reserve(body.n * len(prompts.prompts_of(body))):
            submissions = await asyncio.to_thread(prompts.for_completion, self._frontend, body)
            echoes = await asyncio.to_thread(prompts.echoes, self._frontend, body) if body.echo else []
        job = self._service.start(request, body, submissions)
        return await CompletionReply(body, job, self._spellings, echoes).response()

    async def moderate(self, request: Request) -> Response:
        body = await self._service.body(request, bodies.Moderation)
        frontend = self._frontend
        if "unsafe" not in prompts.template_of(frontend).lower():
            raise ApiError(f"Moderation needs a Llama Guard model, which {body.model} is not.", param="model")
        given = moderation.conversations_of(body)
        standard = read_categories(body.categories).items() <= STANDARD.items()
        with self._service.driver.reserve(len(given)):
            conversations = [await read_messages(each, self._service.options) for each in given]
            asking = judging(frontend, conversations, body.categories)
            submissions, verdicts = await asyncio.to_thread(_advance, frontend, asking, None)
        while submissions:
            deltas = await self._service.start(request, body, submissions).whole()
            submissions, verdicts = await asyncio.to_thread(_advance, frontend, asking, deltas)
        shown = list(map(partial(moderation.result, standard=standard), verdicts, conversations))
        return json_response({"id": f"modr-{uuid.uuid4().hex}", "model": body.model, "results": shown})

    async def tokenize(self, request: Request) -> Response:
        body = await self._service.body(request, bodies.Tokenize)
        messages = await read_messages(body.messages or [], self._service.options)
        return json_response(await asyncio.to_thread(prompts.tokenize, self._frontend, body, messages))

    async def detokenize(self, request: Request) -> Response:
        body = await self._service.body(request, bodies.Detokenize)
        return json_response(await asyncio.to_thread(prompts.detokenize, self._frontend, body))

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._card, self._service.names))})

    async def model(self, request: Request) -> Response:
        return json_response(self._card(self._service.known(request.path_params["name"])))

    def _card(self, name: str) -> Object:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "tpu-models"}
        parent = self._service.names[0] if name in self._service.adapters else None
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
