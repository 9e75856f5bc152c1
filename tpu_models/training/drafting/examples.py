"""Recorded answers, and the batches that they are packed into."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from weight_mapping import arrays, safetensors
from weight_mapping.tensor import InMemory, Tensor

LONGEST = 2048
"""The most positions of one example that are kept: its last."""


class Rows(NamedTuple):
    """Positions as a draft sees them. Row i has the target's taps at token i, and is given token i + 1."""

    taps: Any
    embedded: Any
    final: Any
    """The target's last hidden state at token i + 1, which gives its distribution of token i + 2."""
    label: Any
    """Token i + 2."""
    position: Any
    offset: Any
    """How many rows of the same example come before."""
    answer: Any
    """Whether token i + 1 is the target's own."""


@dataclass(frozen=True)
class Example:
    """One file: a prompt and its answer as tokens, and the target's states at their last positions."""

    path: Path

    @staticmethod
    def encode(tokens: Sequence[int], prompt_length: int, states: np.ndarray) -> Iterator[Any]:
        """`states` is `[positions, n, H]`: the embedding, taps and final state, before the last token."""
        values = {"tokens": np.int32(tokens), "prompt_length": np.int32([prompt_length]), "states": states}  # type: ignore[arg-type]
        return safetensors.encode({name: InMemory(value) for name, value in values.items()}, threads=1)

    def __len__(self) -> int:
        return self._tensors()["states"].shape[0] - 1

    def answer(self) -> np.ndarray:
        return self._read("tokens")[self._read("prompt_length")[0] :]

    def rows(self) -> Rows:
        tokens = self._read("tokens")
        states = self._read("states")
        offset = np.arange(len(states) - 1, dtype=np.int32)
        position = offset + len(tokens) - 1 - len(states)
        taps = states[:-1, 1:-1].reshape(len(offset), -1)
        answer = position + 1 >= self._read("prompt_length")[0]
        return Rows(taps, states[1:, 0], states[1:, -1], tokens[position + 2], position, offset, answer)

    def _tensors(self) -> dict[str, Tensor]:
        return safetensors.read_file(self.path)

    def _read(self, name: str) -> np.ndarray:
        return arrays.materialize(self._tensors()[name])


def joined(parts: Sequence[Rows], length: int) -> Rows:
    """One after another, cut or padded to this length."""

    def join(*columns: np.ndarray) -> np.ndarray:
        padding = np.zeros((max(length - sum(map(len, columns)), 0), *columns[0].shape[1:]), columns[0].dtype)
        return np.concatenate([*columns, padding])[:length]

    return Rows(*map(join, *parts))


class Batches:
    """Endless shuffled batches `[B, T]`, in which a line's last example is cut. `taken` resumes them."""

    def __init__(self, examples: Sequence[Example], tokens: int, taken: int = 0) -> None:
        self.examples = examples
        self.taken = taken
        self.length = max(min(512, tokens), *map(len, examples))
        self.lines = max(tokens // self.length, 1)

    def __next__(self) -> Rows:
        lines = [self._line() for _ in range(self.lines)]
        return Rows(*map(np.stack, zip(*lines, strict=True)))

    def _line(self) -> Rows:
        parts: list[Rows] = []
        while sum(len(part.label) for part in parts) < self.length:
            epoch, index = divmod(self.taken, len(self.examples))
            parts.append(self.examples[_order(epoch, len(self.examples))[index]].rows())
            self.taken += 1
        return joined(parts, self.length)


@functools.lru_cache(maxsize=1)
def _order(epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng(epoch).permutation(count)
