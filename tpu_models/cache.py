"""What a layer remembers: keys and values within some reach, or a state. Needs no JAX."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Full:
    """A token sees everything before it."""

    def first(self, position: Any) -> Any:
        """The earliest position that a token sees. Masks and the release of pages both come from this."""
        return position * 0

    def span(self, length: int) -> int:
        """The most positions that one token of a sequence this long sees."""
        return length


@dataclass(frozen=True)
class Sliding:
    """A token sees itself and the `size - 1` tokens before it."""

    size: int

    def first(self, position: Any) -> Any:
        return (position - self.size + 1) * (position >= self.size)

    def span(self, length: int) -> int:
        return min(length, self.size)


@dataclass(frozen=True)
class Chunked:
    """A token sees back to the last multiple of `size`."""

    size: int

    def first(self, position: Any) -> Any:
        return position // self.size * self.size

    def span(self, length: int) -> int:
        return min(length, self.size)


Reach = Full | Sliding | Chunked


@dataclass(frozen=True)
class KV:
    """A key and a value of `dim` numbers for each of `heads` heads."""

    heads: int
    dim: int

    @property
    def value_dim(self) -> int:
        return self.dim


@dataclass(frozen=True)
class Latent:
    """One key of `dim` numbers that all heads share. Its first `value_dim` numbers are also the value."""

    dim: int
    value_dim: int

    @property
    def heads(self) -> int:
        return 1


@dataclass(frozen=True)
class Indexed(Latent):
    """Also a key of `index_dim` numbers, by which each token picks the `top_k` that it attends to."""

    index_dim: int
    top_k: int


@dataclass(frozen=True)
class CacheSpec:
    """What a layer stores, and how it reads that. Layers with equal specs can share a page table."""

    stores: KV | Latent
    reach: Reach
    softcap: float | None = None
    """Scores become `softcap * tanh(score / softcap)`."""
    two_way: bool = False
    """A token also sees the later tokens of its own image."""
    source: int | None = None
    """The earlier layer whose pages it reads, having none of its own."""

    def __repr__(self) -> str:
        """Without the defaults. Kept tiles and verdicts go by this."""
        given = (
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if value is not None and value is not False
        )
        return f"CacheSpec({', '.join(given)})"


@dataclass(frozen=True)
class StateSpec(ABC):
    """A recurrence of independent heads. A subclass gives the rule for one head and one chunk of tokens.

    Its weights are any pytree of arrays `[heads, ...]`, and its inputs one of `[..., T, heads, ...]`.
    """

    heads: int

    @property
    @abstractmethod
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of the float32 arrays that a head carries from token to token. They start as zeros."""

    @property
    @abstractmethod
    def width(self) -> int:
        """Of a head's result for one token."""

    @abstractmethod
    def advance(self, weights: Any, state: Any, inputs: Any, offsets_C: Any, count: Any) -> tuple[Any, Any]:
        """The float32 results `[C, width]` of C tokens, and the state after the first `count` of them.

        `offsets_C` says how far into its sequence each token lies. At zero, all before it is forgotten.
        """


LayerSpec = CacheSpec | StateSpec
