"""From JSON to a checked body of any API. What a body does not list is refused, by its place."""

import json
import re
from itertools import chain, islice
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tpu_models.server.errors import ApiError

MAX_VALUES = 2**20
MAX_KEYS = 2**17
MAX_DEPTH = 200
MAX_ITEMS = 2**14
"""Of a conversation's messages, a message's parts, or the keys of an object."""

_KEY_END = re.compile(rb'"(?<!\\")\s*:')

T = TypeVar("T")
Several = Annotated[list[T], Field(min_length=1, fail_fast=True)]
Listed = Annotated[list[T], Field(fail_fast=True)]
Object = dict[str, Any]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Sizes are checked first, since pydantic would describe each of a million wrong keys."""
        if not isinstance(given, dict):
            return given
        if any(isinstance(each, dict) and len(each) > MAX_ITEMS for each in chain([given], given.values())):
            raise ApiError(f"An object may have {MAX_ITEMS:,} keys.", code="invalid_value")
        return {key: value for key, value in given.items() if value is not None}


class Body(Fields):
    model: str = ""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        # A few bytes of JSON make a hundred bytes of Python, so the size alone is no limit.
        if len(data) > MAX_VALUES and sum(map(data.count, b",[{")) > MAX_VALUES:
            raise ApiError(f"The body is past the limit of {MAX_VALUES:,} commas and opening brackets.", 413)
        if len(data) > MAX_KEYS and next(islice(_KEY_END.finditer(data), MAX_KEYS, None), None):
            raise ApiError(f"The body is past the limit of {MAX_KEYS:,} keys.", 413)
        try:
            given = json.loads(data, parse_constant=_refuse_constant)
        except (ValueError, RecursionError) as error:
            raise ApiError(f"The body is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError("The body must be a JSON object.")
        _check_depth(given)
        return cls.of(given)

    @classmethod
    def of(cls, given: Object) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error, given) from None


class History(Fields):
    """Part of a conversation. Clients keep keys of their own there, such as `id`, and send them back."""

    model_config = ConfigDict(extra="ignore")


def only_tools(kind: str) -> BeforeValidator:
    """For a tool's `type`."""

    def check(given: Any) -> Any:
        if given != kind:
            message = (
                f"The tool type {given!r:.80} is not supported. This server runs no tools: use `{kind}`."
            )
            raise ApiError(message, param="tools", code="unsupported_value")
        return given

    return BeforeValidator(check)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _check_depth(given: Object) -> None:
    level: list[Any] = [given]
    for _ in range(MAX_DEPTH):
        inside = chain.from_iterable(node.values() if isinstance(node, dict) else node for node in level)
        if not (level := [each for each in inside if isinstance(each, (dict, list))]):
            return
    raise ApiError(f"The body may nest objects and lists {MAX_DEPTH} deep.")


def _refusal(error: ValidationError, given: Object) -> ApiError:
    """Of a union's complaints, the one that got furthest into the body, and then one not about a type."""

    def path(entry: Any) -> list[str | int]:
        steps = []
        value = given
        is_missing = entry["type"] == "missing"
        for step in entry["loc"][: -1 if is_missing else None]:  # It also names the members of unions.
            if step in value if isinstance(value, dict) else isinstance(value, list) and type(step) is int:
                steps.append(step)
                value = value[step]
        return [*steps, entry["loc"][-1]] if is_missing else steps

    entry = max(
        error.errors(include_url=False)[:100],
        key=lambda entry: (len(path(entry)), not entry["type"].endswith("_type")),
    )
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in path(entry))[1:]
    if entry["type"] in ("extra_forbidden", "none_required"):
        return ApiError(f"`{param}` is not supported.", param=param, code="unsupported_parameter")
    if entry["type"] == "missing":
        return ApiError(f"`{param}` is required.", param=param, code="missing_required_parameter")
    problem = "Input should be an object" if entry["type"] == "model_type" else entry["msg"]
    return ApiError(f"`{param}`: {problem:.200}.", param=param, code="invalid_value")
