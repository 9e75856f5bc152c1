"""A checkpoint's tokenizer and chat template."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tpu_models.checkpoints.tokenizer import has_tokenizer, tokenizer_in
from tpu_models.engine.frontend.detokenizer import Pieces
from tpu_models.engine.frontend.spelling import Spellings
from weight_mapping.errors import InputError
from weight_mapping.files import read_json

_SLICE = 2**16
"""Characters. Tokenizing takes about 170 bytes of memory for each, so longer texts are handled with care."""
_TOKENS_PER_CUT = 16
"""More than cutting a text in two can add."""
_PROBE = "Is this shown?"


class Tokenizer:
    """Loads on another thread, beside the weights: importing transformers takes a second or two."""

    def __init__(self, folder: Path | None) -> None:
        self.exists = folder is not None and has_tokenizer(folder)
        self.decoder = functools.cache(self._decoder)
        self._long_text = threading.Lock()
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
        self.require()
        return self._loading.result()

    @functools.cached_property
    def spellings(self) -> Spellings:
        return Spellings(self.loaded if self.exists else None)

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        """The text of the tokens that `skip_special_tokens` leaves out."""
        decode = self.decoder(True)
        return {
            token: added.content
            for token, added in self.loaded.added_tokens_decoder.items()
            if not decode([token]) and added.special
        }

    def spell(self, token: int) -> str | None:
        return self.spellings[token].text if self.exists else None

    def context(self, prompt: Sequence[int]) -> list[int]:
        """What to decode before a completion in place of its prompt, which may end inside a character."""
        return [] if all(token in self.special_tokens for token in reversed(prompt)) else self._word

    def require(self) -> None:
        if not self.exists:
            raise InputError(
                "This model has no tokenizer (tokenizer.json), so it cannot take or match text. "
                "Give prompts as {'prompt_token_ids': [...]}, or pass `tokenizer=`."
            )

    def encode(self, text: str, max_tokens: int, *, special: bool = True, cut: bool = False) -> list[int]:
        """With `cut`, a longer text loses its end but keeps the special tokens that close it."""
        max_characters = min(128 * max_tokens, max(16 * max_tokens, 2**20))
        text = text[:max_characters] if cut else text
        if not text:
            raise InputError("The prompt is empty.")
        if len(text) > max_characters:
            raise InputError(
                f"The prompt is too long: {len(text)} characters, "
                f"where `max_model_len` allows {max_tokens} tokens."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The prompt is not valid Unicode at character {error.start}.") from None
        with self._long_text if len(text) > _SLICE else contextlib.nullcontext():
            if len(text) > max(_SLICE, max_tokens) and not cut:
                self._check_length(text, max_tokens)
            tokens = self.loaded.encode(text, add_special_tokens=special, verbose=False)
        if cut and len(tokens) > max_tokens:
            plain = self.loaded.encode("a", add_special_tokens=False)
            wrapped = self.loaded.encode("a", add_special_tokens=special)
            closing = wrapped[len(wrapped) - wrapped[::-1].index(plain[-1]) :]
            tokens = [*tokens[: max(0, max_tokens - len(closing))], *closing]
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
    def _word(self) -> list[int]:
        return self.loaded.encode("a", add_special_tokens=False)

    def _check_length(self, text: str, max_tokens: int) -> None:
        """Count in slices, so that refusing a text costs no more than taking the longest that fits."""
        count = 0
        for start in range(0, len(text), _SLICE):
            part = text[start : start + _SLICE]
            count += len(self.loaded.encode(part, add_special_tokens=False, verbose=False)) - _TOKENS_PER_CUT
            if count > max_tokens:
                raise InputError(
                    f"The prompt is too long: it has more tokens than the {max_tokens} of `max_model_len`."
                )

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
