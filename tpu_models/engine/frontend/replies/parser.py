"""Taking a chat's answer apart as it is generated."""

import functools
from typing import Any

from tpu_models.engine.frontend.detokenizer import Detokenizer
from tpu_models.engine.frontend.replies.reader import Reader
from tpu_models.engine.frontend.replies.registry import FORMATS
from tpu_models.engine.requests.outputs import CompletionOutput
from tpu_models.engine.requests.submission import Markup


class Parser(Detokenizer):
    """Puts the markup's special tokens back where the text skips them, for the format to read.

    So the parts of an answer come from the very text that the user gets, cut at the same stop string.
    """

    def __init__(self, markup: Markup, *arguments: Any) -> None:
        super().__init__(*arguments)
        format = FORMATS[markup.format]
        self._markers = [marker for marker in format.markers if marker in self._hidden.values()]
        self._reader = Reader(markup.tools, self._markers, markup.parallel_calls)
        self._decode_begun = functools.partial(format.decode_begun, tools=markup.tools)
        self._reading = format.read(self._reader, markup.opening)
        self._characters_read = self._skipped_read = self._calls_taken = 0

    @staticmethod
    def is_needed(markup: Markup) -> bool:
        """False if the whole answer is content."""
        return bool(markup.opening != "answer" or markup.tools or FORMATS[markup.format].answer)

    def parse(self, delta: CompletionOutput) -> CompletionOutput:
        reader = self._reader
        final = delta.finish_reason is not None
        start = self._characters_read
        end = self._characters_read = start + len(delta.text)
        pieces = []
        for place, marker in self.skipped[self._skipped_read :]:
            if place > end:
                break
            self._skipped_read += 1
            if marker in self._markers:
                pieces += [self.text[start:place], marker]
                start = place
        reader.feed("".join([*pieces, self.text[start:end]]), final)
        next(self._reading, None)
        if not final:
            reader.preview(self._decode_begun)
        delta.tool_call_deltas = reader.stream.deltas
        reader.stream.deltas = []
        delta.tool_calls = reader.calls[self._calls_taken :]
        self._calls_taken = len(reader.calls)
        delta.content = reader.content.take(final)
        delta.reasoning_content = reader.reasoning.take(final)
        return delta
