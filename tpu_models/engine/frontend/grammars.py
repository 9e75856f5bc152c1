"""Structured output: what a request asks for becomes an llguidance grammar, and that masks each token."""

import copy
import functools
import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tpu_models.engine.frontend.schemas import (
    MAX_CHARACTERS,
    MAX_PATTERN,
    NO_FORCING,
    PARSER_LIMITS,
    checked_schema,
    enforceable,
    find_dead_end,
)
from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.engine.requests.params import StructuredOutputsParams
from weight_mapping.errors import ConfigError

MAX_CHOICES = 4096
MASK_SECONDS = 0.005
BURST_SECONDS = 1.0
"""The masks of a Lark grammar may take `MASK_SECONDS` of CPU time each, and this much more in a row."""

ANY_TEXT = r"/(?s:.*)/"

_END = "<|end of the grammar|>"
_OWN_GRAMMAR = '{"name": "own", '
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# The lexer never backs up, so a literal is cut where JSON that begins alike is cut.
_PIECES = re.compile(r'(<[^<>]+>|\[/?[A-Z_]+\]|"[^"]*"|[{:,]|</?\Z)')
_TOKEN_IN_TAG = re.compile(r"(\uff5c[A-Z]+\uff5c)")
# Room to indent, and none to pad for ever.
_JSON_STYLE = {"x-guidance": {"whitespace_pattern": r"\x20|\n[\x20\t]{0,40}"}}


class Grammar:
    """Writes one grammar. Each method returns a piece of Lark that may stand in a rule."""

    def __init__(self, special: Callable[[str], int | None]) -> None:
        self._special = special
        self._size = 0
        self._rules: list[str] = []
        self._nested: list[dict[str, str]] = []

    def source(self, start: str) -> str:
        lark = "\n".join([NO_FORCING, f"start: {start}", *self._rules])
        source = json.dumps({"grammars": [{"lark_grammar": lark}, *self._nested]}, ensure_ascii=False)
        if _SURROGATE.search(source):
            raise ConfigError("The structured output's text is not valid Unicode.")
        return source

    def rule(self, body: str, kind: str = "rule", options: str = "") -> str:
        self._rules.append(f"{(name := f'{kind}_{len(self._rules)}')}{options}: {body}")
        return name

    def literal(self, text: str) -> str:
        """Markup that has a special token of its own is written with it."""
        parts = (piece for part in self._cut(text) for piece in _PIECES.split(part))
        pieces = [(self._special(piece), piece) for piece in parts if piece]
        return " ".join(_quoted(piece) if token is None else f"<[{token}]>" for token, piece in pieces)

    def through(self, pattern: str, marker: str) -> str:
        """Text that matches `pattern`, up to and with the first `marker`."""
        head, *rest = self._cut(marker)
        if rest:  # The text would swallow a head that was no part of its own lexeme.
            return f"{self.rule(f'{pattern} {_quoted(head)}', 'TEXT')} {self.literal(''.join(rest))}"
        lazy = "[lazy]" * (self._special(marker) is None)
        return self.rule(f"{pattern} {self.literal(marker)}", options=lazy)

    def unconstrained(self, markers: Sequence[str], end: str) -> str:
        """Any text with any of these markers in it, up to and with `end`."""
        others = [self.literal(each) for each in markers if each != end and self._special(each) is not None]
        inner = f"({ANY_TEXT} ({' | '.join(others)}))*" if others and self._special(end) is not None else ""
        return f"{inner} {self.through(ANY_TEXT, end)}"

    def choice(self, choices: Any) -> str:
        listed = isinstance(choices, list | tuple) and 0 < len(choices) <= MAX_CHOICES
        if not listed or not all(isinstance(choice, str) and choice for choice in choices):
            raise ConfigError(f"`choice` takes a list of 1 to {MAX_CHOICES} strings, none of them empty.")
        return self.rule(" | ".join(map(self._counted, choices)), "CHOICE")

    def schema(self, schema: Any) -> str:
        schema = checked_schema(schema)
        self._counted(schema)
        source = _quoted(enforceable(schema) | _JSON_STYLE)
        if beginning := find_dead_end(source):
            raise ConfigError(
                f"This schema cannot be enforced: it allows {beginning[-80:]!r}, and nothing after that."
            )
        return self.rule(f"%json {source}")

    def form(self, form: StructuredOutputsParams) -> str:
        from llguidance import regex_to_lark

        if form.regex is not None:
            return self.rule(f"/{regex_to_lark(_checked_pattern('regex', form.regex))}/")
        if form.grammar is not None:
            self._nested.append({"name": "own", "lark_grammar": _checked_pattern("grammar", form.grammar)})
            return "@own"
        if form.choice is not None:
            return self.choice(form.choice)
        return self.schema({"type": "object"} if form.json_object else form.json)

    def _cut(self, text: str) -> list[str]:
        """Around each special token that is only a part of a tag, as in DSML."""
        parts = _TOKEN_IN_TAG.split(text)
        return parts if parts[1:] and self._special(parts[1]) is not None else [text]

    def _counted(self, value: Any) -> str:
        try:
            text = _quoted(value)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"The schema is not JSON: {error}") from None
        self._size += len(text)
        if self._size > MAX_CHARACTERS:
            raise ConfigError(f"A request's schemas and choices may have {MAX_CHARACTERS} characters in all.")
        return text


