"""Finds the tool calls in a run of text as it arrives."""

import re
from typing import Literal, NamedTuple

from enfilade.runtime.chat.call_format import CallFormat
from enfilade.runtime.chat.incoming import Incoming, Reading, on_new_line
from enfilade.runtime.chat.reasoning import ReasoningTags


class Text(NamedTuple):
    """Text that is part of no whole call."""

    text: str
    offset: int
    was_call: bool = False
    """Whether it is the markup of a call that opened and never closed."""


class Markup(NamedTuple):
    """Text that has been understood, and is not shown."""

    text: str


class Opened(NamedTuple):
    name: str


class Fragment(NamedTuple):
    arguments: str


class Closed(NamedTuple):
    """The call is whole, and its fragments join to a JSON object."""


Event = Text | Markup | Opened | Fragment | Closed
Part = Literal["reasoning", "after reasoning", "whole answer"]


class CallScanner:
    """The text comes out in order, as `Text` or `Markup`, and its calls are reported beside those.

    Outside calls, it drops a repeated tag: `<think>` in the reasoning, and after that a `</think>` that closes nothing.
    With `expects_json`, a text that starts as JSON does is left whole, whatever its strings quote.
    """

    def __init__(self, calls: CallFormat | None, tags: ReasoningTags, part: Part, expects_json: bool = False) -> None:
        self._expects_json = expects_json
        self._calls = calls
        self._tags = tags
        self._part = part
        self._text = Incoming()
        self._events: list[Event] = []
        self._placed = 0
        self._in_call = False
        self._reader = self._read()

    @property
    def settled(self) -> int:
        """No text before this offset will come out later, except as the markup of a call that has opened."""
        return self._text.offset if self._in_call else self._placed

    def feed(self, piece: str, last: bool = False) -> list[Event]:
        self._text.add(piece, last)
        next(self._reader, None)
        events = self._events
        self._events = []
        return events

    def open(self, name: str) -> None:
        self._in_call = True
        self._events.append(Opened(name))

    def write(self, fragment: str) -> None:
        if fragment:
            self._events.append(Fragment(fragment))

    def _read(self) -> Reading[None]:
        calls, tags = self._calls, self._tags
        reasoning_tags = (tags.start, tags.opening, tags.end)
        is_json = self._expects_json and (yield from self._text.look(1)) in ("{", "[", '"')
        watched: tuple[str, ...] = () if self._part == "whole answer" else reasoning_tags
        if calls:
            watched += on_new_line(*calls.openers(), calls.call[0] if calls.bare == "anywhere" else "")
            if calls.bare == "first" and self._part != "reasoning":
                yield from self._read_calls(calls)
        if is_json:
            watched = ()
        quotes_tags = False  # Whether the text has a `<think>` of its own, which the next `</think>` belongs to.
        while marker := (yield from self._text.until(watched, lambda _: self._show())):
            if marker in reasoning_tags:
                self._text.skip(marker)
                is_repeated = self._part == "reasoning" or (marker == tags.end and not quotes_tags)
                if is_repeated:
                    self._text.drain()
                self._show()
                quotes_tags = marker != tags.end
            elif calls:
                yield from self._read_calls(calls)

    def _read_calls(self, calls: CallFormat) -> Reading[None]:
        """Read calls and the tags around them, until something else comes."""
        text, gap = self._text, re.compile(calls.gap)
        openers, closers = calls.openers(), calls.closers()
        has_opener = follows_call = False
        while True:
            yield from text.take(gap)
            marker = yield from text.peek(*openers, *closers, calls.call[0])
            if marker in openers:
                if has_opener:
                    self._show()
                text.skip(marker)
                has_opener, follows_call = True, False
            elif marker == calls.call[0]:
                if not (yield from self._read_call(calls)):
                    return
                has_opener, follows_call = False, True
            else:
                text.skip(marker)
                ends_block = bool(marker) or (not calls.block[1] and not (yield from text.look(1)))
                if follows_call and ends_block:
                    self._hide()
                else:
                    self._show()
                return

    def _read_call(self, calls: CallFormat) -> Reading[bool]:
        try:
            yield from calls.read(self._text, self)
        except ValueError:
            self._show()
            self._in_call = False
            return False
        # Only a whole call gets its closing brace, so no client can take part of one for JSON.
        self._events += [Fragment("}"), Closed()]
        self._hide()
        self._in_call = False
        return True

    def _show(self) -> None:
        if text := self._text.drain():
            self._events.append(Text(text, self._placed, self._in_call))
        self._placed = self._text.offset

    def _hide(self) -> None:
        self._events.append(Markup(self._text.drain()))
        self._placed = self._text.offset
