"""The one address of all replicas. It passes each request on, and the answer back as it comes."""

import json
from typing import Any

import aiohttp
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from tpu_models.server.encoding import json_response, named_event, to_json
from tpu_models.server.errors import ApiError
from tpu_models.server.replicas import routing
from tpu_models.server.replicas.metrics import Totals
from tpu_models.server.replicas.pool import BROKEN, Pool, Replica

_OWN_HEADERS = (b"date", b"connection", b"transfer-encoding")
_DIED = "The replica that had this request has died. Send it again."
_TRIES = 2
"""On replicas that die of it, perhaps. A request that kills one must not go on to kill all."""


class Front:
    """It stands behind the gate, as a single server's routes do."""

    def __init__(self, pool: Pool, policy: str) -> None:
        self.totals = Totals(pool)
        self._pool = pool
        self._policy = policy
        self._closed: str | None = None

    def close(self, reason: str) -> None:
        """Fail the open requests and all later ones."""
        self._closed = reason
        for replica in self._pool.replicas:
            replica.fail_open()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if response := await self._own(scope):
                return await response(scope, receive, send)
            await self._route(scope, send)
        except ApiError as error:
            await error.response(scope["path"])(scope, receive, send)

    async def _own(self, scope: Scope) -> Response | None:
        if scope["method"] not in ("GET", "HEAD"):
            return None
        if scope["path"] == "/health":
            if not any(replica.healthy for replica in self._pool.replicas):
                raise self._unavailable()
            return json_response({"status": "ok"})
        if scope["path"] == "/metrics":
            return Response(await self.totals.text(), media_type=CONTENT_TYPE_LATEST)
        return None

    async def _route(self, scope: Scope, send: Send) -> None:
        """Until the client has been sent something, another replica can take the request."""
        hint = routing.hint_of(scope["path"], scope["body"])
        tried: list[Replica] = []
        deaths = 0
        failure = None
        while not self._closed and (left := [each for each in self._pool.replicas if each not in tried]):
            usable = [each for each in left if each.healthy or each.tag == hint.owner]
            tried.append(replica := routing.choose(hint, usable or left, self._policy))
            may_decline = replica.tag != hint.owner and any(each is not replica for each in usable)
            exchange = _Exchange(scope, send)
            try:
                async with replica.serving():
                    if await exchange.run(self._pool.session, replica, may_decline):
                        return
            except BROKEN as error:
                replica.healthy = False
                failure = ApiError(self._closed or _DIED, 503, headers={"Retry-After": "1"})
                if exchange.begun:
                    return await exchange.fail(failure)
                deaths += not isinstance(error, aiohttp.ClientConnectorError)
                if deaths == _TRIES:
                    break
        raise failure if failure and deaths else self._unavailable()

    def _unavailable(self) -> ApiError:
        return ApiError(self._closed or "No replica is ready.", 503, headers={"Retry-After": "1"})


class _Exchange:
    """One request, with one replica."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self.begun = False
        self._scope = scope
        self._send = send
        self._streams = False
        self._first = b""
        self._last = b""

    async def run(self, session: aiohttp.ClientSession, replica: Replica, may_decline: bool) -> bool:
        """False if the replica is full or failing, and another may be asked."""
        scope = self._scope
        target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"]))).decode("latin-1")
        url = URL(f"{replica.address.url}/{target.removeprefix('/')}", encoded=True)
        async with session.request(
            scope["method"], url, data=scope["body"], headers=replica.headers, allow_redirects=False
        ) as answer:
            if may_decline and answer.status in (429, 503):
                return False
            self._streams = answer.content_type == "text/event-stream"
            held = b""
            more = True
            while more:
                held += await answer.content.readany()
                more = not answer.content.at_eof()
                # Only whole events go on, so that an error can follow any of them.
                if not (self._streams and more) or held.endswith(b"\n\n"):
                    await self._pass_on(answer, held, more)
                    held = b""
        return True

    async def fail(self, error: ApiError) -> None:
        """A stream ends as a single server's does. Any other answer is cut short, which its client sees."""
        if not self._streams:
            return
        if self._scope["path"] == "/v1/messages":
            ending = named_event(error.anthropic_body)
        elif self._scope["path"] == "/v1/responses":
            failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
            number = _events(self._last)[-1]["sequence_number"] + 1
            response = _events(self._first)[0]["response"] | failed
            ending = named_event({"type": "response.failed", "sequence_number": number, "response": response})
        else:
            ending = f"data: {to_json(error.body)}\n\ndata: [DONE]\n\n"
        await self._send({"type": "http.response.body", "body": ending.encode()})

    async def _pass_on(self, answer: aiohttp.ClientResponse, data: bytes, more: bool) -> None:
        if not self.begun:
            headers = [(name, value) for name, value in answer.raw_headers if name not in _OWN_HEADERS]
            self.begun = True
            self._first = data
            await self._send({"type": "http.response.start", "status": answer.status, "headers": headers})
        self._last = data
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


def _events(data: bytes) -> list[Any]:
    return [json.loads(line[5:]) for line in data.splitlines() if line.startswith(b"data:")]
