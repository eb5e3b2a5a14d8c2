"""What the formats that write each argument in a tag of its own need to know of a JSON schema."""

import re
from collections.abc import Mapping
from typing import Any

from enfilade.runtime.chat.call_format import quoted
from enfilade.runtime.chat.tools import Schema

TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
ANY = frozenset([*TYPES.values(), "null"])
DEFINITIONS = ("$defs", "definitions")
NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_FLAT = {*NOTES, *DEFINITIONS, "type", "properties", "required", "additionalProperties"}
_NAME = re.compile(r'[^\s<>"\uff5c]+')
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_MAX_VISITS = 256


def type_of(value: Any) -> str:
    return TYPES.get(type(value), "null")


def types(schema: Any, root: Schema) -> frozenset[str]:
    """The types of value that `schema` may allow. Integers count as numbers."""
    found: set[str] = set()
    pending = [schema]
    for _ in range(_MAX_VISITS):  # References may form a circle.
        if not pending:
            return frozenset(found)
        schema = pending.pop()
        if not isinstance(schema, Mapping):
            return ANY
        if named := schema.get("type"):
            found |= {"number" if each == "integer" else str(each) for each in _list(named)}
        elif "const" in schema or "enum" in schema:
            found |= set(map(type_of, [schema["const"]] if "const" in schema else _list(schema["enum"])))
        elif isinstance(reference := schema.get("$ref"), str):
            pending.append(_follow(reference, root))
        else:
            pending += _list(schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"))
    return ANY


def is_flat(name: str, schema: Schema) -> bool:
    """Whether the schema is no more than a list of arguments, and all names can stand in a tag."""
    properties = schema.get("properties")
    required = schema.get("required") or []
    return (
        schema.keys() <= _FLAT
        and isinstance(schema.get("additionalProperties", False), bool)
        and isinstance(properties, Mapping)
        and all(isinstance(each, Mapping) for each in properties.values())
        and all(isinstance(each, str) and each in properties for each in _list(required))
        and all(_NAME.fullmatch(str(each)) for each in (name, *properties))
        and not _OTHER_REFERENCE.search(quoted(schema))
    )


def is_text(schema: Schema) -> bool:
    """Whether it takes any string, or one out of a list, and nothing else."""
    choices = _list(schema.get("enum", []))
    plain = all(isinstance(each, str) and "<" not in each for each in choices)
    return schema.get("type") == "string" and schema.keys() <= {*NOTES, "type", "enum"} and plain


def _follow(reference: str, root: Any) -> Any:
    for key in reference.split("/")[1:]:
        root = root.get(key) if isinstance(root, Mapping) else None
    return root


def _list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
