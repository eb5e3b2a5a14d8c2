"""What Mistral's templates ask of messages: short call ids, and reasoning inside the content."""

import hashlib
import re
import string
from collections.abc import Mapping
from typing import Any

from enfilade.runtime.chat.markers import MISTRAL_THINK, MISTRAL_THINK_END
from enfilade.runtime.chat.messages import INSTRUCTING, read_content, read_objects, read_text

CALL_ID = re.compile("[A-Za-z0-9]{9}")
_ALPHABET = string.ascii_letters + string.digits


def short_id(given: Any) -> str:
    """Nine letters or digits for any id. They are the same in every request, so the prompt's prefix is too."""
    if isinstance(given, str) and CALL_ID.fullmatch(given):
        return given
    digest = hashlib.sha256(ascii(given).encode()).digest()
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in digest[:9])


def with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    """The older templates refuse any other id, such as one from another model's turn."""
    if message["role"] == "tool":
        return message | {"tool_call_id": short_id(message.get("tool_call_id"))}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short_id(call.get("id"))} for call in message["tool_calls"]]}
    return message


def with_reasoning_in_content(message: dict[str, Any]) -> dict[str, Any]:
    """For a template that reads no field of reasoning, and would lose it."""
    if message["role"] != "assistant" or not message.get("reasoning"):
        return message
    return message | {"content": _thought(message["reasoning"]) + message["content"]}


def with_example_as_text(place: str, message: Mapping[str, Any]) -> Mapping[str, Any]:
    """The system prompt that Mistral recommends for reasoning has a `thinking` part, as an example."""
    content = message.get("content")
    if message.get("role") not in INSTRUCTING or not isinstance(content, list | tuple):
        return message
    parts = list(read_objects(f"{place}.content", content))
    if all(part.get("type") != "thinking" for _, part in parts):
        return message
    return {**message, "content": "".join(_text_of(at, part) for at, part in parts)}


def _text_of(place: str, part: Mapping[str, Any]) -> str:
    if part.get("type") == "thinking":
        return _thought(read_text(f"{place}.thinking", part.get("thinking")))
    return read_content(place, [part])


def _thought(text: str) -> str:
    return MISTRAL_THINK + text + MISTRAL_THINK_END
