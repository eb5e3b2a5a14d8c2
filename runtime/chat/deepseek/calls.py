"""DeepSeek-V4's tool calls, in which each argument's tag says whether its value is a string."""

import re

from enfilade.runtime.chat.deepseek import markers
from enfilade.runtime.chat.tagged_arguments import Spelling
from enfilade.runtime.chat.tagged_calls import OneBlockCalls
from enfilade.runtime.chat.value_types import Shape


class DeepSeekCalls(OneBlockCalls):
    block = (markers.CALLS, markers.CALLS_END)
    misspelt_blocks = tuple(
        (f"<{markers.DSML}{name}>", f"</{markers.DSML}{name}>") for name in ("toolcalls", "function_calls")
    )
    bare = "anywhere"
    call = (markers.CALL, markers.CALL_END)
    value = (markers.PARAMETER, markers.PARAMETER_END)
    lead = "\n\n"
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
