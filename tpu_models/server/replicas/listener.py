"""The front's server, which learns of new replicas while it runs."""

import asyncio
import logging
import socket
from collections.abc import Callable
from typing import Any

from tpu_models.server.address import is_loopback
from tpu_models.server.gate import guarded
from tpu_models.server.listener import Listener
from tpu_models.server.options import Options
from tpu_models.server.replicas.front import Front
from tpu_models.server.replicas.pool import Address, Pool

_log = logging.getLogger("tpu_models")
_POLL_SECONDS = 1


class FrontServer(Listener):
    def __init__(
        self,
        news: Callable[[], list[tuple[str, Any]]],
        ready: list[Address],
        options: Options,
        claimed: socket.socket,
        policy: str,
    ) -> None:
        self.lost_ray = False
        self._messages = news
        self._ready = ready
        self._pool = Pool()
        front = Front(self._pool, policy)
        app = guarded(front, options, front.totals.responses, is_loopback(claimed))
        super().__init__(app, options, claimed, front.close)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._pool.start()
        for address in self._ready:
            self._pool.add(address)
        self._news = asyncio.create_task(self._follow_news())
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        self._news.cancel()
        await self._pool.stop()

    async def _follow_news(self) -> None:
        try:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                for kind, value in await asyncio.to_thread(self._messages):
                    if kind == "ready":
                        self._pool.add(value)
                    else:
                        _log.warning(f"A new replica cannot start, and Ray tries again. {value}")
        except Exception:  # Ray raises many kinds.
            self.lost_ray = self.should_exit = True
