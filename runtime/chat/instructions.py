"""Places system and developer messages for a template that takes only one, at the start.

A later one joins the message beside it. Moving it to the start would change the prompt's prefix on every turn, and a
user turn of its own would make templates such as Qwen3.5's drop the reasoning before it.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from enfilade.runtime.chat.call_format import quoted
from enfilade.runtime.chat.messages import INSTRUCTING

Shaped = dict[str, Any]
_HOSTS = ("user", "tool")


def text_of(message: Shaped) -> str:
    """A tool's result may also be data."""
    content = message["content"]
    return content if isinstance(content, str) else quoted(content)


def merge_opening(messages: list[Shaped]) -> list[Shaped]:
    """Make one system message of the system and developer messages at the start."""
    opening = list(takewhile(lambda message: message["role"] in INSTRUCTING, messages))
    if len(opening) < 2:
        return messages
    return [opening[0] | {"role": "system", "content": joined(opening)}, *messages[len(opening) :]]


def fold_late(messages: list[Shaped]) -> list[Shaped]:
    """Add each later one to the user message or tool result before it, or else to the one after it."""
    start = 1 if messages[0]["role"] in INSTRUCTING else 0
    groups: list[list[Shaped]] = []  # Each becomes one message.
    open_to: tuple[str, ...] = ()  # The roles that may join the last group.
    for message in messages[start:]:
        role = message["role"]
        if role not in open_to:
            groups.append([])
            open_to = (*INSTRUCTING, *_HOSTS) if role in INSTRUCTING else ()
        groups[-1].append(message)
        if role in _HOSTS:
            open_to = INSTRUCTING
    return [*messages[:start], *map(_as_one, groups)]


def _as_one(group: list[Shaped]) -> Shaped:
    host = next((message for message in group if message["role"] not in INSTRUCTING), {"role": "user"})
    return host if group == [host] else host | {"content": joined(group)}


def joined(messages: Sequence[Shaped]) -> str:
    return "\n\n".join(filter(None, map(text_of, messages)))
