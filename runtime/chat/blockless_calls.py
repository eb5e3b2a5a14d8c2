"""Calls that have no block around them: each opens with a marker, and its tool's name stands bare."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from enfilade.runtime.chat.call_format import CallFormat
from enfilade.runtime.chat.incoming import Incoming, Malformed, Reading
from enfilade.runtime.chat.lark import Lark
from enfilade.runtime.chat.messages import Call
from enfilade.runtime.chat.tools import Tools

_NAME = re.compile(r'[^\s<>\[\]{}()"]+')
_AFTER_NAME = ("<", "[", "{", "(", "\n")


class BlocklessCalls(CallFormat):
    """`rule` and `write_one` give a call without its opening marker."""

    block = ("", "")
    bare = "anywhere"
    separator: ClassVar[str] = ""
    """What the template writes between calls."""

    def read_name(self, text: Incoming) -> Reading[str]:
        parts: list[str] = []
        yield from text.until(_AFTER_NAME, parts.append)
        name = "".join(parts).strip()
        if not _NAME.fullmatch(name) and name not in self.tools.schemas:
            raise Malformed
        return name

    @classmethod
    @abstractmethod
    def write_one(cls, call: Call) -> str: ...

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return cls.separator.join(cls.call[0] + cls.write_one(call) for call in calls)

    @classmethod
    def can_force(cls, tools: Tools) -> bool:
        return all(map(_NAME.fullmatch, tools.enforced)) and super().can_force(tools)

    def block_rule(self, lark: Lark, call: str, opening: str = "") -> str:
        first = f"{opening or lark.text(self.call[0])} {call}"
        return f"{first} ({lark.text(self.separator + self.call[0])} {call})*" if self.tools.parallel else first
