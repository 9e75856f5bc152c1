"""The host's side of sampling: from requests to the device's arguments, and from its results to objects."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from tpu_models.engine import sampling
from tpu_models.engine.batches import column
from tpu_models.engine.memory import allocate
from tpu_models.engine.outputs import Logprob, Logprobs
from tpu_models.engine.params import SamplingParams
from tpu_models.engine.requests import Request
from tpu_models.engine.sampling import Filters, History, Penalties
from tpu_models.engine.settings import Settings
from tpu_models.sharding import named


class Row(NamedTuple):
    """A place to sample: after the request's tokens and the first `depth` of its drafts."""

    request: Request
    depth: int = 0

    @property
    def step(self) -> int:
        return self.request.generated + self.depth


class Sampler:
    """Methods take logits `[R, V]` whose first rows belong to their other arguments. The rest is padding."""

    def __init__(
        self,
        settings: Settings,
        ranks: int,
        vocab_size: int,
        mesh: Mesh | None,
        spell: Callable[[int], str | None],
    ) -> None:
        self._slots, self._width = settings.max_num_seqs, settings.max_drafts + 1
        self._shape, self._mesh, self._spell = (ranks * self._slots, vocab_size), mesh, spell
        self._history: History | None = None
        self._known: dict[int, tuple[Request, int]] = {}
        """Whose history each slot holds, and up to which length."""

    def warmup(self, logits: jax.Array) -> None:
        self.report(logits, [0], [0])
        for temperature in (0, 1):
            request = Request([0], SamplingParams(temperature=temperature, presence_penalty=1), max_length=2)
            request.slot = 0
            self.sample(logits, [Row(request)])

    def sample(self, logits: jax.Array, rows: Sequence[Row]) -> list[int]:
        size, params = len(logits), [row.request.params for row in rows]
        if any(_is_penalized(row.request) for row in rows):
            logits = self._penalize(logits, rows)
        if not any(p.temperature > 0 for p in params):
            return np.asarray(sampling.greedy(logits))[: len(rows)].tolist()
        filters = Filters(
            column([min(p.temperature, 1e30) for p in params], size, np.float32),
            column([p.top_p for p in params], size, np.float32, 1),
            column([p.min_p for p in params], size, np.float32),
            column([p.top_k if 0 < p.top_k < self._shape[1] else 0 for p in params], size, np.int32),
            column([divmod(row.request.seed % 2**64, 2**32) for row in rows], size, np.uint32),
            column([row.step for row in rows], size, np.uint32),
        )
        return np.asarray(sampling.sample(logits, filters))[: len(rows)].tolist()

    def report(
        self, logits: jax.Array, tokens: Sequence[int], counts: Sequence[int | None]
    ) -> list[Logprobs]:
        """For each row: its token's log-probability and those of the `count` likeliest. Empty for None."""
        found = jax.device_get(sampling.report(logits, column(tokens, len(logits), np.int32)))
        results: list[Logprobs] = [{} for _ in tokens]
        for row, (token, count) in enumerate(zip(tokens, counts, strict=True)):
            if count is None or token < 0:
                continue
            top, values = found.top_tokens[row], found.top_logprobs[row]
            if not 0 <= count <= sampling.REPORTED:
                scores = np.asarray(logits)[row]
                top = np.argsort(-scores, kind="stable")
                values = scores[top] - scores[top[0]] + values[0]
            entries = {token: (float(found.logprob[row]), int(found.rank[row]))}
            end = None if count < 0 else count
            for rank, (other, value) in enumerate(
                zip(top[:end].tolist(), values[:end].tolist(), strict=True), 1
            ):
                entries.setdefault(other, (value, rank))
            results[row] = {key: Logprob(*entry, self._spell(key)) for key, entry in entries.items()}
        return results

    def _penalize(self, logits: jax.Array, rows: Sequence[Row]) -> jax.Array:
        size, (unused, vocab_size), params = len(logits), self._shape, [row.request.params for row in rows]
        if self._history is None:
            everywhere = named(self._mesh, (), ())
            shapes = (jax.ShapeDtypeStruct(self._shape, kind, sharding=everywhere) for kind in ("f4", "i4"))
            self._history = History(*map(allocate, shapes))
        slots = np.full(size, unused, np.int32)
        fresh, drafts = np.full((2, size, self._width), vocab_size, np.int32)
        for index, (request, depth) in enumerate(rows):
            if _is_penalized(request):
                slots[index] = slot = request.rank * self._slots + request.slot
                tokens = self._catch_up(slot, request)
                fresh[index, : len(tokens)], drafts[index, :depth] = tokens, request.drafts[:depth]
        penalties = Penalties(
            slots,
            column([p.repetition_penalty for p in params], size, np.float32, 1),
            column([p.frequency_penalty for p in params], size, np.float32),
            column([p.presence_penalty for p in params], size, np.float32),
            column([row.step < row.request.params.min_tokens for row in rows], size, bool),
            fresh,
            drafts,
        )
        logits, self._history = sampling.penalize(logits, self._history, penalties)
        return logits

    def _catch_up(self, slot: int, request: Request) -> list[int]:
        """The tokens that the slot's history lacks. If they are many, it is written anew."""
        owner, length = self._known.get(slot, (None, 0))
        self._known[slot] = request, len(request.tokens)
        if owner is request and len(request.tokens) - length <= self._width:
            return request.tokens[length:]
        self._history = sampling.install(self._history, slot, _history(request, self._shape[1]))
        return []


def _is_penalized(request: Request) -> bool:
    p = request.params
    held = request.generated < p.min_tokens
    return bool(
        p.logit_bias or p.presence_penalty or p.frequency_penalty or p.repetition_penalty != 1 or held
    )


def _history(request: Request, vocab_size: int) -> History:
    bias, tokens = np.zeros(vocab_size, np.float32), np.array(request.tokens)
    for token, value in (request.params.logit_bias or {}).items():
        bias[token] = min(value, 1e30) if value > -1e30 else -np.inf
    marks = (
        np.bincount(tokens[request.prompt_length :], minlength=vocab_size).astype(np.int32) * sampling.ONCE
    )
    marks[tokens[: request.prompt_length]] |= sampling.IN_PROMPT
    marks[[token for token in request.end_tokens if token < vocab_size]] |= sampling.ENDS
    return History(bias, marks)
