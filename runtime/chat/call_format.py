"""How a model writes tool calls. The parser and the grammar of a forced call both work from this description."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Protocol

from enfilade.runtime.chat.incoming import Incoming, Reading
from enfilade.runtime.chat.lark import Lark
from enfilade.runtime.chat.messages import Call, to_json
from enfilade.runtime.chat.reply import new_call_id
from enfilade.runtime.chat.tools import Schema, Tools
from enfilade.runtime.chat.value_types import Shape


class CallWriter(Protocol):
    def open(self, name: str) -> None:
        """Announce the call, once its text can hardly be anything else. That cannot be taken back."""

    def write(self, fragment: str) -> None:
        """Add to the JSON of its arguments."""


class CallFormat(ABC):
    """Calls stand in a block."""

    block: ClassVar[tuple[str, str]]
    """What opens and closes a block. Either may be empty."""
    misspelt_blocks: ClassVar[tuple[tuple[str, str], ...]] = ()
    """What models also write for `block`, or for more of its start."""
    call: ClassVar[tuple[str, str]]
    """What opens and closes one call."""
    bare: ClassVar[str] = "never"
    """Where in the content a call may start with no block around it: "never", "first" or "anywhere"."""
    gap: ClassVar[str] = r"\s*"
    """What may stand between calls."""
    new_id = staticmethod(new_call_id)

    def __init__(self, tools: Tools | None = None) -> None:
        self.tools = tools or Tools()

    @classmethod
    def version_for(cls, template: str, tokens: Collection[str]) -> type["CallFormat"]:
        """The version of this format that a model writes. One parser's name stands for all of a family's."""
        return cls

    def first_marker(self) -> str:
        """What opens an answer's calls. It is empty for bare JSON."""
        return self.block[0] or (self.call[0] if self.bare == "anywhere" else "")

    def openers(self) -> tuple[str, ...]:
        return tuple(opener for opener, _ in (self.block, *self.misspelt_blocks) if opener)

    def closers(self) -> tuple[str, ...]:
        return tuple(closer for _, closer in (self.block, *self.misspelt_blocks) if closer)

    def is_constrained(self, name: str) -> bool:
        """Whether a grammar held calls of this tool to `rule`. They are then read as written, with nothing mended."""
        return name in self.tools.enforced

    def shape(self, name: str) -> Shape:
        """What gives the arguments of a call their types."""
        return Shape(None if self.is_constrained(name) else self.tools.schemas.get(name))

    @abstractmethod
    def read(self, text: Incoming, call: CallWriter) -> Reading[None]:
        """Read the call that comes next, and write all of its arguments but the closing brace.

        Raises `ValueError` where the text stops being a call, or if it ends first.
        """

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

    def block_rule(self, lark: Lark, call: str, opening: str = "") -> str:
        """The grammar of an answer's calls, each of which matches the rule `call`.

        `opening` matches all that comes before them, with the block's first opener. By default no text does.
        """
        opener = lark.text(self.block[0])
        rest = " ".join(['"\\n"', call, lark.text("\n" + self.block[1])])
        first = f"{opening or opener} {rest}"
        return f'{first} ("\\n" {opener} {rest})*' if self.tools.parallel else first


def quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def is_json(text: str) -> bool:
    """Whether `text` is strict JSON, with no NaN, that would also be accepted when the call comes back in a message."""
    try:
        to_json("the value", json.loads(text, parse_constant=int))  # `int` refuses NaN and the infinities.
    except (ValueError, RecursionError):
        return False
    return True
