"""The host's side of sampling: from requests to the device's arguments, and from its results to objects."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from tpu_models.engine import sampling
from tpu_models.engine.batches import column
from tpu_models.engine.memory import allocate
from tpu_models.engine.outputs import Logprob, Logprobs
from tpu_models.engine.params import SamplingParams
from tpu_models.engine.requests import Request
from tpu_models.engine.sampling import History, Penalties, Settings
from tpu_models.sharding import named


class Sampler:
    """Methods take logits `[R, V]` whose first rows belong to their other arguments. The rest is padding."""

    def __init__(
        self, ranks: int, slots: int, vocab_size: int, mesh: Mesh | None, spell: Callable[[int], str | None]
    ) -> None:
        self._slots, self._shape = slots, (ranks * slots, vocab_size)
        self._mesh, self._spell = mesh, spell
        self._history: History | None = None
        self._known: dict[int, tuple[Request, int]] = {}
        """Whose history each slot holds, and up to which length."""

    def warmup(self, logits: jax.Array) -> None:
        self.report(logits, [0], [0])
        for temperature in (0, 1):
            request = Request([0], SamplingParams(temperature=temperature, presence_penalty=1), max_length=2)
            request.slot = 0
            self.sample(logits, [request])

    def sample(self, logits: jax.Array, requests: Sequence[Request]) -> np.ndarray:
        rows, (none, vocab_size) = len(logits), self._shape
        params = [request.params for request in requests]
        slots = [self._slot(request) if _is_penalized(request) else none for request in requests]
        penalized = [request for request, slot in zip(requests, slots, strict=True) if slot != none]
        slot_R = column(slots, rows, np.int32, none)
        if penalized:
            penalties = Penalties(
                slot_R,
                column([p.repetition_penalty for p in params], rows, np.float32, 1),
                column([p.frequency_penalty for p in params], rows, np.float32),
                column([p.presence_penalty for p in params], rows, np.float32),
                column([request.generated < request.params.min_tokens for request in requests], rows, bool),
            )
            logits = sampling.penalize(logits, self._history_of(penalized), penalties)
        if any(p.temperature > 0 for p in params):
            settings = Settings(
                column([min(p.temperature, 1e30) for p in params], rows, np.float32),
                column([p.top_p for p in params], rows, np.float32, 1),
                column([p.min_p for p in params], rows, np.float32),
                column([p.top_k if 0 < p.top_k < vocab_size else 0 for p in params], rows, np.int32),
                column([divmod(request.seed % 2**64, 2**32) for request in requests], rows, np.uint32),
                column([request.generated for request in requests], rows, np.uint32),
            )
            tokens = np.asarray(sampling.sample(logits, settings))
        else:
            tokens = np.asarray(sampling.greedy(logits))
        if penalized:
            self._history = sampling.record(self._history, slot_R, tokens)
            self._known |= {self._slot(request): (request, len(request.tokens) + 1) for request in penalized}
        return tokens[: len(requests)]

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

    def _slot(self, request: Request) -> int:
        return request.rank * self._slots + request.slot

    def _history_of(self, requests: Sequence[Request]) -> History:
        if self._history is None:
            everywhere = named(self._mesh, (), ())
            shapes = (
                jax.ShapeDtypeStruct(self._shape, kind, sharding=everywhere) for kind in ("float32", "int32")
            )
            self._history = History(*map(allocate, shapes))
        for request in requests:
            if self._known.get(slot := self._slot(request)) != (request, len(request.tokens)):
                self._history = sampling.install(self._history, slot, _history(request, self._shape[1]))
        return self._history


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
