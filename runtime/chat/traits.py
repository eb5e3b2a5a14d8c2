"""Finds what a template does with a conversation, by rendering short trial ones."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from enfilade.runtime.chat.markers import GEMMA_CALL
from enfilade.runtime.chat.messages import INSTRUCTING

_LOOP_OVER_PARTS = re.compile(r"""\bfor \w+ in \w+(\.content|\[["']content["']\])\s*[-|%]""")
_ID = "call12345"
_USER = {"role": "user", "content": "A question."}
_TEXT = {"role": "assistant", "content": "Some text."}
_CALL = {"id": _ID, "type": "function", "function": {"name": "f", "arguments": {}}}
_CALLS = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "tool_call_id": _ID, "content": "A result."}


@dataclass(frozen=True)
class Traits:
    in_place: frozenset[str]
    """Those of `system` and `developer` that it writes where they stand."""
    alternates: bool
    """It refuses two user messages in a row."""
    awaits_answer: bool
    """It refuses a user message right after a tool's result."""
    drops_stray_results: bool
    """It leaves out a tool's result that does not follow a call."""
    takes_data: bool
    """It shows the whole of a tool's result that is an object."""
    misplaces_text: bool
    """It moves the text before a call behind the call's result, unless the text is a message of its own."""

    @classmethod
    def of(cls, hf: Any, template: str) -> "Traits":
        render = partial(_render, hf, template)
        stray = render(_USER, _RESULT)
        together = render(_USER, _CALLS | _TEXT, _RESULT)
        apart = render(_USER, _TEXT, _CALLS, _RESULT)
        text_then_call = _TEXT["content"] + GEMMA_CALL
        return cls(
            in_place=frozenset(role for role in INSTRUCTING if _is_in_place(hf, template, role)),
            alternates=bool(render(_USER)) and not render(_USER, _USER),
            awaits_answer=bool(together) and not render(_USER, _CALLS, _RESULT, _USER),
            drops_stray_results=bool(stray) and _RESULT["content"] not in stray,
            takes_data="A value." in render(_USER, _CALLS, _RESULT | {"content": {"key": "A value."}}),
            misplaces_text=text_then_call in apart and text_then_call not in together,
        )


def as_parts(messages: list[dict[str, Any]], template: str) -> list[dict[str, Any]]:
    """Some templates take content only as a list of parts."""
    takes_strings = "is string" in template or "is not string" in template
    if _LOOP_OVER_PARTS.search(template) and not takes_strings:
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    return messages


def _is_in_place(hf: Any, template: str, role: str) -> bool:
    roles = (role, role, "user", "assistant", role, "user", role)
    trial = [{"role": each, "content": f"Message {number}."} for number, each in enumerate(roles)]
    return re.findall(r"Message \d\.", _render(hf, template, *trial)) == [message["content"] for message in trial]


def _render(hf: Any, template: str, *messages: dict[str, Any]) -> str:
    """The prompt, or "" if the template refuses the messages."""
    with suppress(Exception):
        return hf.apply_chat_template(as_parts(list(messages), template), chat_template=template, tokenize=False)
    return ""
