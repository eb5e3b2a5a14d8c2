"""Reads text that arrives in pieces, as if all of it were there.

A reader is a generator that yields whenever it must wait for the next piece. No step depends on where the pieces were
cut, and none goes back, so a reader's result is the same under any cuts and its time is linear.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

BLANK = re.compile(r"\s*")


class Malformed(ValueError):
    """The text is not what its reader expects, or it ends too early."""


@cache
class _Markers:
    def __init__(self, markers: tuple[str, ...]) -> None:
        longest_first = sorted(filter(None, markers), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._first_character = re.compile("|".join(re.escape(each[0]) for each in longest_first) or "(?!)")
        self._starts = {each[:length] for each in longest_first for length in range(1, len(each))}
        self._longest = max(map(len, self._starts), default=0)

    def undecided(self, text: str, start: int) -> int:
        """The index from which the rest of `text` is the start of a marker, or else its length."""
        for found in self._first_character.finditer(text, max(start, len(text) - self._longest)):
            if text[found.start() :] in self._starts:
                return found.start()
        return len(text)


class Incoming:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._ended = False
        self._read: list[str] = []
        self.offset = 0
        """How many characters have been read in all."""

    def add(self, piece: str, last: bool) -> None:
        self._text = self._text[self._position :] + piece
        self._position = 0
        self._ended = last

    def drain(self) -> str:
        """The text that has been read since the last call."""
        read = "".join(self._read)
        self._read = []
        return read

    def skip(self, seen: str) -> str:
        """Read past text that one of the other methods has just seen."""
        self._read.append(seen)
        self._position += len(seen)
        self.offset += len(seen)
        return seen

    def look(self, length: int) -> Reading[str]:
        """The next characters, unread. There are fewer only at the end."""
        while len(self._text) - self._position < length and not self._ended:
            yield
        return self._text[self._position : self._position + length]

    def peek(self, *markers: str) -> Reading[str]:
        """The longest of the markers that comes next, unread, or "" if none does."""
        table = _Markers(markers)
        while not self._ended and table.undecided(self._text, self._position) == self._position:
            yield
        found = table.pattern.match(self._text, self._position)
        return found[0] if found else ""

    def accept(self, *markers: str) -> Reading[str]:
        """Like `peek`, but reads the marker."""
        return self.skip((yield from self.peek(*markers)))

    def expect(self, marker: str) -> Reading[str]:
        if not (yield from self.accept(marker)):
            raise Malformed
        return marker

    def take(self, run: re.Pattern[str]) -> Reading[str]:
        """Read a run of characters. The pattern is one class of them, with a star."""
        parts = []
        while True:
            found = run.match(self._text, self._position)
            parts.append(self.skip(found[0] if found else ""))
            if self._ended or self._position < len(self._text):
                return "".join(parts)
            yield

    def until(self, markers: tuple[str, ...], write: Write) -> Reading[str]:
        """Write the text before the next marker as it comes. Returns that marker, unread, or "" at the end."""
        table = _Markers(markers)
        while True:
            text = self._text
            certain = len(text) if self._ended else table.undecided(text, self._position)
            found = table.pattern.search(text, self._position)
            marker = found[0] if found and found.start() < certain else ""
            end = found.start() if found and marker else certain
            if end > self._position:
                write(self.skip(text[self._position : end]))
            if marker or self._ended:
                return marker
            yield


def on_new_line(*markers: str) -> tuple[str, ...]:
    """Each marker, also with the one or two line breaks that templates put before it."""
    return tuple(breaks + marker for marker in markers if marker for breaks in ("", "\n", "\n\n"))
