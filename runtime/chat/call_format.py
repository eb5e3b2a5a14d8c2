"""How a model writes tool calls. The parser and the grammar of a forced call both work from this description."""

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
    """What opens and closes one call."""
    value: ClassVar[tuple[str, ...]]
    """What opens a value, then all that close it."""
    escapes: ClassVar[tuple[str, ...]] = ()
    """Escape sequences, which do not close a value although they hold a closing marker."""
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
        """The call that `markup` spells, or None unless it is one whole call whose arguments make a JSON object."""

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
    """Join values that are JSON already into an object. Parsing them first would change the digits of numbers."""
    return "{" + ", ".join(f"{quoted(name)}: {value}" for name, value in values.items()) + "}"


def is_json(text: str) -> bool:
    """Whether `text` is strict JSON, with no NaN, that would also be accepted when the call comes back in a message."""
    try:
        to_json("the value", json.loads(text, parse_constant=int))  # `int` refuses NaN and the infinities.
    except (ValueError, RecursionError):
        return False
    return True
