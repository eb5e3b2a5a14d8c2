"""Splits an answer into reasoning, content and tool calls as its text arrives."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from enfilade.runtime.chat.call_format import CallFormat
from enfilade.runtime.chat.markers import THINK, THINK_END
from enfilade.runtime.chat.reply import CallPiece, Reply, ToolCall

_NEWLINES = re.compile(r"\n*")


@dataclass(frozen=True)
class Syntax:
    """What markup an answer may hold."""

    calls: CallFormat | None = None
    may_think: bool = False
    """Whether the answer itself may open its reasoning."""
    padded: bool = False
    """Whether line breaks around the reasoning's tags are part of the markup."""
    ends: Sequence[str] = ()
    """Texts that are dropped from the answer's end."""


class _Section:
    """A part of an answer, and the markers that mean something in it."""

    def __init__(self, ends: tuple[str, ...], watched: tuple[str, ...], blank: str = "") -> None:
        """With `blank`, only what matches that can come before a marker. Any other text ends the section."""
        self.pattern = re.compile("|".join(re.escape(marker) for marker in watched if marker) or "(?!)")
        self.blank = re.compile(blank) if blank else None
        self._starts = {each[:length] for each in (*watched, *ends) for length in range(1, len(each) + 1)}
        self._longest = max(map(len, self._starts), default=0)

    def undecided(self, text: str, start: int) -> int:
        """The index from which the rest of `text` may yet turn out to be a marker, or the final EOS."""
        candidates = range(max(start, len(text) - self._longest), len(text))
        return next((index for index in candidates if text[index:] in self._starts), len(text))


@cache
class _Sections:
    """The parser's states. `opening` is before any reasoning, `gap` between calls, and `value` inside an argument."""

    def __init__(self, calls: type[CallFormat] | None, padded: bool, ends: tuple[str, ...]) -> None:
        self.opening = _Section(ends, (THINK,), r"\s*")
        self.reasoning = _Section(ends, _on_new_line(THINK_END) if padded else (THINK_END,))
        self.content, self.gap, self.call, self.value = (_Section(ends, ()) for _ in range(4))
        if calls:
            opener, closer = calls.block
            start, end = calls.call
            nested_start = start if calls.nests else ""
            bare = _on_new_line(start) if calls.bare == "anywhere" else ()
            self.content = _Section(ends, (*_on_new_line(opener), *bare))
            self.gap = _Section(ends, (opener, closer, start), calls.gap)
            self.call = _Section(ends, (*_on_new_line(opener), closer, nested_start, end, calls.value[0]))
            self.value = _Section(ends, (*calls.escapes, *calls.value[1:]))


def _on_new_line(marker: str) -> tuple[str, ...]:
    return ("\n\n" + marker, "\n" + marker, marker) if marker else ()


