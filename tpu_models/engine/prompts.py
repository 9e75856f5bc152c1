"""Prompts and conversations as users give them, checked before they come near a batch."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from weight_mapping.errors import InputError

Prompt = str | Mapping[str, Any] | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]


def as_prompts(prompts: Any) -> list[Any]:
    """One prompt, or several, as a list."""
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__"):
        return [prompts]
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(prompts[0], Integral) else prompts


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def split_prompt(prompt: Any) -> tuple[str | None, Any]:
    """Its text and its token ids. One of them may be None."""
    if isinstance(prompt, str):
        return prompt, None
    if not isinstance(prompt, Mapping):
        return None, prompt
    if prompt.get("multi_modal_data"):
        raise InputError("This model takes text only, and the prompt has `multi_modal_data`.")
    text, tokens = prompt.get("prompt"), prompt.get("prompt_token_ids")
    known = set(prompt) <= {"prompt", "prompt_token_ids", "multi_modal_data"}
    if not known or not (isinstance(text, str) or (text is None and tokens is not None)):
        raise InputError(
            f"A prompt's dict needs a string `prompt` or `prompt_token_ids`; it has {list(prompt)}."
        )
    return text, tokens


def checked_tokens(tokens: Any, vocab_size: int, most: int) -> list[int]:
    try:
        ids = np.asarray(tokens)
    except ValueError:
        ids = np.asarray(None)
    if ids.ndim == 1 and not ids.size:
        raise InputError("The prompt is empty.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise InputError(f"A prompt is a string or a flat list of integer token ids, not {tokens!r:.80}.")
    if len(ids) > most:
        raise InputError(
            f"The prompt is too long: it has {len(ids)} tokens, and `max_model_len` leaves room for {most}."
        )
    if (wrong := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise InputError(f"Token id {wrong[0]} is outside the vocabulary, 0 to {vocab_size - 1}.")
    return ids.tolist()


def checked_conversation(messages: Any) -> list[dict[str, Any]]:
    """With each content as one string, which is what text models' templates expect."""
    if not is_conversation(messages):
        raise InputError("A conversation is a list of messages, such as [{'role': 'user', 'content': 'Hi'}].")
    return [_checked_message(message) for message in messages]


def _checked_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"A message needs a `role`: {message!r:.80}.")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list | tuple):
        for part in content:
            if not (
                isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
            ):
                raise InputError(f"This model takes only parts of type `text`, not {part!r:.80}.")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"A message's `content` is a string or a list of parts: {message!r:.80}.")
    return {**message, "content": content}
