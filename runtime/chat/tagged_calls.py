"""Calls that are written as tags, with one for each argument. A string stands in its tag as it is."""

import ast
import json
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import ClassVar

from enfilade.runtime.chat import markers, schemas
from enfilade.runtime.chat.call_format import CallFormat, is_json, json_object, quoted
from enfilade.runtime.chat.deepseek.markers import DSML
from enfilade.runtime.chat.lark import Lark
from enfilade.runtime.chat.messages import Call
from enfilade.runtime.chat.reply import ToolCall
from enfilade.runtime.chat.schema_rules import SchemaRules, copied_size
from enfilade.runtime.chat.tools import Schema, Tools
from enfilade.runtime.sampling.structured import MAX_SIZE

_PYTHON = re.compile(r"True|False|None|[\[{].{0,65536}", re.DOTALL)


class TaggedCalls(CallFormat):
    head: ClassVar[str]
    """A call's opening tag, to be filled with its `name`."""
    tag: ClassVar[str]
    """An argument's opening tag, to be filled with its `name` and whether it is a `string`."""
    padding: ClassVar[str]
    """On each side of a value."""
    head_pattern: ClassVar[re.Pattern[str]]
    tag_pattern: ClassVar[re.Pattern[str]]

    def read(self, markup: str) -> ToolCall | None:
        head = self.head_pattern.match(markup)
        if not head or DSML in head[1]:
            return None
        function = head[1]
        value_end = self.value[1]
        values: dict[str, str] = {}
        position = head.end()
        while tag := self.tag_pattern.match(markup, position):
            name = tag[1]
            end = markup.find(value_end, tag.end())
            if end < 0 or name in values or DSML in name:
                return None
            text = markup[tag.end() : end].removeprefix(self.padding).removesuffix(self.padding)
            value = self._as_json(function, tag, text)
            if value is None:
                return None
            values[name] = value
            position = end + len(value_end)
        if markup[position:].lstrip() != self.call[1]:
            return None
        return ToolCall(function, json_object(values))

    @abstractmethod
    def _as_json(self, function: str, tag: re.Match[str], text: str) -> str | None:
        """The JSON of an argument whose value is written as `text`, or None if that is malformed."""

    @classmethod
    def can_force(cls, tools: Tools) -> bool:
        are_flat = all(schemas.is_flat(name, schema) for name, schema in tools.schemas.items())
        return are_flat and sum(map(copied_size, tools.schemas.values())) < MAX_SIZE

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        parts = [lark.text(self.head.format(name=name) + "\n")]
        end = self.padding + self.value[1]
        values = SchemaRules(lark, schema)
        for key, wanted in schema["properties"].items():
            is_text = schemas.is_text(wanted)
            if not is_text:
                value = f"{values.rule(wanted)} {lark.text(end)}"
            elif choices := wanted.get("enum"):
                value = f"({' | '.join(lark.text(choice + end) for choice in choices)})"
            else:
                value = lark.until(self.value[1])
            argument = f'({lark.text(self._tag(key, is_text))} {value} "\\n")'
            parts.append(argument if key in (schema.get("required") or ()) else argument + "?")
        return " ".join([*parts, lark.text(self.call[1])])

    @classmethod
    def _tag(cls, name: str, is_string: bool) -> str:
        return cls.tag.format(name=name, string=str(is_string).lower()) + cls.padding

    @classmethod
    def _write(cls, call: Call) -> str:
        tags = (cls._tag(each.name, each.is_string) + each.text + cls.padding + cls.value[1] for each in call.arguments)
        return "\n".join([cls.head.format(name=call.name), "\n".join(tags), cls.call[1]])


class QwenXmlCalls(TaggedCalls):
    """Qwen3-Coder's and Qwen3.5's. The tags do not say which values are strings, so the tool's schema must."""

    block = (markers.TOOL_CALL, markers.TOOL_CALL_END)
    call = ("<function=", "</function>")
    value = ("<parameter=", "</parameter>")
    bare = "anywhere"
    padding = "\n"
    head = "<function={name}>"
    tag = "<parameter={name}>"
    head_pattern = re.compile(r"<function=([^<>\n]+)>")
    tag_pattern = re.compile(r"\s*<parameter=([^<>\n]+)>")

    def _as_json(self, function: str, tag: re.Match[str], text: str) -> str:
        root = self.tools.schemas.get(function, {})
        properties = root.get("properties")
        schema = properties.get(tag[1]) if isinstance(properties, Mapping) else None
        if self.tools.forced and isinstance(schema, Mapping):
            return text if not schemas.is_text(schema) and is_json(text) else quoted(text)
        allowed = schemas.types(schema, root)
        if allowed == {"string"}:
            return quoted(text)
        value = _json_or_python(text.strip())
        if not value:
            return quoted(text)
        fits = "string" not in allowed or schemas.type_of(json.loads(value)) in allowed - {"string"}
        return value if fits else quoted(text)

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "\n".join(f"{cls.block[0]}\n{cls._write(call)}\n{cls.block[1]}" for call in calls)


def _json_or_python(text: str) -> str:
    """A JSON or Python literal as JSON, or "" if it is neither. Qwen's templates and models write both."""
    if not is_json(text) and _PYTHON.fullmatch(text):
        with suppress(Exception):
            text = quoted(ast.literal_eval(text))
    return text if is_json(text) else ""
