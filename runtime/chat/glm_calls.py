"""GLM's tool calls: `<tool_call>name<arg_key>town</arg_key><arg_value>Oslo</arg_value></tool_call>`."""

import re
from collections.abc import Collection

from enfilade.runtime.chat.blockless_calls import BlocklessCalls
from enfilade.runtime.chat.call_format import CallFormat
from enfilade.runtime.chat.incoming import Incoming, Reading
from enfilade.runtime.chat.markers import GLM_KEY, GLM_KEY_END, GLM_VALUE, GLM_VALUE_END, TOOL_CALL, TOOL_CALL_END
from enfilade.runtime.chat.tagged_calls import UntypedTagCalls


class Glm45Calls(UntypedTagCalls, BlocklessCalls):
    """GLM-4.5's and 4.6's, with each tag on a line of its own."""

    call = (TOOL_CALL, TOOL_CALL_END)
    value = (GLM_KEY, GLM_VALUE_END)
    separator = "\n"
    padding = ""
    head = "{name}"
    tag = GLM_KEY + "{name}" + GLM_KEY_END + "\n" + GLM_VALUE
    tag_pattern = re.compile(rf"{GLM_KEY}([^<>\n]+){GLM_KEY_END}\s*{GLM_VALUE}")
    tag_ends = (GLM_VALUE, GLM_VALUE_END, GLM_KEY, TOOL_CALL, TOOL_CALL_END)

    def _read_head(self, text: Incoming) -> Reading[str]:
        text.skip(TOOL_CALL)
        return (yield from self.read_name(text))

    @classmethod
    def version_for(cls, template: str, tokens: Collection[str]) -> type[CallFormat]:
        if GLM_KEY not in template:
            return cls
        return Glm47Calls if GLM_KEY_END + GLM_VALUE in template else Glm45Calls


class Glm47Calls(Glm45Calls):
    """The same on one line. Either class reads both."""

    separator = line_break = ""
    tag = GLM_KEY + "{name}" + GLM_KEY_END + GLM_VALUE
