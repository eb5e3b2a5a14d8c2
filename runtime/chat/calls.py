"""Reads the markup of one tool call."""

import json
import re

from enfilade.runtime.chat.markers import CALL, CALL_END, DSML, PARAMETER, PARAMETER_END
from enfilade.runtime.chat.messages import to_json
from enfilade.runtime.chat.reply import ToolCall

_HEAD = re.compile(rf'\s*{CALL}\s+name="(.+?)">')
_PARAMETER = re.compile(rf'\s*{PARAMETER} name="(.*?)" string="(true|false)">', re.DOTALL)


def read_call(markup: str) -> ToolCall | None:
    """None unless `markup` is one whole call whose arguments make a JSON object."""
    if not (head := _HEAD.match(markup)) or DSML in head[1]:
        return None
    values: dict[str, str] = {}
    position = head.end()
    while tag := _PARAMETER.match(markup, position):
        name, end = tag[1], markup.find(PARAMETER_END, tag.end())
        if end < 0 or name in values or DSML in name:
            return None
        value, position = markup[tag.end() : end], end + len(PARAMETER_END)
        if tag[2] == "false" and not _is_json(value):
            return None
        values[name] = _quoted(value) if tag[2] == "true" else value
    if markup[position:].lstrip() != CALL_END:
        return None
    return ToolCall(head[1], "{" + ", ".join(f"{_quoted(name)}: {value}" for name, value in values.items()) + "}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _is_json(text: str) -> bool:
    """Strict JSON, which has no NaN, and within the limits that hold when the call comes back in a message."""
    try:
        to_json("the value", json.loads(text, parse_constant=int))  # `int` refuses NaN and the infinities.
    except (ValueError, RecursionError):
        return False
    return True
