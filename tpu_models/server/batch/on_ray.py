"""A batch on Ray Data. Its rows are the numbers of chunks of requests, so no node needs to see the files."""

import itertools
import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import ray

from tpu_models.distributed.cluster import Cluster, ReplicaError, beside_driver, connected, explained
from tpu_models.distributed.placement import Placement
from tpu_models.server.batch.answers import Answer
from tpu_models.server.batch.ledger import Spool
from tpu_models.server.batch.requests import Request
from tpu_models.server.options import Options

_CHUNK = 256
_CHUNK_BYTES = 16 << 20
_AT_ONCE = 3
"""Chunks on one replica, so that its steps stay full while the last requests of one chunk end."""


class Chunks:
    """An actor that keeps them on disk. A chunk whose replica has died is read again."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._edges = [0]

    def add(self, data: bytes) -> None:
        self._edges.append(self._edges[-1] + self._file.write(data))

    def read(self, number: int) -> bytes:
        self._file.seek(self._edges[number])
        return self._file.read(self._edges[number + 1] - self._edges[number])


class BatchReplica:
    """A failure is returned as a value, since Ray would wrap it in tracebacks, or try again for ever."""

    def __init__(
        self, open_engine: Callable[[], Any], options: Options, cluster: Cluster, chunks: Any
    ) -> None:
        self._chunks = chunks
        self._failure = None
        cluster.enter_replica(ray.get(cluster.mailbox.next_number.remote()))
        try:
            from tpu_models.server.batch.worker import Worker  # It imports JAX, which the driver must not.
            from tpu_models.server.driver import favor_steps

            llm, adapters = open_engine()
            self._worker = Worker(llm, adapters, options)
            favor_steps()
        except Exception as error:
            self._failure = explained(error)

    def __call__(self, rows: dict[str, Any]) -> dict[str, list[str]]:
        answers: list[Answer] = []
        try:
            for number in () if self._failure else rows["id"]:
                chunk = json.loads(ray.get(self._chunks.read.remote(int(number))))
                answers += self._worker.answers(itertools.starmap(Request, chunk))
        except Exception as error:
            self._failure = explained(error)
        return {"result": [json.dumps([answers, self._failure])]}


def answers_on_ray(
    open_engine: Callable[[], Any], options: Options, placement: Placement, requests: Spool
) -> Iterator[Answer]:
    with connected(placement) as cluster:
        chunks = beside_driver(Chunks)
        count = 0
        for chunk in _cut(requests, min(_CHUNK, -(-len(requests) // (4 * _AT_ONCE * placement.replicas)))):
            ray.get(chunks.add.remote(json.dumps(chunk).encode()))
            count += 1
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        pool = ray.data.ActorPoolStrategy(
            size=placement.replicas,
            max_tasks_in_flight_per_actor=_AT_ONCE,
            max_concurrent_calls_per_actor=_AT_ONCE,
            enable_true_multi_threading=True,
        )
        results = ray.data.range(count, override_num_blocks=count).map_batches(
            BatchReplica,
            batch_size=None,
            compute=pool,
            fn_constructor_args=(open_engine, options, cluster, chunks),
            **cluster.actor_options,
        )
        for rows in results.iter_batches(batch_size=None, prefetch_batches=0):
            cluster.messages()
            for answers, failure in map(json.loads, rows["result"]):
                yield from itertools.starmap(Answer, answers)
                if failure:
                    raise ReplicaError(failure)


def _cut(requests: Spool, length: int) -> Iterator[list[Request]]:
    chunk: list[Request] = []
    size = 0
    for request in requests:
        chunk.append(request)
        size += len(request.body)
        if len(chunk) == length or size >= _CHUNK_BYTES:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk
