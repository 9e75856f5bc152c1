"""From a conversation to its prompt, and to the kind of reply that the prompt calls for."""

import functools
from collections.abc import Mapping
from typing import Any

from tpu_models.engine.frontend.multimodal import Attacher
from tpu_models.engine.frontend.prompts import checked_conversation, text_of
from tpu_models.engine.frontend.replies import history
from tpu_models.engine.frontend.replies.formats import Format, Message, Opening
from tpu_models.engine.frontend.replies.registry import FORMATS, format_of
from tpu_models.engine.frontend.replies.reply import Reply
from tpu_models.engine.frontend.replies.tools import Tools
from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.kernels.base import notice
from weight_mapping.errors import InputError

# What `apply_chat_template` takes for itself, where a user means a variable of the template.
_OPTIONS = ("tools", "chat_template", "add_generation_prompt", "continue_final_message")
_RESERVED = {"self", "conversation", "conversations", "messages", "tokenize", *_OPTIONS}
_PROBE = "is_this_shown"


class Chat:
    def __init__(self, tokenizer: Tokenizer, attacher: Attacher, max_length: int, reply_format: str) -> None:
        self._tokenizer = tokenizer
        self._attacher = attacher
        self._max_length = max_length
        self._format_name = None if reply_format == "auto" else reply_format
        self._shows = functools.lru_cache(16)(self._probe)
        self._turn_ends = functools.lru_cache(16)(self._find_turn_end)

    def open(
        self,
        conversation: Any,
        *,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> tuple[dict[str, Any], Reply]:
        variables = _checked_variables({} if chat_template_kwargs is None else chat_template_kwargs)
        offered = Tools.of(tools, tool_choice, parallel_tool_calls)
        messages, media = self._checked(conversation)
        template = self._tokenizer.template(chat_template, offered.shown)
        name = self._format_name or format_of(template)
        if name is None and offered.shown and self._shows(template, FORMATS["qwen"])[0]:
            notice("This chat template's format for tool calls is unknown. Calls are read as Qwen's tags.")
        name = name or "qwen"
        markup = FORMATS[name]
        messages, shown = self._adapted(history.normalized(messages), offered.shown, template, markup)
        prompt = self._prompt(
            messages,
            media,
            tools=shown or None,
            chat_template=template,
            add_generation_prompt=add_generation_prompt and not continue_final_message,
            continue_final_message=continue_final_message,
            **variables,
        )
        begun = text_of(messages[-1]["content"]) if continue_final_message else None
        opening = self._opening(markup, template, prompt["prompt"], begun)
        call_ends = map(self._tokenizer.special_id, markup.ends if offered.functions else ())
        ends = (*self._turn_ends(template, markup), *(token for token in call_ends if token is not None))
        return prompt, Reply(name, opening, offered, continue_final_message, ends)

    def verbatim(self, conversation: Any, **options: Any) -> dict[str, Any]:
        """The prompt of a conversation whose messages reach the template as they are."""
        return self._prompt(*self._checked(conversation), **options)

    def _checked(self, conversation: Any) -> tuple[list[Message], dict[str, list[Any]]]:
        messages, media = checked_conversation(conversation, join=not self._attacher.processor)
        self._attacher.sources(media)  # A text model's template would fail on an image less clearly.
        return messages, media

    def _prompt(self, messages: list[Message], media: Any, /, **options: Any) -> dict[str, Any]:
        text = self._tokenizer.render(messages, **options)
        tokens = self._tokenizer.encode(text, self._max_length, special=False)
        return {"multi_modal_data": media, "prompt": text, "prompt_token_ids": tokens}

    def _adapted(
        self, messages: list[Message], tools: list[Any], template: str, markup: Format
    ) -> tuple[list[Message], list[Any]]:
        """What the template would drop in silence becomes text that it shows."""
        if "developer" not in template:
            messages = [
                each | {"role": "system"} if each["role"] == "developer" else each for each in messages
            ]
        if any("tool_calls" in message for message in messages):
            if not self._shows(template, markup)[1]:
                messages = list(history.folded(messages, markup))
            elif markup.serial_history:
                messages = list(history.serial(messages))
        if tools and not self._shows(template, markup)[0]:
            messages = history.taught(messages, tools, markup)
            tools = []
        return markup.adapt(messages, tools)

    def _probe(self, template: str, markup: Format) -> tuple[bool, bool]:
        """Whether the template shows the tools, and whether it shows earlier calls."""

        def render(messages: list[Message], tools: list[Any]) -> str:
            messages, tools = markup.adapt(history.normalized(messages), tools)
            try:
                return self._tokenizer.render(messages, tools=tools or None, chat_template=template)
            except InputError:
                return ""

        user = {"role": "user", "content": "Hi"}
        call = {"role": "assistant", "content": "", "tool_calls": [{"id": "a" * 9, "name": _PROBE}]}
        tool = {"type": "function", "function": {"name": _PROBE, "description": "", "parameters": {}}}
        return render([user], [tool]) != render([user], []), _PROBE in render([user, call], [])

    def _find_turn_end(self, template: str, markup: Format) -> tuple[int, ...]:
        """The special token that the template writes after an answer, which the configs may not name."""
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _PROBE}]
        try:
            after = self._tokenizer.render(messages, chat_template=template).partition(_PROBE)[2].lstrip()
        except InputError:
            return ()
        special = self._tokenizer.special_tokens.items()
        return tuple(
            token for token, text in special if after.startswith(text) and text not in markup.markers
        )

    def _opening(self, markup: Format, template: str, prompt: str, begun: str | None) -> Opening:
        begin, end, _ = markup.thinking
        if begun is not None:
            return "thinking" if begun.lstrip().startswith(begin) and end not in begun else "answer"
        if prompt.rstrip().endswith(begin.rstrip()):
            return "thinking"
        thinks = self._format_name or end in template or self._tokenizer.special_id(end) is not None
        return "free" if markup.answer or (thinks and not prompt.rstrip().endswith(end)) else "answer"


def with_variables(options: dict[str, Any], variables: Any) -> dict[str, Any]:
    """For `LLM.chat`, whose `chat_template_kwargs` may also set its options. A server's client cannot."""
    if isinstance(variables, Mapping):
        options = options | {name: variables[name] for name in _OPTIONS if name in variables}
        variables = {name: value for name, value in variables.items() if name not in _OPTIONS}
    return options | {"chat_template_kwargs": variables}


def _checked_variables(variables: Any) -> Mapping[str, Any]:
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise InputError(
            f"`chat_template_kwargs` is a dict of the template's variables, not {variables!r:.80}."
        )
    if reserved := sorted(_RESERVED & variables.keys()):
        raise InputError(
            f"`{reserved[0]}` is not a template's variable: `chat_template_kwargs` cannot set it."
        )
    return variables
