"""JSON schemas: their limits, and rewriting what Zod and Pydantic write into what llguidance enforces.

A rewrite never admits a value that the original refuses.
"""

import functools
import json
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from weight_mapping.errors import ConfigError

MAX_CHARACTERS = 1 << 18
"""Of all the schemas and choices of one request."""
MAX_DEPTH = 64
MAX_OBJECTS = 1000
"""llguidance recurses along `$ref`s, and a long chain of objects overflows the stack."""
MAX_KEYS = 4000
MAX_OPTIONAL_PROPERTIES = 1000
"""Of one object. A mask's time grows with their square."""
MAX_PATTERN = 1 << 13
"""Characters of a regex, of a Lark grammar, or of a schema's different patterns together."""

# A parser's row has about four items for each optional property, and llguidance's default stops at 2,000.
PARSER_LIMITS: dict[str, Any] = {"max_items_in_row": 2**15, "step_max_items": 2**21, "verbose_errors": False}
# To force fixed text, llguidance would write all of it out and tokenize it again in every step.
NO_FORCING = '%llguidance {"no_forcing": true}'

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_ANNOTATIONS = {"title", "description", "examples", "default", "$comment"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_FORMATS_OF_ANY_STRING = {"path", "file-path", "directory-path", "binary", "password"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_FORMAT_REWRITES = {
    **{f"uuid{version}": {"pattern": _UUID.replace("VERSION", str(version))} for version in range(1, 9)},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
# Zod's patterns with lookaround, by how they begin, each with a narrower one that has none.
_PATTERN_REWRITES = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+": r"^[\w+-]+(\.[\w+-]+)*@([a-z0-9][a-z0-9-]*\.)+[a-z]{2,}$".replace(
        r"\w", "A-Za-z0-9_"
    ),
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)": r"^P(\d+W|\d+Y(\d+M)?|\d+M(\d+D)?|\d+D|(\d+D)?T(\d+H(\d+M)?|\d+M(\d+S)?|\d+S))$",  # noqa: E501
    r"^(?=.{1,253}\.?$)[a-zA-Z0-9]": r"^[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?(\.[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?){0,5}$",  # noqa: E501
}
_STRUCTURE = set(b'",:{[')
"""What a walk prefers, so that it ends strings and enters objects."""
_WALKS = 6
_WALK_BYTES = 128


def checked_schema(schema: Any) -> dict[str, Any]:
    """A schema within the limits on size and nesting."""
    if isinstance(schema, str):
        try:
            schema = json.loads(schema.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"The schema is not JSON: {error}") from None
    if not isinstance(schema, Mapping):
        raise ConfigError(f"A schema is a dict, JSON text or a Pydantic class, not {type(schema).__name__}.")
    if "x-guidance" in schema:
        raise ConfigError("A schema cannot set `x-guidance`.")
    level: list[Any] = [schema]
    patterns: set[str] = set()
    objects = keys = values = 0
    for _ in range(MAX_DEPTH):
        nodes = [node for node in level if isinstance(node, Mapping)]
        objects += len(nodes)
        keys += sum(len(node) + len(_required(node)) for node in nodes)
        values += sum(map(len, level))
        if objects > MAX_OBJECTS or keys > MAX_KEYS or values > MAX_CHARACTERS:
            raise ConfigError(
                f"A schema may have {MAX_OBJECTS} objects, with {MAX_KEYS} keys and `required` names."
            )
        for node in nodes:
            if len(_members(node, "properties")) - len(_required(node)) > MAX_OPTIONAL_PROPERTIES:
                raise ConfigError(f"An object may have {MAX_OPTIONAL_PROPERTIES} optional properties.")
            candidates = (node.get("pattern"), *_members(node, "patternProperties"))
            patterns.update(each for each in candidates if isinstance(each, str))
        inside = (each for node in level for each in (node.values() if isinstance(node, Mapping) else node))
        level = [each for each in inside if isinstance(each, Mapping | list | tuple)]
    if level:
        raise ConfigError(f"A schema may nest objects and lists {MAX_DEPTH} deep.")
    if sum(map(len, patterns)) > MAX_PATTERN:
        raise ConfigError(f"A schema's patterns may have {MAX_PATTERN} characters in all.")
    return dict(schema)


def enforceable(schema: dict[str, Any]) -> dict[str, Any]:
    """A checked schema in the terms that llguidance has. It is left to refuse the rest."""

    def rewritten(node: Any) -> Any:
        if isinstance(node, list | tuple):
            return [rewritten(each) for each in node]
        if not isinstance(node, Mapping):
            return node
        if node.get("not") in ({}, True) and node is not schema:
            return False
        node = {key: rewritten(value) if key in _SCHEMAS else value for key, value in node.items()}
        for key in _SCHEMA_MAPS:
            if members := _members(node, key):
                node[key] = {name: rewritten(value) for name, value in members.items()}
        node = _without_property_names(_with_known_format(node), schema)
        return _without_covered_patterns(_with_required_tag(node))

    return rewritten(schema)


