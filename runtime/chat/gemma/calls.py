"""Gemma 4's tool calls: `<|tool_call>call:name{town:<|"|>Oslo<|"|>,days:2}<tool_call|>`."""

import re

from enfilade.runtime.chat.blockless_calls import BlocklessCalls
from enfilade.runtime.chat.call_format import CallWriter
from enfilade.runtime.chat.gemma.rules import arguments_rule
from enfilade.runtime.chat.gemma.values import read_container, write_value
from enfilade.runtime.chat.incoming import BLANK, Incoming, Malformed, Reading
from enfilade.runtime.chat.lark import Lark
from enfilade.runtime.chat.markers import GEMMA_CALL, GEMMA_CALL_END
from enfilade.runtime.chat.messages import Call
from enfilade.runtime.chat.tools import Schema

_PREFIX = "call:"
_SPARE_BRACES = re.compile(r"[\s}]*")


class GemmaCalls(BlocklessCalls):
    call = (GEMMA_CALL, GEMMA_CALL_END)

    def read(self, text: Incoming, call: CallWriter) -> Reading[None]:
        text.skip(GEMMA_CALL)
        yield from text.take(BLANK)
        if not (yield from text.accept(_PREFIX, ":")):
            raise Malformed
        name = yield from self.read_name(text)
        if not (yield from text.peek("{", "(")):
            raise Malformed
        call.open(name)
        yield from read_container(text, self.shape(name), call.write)
        yield from text.take(_SPARE_BRACES)
        yield from text.expect(GEMMA_CALL_END)

    @classmethod
    def write_one(cls, call: Call) -> str:
        return _PREFIX + call.name + write_value(call.values()) + GEMMA_CALL_END

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        return f"{lark.text(_PREFIX + name)} {arguments_rule(lark, schema)} {lark.text(GEMMA_CALL_END)}"
