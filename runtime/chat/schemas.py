"""What the grammar of a format that writes each argument in a tag needs to know of a JSON schema."""

import re
from collections.abc import Mapping
from typing import Any

from enfilade.runtime.chat.call_format import quoted
from enfilade.runtime.chat.tools import Schema

DEFINITIONS = ("$defs", "definitions")
NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_FLAT = {*NOTES, *DEFINITIONS, "type", "properties", "required", "additionalProperties"}
_NAME = re.compile(r'[^\s<>"\uff5c]+')
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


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
        and refers_only_to_definitions(schema)
    )


def refers_only_to_definitions(schema: Schema) -> bool:
    return not _OTHER_REFERENCE.search(quoted(schema))


def is_text(schema: Schema) -> bool:
    """Whether it takes any string, or one out of a list, and nothing else."""
    choices = _list(schema.get("enum", []))
    plain = all(isinstance(each, str) and "<" not in each for each in choices)
    return schema.get("type") == "string" and schema.keys() <= {*NOTES, "type", "enum"} and plain


def _list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
