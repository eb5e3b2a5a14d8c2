"""Finds stop strings in an answer's text as it arrives, and holds back what may be the start of one."""

from collections.abc import Sequence

from enfilade.runtime.chat.markers import ANSWER_TOKENS
from enfilade.runtime.chat.parser import ReplyParser
from enfilade.runtime.sampling.params import SamplingParams

Pushed = tuple[str, str | None]
"""The text that is now safe to show, and the stop string that ended it, if one did."""


class _Matcher:
    """Knuth, Morris and Pratt's search for one string, so that the work follows the new text."""

    __slots__ = ("_borders", "matched", "stop")

    def __init__(self, stop: str) -> None:
        self.stop = stop
        self.matched = 0
        self._borders = [0, 0]
        """For each length matched so far, the longest shorter start of `stop` that such a match also ends with."""

    def advance(self, text: str) -> int | None:
        """Returns where in `text` the stop string first ends."""
        end = None
        for position, character in enumerate(text, 1):
            self.matched = self._extend(self.matched, character)
            if self.matched == len(self._borders):
                self._borders.append(self._extend(self._borders[-1], character))
            if self.matched == len(self.stop):
                end = end or position
                self.matched = self._borders[self.matched]
        return end

    def _extend(self, length: int, character: str) -> int:
        while length and self.stop[length] != character:
            length = self._borders[length]
        return length + 1 if self.stop[length] == character else 0


class StopStrings:
    """Searches one run of text. With `include`, the text ends after a stop string, and otherwise before it."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._matchers = [_Matcher(stop) for stop in stops]
        self._include = include
        self.held = ""

    def push(self, piece: str, may_stop: bool) -> Pushed:
        if not self._matchers:
            return piece, None
        text, found = self.held + piece, []
        for matcher in self._matchers:
            if (matcher.matched or matcher.stop[0] in piece) and (end := matcher.advance(piece)):
                end += len(self.held)
                found.append((end, end - len(matcher.stop), matcher.stop))
        if found and may_stop:
            end, start, stop = min(found)
            self.held = ""
            return text[: end if self._include else start], stop
        safe = len(text) - max(matcher.matched for matcher in self._matchers)
        self.held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        """Return the text that is held back, and start again."""
        for matcher in self._matchers:
            matcher.matched = 0
        held = self.held
        self.held = ""
        return held


class _ContentStops:
    """Finds stop strings in a chat's answer. Only its content can match, and not its reasoning or its tool calls."""

    def __init__(self, stops: StopStrings, parser: ReplyParser) -> None:
        self._stops = stops
        self._parser = parser
        self._held: list[str] = []
        # Offsets in the answer:
        self._released = 0
        self._searched = 0

    def push(self, piece: str, may_stop: bool, last: bool) -> Pushed:
        self._held.append(piece)
        self._parser.feed(piece, last=last)
        for text, offset, _ in self._parser.prose:
            self._search_from(offset)
            start = offset - len(self._stops.held)
            shown, stop = self._stops.push(text, may_stop)
            if stop is not None:
                return self._release(start + len(shown)), stop
            self._searched += len(text)
        if last:
            return "".join(self._held), None
        self._search_from(self._parser.settled)
        return self._release(self._searched - len(self._stops.held)), None

    def _search_from(self, offset: int) -> None:
        """A stop string does not match across markup."""
        if offset != self._searched:
            self._stops.flush()
        self._searched = offset

    def _release(self, end: int) -> str:
        length = end - self._released
        if length <= 0:
            return ""
        text = "".join(self._held)
        self._held = [text[length:]]
        self._released = end
        return text[:length]


class Stops:
    """A request's stop strings, over one of its answers. They may hold special tokens that the text leaves out."""

    def __init__(self, params: SamplingParams) -> None:
        self._strings = tuple(params.stop or ())
        self._include = params.include_stop_str_in_output
        anywhere = self._strings
        self._in_content = None
        if params.reply_parser:
            # A stop string such as </think> or </tool_call> is markup, so it matches outside the content too.
            anywhere = tuple(stop for stop in self._strings if any(marker in stop for marker in ANSWER_TOKENS))
            if others := [stop for stop in self._strings if stop not in anywhere]:
                self._in_content = _ContentStops(StopStrings(others, self._include), params.reply_parser())
        self._anywhere = StopStrings(anywhere, self._include)
        self._pushed = self._released = 0
        self._hidden: list[range] = []
        """The offsets, in all the text that was pushed, of the special tokens that are still held back."""

    def __bool__(self) -> bool:
        return bool(self._strings)

    def push_special(self, text: str, may_stop: bool) -> Pushed:
        """Push a token that `skip_special_tokens` leaves out of the text. It may still be part of a stop string."""
        if not any(text in stop for stop in self._strings):
            return "", None
        self._hidden.append(range(self._pushed, self._pushed + len(text)))
        return self.push(text, may_stop)

    def push(self, piece: str, may_stop: bool, last: bool = False) -> Pushed:
        """`last` ends the answer, and releases all that was held back."""
        if not self._strings:
            return piece, None
        self._pushed += len(piece)
        text, stop = self._anywhere.push(piece, may_stop)
        if last:
            text += self._anywhere.flush()
        if self._in_content:
            text, earlier = self._in_content.push(text, may_stop, last or stop is not None)
            stop = earlier or stop
        included = len(stop) if stop and self._include else 0
        stop_start = len(text) - included
        return self._visible(text[:stop_start]) + text[stop_start:], stop

    def _visible(self, text: str) -> str:
        """Take the skipped special tokens out of text that is being released."""
        start = self._released
        self._released += len(text)
        for span in reversed(self._hidden):
            text = text[: max(span.start - start, 0)] + text[max(span.stop - start, 0) :]
        self._hidden = [span for span in self._hidden if span.stop > self._released]
        return text
