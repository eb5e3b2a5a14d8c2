"""What the one parser, and the grammar of a forced call, need to know of a model's way to write tool calls."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from enfilade.runtime.chat.lark import Lark
from enfilade.runtime.chat.messages import Call, to_json
from enfilade.runtime.chat.reply import ToolCall
from enfilade.runtime.chat.tools import Schema, Tools


class CallFormat(ABC):
    """Calls stand in a block, and each may hold values in which the other markers mean nothing."""

    block: ClassVar[tuple[str, str]]
    """What opens and closes a block. Either may be empty."""
    call: ClassVar[tuple[str, str]]
    value: ClassVar[tuple[str, ...]]
    """What opens a value, then all that close it."""
    escapes: ClassVar[tuple[str, ...]] = ()
    """What does not close a value."""
    nests: ClassVar[bool] = False
    """Whether the markers of a call also come in pairs inside it."""
    bare: ClassVar[str] = "never"
    """Where in the content a call may start with no block around it: "never", "first" or "anywhere"."""
    gap: ClassVar[str] = r"\s*"
    """What may stand between calls."""

    def __init__(self, tools: Tools | None = None) -> None:
        self.tools = tools or Tools()

    @abstractmethod
    def read(self, markup: str) -> ToolCall | None:
        """None unless `markup` is one whole call whose arguments make a JSON object."""

    @classmethod
    @abstractmethod
    def write(cls, calls: Sequence[Call]) -> str: ...

    @classmethod
    def can_force(cls, tools: Tools) -> bool:
        """Whether `rule` can express these tools."""
        return True

    @abstractmethod
    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        """The grammar of one valid call, as `write` would put it."""

    def block_rule(self, lark: Lark, call: str) -> str:
        """The grammar of a whole answer, made of what the rule `call` matches."""
        block = " ".join([lark.text(self.block[0] + "\n"), call, lark.text("\n" + self.block[1])])
        return f'{block} ("\\n" {block})*' if self.tools.parallel else block


def quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def json_object(values: dict[str, str]) -> str:
    """The values are JSON already, so numbers keep their digits."""
    return "{" + ", ".join(f"{quoted(name)}: {value}" for name, value in values.items()) + "}"


def is_json(text: str) -> bool:
    """Strict JSON, which has no NaN, and within the limits that hold when the call comes back in a message."""
    try:
        to_json("the value", json.loads(text, parse_constant=int))  # `int` refuses NaN and the infinities.
    except (ValueError, RecursionError):
        return False
    return True
