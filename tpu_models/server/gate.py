"""What every request passes through: who may call, how much they may send, and their hanging up."""

import asyncio
import hmac
import re
from typing import Any

from prometheus_client import Counter
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tpu_models.server.errors import ApiError
from tpu_models.server.options import Options

UPLOAD_SECONDS = 60
# Nobody else's DNS can point an address or one of these names at this machine.
_LOCAL_HOST = re.compile(r"([\w-]+|.+\.(localhost|internal)|[\d.]+|\[[\da-f:.]+\])(:\d+)?", re.IGNORECASE)


def guarded(app: ASGIApp, options: Options, responses: Counter, on_loopback: bool) -> ASGIApp:
    app = Gate(app, options, responses, on_loopback)
    origins = options.origins
    return CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"]) if origins else app


class Gate:
    """Leaves the body in `scope["body"]`, and cancels the app's task when the client goes away."""

    def __init__(self, app: ASGIApp, options: Options, responses: Counter, on_loopback: bool) -> None:
        self._app = app
        self._options = options
        self._responses = responses
        self._on_loopback = on_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._responses.labels(message["status"]).inc()
            await send(message)

        try:
            self._check(scope, headers := Headers(scope=scope))
            scope["body"] = await self._read(headers, receive)
        except ApiError as error:
            return await error.response(scope["path"])(scope, receive, counted)
        answer = asyncio.ensure_future(self._app(scope, _never, counted))
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            answer.cancel()
        if answer.done():
            answer.result()

    def _check(self, scope: Scope, headers: Headers) -> None:
        options = self._options
        origin = headers.get("origin")
        # Browsers name the page behind every POST, whatever its content type.
        if origin is not None and not {origin, "*"} & set(options.origins):
            raise ApiError(f"Web pages at {origin:.80} may not call this server. See --allowed-origins.", 403)
        if scope["path"] == "/health":
            return
        if options.api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            keys = (key if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            wanted = options.api_key.strip().encode()
            if not any(hmac.compare_digest(each.strip().encode("latin-1"), wanted) for each in keys):
                message = "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key`."
                raise ApiError(message, 401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        elif self._on_loopback:
            host = headers.get("host", "localhost")
            listed = {"*", f"http://{host}", f"https://{host}"} & set(options.origins)
            if not listed and not _LOCAL_HOST.fullmatch(host):
                raise ApiError(f"To be called as {host:.80}, this server needs --api-key.", 403)

    async def _read(self, headers: Headers, receive: Receive) -> bytes:
        max_bytes = self._options.max_body_bytes
        body = bytearray()
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                while max(len(body), int(headers.get("content-length", 0))) <= max_bytes:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ApiError("The body is incomplete.")
                    body += message.get("body", b"")
                    if not message.get("more_body") and len(body) <= max_bytes:
                        return bytes(body)
        except TimeoutError:
            late = f"The body did not arrive within {UPLOAD_SECONDS} seconds."
            raise ApiError(late, 408, headers={"Connection": "close"}) from None
        raise ApiError(f"The body is past the limit of {max_bytes:,} bytes. See --max-body-size.", 413)


async def _never() -> Any:
    await asyncio.Future()
