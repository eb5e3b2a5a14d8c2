"""`/v1/messages`: its response, and the events of its stream."""

import json
import math
from typing import Any

from enfilade.launch.server.agents.anthropic.errors import anthropic_error
from enfilade.launch.server.agents.anthropic.request import MessagesBody, chat_fields
from enfilade.launch.server.agents.blocks import Block, Change
from enfilade.launch.server.agents.exchange import TurnExchange, read_chat, server_event
from enfilade.launch.server.openai.served_model import ServedModel
from enfilade.runtime.chat.settings import ChatSettings

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
"""The type of each kind of block's delta, and the field that holds its text."""


class MessageExchange(TurnExchange):
    PREFIX = "msg"

    def __init__(
        self, body: MessagesBody, value: dict[str, Any], served: ServedModel, settings: ChatSettings | None
    ) -> None:
        chat = read_chat(value, chat_fields(body) | {"max_tokens": body.max_tokens, "stop": body.stop_sequences})
        super().__init__(chat, body.model or served.default_name)
        self._open_turn(chat, served, settings)

    def first_events(self) -> str:
        """The cache's share of the prompt is not known yet, so `message_delta` gives the whole usage again."""
        unended = {"stop_reason": None, "stop_sequence": None}
        return server_event("message_start", {"message": self._message([]) | unended})

    def keep_alive(self) -> str:
        return server_event("ping", {})

    def last_events(self) -> str:
        ending = server_event("message_delta", {"delta": self._ending(), "usage": self._usage()})
        return ending + server_event("message_stop", {})

    def error_events(self, error: BaseException) -> str:
        _, body = anthropic_error(error)
        return server_event("error", body)

    def _whole(self) -> dict[str, Any]:
        return self._message([_content(block) for block in self._blocks.all if not block.is_cut]) | self._ending()

    def _message(self, content: list[dict[str, Any]]) -> dict[str, Any]:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self._model}
        return head | {"content": content, "usage": self._usage()}

    def _ending(self) -> dict[str, Any]:
        if self._is_cut:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if any(block.kind == "call" for block in self._blocks.all):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        return {"stop_reason": "stop_sequence" if self._stop_string else "end_turn", "stop_sequence": self._stop_string}

    def _usage(self) -> dict[str, Any]:
        """Unlike OpenAI's, `input_tokens` leaves out those that were cached."""
        return {
            "input_tokens": self._prompt_tokens - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._answer_tokens,
            "output_tokens_details": {"thinking_tokens": self._reasoning_tokens.count},
        }

    def _events(self, change: Change) -> str:
        step, block, text = change
        if step == "open":
            content = _content(block, empty=True)
            return server_event("content_block_start", {"index": block.index, "content_block": content})
        if step == "grow":
            kind, field = _DELTAS[block.kind]
            return _delta(block, {"type": kind, field: text})
        signature = (
            _delta(block, {"type": "signature_delta", "signature": block.id}) if block.kind == "reasoning" else ""
        )
        return signature + server_event("content_block_stop", {"index": block.index})


def _content(block: Block, empty: bool = False) -> dict[str, Any]:
    """With `empty`, as it is when it opens. Clients need thinking to have a signature, but it is never checked."""
    text = "" if empty else block.text
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": "" if empty else block.id}
    if block.kind == "text":
        return {"type": "text", "text": text}
    arguments = json.loads(text or "{}", parse_float=_finite_or_text)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _finite_or_text(number: str) -> float | str:
    """1e999 would be written as Infinity, which is not JSON."""
    return float(number) if math.isfinite(float(number)) else number


def _delta(block: Block, delta: dict[str, str]) -> str:
    return server_event("content_block_delta", {"index": block.index, "delta": delta})
