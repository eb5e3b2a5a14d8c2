"""Calls that are written as tags, with one for each argument. A string stands in its tag as it is."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from enfilade.runtime.chat import markers, schemas
from enfilade.runtime.chat.call_format import CallFormat, CallWriter
from enfilade.runtime.chat.incoming import BLANK, Incoming, Malformed, Reading
from enfilade.runtime.chat.json_values import read_value
from enfilade.runtime.chat.lark import Lark
from enfilade.runtime.chat.messages import Call
from enfilade.runtime.chat.schema_rules import SchemaRules, Text, as_text, copied_size
from enfilade.runtime.chat.tagged_arguments import Spelling, TaggedArguments
from enfilade.runtime.chat.tools import Schema, Tools
from enfilade.runtime.chat.value_types import Shape
from enfilade.runtime.sampling.structured import MAX_SIZE

_LOOKAHEAD = 128
"""How far past a tag inside a value the text is read, to tell whether the tag ends the value."""
_ANY_NAME = '/[^\\s<>"\uff5c]+/'


class TaggedCalls(CallFormat):
    value: ClassVar[tuple[str, str]]
    """What opens and closes an argument."""
    head: ClassVar[str]
    """A call's opening tag, to be filled with its `name`."""
    tag: ClassVar[str]
    """An argument's opening tag, to be filled with its `name` and whether it is a `string`."""
    padding: ClassVar[str]
    """On each side of a value."""
    line_break: ClassVar[str] = "\n"
    """After a call's opening tag, and after each argument."""
    head_pattern: ClassVar[re.Pattern[str]]
    tag_pattern: ClassVar[re.Pattern[str]]
    tag_ends: ClassVar[tuple[str, ...]]
    """What ends an opening tag, and then all that cannot stand in one."""

    def read(self, text: Incoming, call: CallWriter) -> Reading[None]:
        function = yield from self._read_head(text)
        value_start, value_end = self.value
        # The block's closing tag also ends a call that lacks its own.
        expected = (value_start, self.call[1], *self.closers())
        yield from text.take(BLANK)
        marker = yield from text.peek(*expected)
        if not marker:
            raise Malformed
        call.open(function)
        shape = self.shape(function)
        is_constrained = self.is_constrained(function)
        listed = self.tools.schemas[function].get("properties", {}) if is_constrained else {}
        arguments = TaggedArguments(shape, call.write, unwraps=not is_constrained)
        while marker in (value_start, value_end):
            if marker == value_end:
                text.skip(marker)  # It is doubled.
            else:
                tag = yield from self._read_tag(text, value_start, self.tag_pattern)
                spelling = self._spelling(function, tag, shape.inner(tag[1]))
                arguments.start(tag[1], spelling)
                yield from text.accept(self.padding)
                if spelling == "json" and tag[1] in listed:
                    # A grammar has made it valid JSON, so a closing tag in one of its strings ends nothing.
                    yield from read_value(text, Shape(), arguments.add)
                yield from self._read_value(text, arguments, is_constrained)
                arguments.end()
            yield from text.take(BLANK)
            marker = yield from text.peek(value_end, *expected)
        if not marker:
            raise Malformed
        yield from text.accept(self.call[1])

    def _read_head(self, text: Incoming) -> Reading[str]:
        """Read a call's opening tag, and return the tool's name."""
        return (yield from self._read_tag(text, self.call[0], self.head_pattern))[1]

    def _read_tag(self, text: Incoming, start: str, pattern: re.Pattern[str]) -> Reading[re.Match[str]]:
        parts = [text.skip(start)]
        yield from text.until(self.tag_ends, parts.append)
        parts.append((yield from text.expect(self.tag_ends[0])))
        if not (tag := pattern.fullmatch("".join(parts))):
            raise Malformed
        return tag

    def _read_value(self, text: Incoming, arguments: TaggedArguments, is_constrained: bool) -> Reading[None]:
        """Read through the value's closing tag, or to where the model has evidently left that out."""
        value_start, value_end = self.value
        call_start, call_end = self.call
        closers = (value_end, self.padding + value_end)
        unfinished_closers = tuple(closer.removesuffix(">") + "\n" for closer in closers)
        block_end = "".join(self.line_break + closer for closer in (call_end, self.block[1]) if closer)
        watched: tuple[str, ...] = closers
        if not is_constrained:
            watched += (*unfinished_closers, value_start, "\n" + value_start, "\n" + call_start, block_end)

        while marker := (yield from text.until(watched, arguments.add)):
            if marker in closers or marker in unfinished_closers:
                text.skip(marker)
                return
            if marker == "\n" + call_start:
                # The value quotes a whole call, whose tags are not this call's.
                yield from text.until((call_end,), arguments.add)
                arguments.add((yield from text.expect(call_end)))
                continue
            ahead = yield from text.look(_LOOKAHEAD)
            if marker == block_end:
                after = ahead.removeprefix(marker).lstrip()
                ends_value = after.startswith(self.openers() or call_start) or (not after and len(ahead) < _LOOKAHEAD)
            else:
                tag = self.tag_pattern.match(ahead.removeprefix("\n"))
                ends_value = tag is not None and (marker.startswith("\n") or arguments.awaits(tag[1]))
            if ends_value:
                return
            arguments.add(text.skip(marker))
        raise Malformed

    @abstractmethod
    def _spelling(self, function: str, tag: re.Match[str], shape: Shape) -> Spelling:
        """How the value after an argument's opening tag is written."""

    @classmethod
    def can_force(cls, tools: Tools) -> bool:
        enforced = {name: {"properties": {}, **each} for name, each in tools.schemas.items() if name in tools.enforced}
        are_flat = all(schemas.is_flat(name, schema) for name, schema in enforced.items())
        return are_flat and sum(map(copied_size, enforced.values())) < MAX_SIZE and super().can_force(tools)

    def rule(self, lark: Lark, name: str, schema: Schema) -> str:
        parts = [lark.text(self.head.format(name=name) + self.line_break)]
        if "properties" not in schema and schema.get("additionalProperties", True):
            parts.append(f"{self._any_argument_rule(lark)}*")
        values = SchemaRules(lark, schema)
        for key, wanted in schema.get("properties", {}).items():
            if text := as_text(wanted, schema):
                tagged = self._text_rule(lark, key, text)
            else:
                tagged = f"{lark.text(self._tag(key, False))} {values.rule(wanted)} {self._end_rule(lark)}"
            argument = f"(({tagged}) {lark.text(self.line_break)})"
            parts.append(argument if key in (schema.get("required") or ()) else argument + "?")
        return " ".join([*parts, lark.text(self.call[1])])

    def _end_rule(self, lark: Lark, before: str = "") -> str:
        return lark.text(before + self.padding + self.value[1])

    def _text_rule(self, lark: Lark, key: str, text: Text) -> str:
        value = " | ".join(self._end_rule(lark, choice) for choice in text.choices) or lark.until(self.value[1])
        rule = f"{lark.text(self._tag(key, True))} ({value})"
        return (
            f"{rule} | {lark.text(self._tag(key, False))} {self._end_rule(lark, 'null')}" if text.may_be_null else rule
        )

    def _any_argument_rule(self, lark: Lark) -> str:
        start, _, as_string = self._tag("\0", True).partition("\0")
        _, _, as_json = self._tag("\0", False).partition("\0")
        after_name = " | ".join(map(lark.text, (as_string, as_json)))
        value = f"{lark.until(self.value[1])} {lark.text(self.line_break)}"
        return lark.rule(f"{lark.text(start)} {_ANY_NAME} ({after_name}) {value}")

    @classmethod
    def _tag(cls, name: str, is_string: bool) -> str:
        return cls.tag.format(name=name, string=str(is_string).lower()) + cls.padding

    @classmethod
    def write_one(cls, call: Call) -> str:
        tags = (cls._tag(each.name, each.is_string) + each.text + cls.padding + cls.value[1] for each in call.arguments)
        return cls.line_break.join([cls.head.format(name=call.name), cls.line_break.join(tags), cls.call[1]])


