"""The body of `/v1/responses`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tpu_models.server.openai import bodies
from tpu_models.server.parsing import MAX_ITEMS, Fields, History, Listed, Object, only_tools


class Text(History):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class Image(History):
    type: Literal["input_image"]
    file_id: None = None
    image_url: str
    detail: Literal["auto", "high", "original"] = "auto"


Content = (
    str | Annotated[Listed[Annotated[Text | Image, Field(discriminator="type")]], Field(max_length=MAX_ITEMS)]
)


class Message(History):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Reasoning(History):
    type: Literal["reasoning"]
    content: Listed[Text] = []
    summary: Listed[Text] = []


class Call(History):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutput(History):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class Reference(History):
    type: Literal["item_reference"]
    id: str


def _typed(given: Any) -> Any:
    """A message and a reference may leave out their type."""
    if isinstance(given, dict) and given.get("type") is None:
        return given | {"type": "item_reference" if given.keys() <= {"id", "type"} else "message"}
    return given


Item = Annotated[
    Annotated[Message | Reasoning | Call | CallOutput | Reference, Field(discriminator="type")],
    BeforeValidator(_typed),
]


class Tool(Fields):
    type: Annotated[Literal["function"], only_tools("function")]
    name: str
    description: str | None = None
    parameters: Object | None = None
    strict: bool = False
    defer_loading: bool = Field(default=False, exclude=True)
    allowed_callers: Listed[Literal["direct"]] = Field(default=[], exclude=True)


class Named(Fields):
    type: Annotated[Literal["function"], only_tools("function")]
    name: str


class Allowed(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Listed[Named]


class PlainFormat(Fields):
    type: Literal["text", "json_object"]


class SchemaFormat(bodies.JsonSchema):
    type: Literal["json_schema"]


class TextOptions(Fields):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Fields):
    effort: bodies.Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto"] = "auto"
    mode: Literal["standard"] = "standard"


class Create(bodies.OneAnswer, bodies.Hints):
    input: str | Annotated[Listed[Item], Field(max_length=MAX_ITEMS)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Listed[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Allowed | Named = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    metadata: dict[str, str] = {}

    # These change nothing: thinking is given in the clear, and no tool is hosted.
    include: Listed[Literal["reasoning.encrypted_content"]] = []
    max_tool_calls: int | None = None
    client_metadata: Object = {}
    stream_options: bodies.StreamOptions = bodies.StreamOptions()
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
