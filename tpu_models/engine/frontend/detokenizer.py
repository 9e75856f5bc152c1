"""Turning tokens into text as they come. Needs no JAX."""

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
        self.text, self.settled = "", 0
        """And how much of it no stop string can take back."""
        self._decode, self._pieces = decode, decode if isinstance(decode, Pieces) else None
        self._stops, self._keep_stop, self._starts = stops, keep_stop, {stop[0] for stop in stops}
        self._window = list(prompt[-1:])
        if self._pieces is not None or _BROKEN in decode(self._window):
            self._window = []  # Completing the prompt's last character would put it in the output.
        self._context, self._taken = len(self._window), len(decode(self._window))

    def add_plain(self, token: int) -> bool:
        """The usual case of `add`: whole characters, far from any stop string. Otherwise it does nothing."""
        if self._pieces is None or self._window or self.settled < len(self.text):
            return False
        piece = self._pieces[token]
        if piece is None or (self._starts and not self._starts.isdisjoint(piece)):
            return False
        self.text += piece
        self.settled += len(piece)
        return True

    def add(self, tokens: Sequence[int], *, final: bool = False, may_stop: bool = True) -> str | None:
        """Returns the stop string that these tokens complete, if any."""
        known = len(self.text)
        self.text = text = self.text + self._in_window(tokens, final)
        starts = ((text.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self._stops)
        if may_stop and (found := min(((at, stop) for at, stop in starts if at >= 0), default=None)):
            self.text = text[: found[0] + len(found[1]) * self._keep_stop]
            self.settled = len(self.text)
            return found[1]
        self.settled = len(text) if final or not self._stops else self._first_unsettled()
        return None

    def _first_unsettled(self) -> int:
        text = self.text
        for at in range(max(self.settled, len(text) - max(map(len, self._stops)) + 1), len(text)):
            if text[at] in self._starts and any(stop.startswith(text[at:]) for stop in self._stops):
                return at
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
