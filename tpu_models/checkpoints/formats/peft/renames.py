"""Adapters where transformers' modules are named or fused otherwise than ours: an `Architecture.renames`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tpu_models import models
from tpu_models.checkpoints.formats.peft import files
from tpu_models.checkpoints.formats.peft.finetune import Adapter, Finetune
from weight_mapping import Rule, arrays
from weight_mapping.errors import ConfigError
from weight_mapping.layout import Shape
from weight_mapping.planning import Link, links_for, prefixed
from weight_mapping.rules import Relation
from weight_mapping.tensor import InMemory


def to_ours(stored: files.Files, shapes: Mapping[str, Shape]) -> None:
    """Put the files' tensors under our paths, in place. The parts of a fused layer share its `lora_A`."""
    for link in links_for(_used(stored), shapes):
        module = _module(link.sources[0])
        for name in _spellings(link.sources[0]) & stored.weights.keys():
            if link.relation.sides:
                files.require_shapes(name, {"weight": stored.weights[name]}, {"weight": link.shape})
            stored.weights.update(zip(link.targets, link.load([stored.weights.pop(name)]), strict=True))
        if not link.sources[0].endswith(".weight"):
            continue
        paths = [_module(target) for target in link.targets]
        for name in _spellings(module) & stored.tokens.keys():
            stored.tokens[paths[0]] = stored.tokens.pop(name)
            stored.aliases[paths[0]] = name
        for name in _spellings(module) & stored.layers.keys():
            parts = stored.layers[name]
            heights = [shapes[target][0] for target in link.targets]
            if paths[1:]:
                stored.adapter(name, (sum(heights), shapes[link.targets[0]][1]))  # Checks the shapes.
            del stored.layers[name]
            for path, end, height in zip(paths, itertools.accumulate(heights), heights, strict=True):
                stored.aliases[path] = name
                stored.layers[path] = {
                    key: InMemory(arrays.materialize(part)[end - height : end])
                    if paths[1:] and key != files.A
                    else part
                    for key, part in parts.items()
                }


def to_theirs(
    finetune: Finetune, renames: Sequence[Rule], shapes: Mapping[str, Shape], weights: Mapping[str, Any]
) -> None:
    """Join the parts of each fused layer under the first one's path, and lay weights out as theirs are.

    `weights` are the model's float ones. Where the parts' `a` differ, the joined rank is the sum of theirs.
    """
    for link in links_for(renames, shapes):
        paths = [_module(target) for target in link.targets]
        if finetune.weights.keys() & link.targets:
            for target in link.targets:
                finetune.weights.pop(target, None)
            (finetune.weights[link.targets[0]],) = link.export([weights[each] for each in link.targets])
        if not paths[1:] or not link.sources[0].endswith(".weight"):
            continue
        if finetune.adapters.keys() & paths:
            _join(finetune, link, [shapes[target][0] for target in link.targets])
        if finetune.copies.intersection(paths):
            finetune.copies -= set(paths)
            finetune.copies |= {paths[0]} - finetune.adapters.keys()


def _join(finetune: Finetune, link: Link, heights: Sequence[int]) -> None:
    paths = [_module(target) for target in link.targets]
    present = {path: finetune.adapters.pop(path) for path in paths if path in finetune.adapters}
    scale = next(iter(present.values())).scale
    a = [arrays.materialize(each.a) for each in present.values()]
    b = [
        arrays.materialize(present[path].b) * (present[path].scale / scale)
        if path in present
        else np.zeros((height, 0), np.float32)
        for path, height in zip(paths, heights, strict=True)
    ]
    if len(present) == len(paths) and all(np.array_equal(each, a[0]) for each in a):  # As PEFT gave them.
        joined = a[0], np.concatenate(b)
    else:
        from scipy.linalg import block_diag  # Slow to import.

        joined = np.concatenate(a), block_diag(*b)
    finetune.adapters[paths[0]] = Adapter(InMemory(joined[0]), InMemory(joined[1]), scale)
    for vectors in (finetune.magnitudes, finetune.biases):
        if vectors.keys() & paths:
            if not vectors.keys() >= set(paths):
                raise ConfigError(
                    f"PEFT holds {' and '.join(paths)} as one layer, so all need such an adapter."
                )
            vectors[paths[0]] = InMemory(np.concatenate([arrays.materialize(vectors.pop(p)) for p in paths]))


def _used(stored: files.Files) -> list[Rule]:
    """Of any architecture's renames, those that a tensor in the files goes by."""
    names = [*stored.weights, *(f"{module}.weight" for module in (*stored.layers, *stored.tokens))]
    prefixes = {option.get("", "") for option in models.dialects()}
    bare = {name.removeprefix(prefix) for name in names for prefix in prefixes}
    known = map(Relation, models.renames())
    return [each.rule for each in known if any(each.source.match(name) is not None for name in bare)]


def _module(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _spellings(name: str) -> set[str]:
    return {prefixed(name, option) for option in models.dialects()}
