"""An answer as a row of blocks, of which one is open at a time. Both APIs stream in this shape."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from enfilade.runtime.chat.reply import Reply

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    is_cut: bool = False
    """Whether it is a call that never ended, so that its arguments are not whole."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    fragments: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.fragments)


class Change(NamedTuple):
    step: Literal["open", "grow", "close"]
    block: Block
    text: str = ""


class Blocks:
    def __init__(self) -> None:
        self.all: list[Block] = []
        self._open: Block | None = None
        self._ended_calls: set[str] = set()

    def feed(self, reply: Reply, last: bool) -> Iterator[Change]:
        """The changes that one more piece of the answer makes. Each is made as it is yielded."""
        self._ended_calls.update(call.id for call in reply.tool_calls)
        pieces = reply.call_pieces
        first_new = next((number for number, piece in enumerate(pieces) if piece.id), len(pieces))
        for piece in pieces[:first_new]:  # The rest of the open call comes before any text that follows it.
            yield from self._grow(piece.arguments)
        yield from self._write("reasoning", reply.reasoning)
        yield from self._write("text", reply.content)
        for piece in pieces[first_new:]:
            if piece.id:
                yield from self._start(Block("call", len(self.all), piece.id, piece.name or ""))
            yield from self._grow(piece.arguments)
        if last or (self._open and self._open.call_id in self._ended_calls):
            yield from self._close()

    def _write(self, kind: Kind, text: str) -> Iterator[Change]:
        if text and not (self._open and self._open.kind == kind):
            yield from self._start(Block(kind, len(self.all)))
        yield from self._grow(text)

    def _start(self, block: Block) -> Iterator[Change]:
        yield from self._close()
        self._open = block
        self.all.append(block)
        yield Change("open", block)

    def _grow(self, text: str) -> Iterator[Change]:
        if text and self._open:
            self._open.fragments.append(text)
            yield Change("grow", self._open, text)

    def _close(self) -> Iterator[Change]:
        if block := self._open:
            self._open = None
            block.is_cut = block.kind == "call" and block.call_id not in self._ended_calls
            yield Change("close", block)
