"""A server's life: warming up, serving, and draining."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys

import uvicorn

from tpu_models.distributed import hosts
from tpu_models.engine.llm import LLM
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.server.address import allow_reuse, is_loopback, url_of
from tpu_models.server.app import make_app
from tpu_models.server.driver import Driver
from tpu_models.server.lockstep import Adapters, Leader, follow
from tpu_models.server.options import Options
from tpu_models.server.service import Service
from weight_mapping.errors import Error

_log = logging.getLogger("tpu_models")
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep theirs, or they would send on a connection as it closes."""


class Server(uvicorn.Server):
    def __init__(self, llm: LLM, adapters: Adapters, options: Options, claimed: socket.socket) -> None:
        self._options = options
        self._claimed = claimed
        self._leads = hosts.spans_hosts(llm.engine.mesh)
        self.driver = Driver(llm.engine, options, Leader(adapters) if self._leads else None)
        config = uvicorn.Config(
            make_app(Service(llm.frontend, adapters, self.driver, options), is_loopback(claimed)),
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
        self.driver.start(self._on_failure)
        allow_reuse(self._claimed)
        await super().startup([self._claimed])
        if not self._options.api_key and not is_loopback(self._claimed):
            _log.warning("Other machines can reach this server, and it has no --api-key.")
        print(f"Serving {self._options.names[0]} at {url_of(self._claimed)}/v1", file=sys.stderr, flush=True)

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
        llm.frontend.prepare([0], SamplingParams(structured_outputs={"json_object": True}))
    with contextlib.suppress(Error):
        llm.frontend.prepare_chat([{"role": "user", "content": "Hi"}], None)


def run(llm: LLM, adapters: Adapters, options: Options, claimed: socket.socket | None) -> None:
    """Until SIGTERM or Ctrl-C. Only the first host has a socket, and the others end when it says so."""
    server = claimed and Server(llm, adapters, options, claimed)
    # Once it has drained, uvicorn raises the signal again, which would otherwise kill the process.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit if server else signal.SIG_IGN)
    gc.freeze()  # A full collection would walk all that is loaded, and stall every stream meanwhile.
    # A step gives up the GIL dozens of times, and each time waits this long for a thread that writes a reply.
    sys.setswitchinterval(0.0005)
    if server:
        logging.getLogger("uvicorn").addHandler(logging.StreamHandler())
        logging.getLogger("uvicorn.access").setLevel(logging.INFO)
        server.run()
        if server.driver.failure is not None:
            raise RuntimeError("The engine has failed.") from server.driver.failure
    elif hosts.spans_hosts(llm.engine.mesh):
        follow(llm.engine, adapters)
