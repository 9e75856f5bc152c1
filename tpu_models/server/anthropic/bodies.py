"""The bodies of `/v1/messages` and of its `count_tokens`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tpu_models.server.openai import bodies
from tpu_models.server.openai.bodies import Stop, Text
from tpu_models.server.parsing import MAX_ITEMS, Fields, History, Listed, Object, Several, only_tools


class Base64(History):
    type: Literal["base64"]
    media_type: Annotated[str, Field(pattern=r"^image/[\w.+-]+$")]
    data: str


class Url(History):
    type: Literal["url"]
    url: str


class Image(History):
    type: Literal["image"]
    source: Annotated[Base64 | Url, Field(discriminator="type")]


class Thinking(History):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(History):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Object


class ToolResult(History):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Listed[Annotated[Text | Image, Field(discriminator="type")]] = ""
    is_error: bool = False


Block = Annotated[Text | Image | Thinking | ToolUse | ToolResult, Field(discriminator="type")]


class Message(History):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[Listed[Block], Field(max_length=MAX_ITEMS)]


class Tool(Fields):
    type: Annotated[Literal["custom"], only_tools("custom")] = "custom"
    name: str
    description: str = ""
    input_schema: Object
    input_examples: Listed[Object] = []
    strict: bool = False

    # These change nothing.
    cache_control: Any = None
    eager_input_streaming: bool = False
    defer_loading: bool = False
    allowed_callers: Listed[Literal["direct"]] = []


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=1)] | None = None
    display: str = ""


class Format(Fields):
    type: Literal["json_schema"]
    json_schema: Object = Field(alias="schema")


class OutputOptions(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Format | None = None


class Count(bodies.OneAnswer):
    messages: Annotated[Several[Message], Field(max_length=MAX_ITEMS)]
    system: str | Listed[Text] = ""
    tools: Listed[Tool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingOptions = ThinkingOptions(type="disabled")
    output_config: OutputOptions = OutputOptions()
    output_format: Format | None = None
    """The earlier place of `output_config.format`."""
    max_tokens: int | None = None
    stop_sequences: Annotated[Listed[Stop], Field(max_length=64)] = []

    # These change nothing.
    cache_control: Any = None
    metadata: Object = {}
    service_tier: str = ""
    inference_geo: str = ""
    speed: str = ""
    context_management: Object = {}


class Create(Count):
    max_tokens: Annotated[int, Field(ge=1)]
