"""Prompts and conversations as users give them, checked before they come near a batch."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from weight_mapping.errors import InputError

Prompt = str | Mapping[str, Any] | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]

_PROMPT_KEYS = {"prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "add_special_tokens"}
_MEDIA_PARTS = ("image_url", "image", "image_pil", "video_url", "video")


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
    text = prompt.get("prompt")
    tokens = prompt.get("prompt_token_ids")
    known = set(prompt) <= _PROMPT_KEYS
    if not known or not (isinstance(text, str) or (text is None and tokens is not None)):
        raise InputError(
            f"A prompt's dict needs a string `prompt` or `prompt_token_ids`; it has {list(prompt)}."
        )
    return text, tokens


def checked_tokens(tokens: Any, vocab_size: int, max_tokens: int, *, cut_to: int | None = None) -> list[int]:
    try:
        ids = np.asarray(tokens)
    except ValueError:
        ids = np.asarray(None)
    if ids.ndim == 1 and not ids.size:
        raise InputError("The prompt is empty.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise InputError(f"A prompt is a string or a flat list of integer token ids, not {tokens!r:.80}.")
    ids = ids[:cut_to]
    if len(ids) > max_tokens:
        raise InputError(
            f"The prompt is too long: it has {len(ids)} tokens, and `max_model_len` "
            f"leaves room for {max_tokens}."
        )
    if (wrong := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise InputError(f"Token id {wrong[0]} is outside the vocabulary, 0 to {vocab_size - 1}.")
    return ids.tolist()


def checked_conversation(
    messages: Any, *, join: bool = True
) -> tuple[list[dict[str, Any]], dict[str, list[Any]]]:
    """The messages as templates take them, and the `multi_modal_data` of their parts, not yet read.

    With `join`, a content that is all text becomes one string, which is what text models' templates expect.
    """
    if not is_conversation(messages):
        raise InputError("A conversation is a list of messages, such as [{'role': 'user', 'content': 'Hi'}].")
    media: dict[str, list[Any]] = {}
    return [_checked_message(message, media, join) for message in messages], media


def text_of(content: Any) -> str:
    """Of a checked message."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _checked_message(message: Any, media: dict[str, list[Any]], join: bool) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"A message needs a `role`: {message!r:.80}.")
    content = message.get("content")
    if content is None and (message.get("tool_calls") or message.get("reasoning_content")):
        content = ""
    if isinstance(content, list | tuple):
        content = [_checked_part(part, media) for part in content]
        if (join or message["role"] == "tool") and all(part["type"] == "text" for part in content):
            content = "\n".join(part["text"] for part in content)
    elif not isinstance(content, str):
        raise InputError(f"A message's `content` is a string or a list of parts: {message!r:.80}.")
    return {**message, "content": content}


def _checked_part(part: Any, media: dict[str, list[Any]]) -> dict[str, Any]:
    """OpenAI's, vLLM's and transformers' spellings of an image or a video all become `{"type": kind}`."""
    name = part.get("type") if isinstance(part, Mapping) else None
    if name == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if name not in _MEDIA_PARTS:
        raise InputError(
            f"A part has the type `text` and a string, or one of {', '.join(_MEDIA_PARTS)}: {part!r:.80}."
        )
    source = next((part[key] for key in (name, "url", "path") if part.get(key) is not None), None)
    source = source.get("url") if isinstance(source, Mapping) else source
    if source is None:
        raise InputError(f"A part of type `{name}` needs its data under `{name}`: {part!r:.80}.")
    kind = name.partition("_")[0]
    if kind == "video" and isinstance(source, list):  # Its frames, even if they are paths.
        source = (source, {"fps": part.get("fps")})
    media.setdefault(kind, []).append(source)
    return {"type": kind}
