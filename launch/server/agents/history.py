"""Gathers an API's items or blocks into chat messages, so that a replayed answer renders as the model wrote it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

NO_MEDIA = "[An image or a file was left out here, because this model reads only text.]"
"""It stands for media in a tool's result. To refuse that would fail every later turn of the agent's session too."""


def join_texts(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


@dataclass
class _Answer:
    reasoning: list[str] = field(default_factory=list)
    content: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)

    def message(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": "".join(self.content)}
        if reasoning := join_texts(self.reasoning):
            message["reasoning_content"] = reasoning
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class History:
    """Adjacent reasoning, text and calls are one assistant message. System messages stay where they stand."""

    def __init__(self) -> None:
        self._entries: list[dict[str, Any] | _Answer] = []

    def messages(self) -> list[dict[str, Any]]:
        return [entry.message() if isinstance(entry, _Answer) else entry for entry in self._entries]

    def add_text(self, role: str, text: str) -> None:
        if role == "assistant":
            answer = self._answer()
            # An answer's one text is split around its calls. Other texts were written apart.
            is_new_paragraph = text and answer.content and not answer.calls
            answer.content.append(f"\n\n{text}" if is_new_paragraph else text)
        elif role == "user":
            self._entries.append({"role": "user", "content": text})
        elif text:
            self._entries.append({"role": "system", "content": text})

    def add_reasoning(self, text: str) -> None:
        if text:
            self._answer().reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._answer().calls.append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self._entries.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _answer(self) -> _Answer:
        last = self._entries[-1] if self._entries else None
        if not isinstance(last, _Answer):
            last = _Answer()
            self._entries.append(last)
        return last


def chat_tool(name: str, description: str, parameters: Any, strict: bool) -> dict[str, Any]:
    """A tool as chat takes it. The schema keeps the order of its keys, which the prompt shows."""
    function: dict[str, Any] = {"name": name}
    if description:
        function["description"] = description
    if parameters is not None:
        function["parameters"] = parameters
    if strict:
        function["strict"] = True
    return {"type": "function", "function": function}
