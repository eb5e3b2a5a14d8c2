"""Mistral's tool calls. Older models write one JSON list of them, and newer ones a marker before each."""

import re
from collections.abc import Collection, Sequence

from enfilade.runtime.chat.blockless_calls import BlocklessCalls
from enfilade.runtime.chat.call_format import CallFormat, CallWriter, quoted
from enfilade.runtime.chat.incoming import BLANK, Incoming, Malformed, Reading
from enfilade.runtime.chat.json_calls import PlainCalls, ended_early
from enfilade.runtime.chat.json_values import read_container
from enfilade.runtime.chat.lark import Lark, json_value, literal
from enfilade.runtime.chat.markers import MISTRAL_ARGUMENTS, MISTRAL_CALL_ID, MISTRAL_CALLS
from enfilade.runtime.chat.messages import Call
from enfilade.runtime.chat.mistral.messages import CALL_ID, short_id
from enfilade.runtime.chat.reply import new_call_id
from enfilade.runtime.chat.tools import Schema

_WORD = re.compile(r"\w*")


def _new_id() -> str:
    """The id that the model may write is not used, since it can repeat one."""
    return short_id(new_call_id())


class MistralCalls(BlocklessCalls):
    """`[TOOL_CALLS]name[ARGS]{...}`. Mistral Small 3.2 also writes `[CALL_ID]` and an id after the name."""

    call = (MISTRAL_CALLS, "}")
    new_id = staticmethod(_new_id)

    def read(self, text: Incoming, call: CallWriter) -> Reading[None]:
        text.skip(MISTRAL_CALLS)
        name = yield from self.read_name(text)
        if (yield from text.accept(MISTRAL_CALL_ID)):
            yield from text.take(_WORD)
        yield from text.accept(MISTRAL_ARGUMENTS)
        yield from text.take(BLANK)
        if not (yield from text.peek("{")):
            raise Malformed
        call.open(name)
        yield from read_container(text, self.shape(name), call.write)
        if (yield from ended_early(text, [])):
            raise Malformed

    @classmethod
    def write_one(cls, call: Call) -> str:
        return call.name + MISTRAL_ARGUMENTS + quoted(call.values())

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        call_id = f"({lark.text(MISTRAL_CALL_ID)} /{CALL_ID.pattern}/)?"
        return f"{literal(name)} {call_id} {lark.text(MISTRAL_ARGUMENTS)} {lark.rule(json_value(schema))}"

    @classmethod
    def version_for(cls, template: str, tokens: Collection[str]) -> type[CallFormat]:
        if MISTRAL_CALLS in template:
            return cls if MISTRAL_ARGUMENTS in template else MistralListCalls
        return MistralListCalls if MISTRAL_CALLS in tokens and MISTRAL_ARGUMENTS not in tokens else cls


class MistralListCalls(PlainCalls):
    """`[TOOL_CALLS][{"name": ..., "arguments": {...}, "id": ...}]`, up to Mistral Small 3.1."""

    block = (MISTRAL_CALLS, "]")
    misspelt_blocks = tuple((f"{MISTRAL_CALLS}{space}[", "]") for space in ("", " ", "  ", "\n"))
    bare = "never"
    gap = r"[\s,]*"
    new_id = staticmethod(_new_id)

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return f"{MISTRAL_CALLS}[{', '.join(PlainCalls.write([call]) for call in calls)}]"

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        call_id = f'(/, "id": "{CALL_ID.pattern}"/)?'
        return f'{lark.text(self._head(name))} {lark.rule(json_value(schema))} {call_id} "}}"'

    def block_rule(self, lark: Lark, call: str, opening: str = "") -> str:
        more = f'(", " {call})*' if self.tools.parallel else ""
        return f'{opening or lark.text(MISTRAL_CALLS)} ("[" | " [") {call} {more} "]"'