class ReplyParser:
    """Parses one answer, in linear time, to the same result wherever its text is cut. No text makes it raise.

    A call comes out whole, when its end arrives. Markup that makes no call comes out as content, unchanged.
    """

    def __init__(self, thinking: bool, *, syntax: Syntax) -> None:
        """With `thinking`, the prompt has opened the reasoning and the answer starts inside it."""
        self._syntax = syntax
        self._format = syntax.calls
        self._thinking = thinking
        self._in = _Sections(type(syntax.calls) if syntax.calls else None, syntax.padded, tuple(syntax.ends))
        self._section = self._in.opening if syntax.may_think else self._first_section()
        self._undecided = ""
        self._trim = False  # Whether line breaks are being dropped, after a tag of the reasoning.
        self._held: list[str] = []  # Markup that has made no call yet.
        self._has_opener = False  # Whether the held markup has opened a block of calls.
        self._follows_call = False  # Whether only blank text has come since a whole call.
        self._has_called = False
        self._given = 0
        self._depth = 0  # Of call markers, which nest where calls are JSON.
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[ToolCall] = []

    @property
    def unplaced(self) -> int:
        """How many of the last characters have come out neither as reasoning, nor as content, nor in a call."""
        return sum(map(len, self._held)) + len(self._undecided)

    def feed(self, piece: str, *, last: bool = False) -> Reply:
        """What `piece` adds to the answer. `last` ends the answer, and gives up all that was held back."""
        text = self._undecided + piece
        if last:
            ending = next(filter(text.endswith, self._syntax.ends), "")
            text = text.removesuffix(ending)
        placed = self._scan(text, last)
        self._undecided = text[placed:]
        if last:
            if self._follows_call and self._format and not self._format.block[1]:
                self._held = []
            self._abandon()
        pieces = [
            CallPiece(index, call.id, call.name, call.arguments) for index, call in enumerate(self._calls, self._given)
        ]
        self._given += len(pieces)
        added = Reply("".join(self._reasoning), "".join(self._content), tuple(self._calls), tuple(pieces))
        self._reasoning = []
        self._content = []
        self._calls = []
        return added

    def _scan(self, text: str, last: bool) -> int:
        """Sort `text` into its sections. Returns how much of it was used: the rest may be the start of a marker."""
        position = 0
        while True:
            section = self._section
            if self._trim:
                position = _skip(_NEWLINES, text, position)
                self._trim = position == len(text)
            if section.blank:
                start = position
                position = _skip(section.blank, text, start)
                self._held.append(text[start:position])
                found = section.pattern.match(text, position)
            else:
                found = section.pattern.search(text, position)
            if found:
                self._add(text[position : found.start()])
                self._meet(found[0])
                position = found.end()
                continue
            end = len(text) if last else section.undecided(text, position)
            if not section.blank or end == position:
                self._add(text[position:end])
                return end
            self._abandon()

    def _add(self, text: str) -> None:
        if self._section is self._in.reasoning:
            self._reasoning.append(text)
        elif self._section is self._in.content:
            self._content.append(text)
        else:
            self._held.append(text)

    def _meet(self, marker: str) -> None:
        if self._section is self._in.opening:
            self._section = self._in.reasoning
            self._held = []
            self._trim = self._syntax.padded
        elif self._section is self._in.reasoning:
            self._thinking = False
            self._trim = self._syntax.padded
            self._section = self._first_section()
        elif self._format:
            self._meet_markup(self._format, marker)

    def _meet_markup(self, calls: CallFormat, marker: str) -> None:
        tag = marker.lstrip("\n")
        in_gap = self._section is self._in.gap
        if self._section is self._in.value:
            self._hold(marker, self._in.value if marker in calls.escapes else self._in.call)
        elif tag == calls.block[0]:
            if self._has_opener or not in_gap:
                self._abandon()
            self._hold(marker, self._in.gap)
            self._has_opener = True
        elif tag == calls.block[1]:
            self._held = [] if self._follows_call else [*self._held, marker]
            self._abandon()
        elif tag == calls.call[0]:
            if not self._depth:
                self._held = ["".join(self._held) + marker.removesuffix(tag)]  # All that follows is the call.
            self._hold(tag, self._in.call)
            self._depth += 1
        elif tag == calls.call[1]:
            self._hold(marker, self._in.call)
            self._depth -= 1
            if not self._depth:
                self._end_call(calls)
        else:
            self._hold(marker, self._in.value)

    def _hold(self, marker: str, section: _Section) -> None:
        self._held.append(marker)
        self._section = section
        self._follows_call = False

    def _end_call(self, calls: CallFormat) -> None:
        call = calls.read("".join(self._held[1:]))
        if call is None:
            self._abandon()
            return
        if calls.tools.parallel or not self._has_called:
            self._calls.append(call)
        self._section = self._in.gap
        self._held = []
        self._has_opener = False
        self._follows_call = True
        self._has_called = True

    def _abandon(self) -> None:
        """Give out the held text as plain text, since it turned out to be no markup."""
        if self._section is self._in.opening:
            self._section = self._first_section()
            if self._section is self._in.gap:
                return
        else:
            self._section = self._in.content
        held = "".join(self._held)
        self._held = []
        self._add(held)
        self._has_opener = False
        self._follows_call = False
        self._depth = 0

    def _first_section(self) -> _Section:
        if self._thinking:
            return self._in.reasoning
        return self._in.gap if self._format and self._format.bare == "first" else self._in.content


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    return found.end() if (found := pattern.match(text, position)) else position
