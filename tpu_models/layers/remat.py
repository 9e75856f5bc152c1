"""Calling a block of a stack: named for a profile, traced once for each kind, and perhaps rematerialized."""

from typing import Any

import jax
from flax import nnx

from tpu_models.layers.params import Frozen, Quantized

_CHANGING = nnx.Not((nnx.Param, Frozen, Quantized))


def watched(module: nnx.Module) -> bool:
    """Whether Qwix or a probe follows its calls, which a cached trace or a `shard_map` would hide."""
    return hasattr(module, "qwix_path") or hasattr(module, "probe")


def call_block(name: str, block: Any, x: jax.Array, *arrays: Any, remat: bool = False, **static: int) -> Any:
    """With `remat`, the backward pass keeps only the block's inputs and computes the rest again."""
    with jax.named_scope(name):
        is_module = isinstance(block, nnx.Module)
        # Outside a transformation nothing is traced, so that a print or a breakpoint in a layer sees values.
        cached = is_module and isinstance(x, jax.core.Tracer) and not watched(block)
        if not (cached or (remat and is_module)):
            return block(x, *arrays, **static)
        y, changed, left = (_cached if cached else _pure)(block, (x, *arrays), remat, tuple(static.items()))
        nnx.update(block, changed)
        for shared, values in zip(_shared(arrays), left, strict=True):
            shared.update(values)
        return y


def _pure(block: nnx.Module, arrays: Any, remat: bool, static: tuple[tuple[str, int], ...]) -> Any:
    """What the block records or shares comes back as a value: changed in place, it would leak a tracer."""

    def call(block: Any, arrays: Any) -> Any:
        before = [dict(shared) for shared in _shared(arrays)]
        y = block(*arrays, **dict(static))
        left = [
            {name: value for name, value in shared.items() if value is not old.get(name)}
            for shared, old in zip(_shared(arrays), before, strict=True)
        ]
        return y, nnx.state(block, _CHANGING), left

    return (jax.checkpoint(call) if remat else call)(block, arrays)


def _shared(arrays: Any) -> list[dict[str, Any]]:
    """Where a block leaves values for later ones, if a pass is among its arguments."""
    return [each.shared for each in arrays if hasattr(each, "shared")]


_cached = jax.jit(_pure, static_argnums=(2, 3))
