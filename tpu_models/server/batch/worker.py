"""One engine that answers a batch's requests through the server's own routes, with no socket."""

import asyncio
import dataclasses
import logging
import queue
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from starlette.types import Message

from tpu_models.engine.llm import LLM
from tpu_models.server.app import make_app
from tpu_models.server.batch.answers import Answer
from tpu_models.server.batch.requests import Request
from tpu_models.server.driver import Driver
from tpu_models.server.encoding import to_json
from tpu_models.server.errors import ApiError
from tpu_models.server.lockstep import Adapters
from tpu_models.server.options import Options
from tpu_models.server.service import Service

_OPEN_BYTES = 64 << 20
_log = logging.getLogger("tpu_models")


class Worker:
    """Its event loop has a thread of its own, and any other thread may call it."""

    def __init__(self, llm: LLM, adapters: Adapters, options: Options) -> None:
        # `answers` bounds the queue, and nobody could fetch a stored response.
        options = dataclasses.replace(options, max_queue=sys.maxsize, store_bytes=0)
        self._driver = Driver(llm.engine, options, None)
        self._app = make_app(Service(llm.frontend, adapters, self._driver, options), on_loopback=False)
        self._window = 2 * llm.engine.max_running + 8
        self._loop = asyncio.new_event_loop()
        self._loop.call_soon(self._driver.start, lambda: None)
        self._thread = threading.Thread(target=self._loop.run_forever, name="batch", daemon=True)
        self._thread.start()

    def answers(self, requests: Iterable[Request]) -> Iterator[Answer]:
        """As they end. Enough are open to fill every step, and no more."""
        ended = queue.SimpleQueue[Future[Answer]]()
        sizes: dict[Future[Answer], int] = {}
        open_bytes = 0
        left = iter(requests)
        while True:
            while len(sizes) < self._window and open_bytes < _OPEN_BYTES and (request := next(left, None)):
                future = asyncio.run_coroutine_threadsafe(self._answer(request), self._loop)
                future.add_done_callback(ended.put)
                sizes[future] = len(request.body)
                open_bytes += len(request.body)
            if not sizes:
                return
            open_bytes -= sizes.pop(future := ended.get())
            yield future.result()

    def close(self) -> None:
        async def stop() -> None:
            for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self._driver.stop()

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _answer(self, request: Request) -> Answer:
        unread = [{"type": "http.request", "body": request.body.encode(errors="backslashreplace")}]
        sent: list[Message] = []

        async def receive() -> Any:
            return unread.pop() if unread else await asyncio.Future()

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": request.url, "query_string": b"", "headers": []}
        try:
            await self._app(scope, receive, send)
            status = sent[0]["status"]
            body = b"".join(message["body"] for message in sent[1:]).decode()
        except Exception as error:
            _log.exception(f"The request in line {request.line} has failed.")
            status = 500
            body = to_json(ApiError.of(error).body)
        if self._driver.failure is not None:  # That is no fault of this request, which a later run answers.
            raise RuntimeError("The engine has failed.") from self._driver.failure
        return Answer.of_response(request, status, body)
