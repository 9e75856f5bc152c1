"""Every route, behind the gate."""

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from tpu_models.server.anthropic.routes import Messages
from tpu_models.server.embeddings.routes import Embeddings
from tpu_models.server.encoding import json_response
from tpu_models.server.errors import ApiError
from tpu_models.server.gate import guarded
from tpu_models.server.openai.routes import Completions
from tpu_models.server.responses.routes import Responses
from tpu_models.server.service import Route, Service
from weight_mapping.errors import Error


def make_app(service: Service, on_loopback: bool) -> ASGIApp:
    async def health(request: Request) -> Response:
        service.driver.check_health()
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        return Response(service.driver.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    routes: list[Route] = [("GET", "/health", health), ("GET", "/metrics", metrics)]
    for group in (Completions(service), Responses(service), Messages(service), Embeddings(service)):
        routes += group.routes
    api = Starlette()
    api.router.redirect_slashes = False
    for method, path, route in routes:
        api.add_route(path, route, [method])
    for kind in (Error, HTTPException, RecursionError, Exception):
        api.add_exception_handler(kind, _refuse)
    return guarded(api, service.options, service.driver.metrics.responses, on_loopback)


async def _refuse(request: Request, error: Exception) -> Response:
    return ApiError.of(error).response(request.scope["path"])
