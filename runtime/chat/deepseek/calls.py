"""DeepSeek-V4's tool calls, in which each argument's tag says whether its value is a string."""

import re
from collections.abc import Sequence

from enfilade.runtime.chat.call_format import is_json, quoted
from enfilade.runtime.chat.deepseek import markers
from enfilade.runtime.chat.lark import Lark
from enfilade.runtime.chat.messages import Call
from enfilade.runtime.chat.tagged_calls import TaggedCalls


class DeepSeekCalls(TaggedCalls):
    block = (markers.CALLS, markers.CALLS_END)
    call = (markers.CALL, markers.CALL_END)
    value = (markers.PARAMETER, markers.PARAMETER_END)
    padding = ""
    head = markers.CALL + ' name="{name}">'
    tag = markers.PARAMETER + ' name="{name}" string="{string}">'
    head_pattern = re.compile(rf'\s*{markers.CALL}\s+name="(.+?)">')
    tag_pattern = re.compile(rf'\s*{markers.PARAMETER} name="(.*?)" string="(true|false)">', re.DOTALL)

    def _as_json(self, function: str, tag: re.Match[str], text: str) -> str | None:
        is_string = tag[2] == "true"
        if is_string:
            return quoted(text)
        return text if is_json(text) else None

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "\n".join([cls.block[0], *map(cls._write, calls), cls.block[1]])

    def block_rule(self, lark: Lark, call: str) -> str:
        calls = f'("\\n" {call})' + ("+" if self.tools.parallel else "")
        return " ".join([lark.text("\n\n" + self.block[0]), calls, lark.text("\n" + self.block[1])])
