"""The opposite of a JSON schema, written without `not`, which llguidance lacks."""

import json
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

TYPES = ("null", "boolean", "number", "string", "array", "object")
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_ESCAPES = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}
_MAX_EXCLUDED_STRINGS = 64
_MAX_EXCLUDED_LENGTH = 64
_MAX_NEGATED_SIZE = 8192
"""In characters. An opposite can be over a hundred times as long, and is made before its cost is counted."""


class Inexpressible(Exception):
    """A keyword has no equivalent among those that llguidance enforces."""


def negate(schema: Any) -> Any:
    """A schema of exactly the values that break `schema`, which has no annotations."""
    if isinstance(schema, bool):
        return not schema
    if not isinstance(schema, Mapping) or len(json.dumps(schema)) > _MAX_NEGATED_SIZE:
        raise Inexpressible
    return any_of([way for keyword, value in schema.items() for way in _ways_to_break(keyword, value)])


def any_of(schemas: list[Any]) -> Any:
    possible = [schema for schema in schemas if schema is not False]
    if len(possible) > 1:
        return {"anyOf": possible}
    return possible[0] if possible else False


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def are_strings(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(each, str) for each in values)


def _ways_to_break(keyword: str, value: Any) -> list[Any]:
    if keyword == "type":
        named = value if isinstance(value, list) else [value]
        if "integer" in named and "number" not in named:
            raise Inexpressible
        return [{"type": kind} for kind in TYPES if kind not in named]
    if keyword == "const":
        return _other_values([value])
    if keyword == "enum" and isinstance(value, list):
        return _other_values(value)
    if keyword == "required" and are_strings(value):
        return [{"type": "object", "properties": {name: False}} for name in value]
    if keyword == "properties" and isinstance(value, Mapping):
        broken = {name: negate(each) for name, each in value.items()}
        return [
            {"type": "object", "properties": {name: each}, "required": [name]}
            for name, each in broken.items()
            if each is not False
        ]
    if keyword in _OPPOSITE_BOUNDS and is_number(value):
        return [{"type": "number", _OPPOSITE_BOUNDS[keyword]: value}]
    if keyword == "anyOf" and isinstance(value, list):
        return [{"allOf": [negate(each) for each in value]}]
    if keyword == "allOf" and isinstance(value, list):
        return [negate(each) for each in value]
    raise Inexpressible


def _other_values(values: list[Any]) -> list[Any]:
    if any(isinstance(each, list | Mapping) for each in values):
        raise Inexpressible
    others: list[Any] = [{"type": "array"}, {"type": "object"}]
    others += [{"const": each} for each in (None, True, False) if not any(value is each for value in values)]

    numbers = sorted(set(filter(is_number, values)))
    for low, high in pairwise([None, *numbers, None]):
        bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
        others.append({"type": "number"} | {name: bound for name, bound in bounds.items() if bound is not None})

    strings = {each for each in values if isinstance(each, str)}
    if len(strings) > _MAX_EXCLUDED_STRINGS or any(len(each) > _MAX_EXCLUDED_LENGTH for each in strings):
        raise Inexpressible
    return [*others, {"type": "string", "pattern": _other_strings(strings)} if strings else {"type": "string"}]


def _other_strings(strings: set[str]) -> str:
    """A pattern for every other string: one that stops short of these, or goes on where none of them does."""
    following: dict[str, set[str]] = {}
    for text in strings:
        for length in range(len(text) + 1):
            following.setdefault(text[:length], set()).update(text[length : length + 1])
    choices = []
    for start, characters in sorted(following.items()):
        other = f"[^{_escaped(''.join(sorted(characters)))}]" if characters else r"[\s\S]"
        choices.append(rf"{_escaped(start)}({other}[\s\S]*)" + ("" if start in strings else "?"))
    return f"^({'|'.join(choices)})$"


def _escaped(text: str) -> str:
    return text.translate(_ESCAPES)
