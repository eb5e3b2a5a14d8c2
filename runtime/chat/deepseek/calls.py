"""DeepSeek-V4's tool calls, in which each argument's tag says whether its value is a string."""

import re
from collections.abc import Sequence

from enfilade.runtime.chat.deepseek import markers
from enfilade.runtime.chat.lark import Lark
from enfilade.runtime.chat.messages import Call
from enfilade.runtime.chat.tagged_arguments import Spelling
from enfilade.runtime.chat.tagged_calls import TaggedCalls
from enfilade.runtime.chat.value_types import Shape


class DeepSeekCalls(TaggedCalls):
    block = (markers.CALLS, markers.CALLS_END)
    misspelt_blocks = tuple(
        (f"<{markers.DSML}{name}>", f"</{markers.DSML}{name}>") for name in ("toolcalls", "function_calls")
    )
    bare = "anywhere"
    call = (markers.CALL, markers.CALL_END)
    value = (markers.PARAMETER, markers.PARAMETER_END)
    padding = ""
    head = markers.CALL + ' name="{name}">'
    tag = markers.PARAMETER + ' name="{name}" string="{string}">'
    head_pattern = re.compile(rf'{markers.CALL}\s+name="(.+)">')
    tag_pattern = re.compile(rf'{markers.PARAMETER}\s+name="(.*?)"(?:\s+string="(\w*)")?>', re.DOTALL)
    tag_ends = ('">', "<" + markers.DSML, "</" + markers.DSML, markers.DSML)

    def _spelling(self, function: str, tag: re.Match[str], shape: Shape) -> Spelling:
        if tag[2] == "false":
            return "json"
        return "string" if tag[2] == "true" and "string" in shape.types else "either"

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "\n".join([cls.block[0], *map(cls._write, calls), cls.block[1]])

    def block_rule(self, lark: Lark, call: str, opening: str = "") -> str:
        calls = f'("\\n" {call})' + ("+" if self.tools.parallel else "")
        return " ".join([opening or lark.text("\n\n" + self.block[0]), calls, lark.text("\n" + self.block[1])])
