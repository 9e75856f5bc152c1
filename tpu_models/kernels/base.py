"""What a backend provides."""

import dataclasses
import enum
import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax

from quantization.tensor import Activations, Weight
from tpu_models.cache import CacheSpec, Latent, StateSpec
from tpu_models.kernels import timing
from tpu_models.kernels.policy import POLICIES, Policy

T = TypeVar("T")
Pages = Any
"""One layer's pool of pages: a pytree of arrays, laid out as its backend likes."""
States = Any
"""One recurrent layer's pool of states, likewise."""
TileSizes = tuple[int, ...]
"""What they mean is each kernel's own affair."""
Tuned = tuple[tuple[str, TileSizes], ...]
"""The tiles that were timed fastest, each under the `repr` of its shape."""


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


class Resumed(NamedTuple):
    """As `Ragged`, for a recurrent layer.

    Sequence s goes on from state `sources[s]`, unless its rows begin at position 0. The state after row t is
    stored as `keeps[t]`, which is not 0 at a sequence's last row. State 0 is no sequence's. A sequence may
    write over its own source, and over no state that another one reads.
    """

    starts: jax.Array
    lengths: jax.Array
    sources: jax.Array
    keeps: jax.Array


class Kernel(enum.StrEnum):
    """The kernels that can each give way to XLA."""

    ATTENTION = "attention"
    LATENT_ATTENTION = "latent attention"
    LATENT_PREFILL = "latent prefill"
    DENSE_ATTENTION = "dense attention"
    INDEXER = "indexer"
    RECURRENCE = "recurrence"
    MATMUL = "matmul"
    EXPERTS = "experts"

    @classmethod
    def attending(cls, spec: CacheSpec) -> "Kernel":
        return cls.LATENT_ATTENTION if isinstance(spec.stores, Latent) else cls.ATTENTION

    @classmethod
    def multiplying(cls, weight: Any) -> "Kernel":
        return cls.EXPERTS if len(weight.shape) == 3 else cls.MATMUL


class UpWeights(NamedTuple):
    """Latent attention's up-projection, for each head."""

    keys: jax.Array
    """`[N, key size without the rotary part, latent]`."""
    values: jax.Array
    """`[N, latent, V]`."""


class AttentionShape(NamedTuple):
    """What decides the tiles of one device's attention."""

    spec: CacheSpec
    heads: int
    page_size: int
    page_dtype: str
    decode: bool


class ExpertShape(NamedTuple):
    """What decides the tiles of one device's grouped matmul."""

    inputs: int
    outputs: int
    groups: int
    dtype: str


def choose_tiles(
    shape: AttentionShape | ExpertShape, choices: Sequence[TileSizes], tuned: Tuned
) -> TileSizes:
    """The tuned tiles if they are still among the choices, and else the first of those."""
    kept = dict(tuned).get(repr(shape))
    return kept if kept is not None and kept in choices else choices[0]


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
    activation_dtype: str | None = None
    """Of the activations, if its kernels take one dtype whatever the model's is."""
    failed: frozenset[str] = frozenset()
    """The `Kernel`s that failed their check, whose work goes to XLA."""
    tuned: Tuned = ()

    def adjusted(self, *, failed: frozenset[str] = frozenset(), tuned: Tuned = ()) -> Self:
        return dataclasses.replace(self, failed=failed, tuned=tuned)  # type: ignore[type-var]

    def max_context(self, page_size: int) -> int:
        """The longest sequence that its kernels take."""
        return 2**31

    def why_no_attention(self, spec: CacheSpec, size: int, dtype: str) -> str | None:
        """The limit that keeps such pages from the backend's own kernel."""
        return None

    @property
    def policy(self) -> Policy:
        return POLICIES.get(self.platform, Policy())

    def pack(self, weight: Weight, activations: Activations | None) -> Packed | None:
        """Repack an `[out, in]` or `[E, in, out]` weight, reading it piecewise; None leaves it to XLA."""
        return None

    def fuse(self, layer: Callable[[jax.Array], T], x: jax.Array) -> T:
        """`layer(x)`, in which the backend may join its kernels and the operations between them."""
        return layer(x)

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
        `spec.softcap` bounds the scores, and not the sinks.
        Returns `[T, N, V]` in the dtype of `q_TNH`, zero in the padding rows, and the updated pool.
        """

    def attend_both_ways(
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
        ahead_T: jax.Array | None,
    ) -> tuple[jax.Array, Pages]:
        """As `attend` for a `two_way` spec. Row t also sees the next `ahead_T[t]` rows of its sequence."""
        raise TypeError(f"The {self.name} backend attends causally only.")

    def why_no_indexer(self, size: int, dtype: str) -> str | None:
        """The limit that keeps such pages from an indexer of the backend's own."""
        return "there is no kernel for it"

    @abstractmethod
    def pick(
        self,
        q_TNI: jax.Array,
        k_T1I: jax.Array,
        weights_TN: jax.Array,
        pages: Pages,
        batch: Ragged,
        *,
        spec: CacheSpec,
    ) -> tuple[jax.Array, Pages]:
        """For an `Indexed` spec: write the indexer's keys, and give the positions that each row picks."""

    @abstractmethod
    def attend_picked(
        self,
        q_TNH: jax.Array,
        k_T1H: jax.Array,
        picked_TP: jax.Array,
        pages: Pages,
        batch: Ragged,
        *,
        spec: CacheSpec,
        scale: float,
    ) -> tuple[jax.Array, Pages]:
        """As `attend`, over the positions that `pick` gave."""

    def expands(self, q_TNH: Any, up: UpWeights, pages: Pages, batch: Ragged, spec: CacheSpec) -> bool:
        """Whether to give a step of these shapes to `attend_expanded`."""
        return False

    def attend_expanded(
        self,
        q_TNH: jax.Array,
        k_T1H: jax.Array,
        up: UpWeights,
        pages: Pages,
        batch: Ragged,
        *,
        spec: CacheSpec,
        scale: float,
    ) -> tuple[jax.Array, Pages]:
        """As `attend` on a latent cache, for queries and results that have not absorbed `up`."""
        raise TypeError(f"The {self.name} backend expands no latents.")

    def why_no_recurrence(self, spec: StateSpec) -> str | None:
        """The limit that keeps such a layer from a kernel of the backend's own."""
        return "there is no kernel for it"

    @abstractmethod
    def states(self, spec: StateSpec, count: int) -> States:
        """The `jax.ShapeDtypeStruct`s of a pool of `count` states, which starts as arbitrary bytes."""

    @abstractmethod
    def recur(
        self, inputs: Any, weights: Any, states: States, batch: Resumed, *, spec: StateSpec
    ) -> tuple[jax.Array, States]:
        """Float32 `[T, heads, width]`, zero in the padding rows, and the updated pool."""

    def tile_choices(self, shape: AttentionShape | ExpertShape) -> Sequence[TileSizes]:
        """The tiles that are worth timing, the default first."""
        return ()

    def seconds(
        self, make: Callable[[TileSizes], Any], choices: Sequence[TileSizes], arguments: Sequence[Any]
    ) -> dict[TileSizes, float]:
        """How long `make(tiles)(*arguments)` takes, for each choice that compiles."""
        return timing.seconds(make, choices, arguments)

    def bandwidth(self) -> float:
        """Of one device's memory, in bytes a second."""
        return timing.host_bandwidth() if self.platform == "cpu" else timing.device_bandwidth()
