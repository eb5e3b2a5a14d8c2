"""Calls that are written as a JSON object with a name and arguments."""

import json
import re
from collections.abc import Sequence

from enfilade.runtime.chat import markers
from enfilade.runtime.chat.call_format import CallFormat, CallWriter, is_json, quoted
from enfilade.runtime.chat.incoming import Incoming, Malformed, Reading
from enfilade.runtime.chat.json_values import SPACE, collect, read_container, read_key, read_value, retyped
from enfilade.runtime.chat.lark import Lark, json_value
from enfilade.runtime.chat.messages import Call
from enfilade.runtime.chat.tools import Schema
from enfilade.runtime.chat.value_types import Shape

_KEYS = {"arguments", "parameters"}
_LABELS = {"name", "type", "id"}
_UNDECIDED = re.compile(r"[\s}]*(,\s*)?")
_NEXT_MEMBER = re.compile(r'[\s}]*,\s*"')
_LOOKAHEAD = 64


class PlainCalls(CallFormat):
    """Bare objects at the start of the content. Models with no format of their own are asked for this one."""

    block = ("", "")
    call = ("{", "}")
    bare = "first"
    gap = r"[\s;]*"
    key = "arguments"

    def read(self, text: Incoming, call: CallWriter) -> Reading[None]:
        """Arguments go out as they come if the name is before them, as every template has it."""
        name = ""
        members: dict[str, str] = {}
        streamed: list[str] = []

        def stream(fragment: str) -> None:
            streamed.append(fragment)
            call.write(fragment)

        yield from text.expect("{")
        while not members or (yield from text.accept(",")):
            yield from text.take(SPACE)
            key = yield from read_key(text, lambda _: None)
            if key in members or (key in _KEYS and _KEYS & members.keys()):
                raise Malformed
            if key in _KEYS and name and (yield from text.look(1)) == "{":
                call.open(name)
                yield from read_container(text, self.shape(name), stream)
                members[key] = "".join(streamed) + "}"
            else:
                members[key] = yield from collect(lambda keep: read_value(text, Shape(), keep))
            if key == "name":
                name = self._name(members[key])
            yield from text.take(SPACE)
        # Models lose count of braces, so the block's closing tag may stand for the last one.
        if not (yield from text.accept("}")) and not (yield from text.peek(*self.closers())):
            raise Malformed
        arguments = self._arguments(name, members)
        if (yield from ended_early(text, list(members))):
            raise Malformed
        if not streamed:
            call.open(name)
            call.write(retyped(arguments, self.shape(name))[:-1])

    def _name(self, written: str) -> str:
        name = json.loads(written)
        if not isinstance(name, str) or not name or not is_json(written):
            raise Malformed
        # With no tags, only a known tool's name and a call's shape tell a call from an answer that is JSON.
        if self.bare == "first" and name not in self.tools.schemas:
            raise Malformed
        return name

    def _arguments(self, name: str, members: dict[str, str]) -> str:
        """The arguments of a whole call. If some stand beside the name, the call would run without them."""
        given = [members[key] for key in _KEYS & members.keys()]
        others = members.keys() - _KEYS - {"name"}
        if given:
            has_strays = any(self.shape(name).inner(key).is_described for key in others - _LABELS)
        else:
            has_strays = bool(others if self.bare == "first" else others - _LABELS)
            if self.is_constrained(name):  # Its grammar always writes them, so this is an answer that is JSON.
                raise Malformed
        arguments = given[0] if given else "{}"
        if arguments.startswith('"'):
            arguments = json.loads(arguments).strip()
        if not name or has_strays or not arguments.startswith("{") or not is_json(arguments):
            raise Malformed
        return arguments

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "\n".join(cls._head(call.name) + quoted(call.values()) + "}" for call in calls)

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        return f'{lark.text(self._head(name))} {lark.rule(json_value(schema))} "}}"'

    def block_rule(self, lark: Lark, call: str, opening: str = "") -> str:
        return f'{call} ("\\n" {call})*' if self.tools.parallel else call

    @classmethod
    def _head(cls, name: str) -> str:
        return f'{{"name": {quoted(name)}, "{cls.key}": '


def ended_early(text: Incoming, keys: list[str]) -> Reading[bool]:
    """Whether what follows a call, which has these `keys`, shows that a stray brace cut its arguments short."""
    for length in range(1, _LOOKAHEAD):
        ahead = yield from text.look(length)
        if len(ahead) < length or not _UNDECIDED.fullmatch(ahead):
            break
    has_keys_after_arguments = not _KEYS.isdisjoint(keys[:-1]) and keys[-1] != "name"
    return bool(_NEXT_MEMBER.match(ahead)) or (has_keys_after_arguments and ahead.lstrip().startswith("}"))


class FencedCalls(PlainCalls):
    """Gemma 3 has no format either, and tends to put JSON in a Markdown block of code."""

    misspelt_blocks = tuple((f"```{language}", "```") for language in ("json", "tool_code", "tool_call"))


class LlamaCalls(PlainCalls):
    block = (markers.PYTHON_TAG, "")
    key = "parameters"

    def block_rule(self, lark: Lark, call: str, opening: str = "") -> str:
        """One call, since Llama's templates refuse a message with more."""
        return call


class HermesCalls(PlainCalls):
    block = (markers.TOOL_CALL, markers.TOOL_CALL_END)
    bare = "never"
    gap = r"[\s}]*"  # A brace too many is harmless after a whole call.
    block_rule = CallFormat.block_rule

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "\n".join(f"{cls.block[0]}\n{PlainCalls.write([call])}\n{cls.block[1]}" for call in calls)
