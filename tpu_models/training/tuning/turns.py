"""Finding the assistant's turns in a rendered conversation, with no help from marks in the template."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tpu_models.engine.frontend.prompts import checked_conversation, text_of
from tpu_models.engine.frontend.replies.history import normalized
from tpu_models.engine.frontend.tokenizer import Tokenizer
from weight_mapping.errors import InputError

_PROBE = "is_this_the_answer"
_USER = {"role": "user", "content": "Hi"}

Span = tuple[int, int]
Messages = list[dict[str, Any]]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of the beginning that both have."""
    size = min(len(first), len(second))
    if first[:size] == second[:size]:
        return size
    return next(place for place in range(size) if first[place] != second[place])


class Turns:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def prompt(self, conversation: Any, row: Mapping[str, Any]) -> str:
        messages = _checked(conversation)
        ending = "continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt"
        options = _options(row)
        options[ending] = True
        return self._tokenizer.render(messages, **options)

    def spans(self, conversation: Any, first: int, row: Mapping[str, Any]) -> dict[str, list[Span]]:
        """Texts, with the characters that the assistant wrote from message `first` on.

        There is one text, unless the template rewrites the history so that a turn cannot be found in the
        whole. Such a turn gets the text that ends with it.
        """
        messages = _checked(conversation)
        render = functools.partial(self._tokenizer.render, **_options(row))
        whole = render(messages)
        if any("tool_calls" in message for message in messages):
            _require_calls(messages, whole)
        found: dict[str, list[Span]] = {}
        for index, message in enumerate(messages):
            if index < first or message["role"] != "assistant":
                continue
            own = render(messages[: index + 1])
            if index:
                prompt = render(messages[:index], add_generation_prompt=True)
                history = shared_length(prompt, render(messages[:index]))
            else:
                prompt = own[: max(own.rfind(text_of(message["content"]).strip()), 0)]
                history = len(prompt)
            start = shared_length(prompt, whole)
            end = self._end(own) if whole.startswith(own) else None
            if end is None and start >= history:
                end = self._end_in_history(whole, start, own, message)
            if end is None:
                found.setdefault(own, []).append((shared_length(prompt, own), self._end(own)))
            else:
                found.setdefault(whole, []).append((start, end))
        if not found:
            raise InputError("It has no message with the role `assistant`, so there is nothing to learn.")
        return found if self._tails[0].strip() else dict(map(self._with_next_role, found.items()))

    @functools.cached_property
    def end_tokens(self) -> list[int]:
        """What the template writes after an answer, which the configs may not name."""
        found = self._special.match(self._tails[0].lstrip() or self._tails[1].lstrip())
        return [self._tokenizer.loaded.convert_tokens_to_ids(found[0])] if found else []

    def _with_next_role(self, found: tuple[str, list[Span]]) -> tuple[str, list[Span]]:
        """Some templates close no turn: the model ends one by writing the token that opens the next."""
        text, spans = found
        opening = self._special.match(self._tails[1])
        if opening is None or opening[0] == self._tokenizer.loaded.bos_token:
            return found
        text += opening[0] if spans[-1][1] == len(text) else ""
        following = [self._special.match(text, end) for _, end in spans]
        return text, [
            (start, x.end() if x else end) for (start, end), x in zip(spans, following, strict=True)
        ]

    def _end(self, text: str) -> int:
        """Of the last turn. The model never writes what follows its end token, such as a newline."""
        tail = self._tails[0]
        if text.endswith(tail) and (found := self._special.search(tail)):
            return len(text) - len(tail) + found.end()
        return len(text.rstrip()) if self._last_special(text) else len(text)

    def _end_in_history(self, whole: str, start: int, own: str, message: Mapping[str, Any]) -> int | None:
        """Of a turn that reads differently once others follow it, as when its thinking is dropped."""
        last, earlier = self._tails
        found = self._special.match(earlier.lstrip())
        closing = found[0] if found else last[: shared_length(last, earlier)]
        if message.get("tool_calls"):
            closing = self._last_special(own[: self._end(own)])
        position = whole.find(closing, start) if closing.strip() else -1
        return None if position < 0 else position + len(closing)

    def _last_special(self, text: str) -> str:
        text = text.rstrip()
        return next((token for token in self._tokenizer.special_tokens.values() if text.endswith(token)), "")

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        tokens = sorted(self._tokenizer.special_tokens.values(), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @functools.cached_property
    def _tails(self) -> tuple[str, str]:
        """What follows an answer at the end of a conversation, and in the middle of one."""
        messages = [_USER, {"role": "assistant", "content": _PROBE}]
        last, earlier = (self._tokenizer.render(each) for each in (messages, [*messages, _USER]))
        return last.partition(_PROBE)[2], earlier.partition(_PROBE)[2]


def _checked(conversation: Any) -> Messages:
    messages, media = checked_conversation(conversation)
    if media:
        raise InputError("The trainers take text only, and a message holds an image or a video.")
    return normalized(messages)


def _require_calls(messages: Messages, text: str) -> None:
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        if (name := call["function"]["name"]) not in text:
            raise InputError(f"The chat template leaves out the call of `{name}`, so it cannot be learned.")


def _options(row: Mapping[str, Any]) -> dict[str, Any]:
    tools = row.get("tools")
    variables = row.get("chat_template_kwargs") or {}
    try:
        tools = json.loads(tools) if tools and isinstance(tools, str) else tools
    except ValueError as error:
        raise InputError(f"`tools` is not valid JSON: {error}.") from None
    if not isinstance(variables, Mapping):
        raise InputError(f"`chat_template_kwargs` must be a dict, not {variables!r:.80}.")
    return {"tools": tools or None} | {name: x for name, x in variables.items() if x is not None}
