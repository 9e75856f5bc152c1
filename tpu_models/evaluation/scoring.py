"""The engine's whole distribution at every position of a text, for measuring quality."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax

from tpu_models.engine.frontend.prompts import checked_tokens
from tpu_models.engine.llm import LLM
from tpu_models.engine.requests.params import SamplingParams
from tpu_models.engine.requests.submission import Submission


def log_probs(llm: LLM, token_ids: Sequence[int]) -> np.ndarray:
    """Float32 `[T, vocab]`: row t is the distribution of the token after `token_ids[t]`."""
    vocab_size = llm.frontend.vocab_size
    tokens = checked_tokens(token_ids, vocab_size, llm.max_model_len)
    submission = Submission(tokens, SamplingParams(), max_length=len(tokens), readout="logits")
    result = np.empty((len(tokens), vocab_size), np.float32)
    for delta in llm.engine.complete([submission], stream=True):
        for start, logits in delta.readouts:
            result[start : start + len(logits)] = log_softmax(logits, axis=-1)
    return result
