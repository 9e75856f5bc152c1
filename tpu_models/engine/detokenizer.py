"""Turning tokens into text as they come. Needs no JAX."""

import re
from collections.abc import Callable, Sequence

_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Pieces(dict[int, str | None]):
    """A decoder under which a token's text does not depend on its neighbours, as in byte-level BPE.

    It remembers each token's text, or None if that is not whole characters.
    """

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode

    def __call__(self, tokens: list[int]) -> str:
        return self._decode(tokens)

    def __bool__(self) -> bool:
        return True

    def __missing__(self, token: int) -> str | None:
        text = self._decode([token])
        return self.setdefault(token, None if _BROKEN in text else text)


class Detokenizer:
    """The text of one completion. It grows by whole characters, and ends at the first stop string.

    In general a token's text depends on its neighbours, so each is decoded in a short window of earlier ones.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        keep_stop: bool = False,
    ) -> None:
        self.text = ""
        self._decode, self._pieces = decode, decode if isinstance(decode, Pieces) else None
        self._stops, self._keep_stop, self._reach = stops, keep_stop, max(map(len, stops), default=1) - 1
        self._starts = re.compile("|".join({re.escape(stop[0]) for stop in stops}))
        self._window = list(prompt[-1:])
        if self._pieces is not None or _BROKEN in decode(self._window):
            self._window = []  # Completing the prompt's last character would put it in the output.
        self._context, self._taken = len(self._window), len(decode(self._window))

    def add(self, tokens: Sequence[int], *, final: bool = False, may_stop: bool = True) -> str | None:
        """Returns the stop string that these tokens complete, if any."""
        alone = self._pieces is not None and len(tokens) == 1 and not self._window
        fresh = self._pieces[tokens[0]] if alone else None  # type: ignore[index]
        known = len(self.text)
        self.text += self._in_window(tokens, final) if fresh is None else fresh
        if not (self._stops and may_stop and self._starts.search(self.text, known - self._reach)):
            return None
        starts = ((self.text.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self._stops)
        found = min(((start, stop) for start, stop in starts if start >= 0), default=None)
        if found is None:
            return None
        start, stop = found
        self.text = self.text[: start + len(stop) * self._keep_stop]
        return stop

    @property
    def settled(self) -> int:
        """How much of the text no stop string can take back."""
        text = self.text
        for start in self._starts.finditer(text, len(text) - self._reach) if self._reach else ():
            tail = text[start.start() :]
            if any(stop.startswith(tail) for stop in self._stops):
                return start.start()
        return len(text)

    def _in_window(self, tokens: Sequence[int], final: bool) -> str:
        self._window += tokens
        decoded = self._decode(self._window)
        whole = decoded if final else decoded.rstrip(_BROKEN)
        if fresh := whole[self._taken :]:
            self._taken = len(whole)
            if whole == decoded:
                self._window = self._window[self._context :] if self._pieces is None else []
                self._context, self._taken = len(self._window), len(self._decode(self._window))
        return fresh
