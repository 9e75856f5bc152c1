"""What a backend provides."""

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from quantization.tensor import Activations, Weight
from tpu_models.cache import CacheSpec

Pages = Any
"""One layer's pool of pages: a pytree of arrays, laid out as its backend likes."""


@functools.cache
def notice(message: str) -> None:
    """Tell the user, once."""
    logging.getLogger("tpu_models").warning(message)


class Ragged(NamedTuple):
    """Where each sequence lies in a step's tokens and in the pool. All are int32.

    Sequence s owns token rows `starts[s]:starts[s + 1]`, which are the last of its `lengths[s]` positions.
    Unused sequences come last and own no rows; rows from `starts[-1]` on are padding. Position p lives in
    page `table[s, p // page_size]`. Entries that no row of the step can see are 0, a page that no sequence
    owns.
    """

    starts: jax.Array
    lengths: jax.Array
    table: jax.Array


class Packed:
    """A weight in a backend's own layout. Results are float32.

    Subclasses are pytrees, and have the products that their kind of weight takes part in.
    One that lies on a mesh has `shape`, and `part_axes`: for each of its arrays, which axis of the weight
    each of that array's axes is.
    """

    rounds_activations = True
    """Whether `grouped_matmul` quantizes its input itself, where the layer asks for that."""

    @classmethod
    def matmuls(cls, x: jax.Array, weights: Sequence[Any]) -> list[jax.Array]:
        """`x[..., in] @ weight[out, in].T` for each of several weights of this class."""
        raise TypeError(f"A {cls.__name__} is no single matrix.")

    def grouped_matmul(self, x: jax.Array, sizes: jax.Array) -> jax.Array:
        """`x[rows, in]` against `[E, in, out]`, `sizes[e]` consecutive rows each. Further rows give 0."""
        raise TypeError(f"A {type(self).__name__} is no stack of experts.")

    def rows(self, ids: jax.Array) -> jax.Array:
        """`weight[ids]` of an `[out, in]` weight, which lets a tied embedding be held once."""
        raise TypeError(f"A {type(self).__name__} is no embedding.")


class Backend(ABC):
    """The kernels that one engine runs on. Instances are hashable, and equal if they act alike."""

    name: str
    """What a user passes as `backend`."""
    platform: str = "cpu"
    packs = False
    """Whether it has a `pack`, whose results lie on the default device."""
    skips_padding = False
    """Whether trailing rows of zeros cost its matmuls nothing."""
    activation_dtype: str | None = None
    """Of the activations, if its kernels take one dtype whatever the model's is."""

    def pack(self, weight: Weight, activations: Activations | None) -> Packed | None:
        """Repack an `[out, in]` or `[E, in, out]` weight, reading it piecewise; None leaves it to XLA."""
        return None

    def arrange(self, weight: Any, activations: Activations | None, axes: Sequence[str | None]) -> Any:
        """The form in which to hold a layer's array or `QArray`, by JAX operations that work on a mesh."""
        return weight

    def arrange_table(self, weight: Any) -> Any:
        """As `arrange`, for an embedding, whose rows are also looked up."""
        return weight

    @abstractmethod
    def pages(self, spec: CacheSpec, count: int, size: int, dtype: str) -> Pages:
        """The `jax.ShapeDtypeStruct`s of a pool of `count` pages of `size` tokens.

        `dtype` is `float32`, `bfloat16`, `float16`, or `int8` or `fp8` with a scale per token and head.
        The pool starts as arbitrary bytes, NaNs included.
        """

    @abstractmethod
    def attend(
        self,
        q_TNH: jax.Array,
        k_TKH: jax.Array,
        v_TKH: jax.Array | None,
        pages: Pages,
        batch: Ragged,
        *,
        spec: CacheSpec,
        scale: float,
        sinks_N: jax.Array | None,
    ) -> tuple[jax.Array, Pages]:
        """Write the step's keys and values to their pages, then attend causally within `spec.reach`.

        A latent cache has no `v_TKH`. A sink is one more logit in the softmax, with a value of zero.
        Returns `[T, N, V]` in the dtype of `q_TNH`, zero in the padding rows, and the updated pool.
        """
