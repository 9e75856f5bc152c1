"""Generating the target's answers. Its states are recorded on the way, so it never runs twice."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.engine.device.batches import Computed
from tpu_models.engine.llm import LLM
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.engine.requests.request import Request
from tpu_models.layers.decoder import CausalLM
from tpu_models.training.drafting.examples import LONGEST

K = TypeVar("K")


class Recorder:
    """Takes over an engine, whose steps then also give the inputs of the layers in `taps`."""

    def __init__(self, llm: LLM, taps: tuple[int, ...]) -> None:
        self.llm = llm
        self._states: dict[Request, dict[int, np.ndarray]] = defaultdict(dict)
        llm._engine.runner.watch((0, *taps), self._record)

    def answers(
        self, jobs: Iterable[tuple[K, Any, SamplingParams]]
    ) -> Iterator[tuple[K, Request, np.ndarray]]:
        """Each prompt's finished request and its states. Those of a prefix that the cache had are absent."""
        engine, jobs = self.llm._engine, iter(jobs)
        room = engine.runner.settings.max_num_seqs * engine.runner.ranks
        running: dict[Request, K] = {}
        while True:
            # Prompts join in groups, which keeps most steps in a small bucket.
            if len(running) <= room - room // 8:
                for key, prompt, params in itertools.islice(jobs, room - len(running)):
                    engine.add(requests := self.llm._intake.requests(prompt, params))
                    running[requests[0]] = key
            if not running:
                return
            engine.step()
            for request in [request for request in running if request.finish_reason]:
                engine.drop([request])
                request.check()
                states, last = self._states.pop(request), len(request.tokens) - 2
                held = list(itertools.takewhile(states.__contains__, range(last, last - LONGEST, -1)))
                yield running.pop(request), request, np.stack([states[position] for position in held[::-1]])

    def _record(self, computed: Computed) -> None:
        hidden, tapped = np.asarray(computed.hidden), np.asarray(computed.tapped)
        for row, (request, start, end) in computed.placed:
            rows = np.concatenate([part[row : row + end - start] for part in (tapped, hidden)], axis=-1)
            states = rows.astype(jnp.bfloat16).reshape(end - start, -1, hidden.shape[-1])
            self._states[request].update(enumerate(states, start))


def target_of(llm: LLM) -> CausalLM:
    """The engine's model, whose weights may be packed."""
    return llm._engine.runner.model


def tables(target: CausalLM, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """These rows of the embedding and of the head, in whatever form the model holds them."""
    embedded = jax.jit(lambda model, ids: model.embed(ids))(target, ids)
    if target.lm_head is None:
        return np.asarray(embedded, np.float32), np.asarray(embedded, np.float32)
    columns, width = jax.jit(lambda model, x, ids: model.logits(x)[:, ids]), embedded.shape[-1]
    units = np.eye(width, dtype=embedded.dtype)
    head = np.concatenate(
        [columns(target, units[start : start + 256], ids) for start in range(0, width, 256)]
    )
    return np.asarray(embedded, np.float32), head.T
