"""From a request for a message to the chat that it stands for."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from tpu_models.engine.frontend.frontend import Frontend
from tpu_models.server.anthropic import bodies
from tpu_models.server.encoding import to_json
from tpu_models.server.errors import ApiError
from tpu_models.server.openai import prompts
from tpu_models.server.openai.bodies import Chat, Text
from tpu_models.server.parsing import Object

_BLOCKS = {
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "system": ("text",),
}


def as_chat(body: bodies.Count, frontend: Frontend) -> Chat:
    """It has no `max_tokens`, since this API lets that be more than the context holds."""
    system = body.system if isinstance(body.system, str) else "\n\n".join(x.text for x in body.system)
    messages = [{"role": "system", "content": system}] if system else []
    messages += _messages(body.messages)
    choice = body.tool_choice
    named = {"type": "function", "function": {"name": choice.name}}
    form = body.output_config.format or body.output_format
    return body.as_chat(
        messages=messages,
        continue_final_message=messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
        stop=body.stop_sequences or body.stop,
        tools=[{"function": _function(tool)} for tool in body.tools],
        tool_choice={"any": "required", "tool": named}.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        response_format=form and {"type": "json_schema", "json_schema": {"schema": form.json_schema}},
        chat_template_kwargs=prompts.nearest_effort(frontend, _effort(body)) | body.chat_template_kwargs,
    )


def _effort(body: bodies.Count) -> str:
    if body.thinking.type == "disabled":
        return "none"
    if body.output_config.effort or (budget := body.thinking.budget_tokens) is None:
        return body.output_config.effort or "medium"
    return "low" if budget < 4096 else "medium" if budget < 16384 else "high"


def _function(tool: bodies.Tool) -> Object:
    examples = [f"An example of its arguments: {to_json(each)}" for each in tool.input_examples]
    function = {"name": tool.name, "description": "\n".join([tool.description, *examples])}
    return {**function, "parameters": tool.input_schema, **({"strict": True} if tool.strict else {})}


def _messages(given: Sequence[bodies.Message]) -> Iterator[Object]:
    """Consecutive messages of one role are one turn."""
    calls: set[str] = set()
    for role, turn in groupby(given, lambda message: message.role):
        blocks: list[Any] = []
        for message in turn:
            content = message.content
            blocks += [Text(type="text", text=content)] if isinstance(content, str) else content
        if wrong := [block.type for block in blocks if block.type not in _BLOCKS[role]]:
            raise ApiError(f"A message of the {role} cannot have a block of the type `{wrong[0]}`.")
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            if result.tool_use_id not in calls:
                raise ApiError(f"No earlier `tool_use` block has the id {result.tool_use_id!r:.80}.")
            yield _result(result)
        shown = [block for block in blocks if block.type in ("text", "image")]
        if results and not shown:
            continue
        plain: Object = {"role": role, "content": _content(shown)}
        if thinking := "\n\n".join(block.thinking for block in blocks if block.type == "thinking"):
            plain["reasoning_content"] = thinking
        if uses := [block for block in blocks if block.type == "tool_use"]:
            calls.update(use.id for use in uses)
            plain["tool_calls"] = [
                {"id": x.id, "function": {"name": x.name, "arguments": x.input}} for x in uses
            ]
        yield plain


def _result(result: bodies.ToolResult) -> Object:
    """No template has a place for `is_error`, so it is said in words."""
    given = result.content
    blocks: list[Any] = [Text(type="text", text=given)] if isinstance(given, str) else given
    error = [Text(type="text", text="The tool failed.")] if result.is_error else []
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": _content([*error, *blocks])}


def _content(blocks: Sequence[Any]) -> list[Object] | str:
    return list(map(_part, blocks)) or ""


def _part(block: Text | bodies.Image) -> Object:
    if isinstance(block, Text):
        return {"type": "text", "text": block.text}
    source = block.source
    url = source.url if isinstance(source, bodies.Url) else f"data:{source.media_type};base64,{source.data}"
    return {"type": "image_url", "image_url": url}
