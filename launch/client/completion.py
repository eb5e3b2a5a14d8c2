"""What a client gets back, and the messages that it sends."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from enfilade.runtime.chat.messages import read_function
from enfilade.runtime.chat.reply import CallPiece, Reply, ToolCall
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.results import Output, TokenLogprobs
from enfilade.runtime.sampling.structured import StructuredOutputs

_MESSAGE_FIELDS = "role", "content", "reasoning_content", "reasoning", "tool_calls", "tool_call_id", "name"
_check = Checks(InvalidRequest)


@dataclass(slots=True)
class Completion(Output):
    """An answer, or in a stream what one round added to it. Parsed reasoning and calls are not in `text`."""

    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    outputs: list["Completion"] = field(default_factory=list, repr=False, compare=False)
    """All `n` answers, in the result of `generate` or `chat`."""
    call_pieces: list[CallPiece] = field(default_factory=list, repr=False, compare=False)
    """The calls as they are written, to show progress."""

    def extend(self, piece: Output) -> None:
        Output.extend(self, piece)
        if isinstance(piece, Completion):
            self.reasoning += piece.reasoning
            self.tool_calls += piece.tool_calls
            self.call_pieces += piece.call_pieces

    def message(self) -> dict[str, Any]:
        """The answer as an assistant message, to carry the conversation on."""
        return Reply(self.reasoning, self.text, tuple(self.tool_calls)).message()


def from_piece(piece: Any) -> Completion:
    stop = piece.WhichOneof("stop_reason")
    return Completion(
        request_id=piece.request_id,
        index=piece.index,
        prompt_tokens=piece.prompt_tokens,
        cached_tokens=piece.cached_tokens,
        token_ids=list(piece.token_ids),
        text=piece.text,
        logprobs=_logprobs(piece.logprobs),
        prompt_logprobs=_logprobs(piece.prompt_logprobs),
        draft_tokens=piece.draft_tokens,
        accepted_tokens=piece.accepted_tokens,
        finish_reason=piece.finish_reason or None,
        stop_reason=getattr(piece, stop) if stop else None,
        reasoning=piece.reasoning,
        tool_calls=[ToolCall(call.name, call.arguments, call.id) for call in piece.tool_calls],
        call_pieces=[
            CallPiece(part.index, part.id or None, part.name or None, part.arguments) for part in piece.call_pieces
        ],
    )


def join(pieces: Iterable[Completion]) -> Completion:
    """The first answer of a stream, with all of them in its `outputs`."""
    answers: dict[int, Completion] = {}
    for piece in pieces:
        if piece.index in answers:
            answers[piece.index].extend(piece)
        else:
            answers[piece.index] = piece
    answers[0].outputs = [answers[index] for index in sorted(answers)]
    return answers[0]


def to_message(message: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `Message`, from one in OpenAI's form."""
    if not isinstance(message, Mapping):
        _check.refuse("each message", "a mapping", message)
    given = {name: value for name, value in message.items() if value is not None}
    _check.known("message field", given, _MESSAGE_FIELDS)
    if "reasoning_content" in given:
        given["reasoning"] = given.pop("reasoning_content")
    parts = given.get("content")
    if isinstance(parts, list | tuple):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" and "text" in part for part in parts):
            _check.refuse("content", "a string or text parts", parts)
        given["content"] = "\n\n".join(part["text"] for part in parts)
    return given | {"tool_calls": [_to_call(call) for call in given.get("tool_calls", ())]}


def to_structure(structure: StructuredOutputs) -> dict[str, Any]:
    """The fields of the protocol's `StructuredOutputs` message."""
    return vars(structure) | {"json": None if structure.json is None else structure.schema_text()}


def to_tool_choice(choice: str | Mapping[str, Any] | None) -> dict[str, Any]:
    """The field of a `ChatRequest` that OpenAI's `tool_choice` means."""
    if isinstance(choice, Mapping):
        return {"tool_name": read_function("tool_choice", choice)["name"]}
    return {"tool_mode": choice}


def _to_call(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        _check.refuse("each tool call", "a mapping with a function", call)
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call.get("id"), "name": function.get("name"), "arguments": text}


def _logprobs(entries: Iterable[Any]) -> list[TokenLogprobs] | None:
    return [
        TokenLogprobs(
            entry.token_id,
            entry.logprob if entry.HasField("logprob") else None,
            dict(zip(entry.top_ids, entry.top_logprobs, strict=True)),
        )
        for entry in entries
    ] or None
