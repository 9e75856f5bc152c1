"""The sizes of one engine: those a user gave, checked, and the rest worked out."""

import logging
import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import jax

from tpu_models.engine.requests.params import check_number
from tpu_models.engine.scheduling.pages import Layout
from tpu_models.engine.scheduling.states import SNAPSHOTS_EACH, max_running
from tpu_models.kernels.base import Backend, notice
from tpu_models.layers.config import DecoderConfig
from tpu_models.layers.rope import LinearRope, LongRope, YarnRope
from weight_mapping.errors import ConfigError
from weight_mapping.files import readable

_log = logging.getLogger("tpu_models")
_KV_DTYPES = ("auto", "int8", "fp8", "bfloat16", "float16", "float32")
_LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")
_LIMITS = {
    "max_model_len": 2**30,
    "max_num_seqs": 2**14,
    "max_num_batched_tokens": 2**20,
    "block_size": 2**12,
    "num_blocks": 2**26,
    "max_lora_rank": 2**10,
    "max_loras": 2**8,
}


@dataclass(frozen=True)
class Settings:
    """Zero stands for a size that `fitted` has yet to choose."""

    max_model_len: int = 0
    max_num_seqs: int = 0
    max_num_batched_tokens: int = 0
    block_size: int = 0
    num_blocks: int = 0
    """Pages for each layer. Layers that need fewer leave theirs to the others."""
    kv_cache_dtype: str = "auto"
    enable_prefix_caching: bool = True
    logprobs_mode: str = "raw_logprobs"
    max_lora_rank: int = 0
    """Zero for an engine without slots for adapters."""
    max_loras: int = 4
    max_drafts: int = 0
    lookahead: int = 0
    """Positions that a draft model writes beyond a step."""
    max_context: int = 2**31
    """The longest sequence that the backend's kernels take."""
    short_length: int = 0
    """With `longrope`, the original context. A request that can pass it has other keys from its start."""
    num_states: int = 0
    """For each recurrent layer. Running sequences, their drafts and the snapshots of prefixes share them."""

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.max_model_len // self.block_size)

    @classmethod
    def of(cls, **given: Any) -> "Settings":
        given = {name: value for name, value in given.items() if value is not None}
        for name in _LIMITS.keys() & given.keys():
            check_number(name, given[name], Integral, 1, _LIMITS[name])
        if given.get("kv_cache_dtype", "auto") not in _KV_DTYPES:
            raise ConfigError(
                f"`kv_cache_dtype` must be {' or '.join(_KV_DTYPES)}, not {given['kv_cache_dtype']!r}."
            )
        if (mode := given.get("logprobs_mode", cls.logprobs_mode)) not in _LOGPROBS_MODES:
            raise ConfigError(f"`logprobs_mode` must be {' or '.join(_LOGPROBS_MODES)}, not {mode!r:.80}.")
        return cls(**given)

    def for_model(self, config: DecoderConfig, dtype: str, backend: Backend) -> "Settings":
        """With everything chosen that does not depend on free memory."""
        if self.max_model_len > context_of(config):
            raise ConfigError(
                f"`max_model_len` is {self.max_model_len}, but the model's context is {context_of(config)}."
            )
        policy = backend.policy
        rope = config.rope
        block_size = self.block_size or policy.block_size
        tokens = self.max_num_batched_tokens or max(policy.max_num_batched_tokens, self.max_num_seqs)
        return replace(
            self,
            max_num_batched_tokens=tokens,
            max_num_seqs=min(self.max_num_seqs or policy.max_num_seqs, tokens),
            block_size=block_size,
            short_length=rope.original_max_position_embeddings if isinstance(rope, LongRope) else 0,
            max_context=backend.max_context(block_size),
            kv_cache_dtype=dtype if self.kv_cache_dtype == "auto" else self.kv_cache_dtype,
        )

    def fitted(self, config: DecoderConfig, layout: Layout, page: Any, budget: int) -> "Settings":
        """With the pools sized. `budget` is bytes per device.

        `page` is a list of abstract pools: each with one page, and then the layout's with one state.
        """
        length = self.max_model_len or context_of(config)
        groups = len(layout.groups)
        if length > self.max_context:
            limit = f"The kernels take {self.max_context} tokens in a sequence with this `block_size`"
            if self.max_model_len:
                raise ConfigError(f"{limit}. Raise it, or lower `max_model_len`.")
            _log.warning("%s, of the model's %d.", limit, length)
            length = self.max_context
        pools = len(page) - len(layout.states)
        page_bytes = max(groups * _bytes(page[:pools]), 1)
        enough = self.max_num_seqs * -(-length // self.block_size)
        states = 0
        if layout.states:
            state_bytes = _bytes(page[pools:])
            spare = max(budget // 2, budget - (self.num_blocks or enough) * page_bytes)
            states = self._states_within(spare, state_bytes)
            budget -= (states + 1) * state_bytes
        if self.num_blocks * page_bytes > 2 * budget:
            raise ConfigError(
                f"`num_blocks` of {self.num_blocks} takes {readable(self.num_blocks * page_bytes)}, more "
                f"than is free. Up to {budget // page_bytes} fit well."
            )
        blocks = self.num_blocks or min(max(budget, 0) // page_bytes, enough)
        chunk = self.max_num_batched_tokens + self.lookahead
        longest = layout.longest(blocks * groups, self.block_size, chunk, length)
        if longest < max(self.max_model_len, 2):
            remedy = "raise `num_blocks`" if self.num_blocks else "free some memory"
            raise ConfigError(
                f"The cache's {blocks} pages hold a sequence of {longest} tokens, not of {length}. "
                f"Lower `max_model_len`, or {remedy}."
            )
        if longest < length:
            _log.warning("The cache limits a sequence to %d tokens, of the model's %d.", longest, length)
        return replace(self, max_model_len=longest, num_blocks=blocks, num_states=states)

    def _states_within(self, budget: int, state_bytes: int) -> int:
        caching = self.enable_prefix_caching
        wanted = self.max_num_seqs * (1 + self.max_drafts + caching * (1 + SNAPSHOTS_EACH))
        states = min(wanted, budget // state_bytes - 1)
        running = max_running(states, caching)
        if running < 1:
            raise ConfigError(
                f"A sequence's recurrent state takes {readable(state_bytes)}, and only "
                f"{readable(max(budget, 0))} is free for states. Free some memory."
            )
        if running < self.max_num_seqs:
            notice(f"The memory for recurrent states lets {running} sequences run at once.")
        return states


def _bytes(pools: Any) -> int:
    """On one device."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(pools))


def context_of(config: DecoderConfig) -> int:
    """The longest sequence that a model is made for. Some configs leave their RoPE factor out of it."""
    length = config.max_position_embeddings
    rope = config.rope
    if isinstance(rope, YarnRope):
        return max(length, int(rope.original_max_position_embeddings * rope.factor))
    return max(length, int(length * rope.factor)) if isinstance(rope, LinearRope) else length
