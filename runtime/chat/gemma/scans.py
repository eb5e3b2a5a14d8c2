"""Makes Gemma 4's template write the same prompt in linear time.

For each message it walks over all later ones, and for each result over all the calls before it. That takes seconds for
some hundred messages, and minutes for some thousand.
"""

import re
from functools import lru_cache

from enfilade.runtime.chat.instructions import Shaped

_SCAN = re.compile(
    r"(?P<loop>\{%- for \w in range\(loop\.index0 [^%]*-%\})"
    r"(?=\s*\{%- if (?:not )?(?P<is_done>next_nt\.found|prev_nt\.found|ns_tool_scan\.stopped) -%\})"
)
"""A loop over other messages, whose body does nothing once a flag is set."""
_SEARCH_FOR_CALL = re.compile(
    r"(?<=\{%- for tc in )message\S+(?= -%\}\s*\{%- if tc\.get\('id'\) == follow\.get\('tool_call_id'\) -%\})"
)
"""The calls among which it looks for the one that the result `follow` answers."""


@lru_cache(8)
def with_short_scans(template: str) -> str:
    """The template, with loops that end when they have found what they look for."""
    stopping = _SCAN.sub(r"\g<loop>{%- if \g<is_done> -%}{%- break -%}{%- endif -%}", template)
    return _SEARCH_FOR_CALL.sub(r"follow.get('own_call', \g<0>)", stopping)


def with_own_calls(messages: list[Shaped]) -> list[Shaped]:
    """Give each result the call that the template would search for, in a list that is empty if there is none."""
    linked = []
    calls_by_id: dict[str, list[Shaped]] = {}
    for message in messages:
        if message["role"] == "tool":
            message = message | {"own_call": calls_by_id.get(repr(message.get("tool_call_id")), [])}
        else:
            calls_by_id = {repr(call.get("id")): [call] for call in message.get("tool_calls", ())}
        linked.append(message)
    return linked
