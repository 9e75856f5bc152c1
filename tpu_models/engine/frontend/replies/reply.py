"""The answer that a prompt calls for, and the grammar that holds the model to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tpu_models.engine.frontend.grammars import ANY_TEXT, Compiler, Grammar
from tpu_models.engine.frontend.replies.formats import Format, Opening
from tpu_models.engine.frontend.replies.registry import FORMATS
from tpu_models.engine.frontend.replies.tools import Tools
from tpu_models.engine.requests.params import StructuredOutputsParams
from tpu_models.engine.requests.submission import Markup

_NO_CALL = r"/[^{\[\s](?s:.*)/"


@dataclass(frozen=True)
class Reply:
    """By default that of a plain prompt: all of it is content."""

    format_name: str | None = None
    opening: Opening = "answer"
    tools: Tools = field(default_factory=Tools)
    continued: bool = False
    end_tokens: Sequence[int] = ()
    """Those that the template and the format add to the model's."""

    @property
    def markup(self) -> Markup | None:
        if self.format_name is None:
            return None
        return Markup(self.format_name, self.opening, self.tools.string_parameters(), self.tools.parallel)

    def grammar(self, form: StructuredOutputsParams | None, compiler: Compiler) -> str | None:
        """The source of a grammar that has compiled, or None if the answer is free."""
        if not (form or self.tools.enforced):
            return None
        grammar = compiler.grammar()
        source = grammar.source(self._start(grammar, form))
        compiler.check(source)
        return source

    @property
    def _format(self) -> Format:
        return FORMATS[self.format_name or "qwen"]

    def _start(self, grammar: Grammar, form: StructuredOutputsParams | None) -> str:
        """Thinking is free. Then come calls or, unless those are required, content in the given form."""
        markup = self._format
        literal = grammar.literal
        options = []
        if self.tools.functions:
            calls = self._calls(grammar)
            options.append(f"{literal(markup.opener)}{'?' * markup.bare} {calls}")
        if not self.tools.required:
            text = _NO_CALL if markup.bare else ANY_TEXT
            head = "" if self.continued else literal(markup.answer)
            options.append(f"{head} {grammar.form(form) if form else text}")
            if not form and markup.opener:
                options.append(f"{grammar.through(text, markup.opener)} {calls}")
        padding = r"/\n{1,2}/?" * markup.padded
        answer = f"{padding} {grammar.rule(' | '.join(options))}"
        if self.opening == "answer":
            return answer
        begin, end, gap = markup.thinking
        thought = f"{grammar.through(ANY_TEXT, end)} {literal(gap * (not markup.padded))}"
        return (
            f"{thought} {answer}"
            if self.opening == "thinking"
            else f"({padding} {literal(begin)} {thought})? {answer}"
        )

    def _calls(self, grammar: Grammar) -> str:
        markup = self._format
        tools = self.tools
        literal = grammar.literal
        call = grammar.rule(
            " | ".join(markup.call_rule(grammar, name, tools.schema(name)) for name in tools.functions)
        )
        more = f"({literal(markup.separator)} {call})*" if tools.parallel and markup.parallel else ""
        return grammar.rule(f"{literal(markup.lead_in)} {call} {more} {literal(markup.closer)}")


PLAIN = Reply()
