"""Turns an answer's ids into text as they arrive, without splitting a character or showing part of a stop string."""

from collections.abc import Callable, Collection, Sequence

_BROKEN = "\ufffd"
_MAX_CONTEXT = 8
_MAX_WINDOW = 64


class Detokenizer:
    """A token's text can depend on the tokens before it, so each is decoded at the end of a short window."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: Sequence[int],
        skipped: Collection[int],
        *,
        lone_texts: dict[int, str] | None = None,
        byte_level: bool = False,
    ) -> None:
        """`lone_texts` remembers what `decode` makes of single tokens, which saves the second decode of most pushes.

        With `byte_level`, a token always stands for the same bytes, and most pushes need no decode at all.
        """
        self._decode, self._skipped, self._lone = decode, skipped, {} if lone_texts is None else lone_texts
        self._window = [token for token in prompt[-_MAX_CONTEXT:] if token not in skipped]
        self._shown = 0  # Characters of the window's text that are already out.
        self._byte_level, self._whole = byte_level, self._shorten()
        if not self._whole:
            self._window = []

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        if self._byte_level and self._whole and (text := self._alone(token)) and _BROKEN not in text:
            self._window, self._shown = [token], len(text)
            return text
        self._window.append(token)
        text = self._decode(self._window)
        whole = len(text.rstrip(_BROKEN))
        overlong = len(self._window) > _MAX_WINDOW
        if overlong:  # A run of bytes that are not text. Only the last three can still become a character.
            whole = max(whole, len(text) - 3)
        piece = text[self._shown : whole]
        self._shown = max(self._shown, whole)
        self._whole = whole == len(text) and self._shorten()
        if overlong and not self._whole:
            self._window = self._window[-_MAX_CONTEXT:]
            self._shown = max(0, len(self._decode(self._window)) - (len(text) - self._shown))
        return piece

    def flush(self) -> str:
        """What is left when the answer ends inside a character."""
        return self._decode(self._window)[self._shown :]

    def _shorten(self) -> bool:
        """Keep the fewest last tokens that make whole text."""
        for count in range(1, min(len(self._window), _MAX_CONTEXT) + 1):
            text = self._decode(self._window[-count:]) if count > 1 else self._alone(self._window[-1])
            if text and _BROKEN not in text:
                self._window, self._shown = self._window[-count:], len(text)
                return True
        return False

    def _alone(self, token: int) -> str:
        if token not in self._lone:
            self._lone[token] = self._decode([token])
        return self._lone[token]


class StopStrings:
    """Holds text back while it may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops, self._include = stops, include
        self._held = ""

    def push(self, piece: str, may_stop: bool) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string that ended it, if one did."""
        if not self._stops:
            return piece, None
        text = self._held + piece
        starts = [(text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops]
        if may_stop and (found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]):
            end, start, stop = min(found)
            self._held = ""
            return text[: end if self._include else start], stop
        safe = min(_unfinished(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        return self._held


def _unfinished(text: str, stop: str) -> int:
    """Where the longest end of `text` that could still grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