@functools.lru_cache(64)
def find_dead_end(source: str) -> str | None:
    """A beginning that the schema's grammar admits and cannot finish, if a few seeded walks come upon one."""
    start = _byte_matcher(source)
    choices = random.Random(0)
    for _ in range(0 if start.is_error() else _WALKS):
        matcher = start.deep_copy()
        text = bytearray()
        while len(text) < _WALK_BYTES and not matcher.is_accepting():
            allowed = _allowed_bytes(matcher)
            if not allowed or matcher.is_error():
                return text.decode(errors="replace") or None  # An empty grammar gets its own message.
            allowed = allowed - set(b" \n\t") or allowed
            structure = allowed & _STRUCTURE if choices.random() < 0.6 else None
            text.append(choices.choice(sorted(structure or allowed)))
            matcher.consume_token(text[-1])
    return None


def _with_known_format(node: dict[str, Any]) -> dict[str, Any]:
    if isinstance(pattern := node.get("pattern"), str):
        narrower = (new for old, new in _PATTERN_REWRITES.items() if pattern.startswith(old))
        node["pattern"] = next(narrower, pattern)
    name = node.get("format")
    if not isinstance(name, str) or name in _FORMATS:
        return node
    if name in _FORMAT_REWRITES:
        node["allOf"] = [*_listed(node, "allOf"), _FORMAT_REWRITES[name]]
    # Zod gives the name of its check as the format, and the check itself as a pattern.
    has_pattern = any(isinstance(x, Mapping) and "pattern" in x for x in (node, *_listed(node, "allOf")))
    if name in _FORMAT_REWRITES or name in _FORMATS_OF_ANY_STRING or has_pattern:
        del node["format"]
    return node


def _without_property_names(node: dict[str, Any], root: Mapping[str, Any]) -> dict[str, Any]:
    names = node.get("propertyNames")
    if isinstance(names, Mapping) and names.keys() == {"$ref"}:
        section, _, name = str(names["$ref"]).removeprefix("#/").partition("/")
        names = _members(root, section).get(name)
    if not isinstance(names := {} if names is True else names, Mapping):
        return node
    rules = {k: v for k, v in names.items() if k not in _ANNOTATIONS and (k, v) != ("type", "string")}
    rest = {key: value for key, value in node.items() if key != "propertyNames"}
    if not rules:
        return rest
    if node.get("properties") or node.get("patternProperties"):
        return node
    value = node.get("additionalProperties", True)
    closed = rest | {"additionalProperties": False}
    if "pattern" in rules:
        rules.pop("format", None)
    match rules:
        case {"enum": [*keys], **others} if not others:
            return closed | {"properties": {key: value for key in keys if isinstance(key, str)}}
        case {"const": str(key), **others} if not others:
            return closed | {"properties": {key: value}}
        case {"pattern": str(pattern), **others} if not others:
            return closed | {"patternProperties": {pattern: value}}
        case {"format": "uuid", **others} if not others:
            return closed | {"patternProperties": {_UUID.replace("VERSION", "[1-8]"): value}}
        case _ if rules.keys() <= {"minLength", "maxLength"}:
            pattern = f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
            return closed | {"patternProperties": {pattern: value}}
    return node


def _with_required_tag(node: dict[str, Any]) -> dict[str, Any]:
    """Pydantic's tagged unions have disjoint branches only if the tag is there, and it may have a default."""
    tag = _members(node, "discriminator").get("propertyName")
    if isinstance(tag, str) and "oneOf" in node and tag not in _required(node):
        return node | {"type": "object", "required": [*_required(node), tag]}
    return node


def _without_covered_patterns(node: dict[str, Any]) -> dict[str, Any]:
    """A pattern that only listed properties match would let a further key begin, and then allow none."""
    properties = dict(_members(node, "properties"))
    patterns = dict(_members(node, "patternProperties"))
    for pattern in list(patterns) if properties else ():
        alone = {"type": "object", "patternProperties": {pattern: True}, "additionalProperties": False}
        others = _byte_matcher(json.dumps(alone | {"properties": dict.fromkeys(properties, False)}))
        if others.is_error() or (others.consume_tokens(list(b'{"')) and _allowed_bytes(others)):
            continue
        matching = _byte_matcher(json.dumps(alone))
        value = patterns.pop(pattern)
        for name in properties:
            begun = list(f"{{{json.dumps(name, ensure_ascii=False)}:".encode(errors="replace"))
            if matching.validate_tokens(begun) == len(begun):
                properties[name] = {"allOf": [properties[name], value]}
        node = node | {"properties": properties, "patternProperties": patterns}
    return node


def _byte_matcher(source: str) -> Any:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    grammar = f"{NO_FORCING}\nstart: %json {source}"
    return LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LLParserLimits(**PARSER_LIMITS))


def _allowed_bytes(matcher: Any) -> set[int]:
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    return set(np.flatnonzero(bits[:255]).tolist())


def _members(node: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return members if isinstance(members := node.get(key), Mapping) else {}


def _listed(node: Mapping[str, Any], key: str) -> list[Any]:
    return list(items) if isinstance(items := node.get(key), list | tuple) else []


def _required(node: Mapping[str, Any]) -> list[Any]:
    return _listed(node, "required")
