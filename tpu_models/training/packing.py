"""Packing sequences of any length into rows of one length."""

import bisect
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from tpu_models.training.loss import IGNORED
from weight_mapping.errors import InputError


def pack(sequences: Iterable[Any], length: int, labels: Iterable[Any] | None = None) -> dict[str, np.ndarray]:
    """The arguments of `loss`, each `[rows, length]`, for lists of token ids. None is cut or dropped.

    `labels` has a list for each sequence, with -100 where a token does not count. In the result,
    `segment_ids` is the index of a token's sequence, and -1 at padding.
    """
    if not isinstance(length, Integral) or length < 1:
        raise InputError(f"`length` must be a positive whole number, not {length!r}.")
    tokens = [_checked(each, f"Sequence {n}", length) for n, each in enumerate(sequences)]
    wanted = tokens if labels is None else [_checked(x, f"Labels {n}", length) for n, x in enumerate(labels)]
    if not tokens or list(map(len, tokens)) != list(map(len, wanted)):
        raise InputError("There must be at least one sequence, and a label for each token if there are any.")
    gaps: list[tuple[int, int]] = []  # The room left in each row, and its number.
    places = {}
    # The longest go first, each into the tightest gap that holds it.
    for number in sorted(range(len(tokens)), key=lambda n: -len(tokens[n])):
        size = len(tokens[number])
        at = bisect.bisect_left(gaps, (size, 0))
        free, row = gaps.pop(at) if at < len(gaps) else (int(length), len(gaps))
        bisect.insort(gaps, (free - size, row))
        places[number] = row, slice(length - free, length - free + size)
    ids, segments, targets = (np.full((len(gaps), length), fill, np.int32) for fill in (0, -1, IGNORED))
    for number, place in places.items():
        ids[place] = tokens[number]
        segments[place] = number
        targets[place] = wanted[number]
    return {"input_ids": ids, "attention_mask": segments >= 0, "segment_ids": segments, "labels": targets}


def _checked(values: Any, name: str, length: int) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or array.dtype.kind not in "iu" or not 0 < len(array) <= length:
        raise InputError(f"{name} must be 1 to {length} integers, not {array.dtype}{list(array.shape)}.")
    return array
