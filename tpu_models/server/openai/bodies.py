"""Request bodies. What is not listed is refused; a `Literal` holds a field to what is supported."""

import json
import re
from itertools import chain, islice
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tpu_models.server.errors import ApiError

MAX_VALUES = 2**20
MAX_KEYS = 2**17
MAX_DEPTH = 200
MAX_N = 128
MAX_SEQUENCES = 1024
MAX_LOGPROBS = 20
MAX_ITEMS = 2**14
"""Of a conversation's messages, a message's parts, or the keys of an object."""
MAX_PROMPT_TOKENS = 2**21
MAX_REPLY_ENTRIES = 2**23
"""Tokens and log-probabilities. Scoring 256 prompts of 8,192 tokens with `logprobs: 1` fits."""

_KEY_END = re.compile(rb'"(?<!\\")\s*:')

T = TypeVar("T")
Several = Annotated[list[T], Field(min_length=1, fail_fast=True)]
Listed = Annotated[list[T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0)]
Top = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(max_length=256)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Object = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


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


class Text(History):
    type: Literal["text"]
    text: str


class Link(Fields):
    url: str
    detail: Literal["auto", "high"] = "auto"


class Medium(Fields):
    cache_control: Any = None
    prompt_cache_breakpoint: Any = None


class Image(Medium):
    type: Literal["image_url"]
    image_url: Link | str


class Video(Medium):
    type: Literal["video_url"]
    video_url: Link | str


Part = Annotated[Text | Image | Video, Field(discriminator="type")]


class Message(History):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[Listed[Part], Field(max_length=MAX_ITEMS)] | None = None
    name: str | None = None
    tool_calls: Listed[Object] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    # These would be part of the conversation, so they must not be ignored.
    function_call: None = None
    audio: None = None
    refusal: Literal[""] = Field(default="", exclude=True)


Messages = Annotated[Several[Message], Field(max_length=MAX_ITEMS)]


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Object
    cache_control: Any = Field(None, exclude=True)


class JsonSchema(Fields):
    name: str = ""
    description: str = ""
    json_schema: Object = Field({}, alias="schema")
    strict: bool = True


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class Sampling(Fields):
    """For `SamplingParams`, which checks the ranges. Long lists would hold up everybody's steps."""

    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: Stop | Annotated[Listed[Stop], Field(max_length=64)] = []
    stop_token_ids: Annotated[Listed[int], Field(max_length=1024)] = []
    ignore_eos: bool = False
    prompt_logprobs: Top | None = None
    logit_bias: dict[str, Bias] = {}
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: Object | None = None


class Hints(Fields):
    """These change nothing."""

    user: str = ""
    safety_identifier: str = ""
    request_id: str = ""
    service_tier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_options: Object = {}
    prompt_cache_retention: str = ""


class Generation(Body, Sampling, Hints):
    max_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    return_token_ids: bool = False

    # These change nothing.
    metadata: Object = {}
    store: Literal[False] = False
    best_of: int = 1
    use_beam_search: Literal[False] = False
    length_penalty: Annotated[float, Field(ge=1, le=1)] = 1
    priority: Literal[0] = 0
    spaces_between_special_tokens: Literal[True] = True
    bad_words: Annotated[list[str], Field(max_length=0)] = []


class Completion(Generation):
    prompt: str | Several[int] | Several[str] | Several[Several[int]]
    echo: bool = False
    logprobs: Top | None = None
    add_special_tokens: bool = True
    suffix: Literal[""] = ""


class Templated(Fields):
    tools: Listed[Tool] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Object = {}
    reasoning_effort: Effort | None = None


class Chat(Generation, Templated):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool = True
    prediction: Object = {}
    modalities: Several[Literal["text"]] = ["text"]
    verbosity: Literal["medium"] = "medium"
    include_reasoning: Literal[True] = True
    add_special_tokens: Literal[False] = False
    echo: Literal[False] = False


class OneAnswer(Body, Sampling):
    """The base of the bodies that are translated into a `Chat`."""

    n: Literal[1] = 1
    prompt_logprobs: None = None
    stream: bool = False
    chat_template_kwargs: Object = {}

    def as_chat(self, **fields: Any) -> Chat:
        return Chat.of({name: getattr(self, name) for name in OneAnswer.model_fields} | fields)


class Tokenize(Body, Templated):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Detokenize(Body):
    tokens: Listed[int]


class Moderation(Body):
    input: str | Several[str] | Several[Part] | Messages
    categories: dict[str, str] | Several[str] | None = None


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
