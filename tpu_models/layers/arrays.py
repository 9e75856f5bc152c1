"""A caller's arrays, which may be lists, traced, or spread over several hosts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def as_array(values: Any) -> jax.Array:
    """From a list, or from an array of NumPy, torch or JAX."""
    return values if isinstance(values, jax.Array) else jnp.asarray(np.asarray(values))


def concrete(array: Any) -> bool:
    """Whether its values can be looked at."""
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)
