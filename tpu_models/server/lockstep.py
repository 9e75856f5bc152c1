"""Serving on many hosts. The first tells the others what to add and drop, and all take the same steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax.experimental import multihost_utils

from tpu_models.distributed import hosts
from tpu_models.engine.llm import LLM
from tpu_models.engine.requests.adapter import Adapter
from tpu_models.engine.requests.attachments import Attachments
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.engine.requests.request import Request
from tpu_models.server.jobs import Job

HEARTBEAT_SECONDS = 1
"""An idle first host speaks this often, or the others' collective would time out."""
_STEPS = 4
"""After each exchange, since one makes the host wait for the device."""
_NOTHING, _CHANGES, _END = range(3)

Adapters = Mapping[str, Adapter]


class _Copy(NamedTuple):
    """A request as plain data. Templates and images are not read again, so hosts cannot differ."""

    tokens: list[int]
    params: SamplingParams
    attachments: Attachments | None
    adapter: str | None

    @classmethod
    def of(cls, request: Request, adapters: Adapters) -> "_Copy":
        scores = request.params.prompt_logprobs if request.prompt_logprobs else None
        params = replace(request.params, n=1, seed=request.seed % 2**64, prompt_logprobs=scores)
        name = next((name for name, adapter in adapters.items() if adapter is request.adapter), None)
        return cls(request.tokens, params, request.attachments, name)

    def request(self, llm: LLM, adapters: Adapters) -> Request:
        # From a stand-in of the same length and ending, as the real prompt would ask for its images.
        (request,) = llm._intake.requests(self.tokens[-1:] * len(self.tokens), self.params)
        request.tokens, request.attachments = self.tokens, self.attachments
        request.adapter = None if self.adapter is None else adapters[self.adapter]
        return request


class Leader:
    def __init__(self, adapters: Adapters) -> None:
        self._adapters = adapters

    def tell(self, changes: Sequence[tuple[Job, bool]]) -> int:
        """Returns how many steps every host now takes."""
        if _signal(_CHANGES if changes else _NOTHING):
            added = [job.requests if wanted else () for job, wanted in changes]
            copies = [[_Copy.of(request, self._adapters) for request in each] for each in added]
            hosts.broadcast([(id(job), each) for (job, _), each in zip(changes, copies, strict=True)])
        return _STEPS

    def dismiss(self) -> None:
        _signal(_END)


def follow(llm: LLM, adapters: Adapters) -> None:
    """Until the first host stops."""
    engine, jobs = llm._engine, dict[int, list[Request]]()
    while (signal := _signal()) != _END:
        for key, copies in hosts.broadcast(list[Any]()) if signal else ():
            if copies:
                jobs[key] = [copy.request(llm, adapters) for copy in copies]
                engine.add(jobs[key])
            else:
                engine.drop(jobs.pop(key))
        for _ in range(_STEPS):
            engine.step()


def _signal(value: int = _NOTHING) -> int:
    return int(multihost_utils.broadcast_one_to_all(np.int32(value)))
