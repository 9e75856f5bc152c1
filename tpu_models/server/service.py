"""What all routes do alike: reading a body, finding its model, and handing work to the engine."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from tpu_models.engine.frontend.frontend import Frontend
from tpu_models.engine.requests.submission import Submission
from tpu_models.server.driver import Driver
from tpu_models.server.errors import ApiError
from tpu_models.server.jobs import Job
from tpu_models.server.lockstep import Adapters
from tpu_models.server.media import read_messages
from tpu_models.server.openai import bodies, prompts
from tpu_models.server.options import Options
from tpu_models.server.parsing import Body

B = TypeVar("B", bound=Body)
Route = tuple[str, str, Callable[[Request], Awaitable[Response]]]
"""A method, a path and what answers them."""
_SMALL_BODY = 2**16
"""Checking one of this size takes less than handing it to a thread."""


class Service:
    def __init__(self, frontend: Frontend, adapters: Adapters, driver: Driver, options: Options) -> None:
        self.frontend = frontend
        self.adapters = adapters
        self.driver = driver
        self.options = options
        self.names = [*options.names, *adapters]
        self._parsing = asyncio.Lock()
        """One large body at a time, since each can take ten times its size."""

    async def body(self, request: Request, kind: type[B]) -> B:
        request.scope["arrived"] = time.perf_counter()
        data = request.scope.pop("body")
        if len(data) < _SMALL_BODY:
            body = kind.parse(data)
        else:
            async with self._parsing:
                body = await asyncio.to_thread(kind.parse, data)
        body.model = self.known(body.model or self.names[0])
        return body

    async def prepare_chat(self, chat: bodies.Chat) -> list[Submission]:
        with self.driver.reserve(chat.n):
            messages = await read_messages(chat.messages, self.options)
            return await asyncio.to_thread(prompts.for_chat, self.frontend, chat, messages)

    def start(self, request: Request, body: Body, submissions: list[Submission]) -> Job:
        if adapter := self.adapters.get(body.model):
            submissions = [replace(submission, adapter=adapter) for submission in submissions]
        job = Job(submissions, streams=getattr(body, "stream", False), arrived=request.scope["arrived"])
        return self.driver.submit(job)

    def known(self, name: str) -> str:
        if name not in self.names:
            message = f"The model {name!r:.200} does not exist. This server has {', '.join(self.names)}."
            raise ApiError(message, 404, param="model", code="model_not_found")
        return name
