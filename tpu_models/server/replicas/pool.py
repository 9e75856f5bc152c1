"""The replicas as the front knows them: their health, their open requests and their metrics."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

import aiohttp

from tpu_models.server.listener import KEEP_ALIVE_SECONDS
from tpu_models.server.replicas.routing import Target

_log = logging.getLogger("tpu_models")
_PROBE = aiohttp.ClientTimeout(total=5)
_PROBE_SECONDS = 1
_SILENT_SECONDS = 30
"""A machine that has vanished closes no connection. After this long, its requests fail."""
_FORGET_SECONDS = 600
BROKEN = (aiohttp.ClientError, OSError)
"""What a request to a dead replica raises. `TimeoutError` is among them."""


class Address(NamedTuple):
    url: str
    key: str
    tag: str
    capacity: int
    pid: int


class Replica(Target):
    def __init__(self, address: Address) -> None:
        super().__init__(address.tag, address.capacity)
        self.address = address
        self.headers = {"Authorization": f"Bearer {address.key}"}
        self.healthy = True
        self.metrics = ""
        """What it last reported."""
        self._open: set[asyncio.Timeout] = set()

    def __str__(self) -> str:
        return f"Replica {self.tag} (process {self.address.pid}, {self.address.url})"

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Around one request, in which `fail_open` raises `TimeoutError`."""
        async with asyncio.timeout(None) as scope:
            self._open.add(scope)
            self.load += 1
            try:
                yield
            finally:
                self._open.discard(scope)
                self.load -= 1

    def fail_open(self) -> None:
        while self._open:
            self._open.pop().reschedule(0)


class Pool:
    """It belongs to the event loop."""

    def __init__(self) -> None:
        self.replicas: list[Replica] = []
        self.retired: list[str] = []
        """The last metrics of those that are gone."""
        self._watchers: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS / 2)
        self.session = aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(sock_connect=5)
        )

    async def stop(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await self.session.close()

    def add(self, address: Address) -> None:
        for earlier in [each for each in self.replicas if each.address.url == address.url]:
            self._retire(earlier)
        self.replicas.append(replica := Replica(address))
        self._watchers.add(watcher := asyncio.create_task(self._watch(replica)))
        watcher.add_done_callback(self._watchers.discard)
        _log.warning(f"{replica} is ready.")

    async def scrape(self) -> None:
        async def one(replica: Replica) -> None:
            url = f"{replica.address.url}/metrics"
            with contextlib.suppress(*BROKEN):
                async with self.session.get(url, headers=replica.headers, timeout=_PROBE) as response:
                    response.raise_for_status()
                    replica.metrics = await response.text()

        await asyncio.gather(*(one(replica) for replica in self.replicas if replica.healthy))

    async def _watch(self, replica: Replica) -> None:
        heard = time.monotonic()
        while replica in self.replicas:
            await asyncio.sleep(_PROBE_SECONDS)
            try:
                async with self.session.get(f"{replica.address.url}/health", timeout=_PROBE) as response:
                    await response.read()
                    replica.healthy = response.ok
                heard = time.monotonic()
            except BROKEN as error:
                replica.healthy = False
                silence = time.monotonic() - heard
                if isinstance(error.__cause__, ConnectionRefusedError) or silence > _FORGET_SECONDS:
                    self._retire(replica)
                elif silence > _SILENT_SECONDS:
                    replica.fail_open()

    def _retire(self, replica: Replica) -> None:
        if replica in self.replicas:
            _log.warning(f"{replica} has died. Ray starts another.")
            self.replicas.remove(replica)
            self.retired.append(replica.metrics)
            replica.fail_open()
