"""Calls that are written as a JSON object with a name and arguments."""

import json
import re
from collections.abc import Sequence

from enfilade.runtime.chat import markers
from enfilade.runtime.chat.call_format import CallFormat, is_json, quoted
from enfilade.runtime.chat.lark import Lark, json_value
from enfilade.runtime.chat.messages import Call
from enfilade.runtime.chat.reply import ToolCall
from enfilade.runtime.chat.tools import Schema

_BEFORE_ITEM = re.compile(r"\s*[{:,]\s*")
_KEYS = ("arguments", "parameters")


class PlainCalls(CallFormat):
    """Bare objects at the start of the content. Models with no format of their own are asked for this one."""

    block = ("", "")
    call = ("{", "}")
    nests = True
    bare = "first"
    gap = r"[\s;]*"
    value = ('"', '"', "\n")  # A newline closes a string too, so that an unclosed one cannot swallow later calls.
    escapes = ("\\\\", '\\"')
    key = "arguments"

    def read(self, markup: str) -> ToolCall | None:
        members = _members(markup)
        name = json.loads(members.get("name", "null"))
        given = [members[key] for key in _KEYS if key in members]
        if not isinstance(name, str) or not name or not is_json(members["name"]) or len(given) > 1:
            return None
        # With no tags, only a known tool's name and a call's shape tell a call from an answer that is JSON.
        looks_like_call = name in self.tools.schemas and (given or len(members) == 1)
        if self.bare == "first" and not looks_like_call:
            return None
        arguments = given[0] if given else "{}"
        if arguments.startswith('"'):
            arguments = json.loads(arguments).strip()
        return ToolCall(name, arguments) if arguments.startswith("{") and is_json(arguments) else None

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "\n".join(cls._head(call.name) + quoted(call.values()) + "}" for call in calls)

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        return f'{lark.text(self._head(name))} {lark.rule(json_value(schema))} "}}"'

    def block_rule(self, lark: Lark, call: str) -> str:
        return f'{call} ("\\n" {call})*' if self.tools.parallel else call

    @classmethod
    def _head(cls, name: str) -> str:
        return f'{{"name": {quoted(name)}, "{cls.key}": '


class LlamaCalls(PlainCalls):
    block = (markers.PYTHON_TAG, "")
    key = "parameters"

    def block_rule(self, lark: Lark, call: str) -> str:
        """One call, since Llama's templates refuse a message with more."""
        return call


class HermesCalls(PlainCalls):
    block = (markers.TOOL_CALL, markers.TOOL_CALL_END)
    bare = "never"
    gap = CallFormat.gap
    block_rule = CallFormat.block_rule

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "\n".join(f"{cls.block[0]}\n{PlainCalls.write([call])}\n{cls.block[1]}" for call in calls)


def _members(markup: str) -> dict[str, str]:
    """The text of each member's value. It is empty unless `markup` is a JSON object with no key twice."""
    decoder = json.JSONDecoder()
    texts = []
    position = 0
    try:
        names = [name for name, _ in json.loads(markup, object_pairs_hook=list, parse_constant=int)]
        for _ in range(2 * len(names)):
            start = _BEFORE_ITEM.match(markup, position).end()  # type: ignore[union-attr]
            position = decoder.raw_decode(markup, start)[1]
            texts.append(markup[start:position])
    except (ValueError, RecursionError):
        return {}
    return dict(zip(names, texts[1::2], strict=True)) if len(set(names)) == len(names) else {}
