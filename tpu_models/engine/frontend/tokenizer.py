"""A checkpoint's tokenizer and chat template."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tpu_models.checkpoints.tokenizer import has_tokenizer, tokenizer_in
from tpu_models.engine.frontend.detokenizer import Pieces
from weight_mapping.errors import InputError
from weight_mapping.files import read_json

_CHARACTERS_PER_TOKEN = 128
"""A text with more than this for each token of the context is refused without being tokenized."""
_PROBE = "Is this shown?"


class Tokenizer:
    """Loads on another thread, beside the weights: importing transformers takes a second or two."""

    def __init__(self, folder: Path | None) -> None:
        self.exists = folder is not None and has_tokenizer(folder)
        self.spell, self.decoder = functools.cache(self._spell), functools.cache(self._decoder)
        self._wants_parts = functools.lru_cache(16)(self._probe)
        if folder and self.exists:
            pool = ThreadPoolExecutor(1)
            self._loading = pool.submit(_load, folder)
            pool.shutdown(wait=False)

    def wait(self) -> None:
        """Until the thread is done. Importing transformers fails while another thread is importing it."""
        if self.exists:
            self._loading.exception()

    @functools.cached_property
    def loaded(self) -> Any:
        """The tokenizer of transformers."""
        if not self.exists:
            raise InputError(
                "This model has no tokenizer (tokenizer.json), so it cannot take or match text. "
                "Give prompts as {'prompt_token_ids': [...]}, or pass `tokenizer=`."
            )
        return self._loading.result()

    def encode(self, text: str, most: int, *, special: bool = True) -> list[int]:
        if not text:
            raise InputError("The prompt is empty.")
        if len(text) > _CHARACTERS_PER_TOKEN * most:
            raise InputError(
                f"The prompt is too long: {len(text)} characters, where `max_model_len` allows {most} tokens."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The prompt is not valid Unicode at character {error.start}.") from None
        tokens = self.loaded.encode(text, add_special_tokens=special, verbose=False)
        # Text that a template has written may begin with BOS already.
        return tokens[1:] if special and tokens[:2] == [self.loaded.bos_token_id] * 2 else tokens

    def template(self, given: str | None, tools: list[Any] | None = None) -> str:
        """The text of the given template, or of the model's own. Some have another for tools."""
        if not (given or self.loaded.chat_template):
            raise InputError(
                "This model has no chat template. Use `generate` (--raw), or pass `chat_template=`."
            )
        if not isinstance(given, str | None):
            raise InputError(f"`chat_template` is a string, not {given!r:.80}.")
        try:
            return self.loaded.get_chat_template(given or None, tools or None)
        except ValueError as error:
            raise InputError(str(error)) from None

    def render(
        self, messages: list[dict[str, Any]], /, chat_template: str | None = None, **options: Any
    ) -> str:
        import jinja2

        template = self.template(chat_template)
        try:
            if self._wants_parts(template):
                messages = [{**message, "content": _as_parts(message["content"])} for message in messages]
            return self.loaded.apply_chat_template(
                messages, chat_template=template, tokenize=False, **options
            )
        except (jinja2.TemplateError, TypeError, ValueError, RecursionError) as error:
            raise InputError(f"The chat template refused the conversation: {error}") from None

    def special_id(self, token: str) -> int | None:
        return self._added.get(token) if self.exists else None

    def defuse(self, text: str) -> str:
        """The text with a space inside each special token, which then is plain text too."""
        for token in self.loaded.added_tokens_decoder.values():
            if token.special and token.content[1:]:
                text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}")
        return text

    @functools.cached_property
    def _added(self) -> dict[str, int]:
        return self.loaded.get_added_vocab()

    def _probe(self, template: str) -> bool:
        """Whether the template reads only lists of parts. Such a one drops a string in silence."""
        import jinja2

        def shows(content: Any) -> bool:
            with contextlib.suppress(jinja2.TemplateError, TypeError, ValueError):
                messages = [{"role": "user", "content": content}]
                return _PROBE in self.loaded.apply_chat_template(
                    messages, chat_template=template, tokenize=False
                )
            return False

        return not shows(_PROBE) and shows(_as_parts(_PROBE))

    def _decoder(self, skip_special_tokens: bool) -> Callable[[list[int]], str]:
        fast = getattr(self.loaded, "backend_tokenizer", self.loaded)
        decode = functools.partial(fast.decode, skip_special_tokens=skip_special_tokens)
        return Pieces(decode) if type(getattr(fast, "decoder", None)).__name__ == "ByteLevel" else decode

    def _spell(self, token: int) -> str | None:
        return self.decoder(False)([token]) if self.exists else None


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _load(folder: Path) -> Any:
    tokenizer = tokenizer_in(folder)
    # A processor's template shows images, where the tokenizer's own may not.
    if (folder / "chat_template.json").is_file() and not (folder / "chat_template.jinja").is_file():
        tokenizer.chat_template = (
            read_json(folder / "chat_template.json").get("chat_template") or tokenizer.chat_template
        )
    return tokenizer
