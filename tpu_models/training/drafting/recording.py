"""Generating the target's answers. Its states are recorded on the way, so it never runs twice."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from tpu_models.engine.llm import LLM
from tpu_models.engine.requests.handle import Delta, Handle
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.layers.decoder import CausalLM
from tpu_models.training.drafting.examples import LONGEST

K = TypeVar("K")


def answers(
    llm: LLM, taps: tuple[int, ...], jobs: Iterable[tuple[K, Any, SamplingParams]]
) -> Iterator[tuple[K, list[int], list[int], np.ndarray]]:
    """Each prompt and its answer, with their embeddings, the inputs of the `taps` and the final states.

    The states of a prefix that the cache had are absent.
    """
    engine = llm.engine
    engine.set_taps((0, *taps))
    remaining = iter(jobs)
    running: dict[Handle, K] = {}

    def refill() -> None:
        """Prompts join in groups, which keeps most steps in a small bucket."""
        if len(running) <= engine.max_running - engine.max_running // 8:
            for key, prompt, params in itertools.islice(remaining, engine.max_running - len(running)):
                running[engine.add(replace(llm.frontend.prepare(prompt, params), readout="states"))] = key

    refill()
    try:
        for deltas in engine.run(running):
            for delta in deltas:
                engine.drop([delta.handle])
                if delta.error is not None:
                    raise delta.error
                prompt = delta.handle.submissions[0].tokens
                answer = delta.output.token_ids
                yield (
                    running.pop(delta.handle),
                    prompt,
                    answer,
                    _last_states(delta, len(prompt) + len(answer) - 1),
                )
            refill()
    finally:
        engine.drop(running)


def _last_states(delta: Delta, end: int) -> np.ndarray:
    """Those of the consecutive positions before `end`."""
    states = {position: row for start, rows in delta.readouts for position, row in enumerate(rows, start)}
    held = list(itertools.takewhile(states.__contains__, range(end - 1, end - 1 - LONGEST, -1)))
    return np.stack([states[position] for position in held[::-1]]).astype(jnp.bfloat16)


def tables(target: CausalLM, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """These rows of the embedding and of the head, in whatever form the model holds them."""
    embedded = jax.jit(lambda model, ids: model.embed(ids))(target, ids)
    if target.lm_head is None:
        return np.asarray(embedded, np.float32), np.asarray(embedded, np.float32) / target.embed_tokens.scale
    columns = jax.jit(lambda model, x, ids: model.logits(x)[:, ids])
    width = embedded.shape[-1]
    units = np.eye(width, dtype=embedded.dtype)
    head = np.concatenate(
        [columns(target, units[start : start + 256], ids) for start in range(0, width, 256)]
    )
    return np.asarray(embedded, np.float32), head.T
