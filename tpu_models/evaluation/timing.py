"""Speed as a user meets it: through `LLM.generate`, so that scheduling, sampling and decoding count."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpu_models.engine.llm import LLM
from tpu_models.engine.requests.params import SamplingParams
from weight_mapping.errors import ConfigError

_random = np.random.default_rng()


def prefill_speed(llm: LLM, tokens: int) -> float:
    """Prompt tokens a second, up to the first sampled token."""
    return tokens / _seconds(llm, _prompts(llm, 1, tokens, 1), max_tokens=1)


def decode_speed(llm: LLM, batch: int, steps: int, context: int = 0, **sampling: Any) -> float:
    """New tokens a second, after `context` tokens that an untimed call has left in the prefix cache."""
    settings = llm.engine.settings
    context -= context % settings.block_size
    prompts = _prompts(llm, batch, context + 1, steps)
    if context:
        if not settings.enable_prefix_caching:
            raise ConfigError("Timing decode after a context needs prefix caching.")
        _seconds(llm, prompts, max_tokens=1)
    return batch * steps / _seconds(llm, prompts, max_tokens=steps, **sampling)


def answer_speed(llm: LLM, prompts: Sequence[Any], max_tokens: int, temperature: float = 0) -> float:
    """Tokens a second over real prompts, one at a time, from each answer's first token to its last."""
    params = SamplingParams(temperature=temperature, max_tokens=max_tokens, seed=0)
    tokens = 0
    seconds = 0.0
    for prompt in prompts:
        chats = isinstance(prompt, str) and llm.get_tokenizer().chat_template
        deltas = llm.stream([{"role": "user", "content": prompt}] if chats else prompt, params)
        next(deltas)
        start = time.perf_counter()
        tokens += sum(len(delta.token_ids) for delta in deltas)
        seconds += time.perf_counter() - start
    return tokens / seconds


def _prompts(llm: LLM, batch: int, length: int, new_tokens: int) -> np.ndarray:
    """Random, so that the prefix cache has not seen them."""
    if length + new_tokens > llm.max_model_len:
        raise ConfigError(
            f"{length} + {new_tokens} tokens exceed `max_model_len`, which is {llm.max_model_len}."
        )
    text = np.setdiff1d(np.arange(llm.frontend.vocab_size), llm.frontend.attacher.reserved())
    return _random.choice(text, size=(batch, length))


def _seconds(llm: LLM, prompts: np.ndarray, temperature: float = 0, **sampling: Any) -> float:
    params = SamplingParams(temperature=temperature, ignore_eos=True, **sampling)
    start = time.perf_counter()
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    return time.perf_counter() - start
