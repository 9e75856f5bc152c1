"""Qwix rules, checked field by field: each is either honoured or refused."""

import dataclasses
import difflib
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import qwix

from quantization.rounding import QTYPES, Scheme
from quantization.tensor import Activations
from weight_mapping.errors import ConfigError

DENSE_OPS = ("dot", "dot_general", "einsum")
GROUPED_OPS = ("ragged_dot", "ragged_dot_general")
_SMALLEST_HALVED_GROUP = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule(qwix.QuantizationRule):
    """A Qwix rule whose fields are plain data."""

    act_per_token: bool = False
    """`tile_size` groups the weights alone. In Qwix it groups both operands."""

    def matches(self, path: str, ops: Collection[str]) -> bool:
        """Whether it selects the module at a dotted path, which runs these ops.

        Qwix writes paths with slashes, and transformers with dots after `model.`: the pattern shows which.
        """
        if self.op_names and not set(self.op_names) & set(ops):
            return False
        if self.module_path.lstrip("^").startswith("model"):
            path = f"model.{path}"
        return bool(
            re.fullmatch(self.module_path, path.replace(".", "/") if "/" in self.module_path else path)
        )

    def group(self, inputs: int) -> int:
        """The group that the rule asks for on an axis of this size."""
        size = self.tile_size or (32 if self.weight_qtype == "mxfp4" else inputs)
        return max(1, round(inputs * size)) if isinstance(size, float) else size

    def scheme(self, inputs: int, scale_dtype: str | None = None) -> Scheme:
        """A group that does not divide the axis is halved until it does, or else covers the axis."""
        group = self.group(inputs)
        while inputs % group:
            group = group // 2 if group >= 2 * _SMALLEST_HALVED_GROUP else inputs
        scale = scale_dtype or ("bfloat16" if group < inputs else "float32")
        return Scheme(self.weight_qtype, group, self.weight_calibration_method, np.dtype(scale))

    def activations(self, inputs: int) -> Activations | None:
        group = self.scheme(inputs).group
        per_token = self.act_per_token or self.tile_size is None or group == inputs
        return Activations(self.act_qtype, None if per_token else group) if self.act_qtype else None

    def to_dict(self) -> dict[str, Any]:
        """The path, and the fields that differ from their defaults."""
        fields = {"module_path": self.module_path} | _changed(self)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}


def parse(source: Any) -> Rule:
    """Check a Qwix rule, or a mapping of its fields."""
    if isinstance(source, qwix.QuantizationRule):
        if type(source) not in (qwix.QuantizationRule, Rule):
            raise ConfigError(f"a {type(source).__name__} is not supported; use qwix.QuantizationRule")
        source = _changed(source)
    if not isinstance(source, Mapping):
        raise ConfigError(f"it must be a qwix.QuantizationRule or a mapping of fields, not {brief(source)}")
    check_fields(source, [field.name for field in dataclasses.fields(Rule)])
    given = {name: value for name, value in source.items() if value is not None}
    static = given.pop("act_static_scale", False)
    batch_axes = given.pop("act_batch_axes", [0])
    if static is not False or batch_axes not in ([0], (0,)):
        raise ConfigError(
            "act_static_scale and act_batch_axes are not supported: activations scale dynamically"
        )
    if given.pop("act_calibration_method", "absmax") != "absmax":
        raise ConfigError("the only act_calibration_method is absmax")
    weights = _qtype(given, "weight_qtype", QTYPES)
    rule = Rule(
        module_path=_pattern(given.get("module_path", ".*")),
        op_names=_ops(given.get("op_names", ())),
        weight_qtype=weights,
        act_qtype=_qtype(given, "act_qtype", ("int8", "float8_e4m3fn")),
        tile_size=_tile(given.get("tile_size"), weights),
        weight_calibration_method=_method(given.get("weight_calibration_method", "absmax"), weights),
        act_per_token=given.get("act_per_token", False),
    )
    if not isinstance(rule.act_per_token, bool):
        raise ConfigError("act_per_token must be true or false")
    if weights is None and (idle := _changed(rule).keys() - {"module_path", "op_names"}):
        raise ConfigError(f"{min(idle)} has no effect without weight_qtype")
    return rule


def check_fields(source: Mapping[Any, Any], known: Collection[str]) -> None:
    for name in source:
        if name not in known:
            raise ConfigError(f"unknown field {brief(name)}; {suggest(name, known)}")


def suggest(name: Any, known: Collection[str]) -> str:
    close = difflib.get_close_matches(str(name)[:100], known, 1)
    return (f"did you mean {close[0]}? The" if close else "the") + f" choices are {', '.join(known)}"


def brief(value: Any) -> str:
    """A value for a message. Containers may be vast, through YAML's aliases."""
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)[:100]


def _changed(rule: qwix.QuantizationRule) -> dict[str, Any]:
    pairs = ((field, getattr(rule, field.name)) for field in dataclasses.fields(rule))
    # A dtype compares equal to surprising things, so the types must agree first.
    return {f.name: value for f, value in pairs if type(value) is not type(f.default) or value != f.default}


def _pattern(pattern: Any) -> str:
    if not isinstance(pattern, str):
        raise ConfigError(f"module_path must be text, not {brief(pattern)}")
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ConfigError(f"module_path {brief(pattern)} is not a regular expression ({error})") from None
    return pattern


def _ops(names: Any) -> tuple[str, ...]:
    names = list(names) if isinstance(names, list | tuple | set | frozenset) else [names]
    for name in names:
        if name not in DENSE_OPS + GROUPED_OPS:
            raise ConfigError(f"op_names has {brief(name)}; {suggest(brief(name), DENSE_OPS + GROUPED_OPS)}")
    return tuple(sorted(names))


def _qtype(given: Mapping[str, Any], field: str, known: Collection[str]) -> str | None:
    value = given.get(field)
    if isinstance(value, type | np.dtype):
        value = np.dtype(value).name
    if value is not None and (not isinstance(value, str) or value not in known):
        raise ConfigError(f"{field} {brief(value)} is not supported; {suggest(brief(value), known)}")
    return value


def _tile(size: Any, qtype: str | None) -> int | float | None:
    if not (size is None or (type(size) is int and size > 0) or (type(size) is float and 0 < size <= 1)):
        raise ConfigError(
            f"tile_size must be a whole number above 0 or a fraction up to 1.0, not {brief(size)}"
        )
    if qtype == "mxfp4" and size not in (None, 32):
        raise ConfigError(f"mxfp4 has groups of 32, not {size}")
    return size


def _method(method: Any, qtype: str | None) -> str:
    name, *arguments = method.lower().replace(" ", "").split(",") if isinstance(method, str) else [""]
    try:
        numbers = [float(argument) for argument in arguments]
    except ValueError:
        numbers = [math.nan]
    match name, numbers:
        case ("absmax" | "minmax", []):
            symmetric = name == "absmax"
        case ("absmax" | "minmax" | "rms" | "fixed", [factor]) if 0 < factor < math.inf:
            symmetric = name != "minmax"
        case ("fixed", [low, high]) if -math.inf < low <= 0 <= high < math.inf and low < high:
            symmetric = low == -high
        case _:
            raise ConfigError(
                f"weight_calibration_method {brief(method)} is none of "
                "absmax[,k], minmax[,k], rms,k and fixed,min,max"
            )
    if not symmetric and qtype not in ("int4", "int8", None):
        raise ConfigError(f"weight_calibration_method {method} needs zero points, which {qtype} lacks")
    return ",".join([name, *arguments])