class Compiler:
    """Compiles grammars for one model's vocabulary, and keeps the latest. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, *, timed: bool) -> None:
        self._timed = timed
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(64)(self._compile)

    def grammar(self) -> Grammar:
        return Grammar(self._special)

    def check(self, source: str) -> None:
        self._compiled(source)

    def constraints(self, source: str | None, ends: Iterable[int]) -> Callable[[], "Matcher | None"]:
        """Makes the constraint of each of a submission's completions."""
        if source is None:
            return lambda: None
        # The limits on a schema bound the time of its masks. A Lark grammar can be ambiguous without bound.
        mask = _Meter(self._mask) if self._timed and _OWN_GRAMMAR in source else self._mask
        return functools.partial(Matcher, self._compiled(source), mask, self._bits(ends))

    def _special(self, text: str) -> int | None:
        token = self._tokenizer.special_id(text)
        return token if token is not None and self._vocabulary.is_special_token(token) else None

    @property
    def _vocabulary(self) -> Any:
        with self._lock:
            return self._built

    @functools.cached_property
    def _built(self) -> Any:
        from llguidance import LLTokenizer

        loaded = self._tokenizer.loaded
        try:
            # Requests differ in their end tokens, so llguidance gets one that the model never says.
            core = copy.copy(loaded.backend_tokenizer)
            core.no_padding()
            core.no_truncation()
            core.add_special_tokens([_END])
            size = max(self._vocab_size, core.token_to_id(_END) + 1)
            return LLTokenizer(core.to_str(), n_vocab=size, eos_token=core.token_to_id(_END))
        except (AttributeError, ValueError) as error:
            raise ConfigError(f"Structured output cannot use this model's tokenizer: {error}") from None

    @functools.cached_property
    def _known(self) -> np.ndarray:
        """The tokens that both the model and its tokenizer have."""
        return self._bits(range(self._vocabulary.eos_token))

    def _bits(self, tokens: Iterable[int]) -> np.ndarray:
        flags = np.zeros(-(-self._vocab_size // 32) * 32, bool)
        flags[[token for token in tokens if token < self._vocab_size]] = True
        return np.packbits(flags, bitorder="little").view(np.uint32)

    def _mask(self, matcher: Any) -> np.ndarray:
        """The tokens that carry the text on."""
        known = self._known
        return np.frombuffer(matcher.compute_bitmask(), np.uint32)[: len(known)] & known

    def _compile(self, source: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(self._vocabulary, source, log_level=0, limits=LLParserLimits(**PARSER_LIMITS))
        first = self._mask(matcher)
        problem = matcher.get_error() or "; ".join(matcher.get_grammar_warnings())
        if problem and not problem.startswith("NoExtension"):
            raise ConfigError(f"This structured output cannot be enforced: {_cause(problem)}")
        if not first.any():
            raise ConfigError("This structured output allows no text at all.")
        return matcher


class _Meter:
    """Computes masks until they have taken more time than other requests should wait for."""

    def __init__(self, mask: Callable[[Any], np.ndarray]) -> None:
        self._mask = mask
        self._seconds_left = BURST_SECONDS

    def __call__(self, matcher: Any) -> np.ndarray:
        if self._seconds_left < 0:
            raise ConfigError(
                f"This grammar takes more than {MASK_SECONDS * 1000:g} ms a token. Make it less ambiguous."
            )
        start = time.thread_time()
        mask = self._mask(matcher)
        self._seconds_left = (
            min(BURST_SECONDS, self._seconds_left + MASK_SECONDS) - time.thread_time() + start
        )
        return mask


class Matcher:
    """One completion's place in a grammar: the `Constraint` of a request."""

    def __init__(self, compiled: Any, mask: Callable[[Any], np.ndarray], ends: np.ndarray) -> None:
        self._compiled = compiled
        self._mask = mask
        self._ends = ends

    def allowed(self, drafts: Sequence[int]) -> np.ndarray:
        # A draft may lead to a dead end, from which a matcher does not come back.
        matcher = self._matcher.deep_copy() if drafts else self._matcher
        taken = matcher.try_consume_tokens(list(drafts))
        mask = self._mask(matcher)
        mask = mask | self._ends if matcher.is_accepting() else mask
        self._check()
        if drafts and (taken < len(drafts) or matcher.is_error() or not mask.any()):
            return np.full_like(mask, 2**32 - 1)  # The draft is refused, or `take` ends or fails the request.
        return mask

    def take(self, token: int) -> bool:
        if self._ends[token // 32] >> token % 32 & 1:
            return True
        self._matcher.consume_token(token)
        # Ending here spares a step, and leaves `min_tokens` and `ignore_eos` no way to forbid every token.
        complete = self._matcher.is_accepting() and not self._mask(self._matcher).any()
        self._check()
        return complete

    @functools.cached_property
    def _matcher(self) -> Any:
        """Copied late, so that requests in the queue hold nothing."""
        return self._compiled.deep_copy()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ConfigError(f"The structured output could not go on: {_cause(self._matcher.get_error())}")


def _checked_pattern(name: str, pattern: Any) -> str:
    if not isinstance(pattern, str) or not 0 < len(pattern) <= MAX_PATTERN or _SURROGATE.search(pattern):
        raise ConfigError(f"`{name}` takes a string of 1 to {MAX_PATTERN} Unicode characters.")
    return pattern


def _quoted(value: Any) -> str:
    return json.dumps(value, allow_nan=False, ensure_ascii=False).replace("\x7f", r"\u007f")


def _cause(error: str) -> str:
    """In one line, without the listing of a grammar that the user did not write."""
    lines = [line.strip(" ^") for line in error.partition("<backtrace>")[0].splitlines()]
    cause = " ".join(line for line in lines if line and not re.match(r"\d* ?\||<non-verbose", line))
    cause = re.sub(r"^at \d+\(\d+\): ", "", cause).replace(
        "Enable 'coerce_one_of' option to approximate", "Replace"
    )
    return cause if len(cause) <= 400 else f"{cause[:200]} ... {cause[-200:]}"
