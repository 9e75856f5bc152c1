"""Parameters, and what loading, sharding and quantizing need to know about each."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx


@dataclass(frozen=True)
class Spec:
    """The metadata of a parameter, kept as `param.spec`."""

    axes: tuple[str | None, ...]
    """The logical name of each axis."""
    fill: Literal["normal", "ones", "zeros", "inf", "-inf"] = "normal"
    """What `weights="random"` puts there."""
    exact: bool = False
    """Stays in float32 whatever the model's dtype."""


def axes_of(variable: nnx.Variable) -> tuple[str | None, ...]:
    """A variable that a user added has none, and is replicated."""
    return variable.spec.axes if hasattr(variable, "spec") else ()


class Frozen(nnx.Variable):
    """A stored tensor that is no parameter, and that `nnx.grad` leaves alone."""


class Quantized(nnx.Variable):
    """Takes the place of an `nnx.Param` and holds a `qwix.QArray`, so that `nnx.grad` leaves it alone."""


@dataclass(frozen=True)
class Init:
    """Makes abstract parameters. A builder never allocates: the loader fills them in, tensor by tensor."""

    dtype: jnp.dtype

    def __call__(
        self, shape: tuple[int, ...], spec: Spec, kind: type[nnx.Variable] = nnx.Param
    ) -> nnx.Variable:
        return kind(jax.ShapeDtypeStruct(shape, jnp.float32 if spec.exact else self.dtype), spec=spec)
