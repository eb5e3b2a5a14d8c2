"""What the model said, with its markup taken apart."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object."""
    id: str = field(default_factory=new_call_id, compare=False)
    """Random. A result names it as its `tool_call_id`."""


@dataclass(frozen=True)
class CallPiece:
    """A part of a tool call, given out while the model is still writing the call. It is never taken back."""

    index: int
    """Which of the answer's calls it belongs to, counted from 0. One call's pieces all come before the next's."""
    id: str | None
    name: str | None
    """A call's first piece has its id and name, and the later ones have None for both."""
    arguments: str
    """The fragments of one index join to the call's arguments. One may be empty."""


@dataclass(frozen=True)
class Reply:
    """A whole answer, or what one piece of its text adds."""

    reasoning: str = ""
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    """The calls that ended here, whole."""
    call_pieces: tuple[CallPiece, ...] = field(default=(), compare=False)
    """The calls as they are written, for streaming. One that is cut off or malformed never reaches `tool_calls`."""

    @classmethod
    def join(cls, pieces: Sequence["Reply"]) -> "Reply":
        return cls(
            "".join(piece.reasoning for piece in pieces),
            "".join(piece.content for piece in pieces),
            tuple(call for piece in pieces for call in piece.tool_calls),
            tuple(part for piece in pieces for part in piece.call_pieces),
        )

    def message(self) -> dict[str, Any]:
        """The answer as an assistant message, to carry the conversation on."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message
