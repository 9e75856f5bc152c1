"""The engine's whole distribution at every position of a text, for measuring quality."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax

from tpu_models.engine.frontend.prompts import checked_tokens
from tpu_models.engine.llm import LLM
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.engine.requests.request import Request
from weight_mapping.errors import Error


def log_probs(llm: LLM, token_ids: Sequence[int]) -> np.ndarray:
    """Float32 `[T, vocab]`: row t is the distribution of the token after `token_ids[t]`."""
    engine, length = llm._engine, len(token_ids)
    runner = engine.runner
    tokens = checked_tokens(token_ids, runner.vocab_size, runner.settings.max_model_len)
    # Asking for the prompt's log-probabilities keeps the prefix cache from skipping any position.
    request = Request(tokens, SamplingParams(prompt_logprobs=0), max_length=length + 1)
    result = np.empty((length, runner.vocab_size), np.float32)
    if engine.stats()["running"] or engine.stats()["waiting"]:
        raise Error("Scoring needs an idle engine: finish or close its streams first.")
    with engine.exclusive():
        scheduler = engine.schedulers[0]
        scheduler.add(request)
        while request.computed < length:
            plans = [each.schedule() for each in engine.schedulers]
            hidden, _, _, ((_, (_, start, end)),) = runner.forward(plans)
            for logits, positions in runner.logits(hidden, list(enumerate(range(start, end)))):
                result[positions] = log_softmax(np.asarray(logits)[: len(positions)], axis=-1)
            scheduler.advance(plans[0])
        scheduler.remove(request)
    return result
