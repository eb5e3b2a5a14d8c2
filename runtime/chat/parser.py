"""Splits an answer into reasoning, content and tool calls as its text arrives."""

import re

from enfilade.runtime.chat import markers
from enfilade.runtime.chat.calls import read_call
from enfilade.runtime.chat.reply import Reply, ToolCall


class _Section:
    """A part of an answer, and the markers that mean something in it."""

    def __init__(self, *watched: str) -> None:
        self.pattern = re.compile("|".join(map(re.escape, watched)))
        self._starts = {each[:length] for each in (*watched, markers.EOS) for length in range(1, len(each) + 1)}
        self._longest = max(map(len, self._starts))

    def undecided(self, text: str, start: int) -> int:
        """Where the end of `text` that may be the beginning of a marker, or the final EOS, starts."""
        candidates = range(max(start, len(text) - self._longest), len(text))
        return next((index for index in candidates if text[index:] in self._starts), len(text))


_OPENERS = ("\n\n" + markers.CALLS, "\n" + markers.CALLS, markers.CALLS)
_REASONING = _Section(markers.THINK_END)
_CONTENT = _Section(*_OPENERS)
_CALLS = _Section(*_OPENERS, markers.PARAMETER, markers.CALL_END, markers.CALLS_END)
_VALUE = _Section(markers.PARAMETER_END)


class ReplyParser:
    """Parses one answer, in linear time, to the same result wherever its text is cut. No text makes it raise.

    A call comes out whole, when its closing tag arrives. Markup that makes no call comes out as content, unchanged.
    """

    def __init__(self, thinking: bool) -> None:
        """With `thinking`, the prompt has opened the reasoning and the answer starts inside it."""
        self._section = _REASONING if thinking else _CONTENT
        self._undecided = ""
        self._opener = ""  # The tag that opened a block of calls, until a call follows it.
        self._markup: list[str] = []  # Since that tag or the last call.
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[ToolCall] = []

    def feed(self, piece: str, *, last: bool = False) -> Reply:
        """What `piece` adds to the answer. `last` ends the answer, and gives up all that was held back."""
        text, position = self._undecided + piece, 0
        if last:
            text = text.removesuffix(markers.EOS)
        while found := self._section.pattern.search(text, position):
            self._add(text[position : found.start()])
            self._meet(found[0])
            position = found.end()
        end = len(text) if last else self._section.undecided(text, position)
        self._add(text[position:end])
        self._undecided = text[end:]
        if last:
            self._abandon_block()
        added = Reply("".join(self._reasoning), "".join(self._content), tuple(self._calls))
        self._reasoning, self._content, self._calls = [], [], []
        return added

    def _add(self, text: str) -> None:
        if self._section is _REASONING:
            self._reasoning.append(text)
        elif self._section is _CONTENT:
            self._content.append(text)
        else:
            self._markup.append(text)

    def _meet(self, marker: str) -> None:
        if marker == markers.THINK_END:
            self._section = _CONTENT
        elif marker in _OPENERS:
            self._abandon_block()
            self._section, self._opener = _CALLS, marker
        elif marker in (markers.PARAMETER, markers.PARAMETER_END):
            self._markup.append(marker)
            self._section = _VALUE if marker == markers.PARAMETER else _CALLS
        elif call := read_call(markup := "".join(self._markup) + marker):
            self._calls.append(call)
            self._opener, self._markup = "", []
        else:
            closes_well = markup.lstrip() == markers.CALLS_END and not self._opener
            self._markup = [] if closes_well else [markup]
            self._abandon_block()

    def _abandon_block(self) -> None:
        self._content += [self._opener, *self._markup]
        self._section, self._opener, self._markup = _CONTENT, "", []