class UntypedTagCalls(TaggedCalls):
    """The tags do not say which values are strings, so the tool's schema must."""

    def _spelling(self, function: str, tag: re.Match[str], shape: Shape) -> Spelling:
        if not self.is_constrained(function):
            return "either" if shape.is_described else "string"
        root = self.tools.schemas[function]
        schema = root.get("properties", {}).get(tag[1])
        if schema is None:
            return "string"
        if text := as_text(schema, root):
            return "either" if text.may_be_null else "string"
        return "json"

    def shape(self, name: str) -> Shape:
        if not self.is_constrained(name):
            return super().shape(name)
        # Under a grammar, only a text that may be null leaves its type open.
        root = self.tools.schemas[name]
        texts = {key: as_text(schema, root) for key, schema in root.get("properties", {}).items()}
        nullable = {
            key: {"enum": [*text.choices, None]} if text.choices else {"type": ["string", "null"]}
            for key, text in texts.items()
            if text and text.may_be_null
        }
        return Shape({"type": "object", "properties": nullable})


class OneBlockCalls(TaggedCalls):
    """All of an answer's calls stand in one block."""

    lead: ClassVar[str]
    """What the template writes before the block."""

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "\n".join([cls.block[0], *map(cls.write_one, calls), cls.block[1]])

    def block_rule(self, lark: Lark, call: str, opening: str = "") -> str:
        calls = f'("\\n" {call})' + ("+" if self.tools.parallel else "")
        return " ".join([opening or lark.text(self.lead + self.block[0]), calls, lark.text("\n" + self.block[1])])


class QwenXmlCalls(UntypedTagCalls):
    """Qwen3-Coder's and Qwen3.5's."""

    block = (markers.TOOL_CALL, markers.TOOL_CALL_END)
    call = ("<function=", "</function>")
    value = ("<parameter=", "</parameter>")
    bare = "anywhere"
    padding = "\n"
    head = "<function={name}>"
    tag = "<parameter={name}>"
    head_pattern = re.compile(r"<function=([^<>\n]+)>")
    tag_pattern = re.compile(r"<parameter=([^<>\n]+)>")
    tag_ends = (">", "<", "\n")

    @classmethod
    def write(cls, calls: Sequence[Call]) -> str:
        return "\n".join(f"{cls.block[0]}\n{cls.write_one(call)}\n{cls.block[1]}" for call in calls)
