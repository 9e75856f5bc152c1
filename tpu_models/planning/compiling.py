"""Compiling the engine's own programs for a slice, and reading what the compiler says of them."""

import re
import time
from dataclasses import dataclass
from typing import Any

import jax

from tpu_models import sharding
from tpu_models.engine.device.batches import Buckets
from tpu_models.planning import hlo
from tpu_models.planning.deployment import Deployment
from weight_mapping.errors import Error


class TooLarge(Error):
    """The compiler found that a program needs more memory than a device has."""


@dataclass(frozen=True)
class Program:
    """Bytes are the compiler's, for one device. Tokens are those of one rank."""

    tokens: int
    argument_bytes: int
    temporary_bytes: int
    output_bytes: int
    aliased_bytes: int
    """Of the outputs, which take the place of donated arguments."""
    kernels: dict[str, int]
    collectives: dict[str, int]
    weight_copies: list[str]
    cache_in_place: bool
    seconds: float


def compile_step(deployment: Deployment, tokens: int, **parts: Any) -> tuple[Program, str]:
    """The step for the bucket that holds so many tokens, and its HLO. `parts` join the batch."""
    tokens, batch = deployment.batch(tokens)
    pools = deployment.pools()
    return _compile(deployment, "forward", tokens, pools, pools, batch._replace(**parts))


def compile_head(deployment: Deployment) -> tuple[Program, str]:
    """The logits of the most rows that a step samples at once."""
    rows = Buckets.of(deployment.settings, deployment.backend).rows[-1]
    model = deployment.model
    everywhere = sharding.named(deployment.mesh, (), ())
    hidden = jax.ShapeDtypeStruct(
        (rows, model.config.hidden_size), model.embed_tokens.dtype, sharding=everywhere
    )
    return _compile(deployment, "head", rows, [], hidden)


def _compile(
    deployment: Deployment, name: str, tokens: int, pools: Any, *arguments: Any
) -> tuple[Program, str]:
    start = time.monotonic()
    program = getattr(deployment.programs(), name)
    try:
        with jax.sharding.use_abstract_mesh(deployment.mesh.abstract_mesh):
            compiled = program.lower(jax.tree.leaves(deployment.model), *arguments).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise TooLarge(re.sub(r"\s+", " ", str(error))[:300]) from None
    text = compiled.as_text()
    memory = compiled.memory_analysis()
    shapes = {x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(pools)}
    aliased = not shapes or memory.alias_size_in_bytes >= deployment.pool_bytes()
    return Program(
        tokens=tokens,
        argument_bytes=memory.argument_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
        output_bytes=memory.output_size_in_bytes,
        aliased_bytes=memory.alias_size_in_bytes,
        kernels=hlo.kernels(text),
        collectives=hlo.collectives(text),
        weight_copies=hlo.weight_copies(text),
        cache_in_place=aliased and not hlo.copies_of(text, shapes),
        seconds=round(time.monotonic() - start, 1),
    ), text
