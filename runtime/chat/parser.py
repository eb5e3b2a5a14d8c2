"""Splits an answer into reasoning, content and tool calls as its text arrives."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from enfilade.runtime.chat.call_format import CallFormat
from enfilade.runtime.chat.call_scanner import CallScanner, Closed, Event, Fragment, Markup, Opened, Part, Text
from enfilade.runtime.chat.incoming import BLANK, Incoming, Reading, on_new_line
from enfilade.runtime.chat.reasoning import DEEPSEEK_V4_TAGS, ReasoningTags
from enfilade.runtime.chat.reply import CallPiece, Reply, ToolCall, new_call_id

_NEWLINES = re.compile(r"\n*")


@dataclass(frozen=True)
class Syntax:
    """What markup an answer may hold."""

    calls: CallFormat | None = None
    may_think: bool = False
    """Whether the answer itself may open its reasoning."""
    tags: ReasoningTags = DEEPSEEK_V4_TAGS
    ends: Sequence[str] = ()
    """Texts that are dropped from the answer's end."""
    follows_reasoning: bool = False
    """Whether the prompt ends with the reasoning's closing tag, which the answer may then repeat."""
    expects_json: bool = False
    """Whether the request's `response_format` asks for JSON."""


class ReplyParser:
    """Parses one answer, in linear time, to the same result wherever its text is cut. No text makes it raise.

    A call comes out in `call_pieces` as it is written, and in `tool_calls` when it ends. Markup that makes no whole
    call comes out as content, unchanged. If pieces of it were given out, they never join to valid JSON.
    """

    def __init__(self, thinking: bool, *, syntax: Syntax) -> None:
        """With `thinking`, the prompt has opened the reasoning and the answer starts inside it."""
        self._syntax = syntax
        self._end_starts = {end[:length] for end in syntax.ends for length in range(1, len(end) + 1)}
        self._longest_end = max(map(len, syntax.ends), default=0)
        self._tail = ""  # What may be the final EOS.
        self._text = Incoming()
        self._reader = self._read(thinking)
        self._content_scanner: CallScanner | None = None
        self._content_offset = 0
        self._draft: list[Event] = []  # The calls that the reasoning ends with so far.
        calls = syntax.calls
        self._calls = Calls(calls.tools.parallel, calls.new_id) if calls else Calls(parallel=True)
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self.prose: list[Text] = []
        """The content that the last piece added, with its offsets in the answer. A broken call's markup is left out."""

    @property
    def settled(self) -> int:
        """The offset in the answer before which no more `prose` will come."""
        return self._content_offset + (self._content_scanner.settled if self._content_scanner else 0)

    def feed(self, piece: str, *, last: bool = False) -> Reply:
        """What `piece` adds to the answer. `last` ends the answer, and gives up all that was held back."""
        self.prose = []
        self._text.add(self._without_end(piece, last), last)
        next(self._reader, None)
        self._text.drain()
        added = Reply("".join(self._reasoning), "".join(self._content), *self._calls.take())
        self._reasoning = []
        self._content = []
        return added

    def _without_end(self, piece: str, last: bool) -> str:
        text = self._tail + piece
        if last:
            return text.removesuffix(next(filter(text.endswith, self._syntax.ends), ""))
        candidates = range(max(0, len(text) - self._longest_end), len(text))
        certain = next((index for index in candidates if text[index:] in self._end_starts), len(text))
        self._tail = text[certain:]
        return text[:certain]

    def _read(self, thinking: bool) -> Reading[None]:
        text, syntax, tags = self._text, self._syntax, self._syntax.tags
        if syntax.may_think or syntax.follows_reasoning:
            yield from text.accept(tags.lead)
        blank = ""  # Read in looking for a tag. It belongs to what follows.
        if syntax.may_think:
            blank = yield from text.take(BLANK)
            if (yield from text.peek(tags.start, tags.end)):
                thinking, blank = True, ""
        elif syntax.follows_reasoning and not thinking:
            thinking = bool((yield from text.peek(tags.end)))

        part: Part = "after reasoning" if thinking else "whole answer"
        while thinking:
            self._reasoning.append(blank)
            yield from self._read_reasoning()
            blank = yield from self._decide_draft()
            thinking = not blank and bool((yield from text.peek(tags.start, tags.end)))

        self._content_offset = text.offset - len(blank)
        self._content_scanner = scanner = CallScanner(syntax.calls, tags, part, syntax.expects_json)
        self._add_content(scanner.feed(blank))
        yield from text.until((), lambda piece: self._add_content(scanner.feed(piece)))
        self._add_content(scanner.feed("", last=True))

    def _read_reasoning(self) -> Reading[None]:
        """Read through the first closing tag, even one inside a call."""
        text, tags = self._text, self._syntax.tags
        scanner = CallScanner(self._syntax.calls, tags, "reasoning")

        def scan(piece: str) -> None:
            self._add_reasoning(scanner.feed(piece))
            self._content_offset = text.offset

        if (yield from text.accept(tags.start, tags.opening, tags.opening.rstrip())) and tags.padded:
            yield from text.take(_NEWLINES)
        text.skip((yield from text.until(on_new_line(tags.end) if tags.padded else (tags.end,), scan)))
        self._add_reasoning(scanner.feed("", last=True))
        if tags.padded:
            yield from text.take(_NEWLINES)

    def _decide_draft(self) -> Reading[str]:
        """Calls at the end of the reasoning are real if the answer ends there too. Returns blank text after them."""
        if not self._draft:
            return ""
        blank = yield from self._text.take(BLANK)
        # Under such a grammar the reasoning is free, and only a limit can end the answer there.
        calls = self._syntax.calls
        is_unchecked = self._syntax.expects_json or bool(calls and calls.tools.forced)
        if (yield from self._text.look(1)) or is_unchecked:
            self._discard_draft()
            return blank
        for event in self._draft:
            self._calls.add(event)
        return ""

    def _add_reasoning(self, events: list[Event]) -> None:
        for event in events:
            self._draft.append(event)
            if isinstance(event, Text) and (len(self._draft) == 1 or event.text.strip()):
                self._discard_draft()

    def _discard_draft(self) -> None:
        """The model went on, so it only thought about those calls."""
        self._reasoning += [event.text for event in self._draft if isinstance(event, Text | Markup)]
        self._draft = []

    def _add_content(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Text):
                self._content.append(event.text)
                if not event.was_call:
                    self.prose.append(Text(event.text, self._content_offset + event.offset))
            else:
                self._calls.add(event)


