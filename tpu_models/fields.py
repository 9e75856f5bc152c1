"""Reading JSON objects into dataclasses, with each value checked against its annotation."""

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from weight_mapping.errors import ConfigError

T = TypeVar("T")

Size = Annotated[int, 1, 2**31 - 1]
Count = Annotated[int, 0, 2**31 - 1]
NonNegative = Annotated[float, 0, math.inf]
Positive = Annotated[float, math.ulp(0), math.inf]


def read(cls: type[T], values: Mapping[str, Any], **given: Any) -> T:
    """An instance of `cls` from the keys that name its fields. A null is the default, or None if allowed."""
    hints = typing.get_type_hints(cls, include_extras=True)
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        name = field.name
        hint = hints[field.name]
        if name in given:
            continue
        if values.get(name) is not None:
            given[name] = _check(name, values[name], hint)
        elif name in values and types.NoneType in typing.get_args(hint):
            given[name] = None
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise ConfigError(f"The config needs a value for `{name}`.")
    return cls(**given)


def section(values: Mapping[str, Any], name: str) -> Mapping[str, Any] | None:
    """A nested object, if there is one."""
    if not isinstance(found := values.get(name), Mapping | None):
        raise ConfigError(f"The config has {found!r:.80} in `{name}`, which must be an object.")
    return found


def _check(name: str, value: Any, hint: Any) -> Any:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _check(name, value, arguments[0])
    if origin is Annotated:
        kind, minimum, maximum = arguments
        value = _check(name, value, kind)
        if minimum <= value <= maximum:
            return value
        unbounded = "positive" if minimum else "zero or more"
        wanted = unbounded if maximum == math.inf else f"from {minimum} to {maximum}"
    elif origin is Literal:
        if value in arguments:
            return value
        wanted = " or ".join(map(repr, arguments))
    elif origin is tuple:
        if isinstance(value, list | tuple):
            return tuple(_check(name, item, arguments[0]) for item in value)
        wanted = "a list"
    elif hint in (int, float):
        if type(value) in (int, float) and math.isfinite(value) and hint(value) == value:
            return hint(value)
        wanted = "a whole number" if hint is int else "a number"
    elif hint is bool:
        # Llama 4 publishes `attn_temperature_tuning: 4`.
        if isinstance(value, int):
            return bool(value)
        wanted = "true or false"
    elif hint is str and not isinstance(value, str):
        wanted = "a string"
    else:
        return value
    raise ConfigError(f"The config has {value!r:.80} in `{name}`, which must be {wanted}.")
