"""What a format's parser reads from and writes to.

A parser is a generator that reads as if the whole answer were there. The reader suspends it wherever the next
text could change the result, so every split of a stream gives the same, and no text is read twice.
"""

import functools
import re
from collections.abc import Callable, Collection, Generator, Mapping
from typing import Any, TypeVar

from tpu_models.engine.frontend.replies.calls import CallStream, as_arguments
from tpu_models.engine.requests.outputs import ToolCall

T = TypeVar("T")
Reading = Generator[None, None, T]
Calls = list[tuple[str, Any]]
"""Names and arguments."""

_MALFORMED = (ValueError, LookupError, TypeError, SyntaxError, RecursionError, MemoryError)
_NOT_SPACE = re.compile(r"\S|\Z")


class Field:
    """The content or the reasoning. Whitespace waits for what follows, since it may only pad markup."""

    def __init__(self, trim: bool) -> None:
        self.trim = trim
        self.begun = False
        self._new: list[str] = []
        self._spaces: list[str] = []

    def write(self, text: str) -> None:
        if words := text.rstrip():
            spaced = "".join(self._spaces) + words
            self._new.append(spaced.lstrip() if self.trim and not self.begun else spaced)
            self._spaces = []
            self.begun = True
        self._spaces.append(text[len(words) :])

    def take(self, final: bool) -> str:
        new = self._new
        self._new = []
        return "".join(new + self._spaces if final and not self.trim else new)


class Reader:
    """Text that has been read is held until the parser pours it into a field, makes calls of it, or drops it.

    Args:
        tools: As in `Markup`.
        hidden: The markers that the completion's own text does not show. They reach no field either.
        parallel: Whether calls after the first count.
    """

    def __init__(
        self, tools: Mapping[str, Mapping[str, bool]], hidden: Collection[str], parallel: bool
    ) -> None:
        self.tools = tools
        self._hidden = tuple(hidden)
        self._parallel = parallel
        self.content = Field(trim=False)
        self.reasoning = Field(trim=True)
        self.calls: list[ToolCall] = []
        self.stream = CallStream()
        self._next_preview = 0
        self._text = ""
        self._at = 0
        self._ended = False
        self._held: list[str] = []

    def feed(self, text: str, final: bool) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self._ended = final

    @property
    def held(self) -> str:
        return "".join(self._held)

    def release(self) -> str:
        held = self.held
        self._held = []
        return held

    def space(self) -> Reading[None]:
        while True:
            self._hold(next(_NOT_SPACE.finditer(self._text, self._at)).start())
            if self._ended or self._at < len(self._text):
                return
            yield

    def take(self, *options: str) -> Reading[str]:
        """Read the first of `options` that comes next, if any does."""
        while not self._ended and _patterns(options)[1].match(self._text, self._at):
            yield
        found = next((option for option in options if self._text.startswith(option, self._at)), "")
        self._hold(self._at + len(found))
        return found

    def until(self, *markers: str, into: Field | None = None) -> Reading[str]:
        """Read through the next marker and return it, or to the end and return ''."""
        whole, begun, longest = _patterns(markers)
        while True:
            found = whole.search(self._text, self._at)
            end = len(self._text)
            edge = found
            if not self._ended and (not found or found.start() > end - longest):
                # A whole marker may lie inside a longer one that has only begun.
                unfinished = next(begun.finditer(self._text, max(self._at, end - longest)))
                if not found or unfinished.start() < found.start():
                    edge = unfinished
                    found = None
            self._hold(edge.start() if edge else end)
            if into is not None:
                into.write(self.release())
            if found:
                self._hold(found.end())
                return found[0]
            if self._ended:
                return ""
            yield

    def pour(self, field: Field, *markers: str) -> Reading[str]:
        """As `until`, but the text before the marker goes into `field` as it comes."""
        while (
            found := (yield from self.until(*markers, *self._hidden, into=field))
        ) and found not in markers:
            self.release()
        return found

    def code(self, *markers: str, quotes: str = '"') -> Reading[str]:
        """As `until`, but a marker inside a quoted string does not count."""
        while (found := (yield from self.until(*markers, *quotes))) and found in quotes:
            while (yield from self.until(found, "\\\\", "\\" + found)) not in (found, ""):
                pass
        return found

    def brackets(self, quotes: str = '"') -> Reading[None]:
        """Read through the bracket that closes the one just read."""
        depth = 1
        while depth and (found := (yield from self.code(*"{[]}", quotes=quotes))):
            depth += 1 if found in "{[" else -1

    def call(self, decode: Callable[[str], Calls]) -> bool:
        """Make calls of the held text. Unless they are all well formed, it is content."""
        text = self.release()
        calls = self._checked(decode, text)
        self.calls += self.stream.finish(self._counting(calls), len(self.calls))
        self._next_preview = 0
        if calls:
            self.content.trim = True
        else:
            self.content.write(_patterns(self._hidden)[0].sub("", text))
        return bool(calls)

    def preview(self, decode: Callable[[str], Calls]) -> None:
        """Stream the calls that the held text has begun.

        All of it is decoded each time, so a long call waits until it has grown by a share of its length.
        """
        text = self.held
        self._held = [text]
        if self.tools and text and len(text) >= self._next_preview:
            self._next_preview = len(text) + len(text) // 128
            self.stream.advance(self._counting(self._checked(decode, text)))

    def _checked(self, decode: Callable[[str], Calls], text: str) -> list[tuple[str, str]]:
        try:
            calls = [(name, as_arguments(arguments)) for name, arguments in decode(text)]
            return calls if all(name in self.tools for name, _ in calls) else []
        except _MALFORMED:
            return []

    def _counting(self, calls: list[tuple[str, str]]) -> list[tuple[str, str]]:
        return calls if self._parallel else calls[: not self.calls]

    def _hold(self, end: int) -> None:
        self._held.append(self._text[self._at : end])
        self._at = end


@functools.lru_cache(256)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """For any of the markers, and for a text that ends before one of them does. And the greatest length."""
    starts = {re.escape(marker[:length]) for marker in markers for length in range(len(marker))}
    whole = re.compile("|".join(map(re.escape, markers)) or "(?!)")
    return whole, re.compile(rf"(?:{'|'.join(starts)})\Z"), max(map(len, markers), default=0)
