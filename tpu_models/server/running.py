"""A server's life: warming up, serving, and draining."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import signal
import socket
import sys

import uvicorn

from tpu_models import hosts
from tpu_models.engine.llm import LLM
from tpu_models.engine.params import SamplingParams
from tpu_models.server.address import allow_reuse, url_of
from tpu_models.server.driver import Driver
from tpu_models.server.lockstep import Adapters, Leader, follow
from tpu_models.server.options import Options
from tpu_models.server.routes import Routes
from weight_mapping.errors import Error

_log = logging.getLogger("tpu_models")
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep theirs, or they would send on a connection as it closes."""


class Server(uvicorn.Server):
    def __init__(self, llm: LLM, adapters: Adapters, options: Options) -> None:
        self._leads, self._options = hosts.spans_hosts(llm._engine.runner.mesh), options
        self.driver = Driver(llm, options.max_queue, Leader(adapters) if self._leads else None)
        config = uvicorn.Config(
            Routes(llm, adapters, self.driver, options).app(),
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            access_log=options.access_log,
            log_config=None,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=options.drain_seconds + 2,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        (claimed,) = sockets or ()
        self.driver.start(self._on_failure)
        allow_reuse(claimed)
        await super().startup(sockets)
        if not self._options.api_key and not ipaddress.ip_address(claimed.getsockname()[0]).is_loopback:
            _log.warning("Other machines can reach this server, and it has no --api-key.")
        print(f"Serving {self._options.names[0]} at {url_of(claimed)}/v1", file=sys.stderr, flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(self._options.drain_seconds, self.driver.close, "The server is shutting down.")
        await super().shutdown(sockets)
        await self.driver.stop()

    def _on_failure(self) -> None:
        """Alone, it stays up to fail `/health`. Other hosts would wait for this one for ever."""
        self.should_exit |= self._leads


def warm_up(llm: LLM) -> None:
    """The steps, and what the first template and the first grammar set up."""
    llm.warmup()
    with contextlib.suppress(Error):
        llm._requests([0], SamplingParams(structured_outputs={"json_object": True}))
    with contextlib.suppress(Error):
        llm._chat_requests([{"role": "user", "content": "Hi"}], None)


def run(llm: LLM, adapters: Adapters, options: Options, claimed: socket.socket | None) -> None:
    """Until SIGTERM or Ctrl-C. Only the first host has a socket."""
    # Uvicorn raises the signal again once it has drained. Other hosts end when the first tells them to.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # A full collection would walk all that is loaded, and stall every stream meanwhile.
    if claimed is None:
        return follow(llm, adapters) if hosts.spans_hosts(llm._engine.runner.mesh) else None
    uvicorn_log = logging.getLogger("uvicorn")
    uvicorn_log.addHandler(logging.StreamHandler())
    logging.getLogger("uvicorn.access").setLevel(logging.INFO)
    server = Server(llm, adapters, options)
    server.run([claimed])
    if server.driver.failure is not None:
        raise RuntimeError("The engine has failed.") from server.driver.failure
