"""Grammar rules for the arguments of one tool, in which each of its schema's definitions is compiled once.

llguidance compiles each embedded schema on its own, with its own copy of the definitions. So the objects, arrays and
unions that lead to a `$ref` become rules here, and only the parts that have none are left to it.
"""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from enfilade.runtime.chat.call_format import quoted
from enfilade.runtime.chat.lark import Lark, json_value, literal
from enfilade.runtime.chat.schemas import DEFINITIONS, NOTES
from enfilade.runtime.chat.tools import Schema


class SchemaRules:
    """`root` is the tool's whole schema. Its references all point into its definitions."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark, self._root = lark, root
        self._by_reference: dict[str, str] = {}
        self._undefined: list[str] = []

    def rule(self, schema: Schema) -> str:
        """The name of a rule for one JSON value of `schema`."""
        name = self._value(schema)
        while self._undefined:  # A loop, since a chain of references can be longer than Python's stack.
            reference = self._undefined.pop()
            self._lark.define(self._by_reference[reference], self._value(self._definition(reference)))
        return name

    def _value(self, schema: Any) -> str:
        if not isinstance(schema, Mapping):
            return self._lark.rule(json_value({"allOf": [schema]}))
        schema = {keyword: value for keyword, value in schema.items() if keyword not in NOTES}
        body = self._structure(schema) if any(_references(schema)) else None
        return self._lark.rule(body or json_value(self._standalone(schema)))

    def _structure(self, schema: Schema) -> str | None:
        """None if the schema asks for more than these rules can express."""
        keywords, kind = set(schema), schema.get("type")
        if keywords == {"$ref"} and self._definition(schema["$ref"]) is not None:
            return self._reference(schema["$ref"])
        if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
            return " | ".join(map(self._value, schema["anyOf"]))
        if keywords == {"allOf"} and isinstance(schema["allOf"], list) and len(schema["allOf"]) == 1:
            return self._value(schema["allOf"][0])
        if kind == "array" and keywords == {"type", "items"} and isinstance(schema["items"], Mapping):
            item = self._value(schema["items"])
            return f'"[" ({item} (", " {item})*)? "]"'
        if kind == "object" and keywords <= {"type", "properties", "required", "additionalProperties"}:
            return self._object(schema)
        return None

    def _object(self, schema: Schema) -> str | None:
        """The listed properties, in their order. As among a call's arguments, no others are written."""
        properties, required = schema.get("properties"), schema.get("required", [])
        if not (isinstance(properties, Mapping) and properties and isinstance(required, list)):
            return None
        asks_for_others = schema.get("additionalProperties", False) is not False
        if asks_for_others or any(str(key) not in properties for key in required):
            return None
        # From the last property back: what may follow if an earlier one has been written, and if none has.
        after_some = after_none = '"}"'
        for key in reversed(list(properties)):
            member = self._lark.rule(f"{literal(quoted(key) + ': ')} {self._value(properties[key])} {after_some}")
            if key in required:
                after_some, after_none = f'", " {member}', member
            else:
                after_some = self._lark.rule(f'", " {member} | {after_some}')
                after_none = self._lark.rule(f"{member} | {after_none}")
        return f'"{{" {after_none}'

    def _reference(self, reference: str) -> str:
        if reference not in self._by_reference:
            self._by_reference[reference] = self._lark.reserve()
            self._undefined.append(reference)
        return self._by_reference[reference]

    def _definition(self, reference: Any) -> Any:
        """None unless `reference` names a whole definition."""
        group, name, *deeper = _path(reference)
        found = self._root.get(group) if group in DEFINITIONS and not deeper else None
        return found.get(name) if isinstance(found, Mapping) else None

    def _standalone(self, schema: Schema) -> Schema:
        """With the definitions that it leads to."""
        used: dict[str, dict[str, Any]] = {}
        pending = list(_references(schema))
        while pending:
            group, name, *_ = _path(pending.pop())
            known = self._root.get(group)
            if isinstance(known, Mapping) and name in known and name not in used.setdefault(group, {}):
                used[group][name] = known[name]
                pending += _references(known[name])
        return {**schema, **used}


def _path(reference: Any) -> list[str]:
    """The keys of a JSON pointer, and two at least."""
    keys = [key.replace("~1", "/").replace("~0", "~") for key in unquote(str(reference)).split("/")[1:]]
    return keys + [""] * (2 - len(keys))


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        if isinstance(value.get("$ref"), str):
            yield value["$ref"]
        value = list(value.values())
    for each in value if isinstance(value, list | tuple) else ():
        yield from _references(each)
