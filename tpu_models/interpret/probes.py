"""Probes: stand-ins for a module's class that show, and may change, what it computes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.cache import CacheSpec
from tpu_models.kernels.dense import masked_attention, picked_mask
from tpu_models.layers.masked import MaskedPass
from tpu_models.layers.moe import Experts
from tpu_models.layers.passes import DensePass
from tpu_models.layers.vision.tower import SegmentAttention

OUTPUT = ""
INPUT = "input"
Hook = Callable[[Any], Any]


class Seen(nnx.Variable):
    """A point's values, one for each call. As a variable it finds its way out of a rematerialized block."""


class Probe:
    """A module's hooks, by point."""

    def __init__(self) -> None:
        self.hooks: dict[str, Hook] = {}
        self.kept: set[str] = set()


def points(module: Any) -> tuple[str, ...]:
    """What can be probed in a module."""
    return (*_kind(module).points, INPUT) if callable(module) else ()


def attach(module: Any, point: str, hook: Hook, keep: bool) -> None:
    """`module.probe` must exist. What `hook` returns takes the value's place."""
    if not isinstance(module, _Output):
        module.__class__ = _probed(_kind(module), module.__class__)
    module.probe.hooks[point] = hook
    if keep:
        module.probe.kept.add(point)
        setattr(module, f"seen_{point}", Seen(()))


def seen(module: Any, point: str) -> tuple[Any, ...]:
    return getattr(module, f"seen_{point}").get_value()


class _Output(nnx.Module):
    points: tuple[str, ...] = (OUTPUT,)
    probe: Probe

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if arguments:
            arguments = (self._through(INPUT, arguments[0]), *arguments[1:])
        return self._through(OUTPUT, super().__call__(*arguments, **named))  # type: ignore[misc]

    def _through(self, point: str, value: Any) -> Any:
        value = self.probe.hooks[point](value) if point in self.probe.hooks else value
        if point in self.probe.kept:
            getattr(self, f"seen_{point}").set_value((*seen(self, point), value))
        return value


class _Routing(_Output):
    points = (OUTPUT, "chosen", "weights")
    count: int

    def __call__(self, x: jax.Array, chosen: jax.Array, weights: jax.Array, live: Any = None) -> jax.Array:
        x = self._through(INPUT, x)
        chosen = self._through("chosen", chosen)
        weights = self._through("weights", weights)
        known = (chosen >= 0) & (chosen < self.count)
        # On a mesh the experts are an argument of a jitted function, which must not see their probe.
        plain: Any = object.__new__(type(self).__bases__[1])
        vars(plain).update({k: v for k, v in vars(self).items() if not isinstance(v, Probe | Seen)})
        return self._through(OUTPUT, plain(x, jnp.where(known, chosen, self.count), weights * known, live))


class _Attention(_Output):
    points = (OUTPUT, "weights")

    def __call__(self, *arguments: Any, **named: Any) -> jax.Array:
        def opened(value: Any) -> Any:
            if isinstance(value, MaskedPass) and "weights" in self.probe.hooks:
                return replace(value, on_weights=functools.partial(self._through, "weights"))
            if isinstance(value, DensePass) and "weights" in self.probe.hooks:
                return _OpenPass(**vars(value), hook=functools.partial(self._through, "weights"))
            return value

        return super().__call__(*map(opened, arguments), **{key: opened(x) for key, x in named.items()})


class _TowerAttention(_Output):
    points = (OUTPUT, "weights")

    def attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, longest: int
    ) -> jax.Array:
        if "weights" not in self.probe.hooks:
            return super().attend(q, k, v, segments, longest)  # type: ignore[misc]
        visible = (segments[:, None] == segments) & (segments >= 0)
        tiles = q.shape[:-3]

        def hook(weights: jax.Array) -> jax.Array:
            shown = weights.reshape(*tiles, *weights.shape[1:])
            return self._through("weights", shown).reshape(weights.shape)

        q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (q, k, v))
        heads = masked_attention(q, k, v, visible[None], q.shape[-1] ** -0.5, on_weights=hook)
        return heads.reshape(*tiles, *heads.shape[1:])


@dataclass(kw_only=True)
class _OpenPass(DensePass):
    """Makes all the weights at once, which the usual kernels never do."""

    hook: Hook

    def attend(
        self, q: jax.Array, k: jax.Array, v: Any, *, spec: CacheSpec, scale: float, sinks_N: Any = None
    ) -> jax.Array:
        key = jnp.arange(q.shape[1])
        last = self.last_visible(spec)
        visible = (key >= self.first_visible(spec)[..., None]) & (
            key <= (key if last is None else last)[..., None]
        )
        if (picked := self.picked(spec)) is not None:
            visible &= picked_mask(picked, len(key))
        if self.live is not None:
            visible &= self.live[:, None] | (key == key[:, None])
        v = k[..., : spec.stores.value_dim] if v is None else v
        return masked_attention(q, k, v, visible, scale, sinks_N, spec.softcap, self.hook)


def _kind(module: nnx.Module) -> type[_Output]:
    if isinstance(getattr(module, "cache", None), CacheSpec):
        return _Attention
    if isinstance(module, SegmentAttention):
        return _TowerAttention
    return _Routing if isinstance(module, Experts) else _Output


@functools.cache
def _probed(kind: type, original: type) -> type:
    return type(original)(original.__name__, (kind, original), {})
