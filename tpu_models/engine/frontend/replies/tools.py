"""The tools of a request, and what it asks the model to do with them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tpu_models.engine.frontend.schemas import checked_schema
from weight_mapping.errors import InputError

SIMPLE_KEYWORDS = {
    "type",
    "properties",
    "required",
    "title",
    "description",
    "$defs",
    "definitions",
    "$schema",
}
_TEXT_KEYWORDS = {"type", "enum", "minLength", "maxLength", "title", "description", "default", "examples"}


@dataclass(frozen=True)
class Tools:
    shown: list[Any] = field(default_factory=list)
    """For the prompt."""
    functions: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """Those that may be called, by name."""
    required: bool = False
    parallel: bool = True

    @classmethod
    def of(cls, tools: Any, choice: Any, parallel: bool | None) -> "Tools":
        if not isinstance(tools, list | tuple | None):
            raise InputError(f"`tools` is a list, not {tools!r:.80}.")
        shown = [_described(tool) for tool in tools or ()]
        functions = {}
        offered = [tool.get("function", tool) for tool in shown]
        enforced = choice not in (None, "auto", "none") or any(each.get("strict") for each in offered)
        for function in offered:
            if not isinstance(name := function.get("name"), str):
                continue  # A template's built-in tool may have none.
            if enforced and (not re.fullmatch(r'[^\s"\\<>]{1,256}', name) or name in functions):
                raise InputError(
                    f"Enforced tools each need a name of its own, without spaces or quotes: {name!r:.80}."
                )
            functions[name] = function
        match choice:
            case "none":
                return cls()
            case None | "auto":
                return cls(shown, functions, parallel=parallel is not False)
            case "required" if functions:
                return cls(shown, functions, required=True, parallel=parallel is not False)
            case "required":
                raise InputError('`tool_choice="required"` needs `tools`.')
            case {"function": {"name": str(name)}} if name in functions:
                return cls(shown, {name: functions[name]}, required=True, parallel=False)
            case {"function": {"name": name}}:
                raise InputError(f"`tool_choice` names {name!r:.80}, which is not among the `tools`.")
        raise InputError(
            '`tool_choice` is "none", "auto", "required" or {"type": "function", "function": {"name": ...}}, '
            f"not {choice!r:.80}."
        )

    @property
    def enforced(self) -> bool:
        return self.required or any(function.get("strict") for function in self.functions.values())

    def string_parameters(self) -> dict[str, dict[str, bool]]:
        """For `Markup.tools`."""
        found: dict[str, dict[str, bool]] = {name: {} for name in self.functions}
        for name, function in self.functions.items():
            match function:
                case {"parameters": {"properties": {**properties}}}:
                    found[name] = {
                        str(key): is_plain_string(x) for key, x in properties.items() if _is_string_or_null(x)
                    }
        return found

    def schema(self, name: str) -> dict[str, Any]:
        """What the grammar holds a call's arguments to."""
        function = self.functions[name]
        if not (self.required or function.get("strict")):
            return {"type": "object"}
        schema = {"type": "object"} | checked_schema(function.get("parameters") or {"properties": {}})
        if schema["type"] != "object":
            raise InputError(f"The `parameters` of the tool `{name}` must have the type `object`.")
        # A schema allows arguments that it does not list, and a function does not.
        match {"required": []} | schema:
            case {"properties": {**listed}, "required": [*needed]} if schema.keys() <= SIMPLE_KEYWORDS:
                schema["additionalProperties"] = not all(str(each) in listed for each in needed)
        return schema


def is_plain_string(schema: Any) -> bool:
    """Whether a value can be written without quotes or escapes, and still be held to its schema."""
    if not isinstance(schema, Mapping) or not schema.keys() <= _TEXT_KEYWORDS:
        return False
    lengths = [schema[key] for key in ("minLength", "maxLength") if key in schema]
    if "enum" not in schema:
        return schema.get("type") == "string" and all(type(length) is int for length in lengths)
    options = schema["enum"] if isinstance(schema["enum"], list | tuple) else ()
    return not lengths and bool(options) and all(isinstance(option, str) and option for option in options)


def _is_string_or_null(schema: Any) -> bool:
    match schema:
        case {"anyOf": [*options]}:
            return all(map(_is_string_or_null, options))
        case {"type": [*types]}:
            return all(each in ("string", "null") for each in types)
        case {"type": "string" | "null"}:
            return True
    return is_plain_string(schema)


def _described(tool: Any) -> Mapping[str, Any]:
    if callable(tool):
        from transformers.utils import chat_template_utils as utils

        try:
            return utils.get_json_schema(tool)
        except (utils.DocstringParsingException, utils.TypeHintParsingException) as error:
            raise InputError(f"A function needs type hints and a docstring to be a tool: {error}") from None
    if not isinstance(tool, Mapping) or not isinstance(tool.get("function", tool), Mapping):
        raise InputError(f'A tool is {{"type": "function", "function": {{"name": ...}}}}, not {tool!r:.80}.')
    return tool