class Calls:
    """Numbers an answer's calls, and joins what one piece of text adds to each."""

    def __init__(self, parallel: bool, new_id: Callable[[], str] = new_call_id) -> None:
        self._parallel = parallel
        self._new_id = new_id
        self._is_full = False
        self._opened: list[ToolCall] = []
        self._fragments: list[str] = []  # Of the latest call.
        self._new_fragments: dict[int, list[str]] = {}
        self._announced = 0
        self._closed: list[ToolCall] = []

    def add(self, event: Event) -> None:
        if self._is_full:
            return
        if isinstance(event, Opened):
            self._new_fragments[len(self._opened)] = []
            self._opened.append(ToolCall(event.name, "", self._new_id()))
            self._fragments = []
        elif isinstance(event, Fragment):
            self._new_fragments.setdefault(len(self._opened) - 1, []).append(event.arguments)
            self._fragments.append(event.arguments)
        elif isinstance(event, Closed):
            self._closed.append(replace(self._opened[-1], arguments="".join(self._fragments)))
            self._is_full = not self._parallel

    def take(self) -> tuple[tuple[ToolCall, ...], tuple[CallPiece, ...]]:
        """The calls that have ended, and the pieces that have come, since the last time."""
        pieces = []
        for index, fragments in self._new_fragments.items():
            call = self._opened[index]
            call_id, name = (call.id, call.name) if index >= self._announced else (None, None)
            pieces.append(CallPiece(index, call_id, name, "".join(fragments)))
        closed = tuple(self._closed)
        self._announced = len(self._opened)
        self._new_fragments = {}
        self._closed = []
        return closed, tuple(pieces)
