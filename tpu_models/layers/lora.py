"""Low-rank adapters (arXiv 2106.09685)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpu_models.kernels.dense import einsum
from tpu_models.layers.params import Spec


class LoRA(nnx.Module):
    """Stands for adding `scale * b @ a` to a weight `[out, in]` with these logical axes.

    With a `magnitude` it is DoRA (arXiv 2402.09353): each row of the sum is rescaled to that length.
    """

    def __init__(
        self,
        a: Any,
        b: Any,
        scale: float,
        axes: tuple[str | None, ...] = (None, None),
        *,
        magnitude: Any = None,
        bias: Any = None,
    ) -> None:
        per_output = Spec(axes[:1], exact=True)
        self.a = nnx.LoRAParam(a, spec=Spec((None, axes[1]), exact=True))
        self.b = nnx.LoRAParam(b, spec=Spec((axes[0], None), exact=True))
        self.magnitude = nnx.data(None if magnitude is None else nnx.LoRAParam(magnitude, spec=per_output))
        self.bias = nnx.data(None if bias is None else nnx.LoRAParam(bias, spec=per_output))
        self.scale = scale

    def __call__(self, x: jax.Array) -> jax.Array:
        """The float32 term to add to the layer's result."""
        narrow = einsum("...i,ri->...r", x, self.a[...].astype(x.dtype)) * self.scale
        term = _widen(narrow.astype(x.dtype), self.b[...].astype(x.dtype))
        return term if self.bias is None else term + self.scale * self.bias[...]

    def lookup(self, ids: jax.Array) -> jax.Array:
        """The term for inputs that are 1 at these places and 0 elsewhere, as an embedding's are."""
        return _widen(self.a[...].T[ids] * self.scale, self.b[...])

    def delta(self) -> jax.Array:
        return self.scale * jnp.matmul(self.b[...], self.a[...], precision="highest")

    def gain(self, weight: jax.Array) -> jax.Array:
        """DoRA's factor for each output. As in its paper, no gradient passes through the norm."""
        assert self.magnitude is not None
        return self.magnitude[...] / jax.lax.stop_gradient(jnp.linalg.norm(weight + self.delta(), axis=1))

    def merged(self, weight: jax.Array) -> jax.Array:
        total = weight + self.delta()
        return total if self.magnitude is None else total * self.gain(weight)[:, None]


@jax.custom_vjp
def _widen(narrow: jax.Array, b: jax.Array) -> jax.Array:
    return einsum("...r,or->...o", narrow, b)


def _backward(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """JAX's own rule has a CPU transpose `dy`, for a sixth of a step's time. This one transposes `narrow`."""
    narrow, b = saved
    precision = "highest" if narrow.dtype == jnp.float32 else None
    # In float32, as XLA's CPU runtime lacks this form for bfloat16.
    over_tokens = (tuple(range(dy.ndim - 1)),) * 2, ((), ())
    db = jax.lax.dot_general(narrow.astype(dy.dtype), dy, over_tokens, precision)
    return einsum("...o,or->...r", dy.astype(b.dtype), b).astype(narrow.dtype), db.T.astype(b.dtype)


_widen.defvjp(lambda *arguments: (_widen(*arguments), arguments), _backward)
