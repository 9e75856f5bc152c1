"""Turning tokens into text as they come.

`tokenizers.decoders.DecodeStream` cannot serve here. It repeats a prompt that ends inside a character, and it
raises when a model with byte fallback follows a character with an invalid byte.
"""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Pieces(dict[int, str | None]):
    """A decoder under which a token's text does not depend on its neighbours, as in byte-level BPE.

    It remembers each token's text, or None if that is empty or not whole characters.
    """

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode

    def __call__(self, tokens: list[int]) -> str:
        return self._decode(tokens)

    def __missing__(self, token: int) -> str | None:
        text = self._decode([token])
        return self.setdefault(token, None if _BROKEN in text else text or None)


class Detokenizer:
    """The text of one completion. It grows by whole characters, and ends at the first stop string.

    In general a token's text depends on its neighbours, so each is decoded in a short window of earlier ones.

    Args:
        context: Tokens of whole characters that stand for the prompt, so that a first space is kept.
        hidden: The text of the tokens that `decode` leaves out. A stop string matches the text without them,
            and also the text with them if it includes the beginning of one.
    """

    __slots__ = (
        *("text", "settled", "skipped", "_decode", "_pieces", "_hidden", "_stops", "_keep_stop", "_initials"),
        *("_longest_stop", "_window", "_window_context", "_window_taken", "_is_clear"),
    )

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        context: Sequence[int] = (),
        stops: Sequence[str] = (),
        keep_stop: bool = False,
        hidden: Mapping[int, str] = MappingProxyType({}),
    ) -> None:
        self.text = ""
        self.settled = 0
        """How much of the text no stop string can take back."""
        self.skipped: list[tuple[int, str]] = []
        """Each hidden token's place in the text, and its own text."""
        self._decode = decode
        self._pieces = decode if isinstance(decode, Pieces) else None
        self._hidden = hidden
        self._stops = stops
        self._keep_stop = keep_stop
        self._initials = {stop[0] for stop in stops}
        self._longest_stop = max(map(len, stops), default=0)
        self._window = list(context) if self._pieces is None else []
        self._window_context = len(self._window)
        self._window_taken = len(decode(self._window))
        self._is_clear = self._pieces is not None
        """Whether nothing is held back, and a token's own text is all that it adds."""

    def add_plain(self, token: int) -> str | None:
        """The usual case of `add`: whole characters, far from any stop string. Otherwise it gives None."""
        piece = self._pieces[token] if self._is_clear else None  # type: ignore[index]
        if piece is None:
            return None
        if self._stops and (not self._initials.isdisjoint(piece) or (self.skipped and self._near_skipped())):
            return None
        self.text += piece
        self.settled += len(piece)
        return piece

    def add(self, tokens: Sequence[int], *, final: bool = False, may_stop: bool = True) -> str | None:
        """Returns the stop string that these tokens complete, if any."""
        known = len(self.text)
        known_skipped = len(self.skipped)
        start = 0
        for index, token in enumerate(tokens):
            if token in self._hidden:
                self.text += self._in_window(tokens[start:index], final=False)
                self.skipped.append((len(self.text), self._hidden[token]))
                start = index + 1
        self.text += self._in_window(tokens[start:], final)
        matches, unsettled = self._find_stops(known, known_skipped) if self._stops else ([], len(self.text))
        if matches and may_stop:
            first, stop = min(matches)
            self.text = self.text[:first] + stop * self._keep_stop
            self.skipped = [each for each in self.skipped if each[0] < first]
            self.settled = len(self.text)
            return stop
        self.settled = len(self.text) if final else max(self.settled, unsettled)
        self._is_clear = self._pieces is not None and not self._window and self.settled == len(self.text)
        return None

    def _find_stops(self, known: int, known_skipped: int) -> tuple[list[tuple[int, str]], int]:
        """Where stop strings begin that reach into the new text, and where one may yet turn out to begin."""
        start = max(0, known - self._longest_stop + 1)
        tail = self.text[start:]
        found, partial = self._search(tail, known - start)
        matches = [(start + at, stop) for at, stop in found]
        unsettled = start + partial
        recent = [each for each in self.skipped[-self._longest_stop :] if each[0] >= start]
        if recent:
            places = list(range(start, len(self.text) + 1))
            begins = [False] * len(places)
            for place, marker in reversed(recent):
                at = place - start
                tail = tail[:at] + marker + tail[at:]
                places[at:at] = [place] * len(marker)
                begins[at:at] = [True] + [False] * (len(marker) - 1)
            added = len(self.text) - known + sum(len(marker) for _, marker in self.skipped[known_skipped:])
            found, partial = self._search(tail, len(tail) - added)
            matches += [(places[at], stop) for at, stop in found if any(begins[at : at + len(stop)])]
            unsettled = min(unsettled, places[partial])
        return matches, unsettled

    def _search(self, text: str, known: int) -> tuple[list[tuple[int, str]], int]:
        found = [(text.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self._stops]
        partials = (
            at
            for at in range(max(0, len(text) - self._longest_stop + 1), len(text))
            if text[at] in self._initials and any(stop.startswith(text[at:]) for stop in self._stops)
        )
        return [match for match in found if match[0] >= 0], next(partials, len(text))

    def _near_skipped(self) -> bool:
        return len(self.text) - self.skipped[-1][0] < self._longest_stop

    def _in_window(self, tokens: Sequence[int], final: bool) -> str:
        self._window += tokens
        decoded = self._decode(self._window)
        whole = decoded if final else decoded.rstrip(_BROKEN)
        if fresh := whole[self._window_taken :]:
            self._window_taken = len(whole)
            if whole == decoded:
                self._window = self._window[self._window_context :] if self._pieces is None else []
                self._window_context = len(self._window)
                self._window_taken = len(self._decode(self._window))
        return fresh
