"""From a response's request to the chat that it stands for."""

from typing import Any

from pydantic import TypeAdapter

from tpu_models.server.errors import ApiError
from tpu_models.server.openai import bodies as chat
from tpu_models.server.parsing import Object
from tpu_models.server.responses import bodies
from tpu_models.server.responses.store import Store

_ITEMS = TypeAdapter(list[bodies.Item])


def items_of(body: bodies.Create, store: Store) -> list[Any]:
    """The whole conversation but its instructions, with stored items in place of their ids."""
    given: Any = body.input
    if isinstance(given, str):
        given = [bodies.Message(type="message", role="user", content=given)]
    previous = body.previous_response_id
    earlier = [] if previous is None else _ITEMS.validate_python(store.conversation(previous))
    found = iter(_ITEMS.validate_python(store.items([x.id for x in given if x.type == "item_reference"])))
    items = [*earlier, *(next(found) if item.type == "item_reference" else item for item in given)]
    if not items and not body.instructions:
        raise ApiError("`input` is required.", param="input", code="missing_required_parameter")
    return items


def as_chat(body: bodies.Create, items: list[Any]) -> chat.Chat:
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    form = body.text.format.model_dump(by_alias=True)
    if (kind := form.pop("type")) == "json_schema":
        form = {"json_schema": form}
    tools = body.tools
    choice: Any = body.tool_choice
    if isinstance(choice, bodies.Allowed):
        names = {tool.name for tool in choice.tools}
        if unknown := names - {tool.name for tool in tools}:
            message = f"`tool_choice` names {min(unknown)!r:.80}, which is not among the `tools`."
            raise ApiError(message, param="tool_choice")
        tools = [tool for tool in tools if tool.name in names]
        choice = choice.mode
    elif isinstance(choice, bodies.Named):
        choice = {"type": "function", "function": {"name": choice.name}}
    return body.as_chat(
        messages=[*instructions, *_messages(items)],
        max_tokens=body.max_output_tokens,
        tools=[{"function": tool.model_dump(exclude_defaults=True, exclude={"type"})} for tool in tools],
        tool_choice=choice,
        parallel_tool_calls=body.parallel_tool_calls,
        response_format={"type": kind, **form},
        reasoning_effort=body.reasoning.effort,
    )


def _messages(items: list[Any]) -> list[Object]:
    """A turn's thinking, text and calls are items of their own, and one message of a chat."""
    messages: list[Object] = []
    calls = set()

    def turn(*lacking: str) -> Object:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & lacking:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        if isinstance(item, bodies.Reasoning):
            if thinking := "\n\n".join(part.text for part in item.content or item.summary):
                turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = thinking
        elif isinstance(item, bodies.Call):
            calls.add(item.call_id)
            function = {"name": item.name, "arguments": item.arguments}
            turn().setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
        elif isinstance(item, bodies.CallOutput):
            if item.call_id not in calls:
                raise ApiError(f"No earlier function call has the id {item.call_id!r:.80}.", param="input")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
        elif item.role == "assistant":
            turn("content")["content"] = _content(item.content)
        else:
            messages.append({"role": item.role, "content": _content(item.content)})
    return messages


def _content(content: Any) -> str | list[Object]:
    if isinstance(content, str):
        return content
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, bodies.Text)
        else {"type": "image_url", "image_url": part.image_url}
        for part in content
    ]
