"""uvicorn on a claimed port, for an engine's routes or for the front of several replicas."""

import asyncio
import logging
import signal
import socket
import sys
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from tpu_models.server.address import allow_reuse, is_loopback, url_of
from tpu_models.server.options import Options

_log = logging.getLogger("tpu_models")
KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep theirs, or they would send on a connection as it closes."""


class Listener(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, options: Options, claimed: socket.socket, fail_open: Callable[[str], None]
    ) -> None:
        """`fail_open` ends the requests that outlast the time for draining."""
        self._options = options
        self._claimed = claimed
        self._fail_open = fail_open
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            access_log=options.access_log,
            log_config=None,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=options.drain_seconds + 2,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        allow_reuse(self._claimed)
        await super().startup([self._claimed])
        if not self._options.api_key and not is_loopback(self._claimed):
            _log.warning("Other machines can reach this server, and it has no --api-key.")
        print(f"Serving {self._options.names[0]} at {url_of(self._claimed)}/v1", file=sys.stderr, flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(self._options.drain_seconds, self._fail_open, "The server is shutting down.")
        await super().shutdown(sockets)

    def run_until_signal(self) -> None:
        """SIGTERM or Ctrl-C. Call this on the main thread."""
        # Once it has drained, uvicorn raises the signal again, which would otherwise kill the process.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self.handle_exit)
        logging.getLogger("uvicorn").addHandler(logging.StreamHandler())
        logging.getLogger("uvicorn.access").setLevel(logging.INFO)
        self.run()
