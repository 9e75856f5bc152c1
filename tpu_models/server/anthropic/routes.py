"""Creating a message, and counting its prompt."""

import asyncio
from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response

from tpu_models.server.anthropic import bodies, conversation
from tpu_models.server.anthropic.replies import Reply
from tpu_models.server.encoding import json_response
from tpu_models.server.media import read_messages
from tpu_models.server.openai import prompts
from tpu_models.server.service import Route, Service


class Messages:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes: list[Route] = [
            ("POST", "/v1/messages", self.create),
            ("POST", "/v1/messages/count_tokens", self.count),
        ]

    async def create(self, request: Request) -> Response:
        service = self._service
        body = await service.body(request, bodies.Create)
        with service.driver.reserve(1):
            chat = await asyncio.to_thread(conversation.as_chat, body, service.frontend)
        (submission,) = await service.prepare_chat(chat)
        max_length = min(len(submission.tokens) + body.max_tokens, service.frontend.max_length)
        job = service.start(request, body, [replace(submission, max_length=max_length)])
        return await Reply(body, job).response()

    async def count(self, request: Request) -> Response:
        service = self._service
        body = await service.body(request, bodies.Count)
        chat = await asyncio.to_thread(conversation.as_chat, body, service.frontend)
        messages = await read_messages(chat.messages, service.options)
        tokens = await asyncio.to_thread(prompts.chat_tokens, service.frontend, chat, messages)
        return json_response({"input_tokens": len(tokens)})
