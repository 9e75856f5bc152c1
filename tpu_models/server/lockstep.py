"""Serving on many hosts. The first tells the others what to add and drop, and all take the same steps."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from tpu_models.distributed import hosts
from tpu_models.engine.engine import Engine
from tpu_models.engine.requests import serialization
from tpu_models.engine.requests.adapter import Adapter
from tpu_models.engine.requests.handle import Handle
from tpu_models.server.jobs import Job

HEARTBEAT_SECONDS = 1
"""An idle first host speaks this often, or the others' collective would time out."""
_STEPS = 4
"""After each exchange, since one makes the host wait for the device."""
_NOTHING, _CHANGES, _END = range(3)

Adapters = Mapping[str, Adapter]
"""By the names that clients use. Every host has read them."""


class Leader:
    def __init__(self, adapters: Adapters) -> None:
        self._adapters = adapters.values()

    def announce(self, changes: Sequence[tuple[Job, bool]]) -> int:
        """Each job, and whether it is added or dropped. Returns how many steps every host now takes."""
        if _signal(_CHANGES if changes else _NOTHING):
            hosts.broadcast(
                [
                    (id(job), serialization.to_data(job.submissions, self._adapters) if added else None)
                    for job, added in changes
                ]
            )
        return _STEPS

    def dismiss(self) -> None:
        _signal(_END)


def follow(engine: Engine, adapters: Adapters) -> None:
    """Until the first host stops."""
    handles: dict[int, Handle] = {}
    while (signal := _signal()) != _END:
        for key, data in hosts.broadcast(list[Any]()) if signal else ():
            if data:
                handles[key] = engine.add(*serialization.from_data(data, adapters.values()))
            else:
                engine.drop([handles.pop(key)])
        deque(islice(engine.run(handles.values()), _STEPS), maxlen=0)


def _signal(value: int = _NOTHING) -> int:
    return int(multihost_utils.broadcast_one_to_all(np.int32(value)))
