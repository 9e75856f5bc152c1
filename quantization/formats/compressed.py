"""`quant_method: compressed-tensors`: plain FP8 and int8 codes, integers packed into words, or NVFP4."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantization import views
from quantization.formats import nvfp4
from quantization.formats.base import FLOATS, WORDS, Format, Layout, Source
from quantization.formats.integers import BITS, CODES, scatter_inputs, signed, sort_inputs, unsigned
from quantization.tensor import FP8, INT8, Activations, Stored
from weight_mapping.errors import CheckpointError, ConfigError
from weight_mapping.tensor import InMemory, Tensor

_PACKED = "pack-quantized"
_PAIRS = "nvfp4-pack-quantized"
_STORAGE = ("naive-quantized", "int-quantized", "float-quantized", _PACKED, _PAIRS)
_SCATTERED = ("group", "dynamic", True)
_NVFP4 = nvfp4.Spelling(codes="_packed", matrix_scale="_global_scale", divides=True)


@dataclass(frozen=True)
class _Modules:
    """A list of module names, and of patterns that start with `re:`."""

    names: frozenset[str]
    patterns: tuple[re.Pattern[str], ...]

    @classmethod
    def parse(cls, entries: list[str]) -> "_Modules":
        try:
            patterns = tuple(re.compile(entry[3:]) for entry in entries if entry.startswith("re:"))
        except re.error as error:
            raise ConfigError(f"compressed-tensors has the bad pattern {error.pattern!r}: {error}.") from None
        return cls(frozenset(entries), patterns)

    def __contains__(self, module: str) -> bool:
        return module in self.names or any(pattern.match(module) for pattern in self.patterns)


@dataclass(frozen=True)
class _Group:
    targets: _Modules
    layout: Layout
    packed: bool
    activations: Activations | None


class CompressedTensors(Format):
    method = "compressed-tensors"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        storage = self._choice(settings, "format", *_STORAGE, "mixed-precision")
        self._choice(self._section(settings, "sparsity_config"), "format", "dense")
        if settings.get("transform_config"):
            raise ConfigError("compressed-tensors with a transform_config (rotations) is not supported.")
        groups = self._section(settings, "config_groups")
        if not groups:
            raise ConfigError("compressed-tensors without config_groups is not supported.")
        self._groups = [self._group(self._section(groups, name), storage) for name in groups]
        self._ignore = _Modules.parse(self._names(settings, "ignore"))
        wanted = {group.activations for group in self._groups if group.layout.codes == INT8}
        self.activations = wanted.pop() if len(wanted) == 1 else None

    def layout(self, name: str) -> Layout | None:
        module = name.removesuffix(".weight")
        group = None if module in self._ignore else self._find(module)
        return group.layout if group else None

    def _group(self, settings: Mapping[str, Any], storage: str) -> _Group:
        weights = self._section(settings, "weights")
        inputs = self._section(settings, "input_activations")
        if not weights or settings.get("output_activations"):
            raise ConfigError("compressed-tensors groups must quantize weights, and not output_activations.")
        targets = _Modules.parse(self._names(settings, "targets"))
        storage = self._choice({"format": settings.get("format") or storage}, "format", *_STORAGE)
        if storage == _PAIRS:
            wanted = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "symmetric": True}
            for key, value in (wanted | {"group_size": nvfp4.GROUP}).items():
                self._choice(weights, key, value)
            if weights.get("actorder") in _SCATTERED:
                raise ConfigError("compressed-tensors with NVFP4 and an actorder by group is not supported.")
            return _Group(targets, nvfp4.LAYOUT, packed=True, activations=None)
        packed = storage == _PACKED
        integer = self._choice(weights, "type", "int", *([] if packed else ["float"])) == "int"
        bits = self._choice(weights, "num_bits", 8, *([4] if packed else []))
        symmetric = self._choice(weights, "symmetric", True, *([False] if integer else []))
        size = weights.get("group_size")
        implied = "tensor" if size is None else "channel" if size == -1 else "group"
        block: tuple[int | None, int | None]
        match self._choice(
            weights, "strategy", implied, *{"tensor", "channel", "group", "block"} - {implied}
        ):
            case "tensor":
                block = None, None
            case "channel":
                block = 1, None
            case "group":
                block = 1, self._size(size, "group_size")
            case _:
                block = self._block(weights.get("block_structure"), "block_structure")
        ordered = weights.get("actorder") in _SCATTERED and block[1] is not None
        layout = Layout(CODES[bits] if integer else FP8, *block, zero_point=not symmetric, ordered=ordered)
        self._choice(inputs, "num_bits", 8)
        # Activations only gain from being quantized where that allows an integer matmul.
        dynamic = inputs.get("type") == "int" and inputs.get("dynamic") and inputs.get("strategy") == "token"
        activations = Activations("int8") if dynamic and inputs.get("symmetric", True) else None
        return _Group(targets, layout, packed, activations)

    def _find(self, module: str) -> _Group | None:
        """A group that names the module comes before one that names its class."""
        matches = (group for key in (module, "Linear") for group in self._groups if key in group.targets)
        return next(matches, None)

    def _stored_as(self, module: str) -> _Group:
        group = self._groups[0] if len(self._groups) == 1 else self._find(module)
        if group is None:
            raise CheckpointError(f"{module} is quantized, but no group in quantization_config targets it.")
        return group

    def _decode(self, name: str, source: Source) -> tuple[str, Stored] | None:
        if not name.endswith(".weight_scale"):
            return None
        weight = name.removesuffix("_scale")
        group = self._stored_as(weight.removesuffix(".weight"))
        if group.layout is nvfp4.LAYOUT:
            return weight, _NVFP4.decode(weight, source)
        layout = group.layout
        zeros = None
        order = None
        if group.packed:
            bits = BITS[layout.codes]
            codes = signed(views.unpacked(source.take(weight + "_packed", WORDS, (None, None)), bits), bits)
            source.carry(weight + "_shape", [np.dtype(np.int64), *WORDS], (2,))
        else:
            codes = source.take(weight, [layout.codes], (None, None))
        if layout.zero_point and group.packed and layout.rows == 1:
            outputs, groups = layout.blocks(codes.shape)
            words = source.take(weight + "_zero_point", WORDS, (-(-outputs * bits // 32), groups))
            fields = views.unpacked(views.transposed(words), bits, outputs)
            zeros = layout.spread(views.transposed(signed(fields, bits)), codes.shape)
        elif layout.zero_point:
            zeros = source.blockwise(weight + "_zero_point", [layout.codes], layout, codes.shape)
        index = weight + "_g_idx"
        if layout.ordered or index in source.left:
            codes, order = sort_inputs(codes, source.carry(index, WORDS, codes.shape[1:]), layout, index)
        return weight, Stored(codes, source.blockwise(name, FLOATS, layout, codes.shape), zeros, order)

    def _encode(self, name: str, weight: Stored, extras: Mapping[str, Tensor]) -> dict[str, Tensor]:
        group = self._stored_as(name.removesuffix(".weight"))
        layout = group.layout
        if layout is nvfp4.LAYOUT:
            return _NVFP4.encode(name, weight, extras)

        def gather(part: Tensor) -> Tensor:
            part = layout.gather(part, weight.shape)
            return views.reshaped(part, (1,)) if layout.rows is None else part

        def pack(part: Tensor) -> Tensor:
            return views.packed(unsigned(part), BITS[layout.codes], np.int32)

        codes, groups = scatter_inputs(weight, layout)
        parts = (
            {"_packed": pack(codes), "_shape": InMemory(np.array(weight.shape))}
            if group.packed
            else {"": codes}
        )
        parts["_scale"] = gather(weight.scale)
        if weight.zero_point is not None:
            zeros = gather(weight.zero_point)
            in_words = group.packed and layout.rows == 1
            parts["_zero_point"] = views.transposed(pack(views.transposed(zeros))) if in_words else zeros
        if groups is not None:
            parts["_g_idx"] = groups
        return {name + suffix: part for suffix, part in parts.items()}
