"""A server's life: warming up, serving, and draining."""

import contextlib
import signal
import socket

from tpu_models.distributed import hosts
from tpu_models.engine.llm import LLM
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.server.address import is_loopback
from tpu_models.server.app import make_app
from tpu_models.server.driver import Driver, favor_steps
from tpu_models.server.listener import Listener
from tpu_models.server.lockstep import Adapters, Leader, follow
from tpu_models.server.options import Options
from tpu_models.server.service import Service
from weight_mapping.errors import Error


class Server(Listener):
    def __init__(self, llm: LLM, adapters: Adapters, options: Options, claimed: socket.socket) -> None:
        self._leads = hosts.spans_hosts(llm.engine.mesh)
        self.driver = Driver(llm.engine, options, Leader(adapters) if self._leads else None)
        app = make_app(Service(llm.frontend, adapters, self.driver, options), is_loopback(claimed))
        super().__init__(app, options, claimed, self.driver.close)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.driver.start(self._on_failure)
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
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
    favor_steps()
    if server:
        server.run_until_signal()
        if server.driver.failure is not None:
            raise RuntimeError("The engine has failed.") from server.driver.failure
    elif hosts.spans_hosts(llm.engine.mesh):
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        follow(llm.engine, adapters)
