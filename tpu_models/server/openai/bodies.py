"""The bodies of OpenAI's routes. A `Literal` holds a field to what is supported."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tpu_models.server.parsing import MAX_ITEMS, Body, Fields, History, Listed, Object, Several

MAX_N = 128
MAX_SEQUENCES = 1024
MAX_LOGPROBS = 20
MAX_PROMPT_TOKENS = 2**21
MAX_REPLY_ENTRIES = 2**23
"""Tokens and log-probabilities. Scoring 256 prompts of 8,192 tokens with `logprobs: 1` fits."""

Count = Annotated[int, Field(ge=0)]
Top = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(max_length=256)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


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
