"""Changing a model's vocabulary, and making a cache for a decoding loop of one's own."""

import dataclasses
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp

from tpu_models import sharding
from tpu_models.checkpoints.variables import modules
from tpu_models.engine.requests.params import check_number
from tpu_models.layers.decoder import require_model
from tpu_models.layers.linear import Embedding
from tpu_models.layers.masked import Cache
from weight_mapping.errors import ConfigError


def resize_token_embeddings(model: Any, size: int) -> None:
    """Give the embedding and the head `size` rows, in place. A new row is the mean of the old ones."""
    require_model(model)
    check_number("size", size, Integral, 1, 2**24)
    tables = [table for table in (model.embed_tokens, model.lm_head) if table is not None]
    others = [path for path, x in modules(model).items() if isinstance(x, Embedding) and x not in tables]
    if others:
        raise ConfigError(f"This model also looks tokens up in {others[0]}, which cannot be resized.")
    if any(table.lora is not None for table in tables) or model.displaced is not None:
        raise ConfigError("The embedding or the head has an adapter. Resize first, or merge the adapter.")
    if not all(isinstance(table.weight.get_value(), jax.Array) for table in tables):
        raise ConfigError(
            "Only a float embedding and head can be resized. Resize and save, and then quantize."
        )
    for table in tables:
        old = table.weight.get_value()
        mean = old.mean(axis=0, dtype=jnp.float32).astype(old.dtype)
        new = jnp.concatenate([old[:size], jnp.tile(mean, (max(size - len(old), 0), 1))])
        if mesh := getattr(old.sharding, "mesh", None):
            new = jax.device_put(new, sharding.named(mesh, table.weight.spec.axes, new.shape))
        table.weight.set_value(new)
    model.config = dataclasses.replace(model.config, vocab_size=int(size))


def init_cache(model: Any, batch_size: int, max_length: int) -> Cache:
    """A pytree of fixed shape for `logits, cache = model(new_tokens, cache=cache)`, as under `lax.scan`."""
    require_model(model)
    check_number("batch_size", batch_size, Integral, 1, 2**20)
    check_number("max_length", max_length, Integral, 1, 2**24)
    empty = Cache.empty(len(model.layers), batch_size, max_length)
    tokens = jnp.zeros((batch_size, 1), jnp.int32)
    _, used = jax.eval_shape(lambda model, cache: model(tokens, cache=cache, readout="hidden"), model, empty)
    return dataclasses.replace(empty, layers=jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), used.layers))
