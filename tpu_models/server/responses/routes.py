"""Creating, getting and deleting responses."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from tpu_models.server.encoding import json_response
from tpu_models.server.errors import ApiError
from tpu_models.server.responses import bodies, conversation
from tpu_models.server.responses.replies import Reply
from tpu_models.server.responses.store import Store
from tpu_models.server.service import Route, Service


class Responses:
    def __init__(self, service: Service) -> None:
        self._service = service
        options = service.options
        self._store = Store(options.store_bytes, options.store_seconds, options.max_body_bytes, options.tag)
        self.routes: list[Route] = [
            ("POST", "/v1/responses", self.create),
            ("GET", "/v1/responses/{id}", self.get),
            ("DELETE", "/v1/responses/{id}", self.delete),
        ]

    async def create(self, request: Request) -> Response:
        service = self._service
        body = await service.body(request, bodies.Create)
        with service.driver.reserve(1):
            items = await asyncio.to_thread(conversation.items_of, body, self._store)
            chat = await asyncio.to_thread(conversation.as_chat, body, items)
        job = service.start(request, body, await service.prepare_chat(chat))
        return await Reply(body, items, job, service.frontend.tokenizer, self._store).response()

    async def get(self, request: Request) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise ApiError("A stored response cannot be streamed again.", param="stream")
        return Response(self._store.response(request.path_params["id"]), media_type="application/json")

    async def delete(self, request: Request) -> Response:
        self._store.delete(request.path_params["id"])
        return json_response({"id": request.path_params["id"], "object": "response.deleted", "deleted": True})
