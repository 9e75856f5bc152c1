"""Multi-token prediction (arXiv 2412.19437): a draft that a checkpoint holds beside its model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.cache import CacheSpec
from tpu_models.layers import Block, DecoderConfig, Init, Linear, Pass, RMSNorm
from tpu_models.layers.norm import Norm
from tpu_models.layers.passes import FINAL
from weight_mapping import Rule

RULES = (Rule("{module:enorm|hnorm|eh_proj}.weight"),)
"""Beside the architecture's own, which map the block and the last norm."""


@dataclass(frozen=True)
class Prediction:
    """How an architecture publishes its prediction layer."""

    block: Callable[[Any, Init], Block]
    rename: Callable[[Any, str], str | None]
    """From the config and a stored tensor's name, its name in a `Predictor`; None if it has no part there."""
    norm: Norm = RMSNorm


class Predictor(nnx.Module):
    """Position i pairs the target's final state at i with token i + 1, and predicts token i + 2.

    It has the target's embedding and head. For further tokens it goes on from its own final state.
    """

    taps = (FINAL,)
    embed_tokens = None
    lm_head = None

    def __init__(self, config: DecoderConfig, init: Init, prediction: Prediction) -> None:
        width = config.hidden_size
        self.config = config
        self.enorm = prediction.norm(init, width, config.rms_norm_eps)
        self.hnorm = prediction.norm(init, width, config.rms_norm_eps)
        self.eh_proj = Linear(init, (None, 2 * width), ("embed", width))
        self.layers = nnx.List([prediction.block(config, init)])
        self.norm = prediction.norm(init, width, config.rms_norm_eps)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return (self.layers[0].self_attn.cache,)

    def fuse(self, taps: jax.Array) -> jax.Array:
        return taps

    def step(self, embedded: jax.Array, hidden: jax.Array, pass_: Pass) -> tuple[jax.Array, jax.Array]:
        x = self.eh_proj(jnp.concatenate([self.enorm(embedded), self.hnorm(hidden)], axis=-1))
        x = self.norm(pass_.run(0, self.layers[0], x))
        return x, x

    def target_ids(self, draft_ids: jax.Array) -> jax.Array:
        return draft_ids
