"""Grammar rules for the arguments of one tool, in which each of its schema's definitions is compiled once.

llguidance compiles each embedded schema on its own, with its own copy of the definitions. So the objects, arrays and
unions that lead to a `$ref` become rules here, and llguidance gets only the parts with no `$ref`. It also gets any
part that these rules cannot express, such as one with `maxItems`, and each of those costs a copy of the definitions.
"""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

from enfilade.runtime.chat.call_format import quoted
from enfilade.runtime.chat.lark import Lark, json_value, literal
from enfilade.runtime.chat.schemas import DEFINITIONS, NOTES, is_text
from enfilade.runtime.chat.tools import Schema

_NULL = {"type": "null"}


class SchemaRules:
    """`root` is the tool's whole schema. Its references all point into its definitions."""

    comma = ", "

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark = lark
        self._root = root
        self._by_reference: dict[str, str] = {}
        self._undefined: list[str] = []

    @cached_property
    def _takes_apart(self) -> bool:
        inside_arguments, whole_arguments = _copies(self._root)
        return inside_arguments <= whole_arguments

    def rule(self, schema: Schema) -> str:
        """The name of a rule for one JSON value of `schema`."""
        name = self._value(schema)
        while self._undefined:  # A loop, since a chain of references can be longer than Python's stack.
            reference = self._undefined.pop()
            self._lark.define(self._by_reference[reference], self._value(definition(reference, self._root)))
        return name

    def _value(self, schema: Any) -> str:
        if not isinstance(schema, Mapping):
            return self._lark.rule(json_value({"allOf": [schema]}))
        schema = _without_notes(schema)
        is_rule = self._takes_apart and any(_references(schema)) and _parts(schema, self._root) is not None
        return self._lark.rule(self._structure(schema) if is_rule else json_value(self._standalone(schema)))

    def _structure(self, schema: Schema) -> str:
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "items" in schema:
            item = self._value(schema["items"])
            return f'"[" ({item} (", " {item})*)? "]"'
        if "properties" in schema:
            return self._object(schema["properties"], schema.get("required", []))
        return " | ".join(map(self._value, schema.get("anyOf") or schema["allOf"]))

    def _object(self, properties: Schema, required: list[str]) -> str:
        """The listed properties, in their order. As among a call's arguments, no others are written."""
        # From the last property back: what may follow if an earlier one has been written, and if none has.
        after_some = after_none = '"}"'
        for key in reversed(list(properties)):
            member = self._lark.rule(f"{self._key(key)} {self._value(properties[key])} {after_some}")
            if key in required:
                after_some = f'"{self.comma}" {member}'
                after_none = member
            else:
                after_some = self._lark.rule(f'"{self.comma}" {member} | {after_some}')
                after_none = self._lark.rule(f"{member} | {after_none}")
        return f'"{{" {after_none}'

    def _key(self, key: str) -> str:
        return literal(quoted(key) + ": ")

    def _reference(self, reference: str) -> str:
        if reference not in self._by_reference:
            self._by_reference[reference] = self._lark.reserve()
            self._undefined.append(reference)
        return self._by_reference[reference]

    def _standalone(self, schema: Schema) -> Schema:
        """The schema with a copy of each definition that its references lead to."""
        used: dict[str, dict[str, Any]] = {}
        pending = list(_references(schema))
        while pending:
            group, name, *_ = _path(pending.pop())
            known = self._root.get(group)
            if isinstance(known, Mapping) and name in known and name not in used.setdefault(group, {}):
                used[group][name] = known[name]
                pending += _references(known[name])
        return {**schema, **used}


class Text(NamedTuple):
    """An argument that a tag can hold as it is, with no quotes."""

    choices: list[str]
    """Empty if it may be any string."""
    may_be_null: bool


def as_text(schema: Any, root: Schema) -> Text | None:
    """None unless `schema` takes any string or one out of a list, and besides at most null."""
    if not isinstance(schema, Mapping):
        return None
    may_be_null = False
    if schema.keys() == {"anyOf"} and isinstance(branches := schema["anyOf"], list) and len(branches) == 2:
        may_be_null = _NULL in branches
        schema = branches[0] if branches[1] == _NULL else branches[1]
        if not may_be_null or not isinstance(schema, Mapping):
            return None
    if schema.keys() == {"$ref"}:
        schema = definition(schema["$ref"], root)
    if not isinstance(schema, Mapping):
        return None
    if schema.get("type") in (["string", "null"], ["null", "string"]) and schema.keys().isdisjoint(("enum", "const")):
        may_be_null = True
        schema = {**schema, "type": "string"}
    if isinstance(schema.get("const"), str) and "enum" not in schema:
        schema = {"enum": [schema["const"]]} | {key: value for key, value in schema.items() if key != "const"}
    return Text(list(schema.get("enum", [])), may_be_null) if is_text(schema) else None


def copied_size(root: Schema) -> int:
    """The most characters that copies of a tool's definitions take in its rules."""
    definitions = [root[group] for group in DEFINITIONS if group in root]
    if not definitions:
        return 0
    return min(_copies(root)) * len(json.dumps(definitions, ensure_ascii=False, separators=(",", ":")))


def _copies(root: Schema) -> tuple[int, int]:
    """How often the definitions are copied if arguments are taken apart into rules, and if each is embedded whole."""
    arguments = [each for each in root.get("properties", {}).values() if any(_references(each))]
    groups = [root[group] for group in DEFINITIONS if isinstance(root.get(group), Mapping)]
    pending = [*arguments, *(each for group in groups for each in group.values())]
    embedded = 0
    while pending:
        schema = pending.pop()
        if isinstance(schema, Mapping):
            parts = _parts(_without_notes(schema), root)
            if parts is None:
                embedded += any(_references(schema))
            pending += parts or ()
    return embedded, len(arguments)


def _parts(schema: Schema, root: Schema) -> list[Any] | None:
    """The schemas inside one. None if it asks for more than these rules can say."""
    keywords = set(schema)
    kind = schema.get("type")
    if keywords == {"$ref"} and definition(schema["$ref"], root) is not None:
        return []
    if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
        return schema["anyOf"]
    if keywords == {"allOf"} and isinstance(schema["allOf"], list) and len(schema["allOf"]) == 1:
        return schema["allOf"]
    if kind == "array" and keywords == {"type", "items"} and isinstance(schema["items"], Mapping):
        return [schema["items"]]
    if kind == "object" and keywords <= {"type", "properties", "required", "additionalProperties"}:
        properties = schema.get("properties")
        required = schema.get("required", [])
        is_listed = isinstance(required, list) and schema.get("additionalProperties", False) is False
        if is_listed and isinstance(properties, Mapping) and all(str(key) in properties for key in required):
            return list(properties.values())
    return None


def definition(reference: Any, root: Schema) -> Any:
    """The definition that `reference` names, or None if it points anywhere else."""
    group, name, *deeper = _path(reference)
    found = root.get(group) if group in DEFINITIONS and not deeper else None
    return found.get(name) if isinstance(found, Mapping) else None


def _without_notes(schema: Schema) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword not in NOTES}


def _path(reference: Any) -> list[str]:
    """The keys of a JSON pointer, padded with empty ones to two."""
    keys = [key.replace("~1", "/").replace("~0", "~") for key in unquote(str(reference)).split("/")[1:]]
    return keys + [""] * (2 - len(keys))


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        if isinstance(value.get("$ref"), str):
            yield value["$ref"]
        value = list(value.values())
    for each in value if isinstance(value, list | tuple) else ():
        yield from _references(each)
