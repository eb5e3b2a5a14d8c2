"""Writes a call's JSON from arguments that each stand in a tag, as plain text."""

import json
import re
from typing import Literal

from enfilade.runtime.chat.call_format import is_json, quoted
from enfilade.runtime.chat.incoming import Write
from enfilade.runtime.chat.json_values import as_literal, retyped
from enfilade.runtime.chat.value_types import Shape, type_of

Spelling = Literal["string", "json", "either"]
"""How a tag holds its value. With "either", the schema and the text decide."""

_WRAPPERS = ("arguments", "input")
_WORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}
_NUMBER = re.compile(r"[-+.\deE]+")
_HEAD_LENGTH = 64


class TaggedArguments:
    """A string goes out as it comes. Any other value waits for its end. The closing brace is not written."""

    def __init__(self, shape: Shape, write: Write, unwraps: bool) -> None:
        self._shape = shape
        self._unwraps = unwraps
        self._write = write
        self._given: dict[str, str] = {}  # The JSON of each argument that has ended.
        self._name = ""
        self._spelling: Spelling = "string"
        self._parts: list[str] = []
        self._head = ""  # The start of the value, by which a string is told from a literal.
        self._streams = False
        write("{")

    def awaits(self, name: str) -> bool:
        """Whether the tool has this argument, and the call has not given it yet."""
        return self._shape.inner(name).is_described and name != self._name and name not in self._given

    def start(self, name: str, spelling: Spelling) -> None:
        self._name = name
        self._spelling = spelling
        self._parts = []
        self._head = ""
        self._streams = False

    def add(self, text: str) -> None:
        self._parts.append(text)
        if self._streams:
            self._write(quoted(text)[1:-1])
        elif len(self._head) < _HEAD_LENGTH:
            self._head = (self._head + text)[:_HEAD_LENGTH]
            self._streams = self._is_surely_string() and self._name not in self._given and not self._may_wrap()
            if self._streams:
                self._write(self._key(self._name) + quoted("".join(self._parts))[:-1])

    def end(self) -> None:
        text = "".join(self._parts)
        if self._streams:
            self._write('"')
            self._given[self._name] = quoted(text)
            return
        members = self._unwrapped(text) if self._may_wrap() else None
        if members is None:
            members = {self._name: self._as_json(text)}
        for name, value in members.items():
            # An argument that is given again with another value is written again. JSON's readers take the last.
            if self._given.get(name) != value:
                self._write(self._key(name) + value)
                self._given[name] = value

    def _key(self, name: str) -> str:
        return f"{', ' if self._given else ''}{quoted(name)}: "

    def _as_json(self, text: str) -> str:
        shape = self._shape.inner(self._name)
        literal = "" if self._spelling == "string" else as_literal(text, shape)
        if literal and self._spelling == "either" and "string" in shape.types:
            fits = type_of(json.loads(literal)) in shape.types - {"string"}
            literal = literal if fits and not shape.lists(text) else ""
        return retyped(literal, shape) if literal else quoted(text)

    def _is_surely_string(self) -> bool:
        if self._spelling != "either":
            return self._spelling == "string"
        types = self._shape.inner(self._name).types
        head = self._head.strip()
        may_be_literal = (
            not head
            or ("array" in types and head.startswith("["))
            or ("object" in types and head.startswith("{"))
            or (not types.isdisjoint(("integer", "number")) and _NUMBER.fullmatch(head))
            or any(word.startswith(head) for kind in types & _WORDS.keys() for word in _WORDS[kind])
        )
        return "string" in types and not may_be_literal

    def _may_wrap(self) -> bool:
        """DeepSeek-V4 sometimes puts all arguments into one, as JSON."""
        is_candidate = self._unwraps and self._name in _WRAPPERS and not self._given
        return is_candidate and not self._shape.inner(self._name).is_described

    def _unwrapped(self, text: str) -> dict[str, str] | None:
        literal = as_literal(text, Shape())
        members = json.loads(retyped(literal, self._shape)) if literal.startswith("{") else None
        if members is None or not all(self._shape.inner(name).is_described for name in members):
            return None
        values = {name: quoted(value) for name, value in members.items()}
        return values if all(map(is_json, values.values())) else None
