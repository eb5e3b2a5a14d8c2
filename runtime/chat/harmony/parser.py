"""Splits a Harmony answer into reasoning, content and tool calls as its text arrives."""

import re

from enfilade.runtime.chat.call_format import is_json
from enfilade.runtime.chat.call_scanner import Closed, Fragment, Opened, Text
from enfilade.runtime.chat.harmony.header import Header, read_header, stray_text
from enfilade.runtime.chat.harmony.markers import ASSISTANT, CHANNEL, CONSTRAIN, ENDS, MESSAGE, START
from enfilade.runtime.chat.incoming import BLANK, Incoming, Malformed, Reading
from enfilade.runtime.chat.json_values import read_container
from enfilade.runtime.chat.parser import Calls, ReplyParser, Syntax
from enfilade.runtime.chat.tools import Tools
from enfilade.runtime.chat.value_types import Shape

_CHANNELS = ("analysis", "commentary", "final")
_HEADER_STARTS = (
    *(START, CHANNEL, CONSTRAIN, MESSAGE, "to="),
    *(word + sequel for word in ("assistant", *_CHANNELS) for sequel in (CHANNEL, MESSAGE, " to=")),
)
_MESSAGE_ENDS = (*ENDS, ASSISTANT, *(CHANNEL + channel for channel in _CHANNELS))
"""The model may open its next message without closing the last."""
_FINAL_ENDS = tuple(end + start for end in ENDS for start in (START, CHANNEL))
"""A final message is meant to be the last, so a lone marker in it is only quoted."""
_SPARE_BRACES = re.compile(r"[\s}]*")


class _Recording(Incoming):
    def __init__(self) -> None:
        super().__init__()
        self.message: list[str] = []
        """What has been read of the current message, since a broken call comes out as it was written."""

    def skip(self, seen: str) -> str:
        self.message.append(seen)
        return super().skip(seen)


class HarmonyParser(ReplyParser):
    """The `analysis` channel is reasoning. `final` is content, and so is `commentary` that has no recipient.

    The token that stops an answer is not in its text, so a call is whole if its JSON is, and its message ends there.
    """

    def __init__(self, syntax: Syntax, tools: Tools, open_message: Header | None = None) -> None:
        """With `open_message`, the answer starts in the text of a message whose header is in the prompt."""
        super().__init__(thinking=False, syntax=syntax)
        self._text: _Recording = _Recording()
        self._calls = Calls(tools.parallel)
        self._tools = tools
        self._open_message = open_message
        self._header_offset: int | None = None  # While a header is read, which may turn out to hold content.
        self._has_reasoning = self._has_content = False

    @property
    def settled(self) -> int:
        return self._text.offset if self._header_offset is None else self._header_offset

    def _read(self, thinking: bool) -> Reading[None]:
        if self._open_message:
            yield from self._read_text(self._open_message)
        while (yield from self._text.look(1)):
            yield from self._read_message()

    def _read_message(self) -> Reading[None]:
        text = self._text
        text.message = []
        if (yield from text.accept(*ENDS)):
            return
        self._header_offset = text.offset
        blank = yield from text.take(BLANK)
        if not (yield from text.peek(*_HEADER_STARTS, *ENDS)):
            has_more = bool((yield from text.look(1)))
            self._header_offset = None
            if has_more:
                yield from self._read_text(Header("preamble"), blank)
            return

        parts: list[str] = []
        closer = yield from text.until((MESSAGE, "{", *ENDS), parts.append)
        self._header_offset = None
        written = "".join(parts)
        header = read_header(written, self._tools.schemas)
        stray = "" if (yield from text.accept(MESSAGE)) else stray_text(written)

        if header.kind in ("call", "unknown recipient"):
            if closer:  # Otherwise the answer was cut in the header, and has said nothing.
                yield from self._read_addressed(header)
        elif stray and header.kind != "final":
            yield from self._read_text(Header("reasoning"), stray)
        else:
            yield from self._read_text(header, stray)

    def _read_text(self, header: Header, start: str = "") -> Reading[None]:
        """Read a message of reasoning or content. `start` is what has just been read of its text."""
        text = self._text
        is_reasoning = header.kind == "reasoning"
        separator = "\n" if (self._has_reasoning if is_reasoning else self._has_content) else ""

        def write(piece: str) -> None:
            nonlocal separator
            if is_reasoning:
                self._reasoning += [separator, piece]
                self._has_reasoning = True
            else:
                self._content += [separator, piece]
                self._has_content = True
                self.prose.append(Text(piece, text.offset - len(piece)))
            separator = ""

        if start:
            write(start)
        ends = _MESSAGE_ENDS
        if header.kind == "final":
            is_json_answer = self._syntax.expects_json or (yield from text.look(1)) == "{"
            ends = () if is_json_answer else _FINAL_ENDS  # JSON stays whole, whatever its strings quote.
        yield from text.until(ends, write)

    def _read_addressed(self, header: Header) -> Reading[None]:
        """Read a message to a tool. Unless it is a whole call of a function, its markup is content."""
        text = self._text
        try:
            yield from self._read_call(header)
        except ValueError:
            yield from text.until(_MESSAGE_ENDS, lambda _: None)
            self._content += ["\n" if self._has_content else "", *text.message]
            self._has_content = True

    def _read_call(self, header: Header) -> Reading[None]:
        text, tools, name = self._text, self._tools, header.function
        fragments: list[str] = []

        def write(fragment: str) -> None:
            if fragment:
                fragments.append(fragment)
                self._calls.add(Fragment(fragment))

        yield from text.take(BLANK)
        if header.kind != "call" or (yield from text.look(1)) != "{":
            raise Malformed
        self._calls.add(Opened(name))
        shape = Shape(None if name in tools.enforced else tools.schemas.get(name))
        yield from read_container(text, shape, write)
        yield from text.take(_SPARE_BRACES)
        is_ended = (yield from text.peek(*_MESSAGE_ENDS)) or not (yield from text.look(1))
        if not is_ended or not is_json("".join(fragments) + "}"):
            raise Malformed
        # Only a whole call gets its closing brace, so no client can take part of one for JSON.
        write("}")
        self._calls.add(Closed())
