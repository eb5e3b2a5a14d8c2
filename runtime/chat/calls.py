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
from enfilade.runtime.chat.lark import Lark
from enfilade.runtime.chat.messages import Call
from enfilade.runtime.chat.reply import ToolCall
from enfilade.runtime.chat.schema_rules import SchemaRules, copied_size
from enfilade.runtime.chat.tools import Schema, Tools
from enfilade.runtime.sampling.structured import MAX_SIZE

_PYTHON = re.compile(r"True|False|None|[\[{].{0,65536}", re.DOTALL)


class _TaggedCalls(CallFormat):
    head: ClassVar[str]
    """A call's opening tag, to be filled with its `name`."""
    tag: ClassVar[str]
    """An argument's opening tag, to be filled with its `name` and whether it is a `string`."""
    padding: ClassVar[str]
    """On each side of a value."""
    head_pattern: ClassVar[re.Pattern[str]]
    tag_pattern: ClassVar[re.Pattern[str]]

    def read(self, markup: str) -> ToolCall | None:
        if not (head := self.head_pattern.match(markup)) or markers.DSML in head[1]:
            return None
        values: dict[str, str] = {}
        position = head.end()
        while tag := self.tag_pattern.match(markup, position):
            name, end = tag[1], markup.find(self.value[1], tag.end())
            if end < 0 or name in values or markers.DSML in name:
                return None
            text = markup[tag.end() : end].removeprefix(self.padding).removesuffix(self.padding)
            if (value := self._as_json(head[1], tag, text)) is None:
                return None
            values[name], position = value, end + len(self.value[1])
        return ToolCall(head[1], json_object(values)) if markup[position:].lstrip() == self.call[1] else None

    @abstractmethod
    def _as_json(self, function: str, tag: re.Match[str], text: str) -> str | None: ...

    @classmethod
    def can_force(cls, tools: Tools) -> bool:
        are_flat = all(schemas.is_flat(name, schema) for name, schema in tools.schemas.items())
        return are_flat and sum(map(copied_size, tools.schemas.values())) < MAX_SIZE

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        parts, end = [lark.text(self.head.format(name=name) + "\n")], self.padding + self.value[1]
        values = SchemaRules(lark, schema)
        for key, wanted in schema["properties"].items():
            if not (is_text := schemas.is_text(wanted)):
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


class DeepSeekCalls(_TaggedCalls):
    block, call = (markers.CALLS, markers.CALLS_END), (markers.CALL, markers.CALL_END)
    value, padding = (markers.PARAMETER, markers.PARAMETER_END), ""
    head, tag = markers.CALL + ' name="{name}">', markers.PARAMETER + ' name="{name}" string="{string}">'
    head_pattern = re.compile(rf'\s*{markers.CALL}\s+name="(.+?)">')
    tag_pattern = re.compile(rf'\s*{markers.PARAMETER} name="(.*?)" string="(true|false)">', re.DOTALL)

    def _as_json(self, function: str, tag: re.Match[str], text: str) -> str | None:
        return quoted(text) if tag[2] == "true" else text if is_json(text) else None

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "\n".join([cls.block[0], *map(cls._write, calls), cls.block[1]])

    def block_rule(self, lark: Lark, call: str) -> str:
        calls = f'("\\n" {call})' + ("+" if self.tools.parallel else "")
        return " ".join([lark.text("\n\n" + self.block[0]), calls, lark.text("\n" + self.block[1])])


class QwenXmlCalls(_TaggedCalls):
    """Qwen3-Coder's and Qwen3.5's. The tags do not say which values are strings, so the tool's schema must."""

    block, call, bare = (markers.TOOL_CALL, markers.TOOL_CALL_END), ("<function=", "</function>"), "anywhere"
    value, padding = ("<parameter=", "</parameter>"), "\n"
    head, tag = "<function={name}>", "<parameter={name}>"
    head_pattern = re.compile(r"<function=([^<>\n]+)>")
    tag_pattern = re.compile(r"\s*<parameter=([^<>\n]+)>")

    def _as_json(self, function: str, tag: re.Match[str], text: str) -> str:
        root = self.tools.schemas.get(function, {})
        properties = root.get("properties")
        schema = properties.get(tag[1]) if isinstance(properties, Mapping) else None
        if self.tools.forced and isinstance(schema, Mapping):
            return text if not schemas.is_text(schema) and is_json(text) else quoted(text)
        allowed = schemas.types(schema, root)
        if allowed == {"string"} or not (value := _json_or_python(text.strip())):
            return quoted(text)
        fits = "string" not in allowed or schemas.type_of(json.loads(value)) in allowed - {"string"}
        return value if fits else quoted(text)

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "\n".join(f"{cls.block[0]}\n{cls._write(call)}\n{cls.block[1]}" for call in calls)


def _json_or_python(text: str) -> str:
    """As JSON, or empty. Qwen's templates write some values as Python does, and so do its models."""
    if not is_json(text) and _PYTHON.fullmatch(text):
        with suppress(Exception):
            text = quoted(ast.literal_eval(text))
    return text if is_json(text) else ""
