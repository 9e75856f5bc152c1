"""Recipes: ordered Qwix rules, from a name, a file or a list."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import yaml

from quantization import rules
from quantization.rules import Rule, brief, check_fields, suggest
from quantization.text import local_path, read_text
from weight_mapping.errors import ConfigError

VERSION = 1
MAX_BYTES = 256 << 10
MAX_DEPTH = 16

_FP8 = "float8_e4m3fn"
_ENDS = "(.*/)?(embed_tokens|lm_head)"
_experts = partial(Rule, op_names=("ragged_dot",))


def _int4(activations: str | None) -> tuple[Rule, ...]:
    grouped = partial(Rule, act_qtype=activations, tile_size=128)
    return grouped(module_path=_ENDS, weight_qtype="int8"), grouped(weight_qtype="int4")


NAMED: dict[str, tuple[Rule, ...]] = {
    "int8": (Rule(weight_qtype="int8"),),
    "int8-w8a8": (Rule(weight_qtype="int8", act_qtype="int8"),),
    "int4": _int4(None),
    "int4-w4a8": _int4("int8"),
    "fp8": (Rule(module_path=_ENDS), Rule(weight_qtype=_FP8)),
    "fp8-w8a8": (Rule(module_path=_ENDS), Rule(weight_qtype=_FP8, act_qtype=_FP8)),
    "mxfp4-moe": (_experts(weight_qtype="mxfp4"),),
    "fp4-moe-fp8-attention": (
        Rule(module_path=_ENDS),
        _experts(weight_qtype="float4_e2m1fn", tile_size=256, act_qtype=_FP8, act_per_token=True),
        Rule(weight_qtype=_FP8, act_qtype=_FP8),
    ),
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The first rule that matches a layer decides it."""

    rules: tuple[Rule, ...]
    name: str | None = None
    scale_dtype: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `resolve` reads back."""
        given = {"version": VERSION, "name": self.name, "scale_dtype": self.scale_dtype}
        fields = {name: value for name, value in given.items() if value is not None}
        return fields | {"rules": [rule.to_dict() for rule in self.rules]}


Source = Recipe | str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any]


def resolve(source: Source) -> Recipe:
    """The recipe that a name, a YAML or JSON file, such a file's data or a list of Qwix rules stands for."""
    if isinstance(source, Recipe):
        return source
    label = "The quantization recipe"
    try:
        if isinstance(source, str) and source.partition(":")[0] in NAMED:
            label = f"Recipe {source}"
            return _named(source)
        if not isinstance(source, str | os.PathLike):
            return _parse(source)
        label = f"Recipe {source}"
        if not os.path.lexists(local_path(source)):
            raise ConfigError(f"it is neither a file nor a known name; {suggest(source, NAMED)}")
        return _parse(_load(read_text(source, MAX_BYTES)))
    except ConfigError as error:
        raise ConfigError(f"{label}: {str(error).rstrip('.')}.") from None


def _named(name: str) -> Recipe:
    base, colon, suffix = name.partition(":")
    if not colon:
        return Recipe(NAMED[base], name)
    if not re.fullmatch(r"g[1-9][0-9]{0,8}", suffix):
        raise ConfigError(f"the suffix must be a group size, as in {base}:g32")
    grouped = {"tile_size": int(suffix[1:]), "act_per_token": False}
    fields = (rule.to_dict() | (grouped if rule.weight_qtype else {}) for rule in NAMED[base])
    return Recipe(tuple(map(rules.parse, fields)), name)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML would keep the last in silence."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        _unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        super().flatten_mapping(node)
        # Merges of merges would otherwise grow exponentially. The last pair wins, as it would later.
        node.value = list({str(key.value): (key, value) for key, value in node.value}.values())


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ConfigError(f"the field {brief(key)} is given twice")
        result[key] = value
    return result


def _load(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique)  # YAML is a superset, except for tabs.
    except ConfigError:
        raise
    except (ValueError, RecursionError):
        pass
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise ConfigError(f"it nests deeper than {MAX_DEPTH} levels")
        return yaml.load(text, _Loader)
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"it is neither YAML nor JSON: {' '.join(str(error).split())}") from None


def _parse(data: Any) -> Recipe:
    if not isinstance(data, Mapping):
        data = {"rules": data}
    version = data.get("version", VERSION)
    if version not in (VERSION, str(VERSION)):
        remedy = "; upgrade tpu-models" if isinstance(version, int) and version > VERSION else ""
        raise ConfigError(f"it has version {brief(version)}, but this release reads {VERSION}{remedy}")
    if isinstance(data.get("qwix"), Mapping):
        check_fields(data, ["qwix", "version"])
        return _parse(_fields(data["qwix"]))
    data = _fields(data)
    if not isinstance(data.get("rules"), list | tuple) or not data["rules"]:
        raise ConfigError("it needs a list of one or more rules")
    if data.get("scale_dtype") not in (None, "float32", "bfloat16"):
        raise ConfigError(f"scale_dtype must be float32 or bfloat16, not {brief(data['scale_dtype'])}")
    if not isinstance(data.get("name"), str | None):
        raise ConfigError("name must be text")
    if not isinstance(data.get("use_abstract_model"), bool | None):
        raise ConfigError("use_abstract_model must be true or false")
    parsed = []
    for number, rule in enumerate(data["rules"], 1):
        try:
            parsed.append(rules.parse(rule))
        except ConfigError as error:
            raise ConfigError(f"in rule {number}, {error}") from None
    return Recipe(tuple(parsed), data.get("name"), data.get("scale_dtype"))


def _fields(data: Mapping[str, Any]) -> Mapping[str, Any]:
    # use_abstract_model asks for what always happens: the float model never exists whole.
    check_fields(data, ["rules", "version", "name", "scale_dtype", "use_abstract_model"])
    return data
