"""The answer that a prompt calls for: the grammar that holds it, and the parser that takes it apart."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tpu_models.engine.frontend.detokenizer import Detokenizer
from tpu_models.engine.frontend.grammars import Compiler, Grammar, Written
from tpu_models.engine.frontend.replies.formats import Format, Opening, Qwen
from tpu_models.engine.frontend.replies.reader import Reader
from tpu_models.engine.frontend.replies.tools import Tools
from tpu_models.engine.frontend.tokenizer import Tokenizer
from tpu_models.engine.requests.outputs import CompletionOutput
from tpu_models.engine.requests.params import SamplingParams, StructuredOutputsParams

_TEXT = r"/(?s:.*)/"
_NO_CALL = r"/[^{\[\s](?s:.*)/"


@dataclass(frozen=True)
class Reply:
    """By default that of a plain prompt: all of it is content."""

    markup: Format = field(default_factory=Qwen)
    opening: Opening = "answer"
    tools: Tools = field(default_factory=Tools)
    continued: bool = False

    def steer(self, params: SamplingParams, tokenizer: Tokenizer, compiler: Compiler) -> SamplingParams:
        """With all that the reply asks of the sampler, so that another host needs only the parameters."""
        form: Any = params.structured_outputs
        if not isinstance(form, Written) and (form or self.tools.enforced):
            grammar = compiler.grammar()
            params = replace(params, structured_outputs=grammar.written(self._start(grammar, form)))
        if self.tools.functions and not params.ignore_eos:
            ends = [token for end in self.markup.ends if (token := tokenizer.special_id(end)) is not None]
            params = replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *ends])
        return params

    def reading(self, prompt: list[int], params: SamplingParams, tokenizer: Tokenizer) -> dict[str, Any]:
        """The `detokenizer` and the `parse` of one completion's request."""
        if not (tokenizer.exists or params.stop):
            return {}
        decode, hidden = tokenizer.decoder(params.skip_special_tokens), {}
        arguments = (decode, prompt, params.stop or (), params.include_stop_str_in_output)
        if self.opening == "answer" and not (self.tools.functions or self.markup.answer):
            return {"detokenizer": Detokenizer(*arguments)}
        for marker in self.markup.markers:
            if (token := tokenizer.special_id(marker)) is not None and not decode([token]):
                hidden[token] = marker
        parser = Parser(self, hidden, *arguments)
        return {"detokenizer": parser, "parse": parser.parse}

    def _start(self, grammar: Grammar, form: StructuredOutputsParams | None) -> str:
        """Thinking is free. Then come calls or, unless those are required, content in the given form."""
        markup, literal, options = self.markup, grammar.literal, []
        if self.tools.functions:
            calls = self._calls(grammar)
            options.append(f"{literal(markup.opener)}{'?' * markup.bare} {calls}")
        if not self.tools.required:
            text = _NO_CALL if markup.bare else _TEXT
            head = "" if self.continued else literal(markup.answer)
            options.append(f"{head} {grammar.form(form) if form else text}")
            if not form and markup.opener:
                options.append(f"{grammar.through(text, markup.opener)} {calls}")
        answer = grammar.rule(" | ".join(options))
        if self.opening == "answer":
            return answer
        begin, end, gap = markup.thinking
        thought = f"{grammar.through(_TEXT, end)} {literal(gap)}"
        return (
            f"{thought} {answer}" if self.opening == "thinking" else f"({literal(begin)} {thought})? {answer}"
        )

    def _calls(self, grammar: Grammar) -> str:
        markup, tools, literal = self.markup, self.tools, grammar.literal
        call = grammar.rule(
            " | ".join(
                f" {grammar.schema(tools.schema(name))} ".join(map(literal, markup.around(name)))
                for name in tools.functions
            )
        )
        more = f"({literal(markup.separator)} {call})*" if tools.parallel and markup.parallel else ""
        return grammar.rule(f"{call} {more} {literal(markup.closer)}")


class Parser(Detokenizer):
    """Notes where the text skips the markup's special tokens, and puts them back for the format to read.

    So the parts of an answer come from the very text that the user gets, cut at the same stop string.
    """

    def __init__(self, reply: Reply, hidden: Mapping[int, str], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._hidden, self._skipped = hidden, deque[tuple[int, str]]()
        self._reader = Reader(reply.tools.functions, hidden.values(), reply.tools.parallel)
        self._reading = reply.markup.read(self._reader, reply.opening)
        self._characters = self._calls = 0

    def add_plain(self, token: int) -> bool:
        return token not in self._hidden and super().add_plain(token)

    def add(self, tokens: Sequence[int], *, final: bool = False, may_stop: bool = True) -> str | None:
        start = 0
        for at, token in enumerate(tokens):
            if token in self._hidden:
                if stop := super().add(tokens[start:at], may_stop=may_stop):
                    return stop
                self._skipped.append((len(self.text), self._hidden[token]))
                start = at
        return super().add(tokens[start:], final=final, may_stop=may_stop)

    def parse(self, delta: CompletionOutput) -> CompletionOutput:
        reader, final, pieces = self._reader, delta.finish_reason is not None, []
        start, self._characters = self._characters, self._characters + len(delta.text)
        while self._skipped and self._skipped[0][0] <= self._characters:
            at, marker = self._skipped.popleft()
            pieces += [self.text[start:at], marker]
            start = at
        reader.feed("".join([*pieces, self.text[start : self._characters]]), final)
        next(self._reading, None)
        delta.tool_calls, self._calls = reader.calls[self._calls :], len(reader.calls)
        delta.content, delta.reasoning_content = reader.content.take(final), reader.reasoning.take(final)
        return delta
