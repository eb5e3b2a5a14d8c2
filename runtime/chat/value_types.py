"""Which types of value a tool's JSON schema means at each place in its arguments, however the schema is composed."""

from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Annotated, Any
from urllib.parse import unquote

from enfilade.runtime.chat.tools import Schema

ANY = frozenset(["string", "boolean", "integer", "number", "array", "object", "null"])
"""Here "number" is one with a fraction, so a schema's `number` allows both that and "integer"."""
_OF_VALUE = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_OF_NAME = {name: {name} for name in ANY} | {kind.__name__: {name} for kind, name in _OF_VALUE.items()}
_OF_NAME["number"] = _OF_NAME["float"] = {"integer", "number"}

# References may form a circle, and a schema may be huge. What lies past these limits allows any value.
_MAX_VISITS = 512
_MAX_NESTING = 32
_MAX_PATTERNS = 8
_MAX_PATTERN_LENGTH = 256


def type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return _OF_VALUE.get(type(value), "null")


class Shape:
    """What a schema says of one value."""

    def __init__(self, schema: Any = None, root: Schema | None = None) -> None:
        self._schema = schema
        self._root = schema if root is None else root
        self._inner: dict[str | int, Shape] = {}
        self.is_described = schema is not None

    @cached_property
    def types(self) -> frozenset[str]:
        return _Walk(self._root).types(self._schema) or ANY

    def lists(self, text: str) -> bool:
        """Whether an `enum` or a `const` names this string."""
        walk = _Walk(self._root)
        walk.types(self._schema)
        return text in walk.choices

    def inner(self, key: str | int) -> "Shape":
        """The shape of an object's member by its name, or of an array's item by its index."""
        if not self.is_described:
            return self
        if isinstance(key, int):
            key = min(key, _MAX_VISITS)  # No longer tuple is read, so all later items share a shape.
        if key not in self._inner:
            self._inner[key] = Shape(_Walk(self._root).inner(self._schema, key), self._root)
        return self._inner[key]


class _Walk:
    """One pass through a schema's references and combinations."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._visits = 0
        self._patterns = 0
        self.choices: list[Any] = []

    def types(self, schema: Any, nesting: int = 0) -> frozenset[str]:
        if schema is False or (isinstance(schema, Mapping) and schema.get("not") in ({}, True)):
            return frozenset()  # zod writes an optional value as `anyOf` this and its type.
        if not self._enters(schema, nesting):
            return ANY
        found = ANY
        if names := schema.get("type"):
            names = names[: len(_OF_NAME)] if isinstance(names, list | tuple) else [names]
            found = frozenset().union(*(_OF_NAME.get(str(name).lower(), ANY) for name in names))
        if choices := [schema["const"]] if "const" in schema else _short_list(schema.get("enum")):
            self._visits += len(choices) // 16
            self.choices += choices
            found &= set(map(type_of, choices))
        for alternatives in self._conditions(schema):
            found &= frozenset().union(*(self.types(each, nesting + 1) for each in alternatives))
        return found | {"null"} if schema.get("nullable") is True else found

    def inner(self, schema: Any, key: str | int, nesting: int = 0) -> Any:
        """The schema of a member or an item, or None if nothing describes it."""
        if not self._enters(schema, nesting):
            return None
        conditions = self._member(schema, key) if isinstance(key, str) else [_item(schema, key)]
        for alternatives in self._conditions(schema):
            conditions.append(_combined("anyOf", [self.inner(each, key, nesting + 1) for each in alternatives]))
        return _combined("allOf", conditions)

    def _member(self, schema: Schema, name: str) -> list[Any]:
        properties, patterns = schema.get("properties"), schema.get("patternProperties")
        found = [properties[name]] if isinstance(properties, Mapping) and name in properties else []
        if isinstance(patterns, Mapping) and self._patterns + len(patterns) <= _MAX_PATTERNS:
            self._patterns += len(patterns)
            found += [each for pattern, each in patterns.items() if _matches(str(pattern), name)]
        return found or [schema.get("additionalProperties")]

    def _enters(self, schema: Any, nesting: int) -> bool:
        self._visits += 1
        return isinstance(schema, Mapping) and self._visits <= _MAX_VISITS and nesting <= _MAX_NESTING

    def _conditions(self, schema: Schema) -> list[list[Any]]:
        """A value must also fit one schema out of each of these lists."""
        conditions = [[each] for each in _short_list(schema.get("allOf"))]
        conditions += [_short_list(schema.get("anyOf")), _short_list(schema.get("oneOf"))]
        if isinstance(reference := schema.get("$ref"), str):
            conditions.append([_follow(reference, self._root)])
        return [each for each in conditions if each]


def _combined(keyword: str, schemas: list[Any]) -> Any:
    """A branch that only tolerates a member does not count beside one that describes it."""
    described = [each for each in schemas if isinstance(each, Mapping) and each]
    if not described:
        return True if any(each is True or each == {} for each in schemas) else None
    return described[0] if len(described) == 1 else {keyword: described}


def _item(schema: Schema, index: int) -> Any:
    prefix, rest = schema.get("prefixItems"), schema.get("items")
    if isinstance(rest, list | tuple):  # A tuple, as JSON Schema wrote it before 2020.
        prefix, rest = rest, schema.get("additionalItems")
    listed = _short_list(prefix)
    return listed[index] if index < len(listed) else rest


def _matches(pattern: str, name: str) -> bool:
    validate = _validator(pattern) if len(pattern) <= _MAX_PATTERN_LENGTH else None
    try:
        return validate is not None and validate(name) is not None
    except ValueError:
        return False


@lru_cache(64)
def _validator(pattern: str) -> Callable[[str], str] | None:
    """Pydantic matches in linear time. With `re`, one request's pattern could stall the server."""
    from pydantic import StringConstraints, TypeAdapter

    try:
        return TypeAdapter(Annotated[str, StringConstraints(pattern=pattern)]).validate_python
    except Exception:
        return None


def _follow(reference: str, root: Any) -> Any:
    """What a JSON pointer names, or None."""
    document, *keys = unquote(reference).split("/", _MAX_NESTING)
    target = root if document == "#" else None
    for key in keys:
        if isinstance(target, Mapping):
            target = target.get(key.replace("~1", "/").replace("~0", "~"))
        else:
            target = next((each for index, each in enumerate(_short_list(target)) if str(index) == key), None)
    return target


def _short_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) and len(value) <= _MAX_VISITS else []
