"""The host's side of sampling: from requests to the device's arguments, and from its results to objects."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from tpu_models.engine.device import sampling
from tpu_models.engine.device.batches import column
from tpu_models.engine.device.pending_tokens import PendingTokens
from tpu_models.engine.device.sampling import Filters, History, Penalties
from tpu_models.engine.requests.completion import Completion
from tpu_models.engine.requests.handle import Handle
from tpu_models.engine.requests.logprobs import Packed, pack
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.engine.requests.request import Request
from tpu_models.engine.requests.submission import Submission
from tpu_models.engine.settings import Settings
from tpu_models.kernels.memory import allocate
from tpu_models.sharding import named
from weight_mapping.errors import Error

Row = tuple[Request, int]
"""A place to sample: after the request's tokens and so many of its drafts."""


class Sampler:
    """Methods take logits `[R, V]` whose first rows belong to their other arguments. The rest is padding.

    None of them waits for the device.
    """

    def __init__(
        self, settings: Settings, pending: PendingTokens, vocab_size: int, mesh: Mesh | None
    ) -> None:
        self._width = settings.max_drafts + 1
        self._shape = (pending.slots, vocab_size)
        self._replicated = named(mesh, (), ())
        self._history: History | None = None
        self._known: dict[int, tuple[Request, int]] = {}
        """Whose history each slot holds, and up to which length."""
        self._pending = pending
        self._reports_processed = settings.logprobs_mode == "processed_logprobs"

    def warmup(self, logits: jax.Array) -> None:
        restricted = sampling.restrict(logits, self._all_allowed(len(logits)))
        kept = self._pending.tokens
        for temperature in (0, 1):
            submission = Submission([0], SamplingParams(temperature=temperature, presence_penalty=1), 2)
            request = Request(Handle([submission], [[Completion(submission)]], streams=False))
            request.slot = 0
            tokens, reported = self.sample(restricted, [(request, 0)], {})
            self.report(logits, tokens, [0])
            self.report(reported(), tokens, [0])
        self._pending.tokens = kept
        self.report(logits, np.zeros(len(logits), np.int32), [0])

    def sample(
        self, logits: jax.Array, rows: Sequence[Row], errors: dict[Request, Exception]
    ) -> tuple[jax.Array, Callable[[], jax.Array]]:
        """The tokens, and a function for the logits to report.

        A request whose grammar fails is entered in `errors`, and its token is of no use.
        """
        raw = logits
        special = [request for request, _ in rows if not request.plain]
        if any(request.completion.constraint for request in special):
            logits = self._restrict(logits, rows, errors)
        if any(map(_is_penalized, special)):
            logits = self._penalize(logits, rows)
        words = self._words(rows, len(logits))
        choose = _sampler(self._replicated, greedy=not words[:, 0].any())
        tokens, self._pending.tokens = choose(logits, words, self._pending.tokens)
        return tokens, lambda: sampling.processed(logits, _filters(words)) if self._reports_processed else raw

    def report(
        self, logits: jax.Array, tokens: Any, counts: Sequence[int | None]
    ) -> Callable[[], list[Packed]]:
        """A function that waits, and gives for each row its token's log-probability and those of the `count`
        likeliest. Nothing for a `count` of None."""
        many = any(count is not None and not 0 <= count <= sampling.REPORTED for count in counts)
        results = tokens, sampling.report(logits, tokens), logits if many else None
        return lambda: self._logprobs(counts, *jax.device_get(results))

    def _logprobs(
        self, counts: Sequence[int | None], tokens: np.ndarray, found: sampling.Report, logits: np.ndarray
    ) -> list[Packed]:
        results = [b""] * len(counts)
        for row, (token, count) in enumerate(zip(tokens.tolist(), counts, strict=False)):
            if count is None or token < 0:
                continue
            top = found.top_tokens[row]
            values = found.top_logprobs[row]
            if not 0 <= count <= sampling.REPORTED:
                top = np.argsort(-logits[row], kind="stable")
                values = logits[row, top] - logits[row, top[0]] + values[0]
            end = None if count < 0 else count
            results[row] = pack(token, found.logprob[row], found.rank[row], top[:end], values[:end])
        return results

    def _words(self, rows: Sequence[Row], size: int) -> np.ndarray:
        """Each row's `FILTERS`, its step and its place among the pending tokens, as one array to pass."""
        words = np.zeros((size, 8), np.uint32)
        used = words[: len(rows)]
        packed = b"".join([request.filters for request, _ in rows])
        used[:, :6] = np.frombuffer(packed, np.uint32).reshape(len(rows), -1)
        used[:, 3] *= used[:, 3] < self._shape[1]
        used[:, 6] = [len(request.tokens) - request.prompt_length + depth for request, depth in rows]
        words[:, 7] = column(self._pending.indices(rows), size, np.uint32, self._pending.size)
        return words

    def _all_allowed(self, size: int) -> np.ndarray:
        return np.full((size, -(-self._shape[1] // 32)), 2**32 - 1, np.uint32)

    def _restrict(
        self, logits: jax.Array, rows: Sequence[Row], errors: dict[Request, Exception]
    ) -> jax.Array:
        allowed = self._all_allowed(len(logits))
        for index, (request, depth) in enumerate(rows):
            if (constraint := request.completion.constraint) and request not in errors:
                try:
                    allowed[index] = constraint.allowed(request.drafts[:depth])
                except Error as error:
                    errors[request] = error
        return sampling.restrict(logits, allowed)

    def _penalize(self, logits: jax.Array, rows: Sequence[Row]) -> jax.Array:
        size = len(logits)
        unused, vocab_size = self._shape
        params = [request.params for request, _ in rows]
        if self._history is None:
            shapes = (jax.ShapeDtypeStruct(self._shape, kind, sharding=self._replicated) for kind in "fi")
            self._history = History(*map(allocate, shapes))
        slots = np.full(size, unused, np.int32)
        fresh, drafts = np.full((2, size, self._width), vocab_size, np.int32)
        for index, (request, depth) in enumerate(rows):
            if _is_penalized(request):
                slots[index] = slot = self._pending.index(request)
                tokens = self._catch_up(slot, request)
                fresh[index, : len(tokens)] = tokens
                drafts[index, :depth] = request.drafts[:depth]
        penalties = Penalties(
            slots,
            column([p.repetition_penalty for p in params], size, np.float32, 1),
            column([p.frequency_penalty for p in params], size, np.float32),
            column([p.presence_penalty for p in params], size, np.float32),
            column([r.generated + depth < r.params.min_tokens for r, depth in rows], size, bool),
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


def _filters(words: Any) -> Filters:
    temperature, top_p, min_p = (words[:, index].view(np.float32) for index in range(3))
    return Filters(temperature, top_p, min_p, words[:, 3].astype(np.int32), words[:, 5:3:-1], words[:, 6])


@functools.lru_cache(maxsize=16)
def _sampler(sharding: jax.sharding.Sharding, *, greedy: bool) -> Callable[..., Any]:
    """Samples, and keeps the tokens among the pending ones, in one program."""

    def sample(logits: jax.Array, words: jax.Array, pending: jax.Array) -> tuple[jax.Array, jax.Array]:
        tokens = sampling.greedy(logits) if greedy else sampling.sample(logits, _filters(words))
        return tokens, pending.at[words[:, 7]].set(tokens, mode="drop")

    return jax.jit(sample, out_shardings=sharding)


def _is_penalized(request: Request) -> bool:
    return request.penalized or request.generated < request.params.min_tokens


def _history(request: Request, vocab_size: int) -> History:
    bias = np.zeros(vocab_size, np.float32)
    tokens = np.array(request.tokens)
    if given := request.params.logit_bias:
        values = np.fromiter(given.values(), np.float64)
        bias[np.fromiter(given, np.int64)] = np.where(values > -1e30, np.minimum(values, 1e30), -np.inf)
    marks = (
        np.bincount(tokens[request.prompt_length :], minlength=vocab_size).astype(np.int32) * sampling.ONCE
    )
    marks[tokens[: request.prompt_length]] |= sampling.IN_PROMPT
    marks[[token for token in request.submission.end_tokens if token < vocab_size]] |= sampling.ENDS
    return History(bias, marks)
