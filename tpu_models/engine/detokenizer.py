"""Turning tokens into text as they come. Needs no JAX."""

from collections.abc import Callable, Sequence

_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """The text of one completion. It grows by whole characters, and ends at the first stop string.

    A token's text can depend on its neighbours, so each is decoded in a short window of earlier ones.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        keep_stop: bool = False,
    ) -> None:
        self.text = ""
        self._decode, self._stops, self._keep_stop = decode, stops, keep_stop
        self._window = list(prompt[-1:])
        if _BROKEN in decode(self._window):
            self._window = []  # Completing the prompt's last character would put it in the output.
        self._context, self._taken = len(self._window), len(decode(self._window))

    def add(self, tokens: Sequence[int], *, final: bool = False, may_stop: bool = True) -> str | None:
        """Returns the stop string that these tokens complete, if any."""
        self._window += tokens
        decoded = self._decode(self._window)
        whole = decoded if final else decoded.rstrip(_BROKEN)
        fresh = whole[self._taken :]
        if not fresh:
            return None
        self._taken = len(whole)
        if whole == decoded:
            self._window = self._window[self._context :]
            self._context, self._taken = len(self._window), len(self._decode(self._window))
        known = len(self.text)
        self.text += fresh
        starts = ((self.text.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self._stops)
        found = min(((start, stop) for start, stop in starts if start >= 0 and may_stop), default=None)
        if found is None:
            return None
        start, stop = found
        self.text = self.text[: start + len(stop) * self._keep_stop]
        return stop

    @property
    def settled(self) -> int:
        """How much of the text no stop string can take back."""
        end = len(self.text)
        longest = max(map(len, self._stops), default=1)
        starts = range(max(0, end - longest + 1), end)
        return next((i for i in starts if any(stop.startswith(self.text[i:]) for stop in self._stops)), end)
