"""Structured output: what a request asks for becomes an llguidance grammar, and that masks each token."""

import copy
import functools
import json
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.engine.requests.params import SamplingParams, StructuredOutputsParams
from weight_mapping.errors import ConfigError

MAX_CHARACTERS = 1 << 18
"""Of all the schemas and choices of one request."""
MAX_DEPTH, MAX_OBJECTS, MAX_KEYS = 64, 1000, 4000
"""Of one schema. llguidance recurses along `$ref`s, and a long chain of objects overflows the stack."""
MAX_PATTERN = 1 << 13
"""Characters of a regex or of a Lark grammar."""
MAX_CHOICES = 4096

_END = "<|end of the grammar|>"
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# The lexer never backs up, so a literal is cut where JSON that begins alike is cut.
_PIECES = re.compile(r'(<[^<>]+>|"[^"]*"|[{:,])')
# Room to indent, and none to pad for ever.
_JSON_STYLE = {"x-guidance": {"whitespace_pattern": r"\x20|\n[\x20\t]{0,40}"}}


class Written(StructuredOutputsParams):
    """A request's whole `grammar`, with its thinking and calls, as llguidance takes it."""


class Grammar:
    """Writes one grammar. Each method returns a piece of Lark that may stand in a rule."""

    def __init__(self, special: Callable[[str], int | None]) -> None:
        self._special, self._size = special, 0
        self._rules: list[str] = []
        self._nested: list[dict[str, str]] = []

    def written(self, start: str) -> Written:
        lark = "\n".join([f"start: {start}", *self._rules])
        source = json.dumps({"grammars": [{"lark_grammar": lark}, *self._nested]}, ensure_ascii=False)
        if _SURROGATE.search(source):
            raise ConfigError("The structured output's text is not valid Unicode.")
        return Written(grammar=source)

    def rule(self, body: str, kind: str = "rule", options: str = "") -> str:
        self._rules.append(f"{(name := f'{kind}_{len(self._rules)}')}{options}: {body}")
        return name

    def literal(self, text: str) -> str:
        """Markup that has a special token of its own is written with it."""
        pieces = [(self._special(piece), piece) for piece in _PIECES.split(text) if piece]
        return " ".join(_quoted(piece) if token is None else f"<[{token}]>" for token, piece in pieces)

    def through(self, pattern: str, marker: str) -> str:
        """Text that matches `pattern`, up to and with the first `marker`."""
        lazy = "[lazy]" * (self._special(marker) is None)
        return self.rule(f"{pattern} {self.literal(marker)}", options=lazy)

    def schema(self, schema: Any) -> str:
        return self.rule(f"%json {self._counted(checked_schema(schema) | _JSON_STYLE)}")

    def form(self, form: StructuredOutputsParams) -> str:
        from llguidance import regex_to_lark

        if form.regex is not None:
            return self.rule(f"/{regex_to_lark(_checked_pattern('regex', form.regex))}/")
        if form.grammar is not None:
            self._nested.append({"name": "own", "lark_grammar": _checked_pattern("grammar", form.grammar)})
            return "@own"
        if (choices := form.choice) is not None:
            listed = isinstance(choices, list | tuple) and 0 < len(choices) <= MAX_CHOICES
            if not listed or not all(isinstance(choice, str) and choice for choice in choices):
                raise ConfigError(f"`choice` takes a list of 1 to {MAX_CHOICES} strings, none of them empty.")
            return self.rule(" | ".join(map(self._counted, choices)), "CHOICE")
        return self.schema({"type": "object"} if form.json_object else form.json)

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

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(64)(self._compile)

    def grammar(self) -> Grammar:
        return Grammar(self._special)

    def constraints(self, params: SamplingParams, ends: Sequence[int]) -> Callable[[], "Matcher | None"]:
        """Makes the constraint of each completion, given the model's end tokens."""
        if not isinstance(written := params.structured_outputs, Written):
            return lambda: None
        compiled = self._compiled(written.grammar)
        ends = [*(params.stop_token_ids or ()), *(() if params.ignore_eos else ends)]
        return functools.partial(Matcher, compiled, self._mask, self._bits(ends))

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

    def _bits(self, tokens: Sequence[int]) -> np.ndarray:
        flags = np.zeros(-(-self._vocab_size // 32) * 32, bool)
        flags[[token for token in tokens if token < self._vocab_size]] = True
        return np.packbits(flags, bitorder="little").view(np.uint32)

    def _mask(self, matcher: Any) -> np.ndarray:
        """The tokens that carry the text on."""
        vocabulary, known = self._vocabulary, self._known
        if matcher.compute_ff_bytes()[:1] == b"<" and any(
            map(vocabulary.is_special_token, matcher.compute_ff_tokens()[:1])
        ):
            # Where fixed text spells a special token, llguidance forces that token and then refuses it.
            return self._bits(vocabulary.greedy_tokenize("<"))
        return np.frombuffer(matcher.compute_bitmask(), np.uint32)[: len(known)] & known

    def _compile(self, source: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(
            self._vocabulary, source, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        first = self._mask(matcher)
        problem = matcher.get_error() or "; ".join(matcher.get_grammar_warnings())
        if problem and not problem.startswith("NoExtension"):
            raise ConfigError(f"This structured output cannot be enforced: {_cause(problem)}")
        if not first.any():
            raise ConfigError("This structured output allows no text at all.")
        return matcher


class Matcher:
    """One completion's place in a grammar: the `Constraint` of a request."""

    def __init__(self, compiled: Any, mask: Callable[[Any], np.ndarray], ends: np.ndarray) -> None:
        self._compiled, self._mask, self._ends = compiled, mask, ends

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


def checked_schema(schema: Any) -> dict[str, Any]:
    if isinstance(schema, str):
        try:
            schema = json.loads(schema.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"The schema is not JSON: {error}") from None
    if not isinstance(schema, Mapping):
        raise ConfigError(f"A schema is a dict, JSON text or a Pydantic class, not {type(schema).__name__}.")
    if "x-guidance" in schema:
        raise ConfigError("A schema cannot set `x-guidance`.")
    level: list[Any] = [schema]
    objects = keys = values = 0
    for _ in range(MAX_DEPTH):
        sizes = [_keys(node) for node in level if isinstance(node, Mapping)]
        objects, keys, values = objects + len(sizes), keys + sum(sizes), values + sum(map(len, level))
        if objects > MAX_OBJECTS or keys > MAX_KEYS or values > MAX_CHARACTERS:
            raise ConfigError(
                f"A schema may have {MAX_OBJECTS} objects, with {MAX_KEYS} keys and `required` names."
            )
        inside = (each for node in level for each in (node.values() if isinstance(node, Mapping) else node))
        level = [each for each in inside if isinstance(each, Mapping | list | tuple)]
    if level:
        raise ConfigError(f"A schema may nest objects and lists {MAX_DEPTH} deep.")
    return dict(schema)


def _keys(node: Mapping[str, Any]) -> int:
    return len(node) + (len(needed) if isinstance(needed := node.get("required"), list | tuple) else 0)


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
