"""Makes the branches of a `oneOf` exclude each other, so that it can be enforced as an `anyOf`."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from enfilade.runtime.sampling.schema_negation import TYPES, Inexpressible, are_strings, is_number, negate

_MAX_NEGATED_BRANCHES = 8


def exclusions(schemas: Sequence[Mapping[str, Any]]) -> list[list[Any]]:
    """For each branch, the schemas that its values must also fit in order to fit no other branch."""
    branches = list(map(_Branch, schemas))
    found = []
    for branch in branches:
        needed = [branch.apart_from(other, len(branches)) for other in branches if other is not branch]
        found.append(list({json.dumps(each): each for each in needed if each is not True}.values()))
    return found


class _Branch:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        self.schema = schema
        self.types = _types(schema)
        self.values = _values(schema)
        self.required = dict.fromkeys(schema["required"]) if are_strings(schema.get("required")) else {}
        properties = schema.get("properties")
        self.properties = properties if isinstance(properties, Mapping) else {}
        self.tags = {name: values for name, each in self.properties.items() if (values := _values(each))}
        """The properties that have a list of values, such as a discriminator."""

    def apart_from(self, other: "_Branch", count: int) -> Any:
        """What keeps this branch's values out of `other`. True if they are out of it already."""
        shared_types = self.types & other.types
        if not shared_types or (self.values and other.values and self.values.isdisjoint(other.values)):
            return True
        if shared_types == {"object"}:
            tags = [name for name in self.tags if name in other.tags and self.tags[name].isdisjoint(other.tags[name])]
            if any(name in self.required or name in other.required for name in tags):
                return True
            if tags:  # pydantic does not require a discriminator that has a default.
                return {"required": tags[:1]}
            if any(map(other.forbids, self.required)) or any(map(self.forbids, other.required)):
                return True
            for name in other.required:
                if name not in self.properties and name not in self.required:
                    return {"properties": {name: False}}
        if count > _MAX_NEGATED_BRANCHES:
            raise Inexpressible
        return other.opposite

    @cached_property
    def opposite(self) -> Any:
        return negate(self.schema)

    def forbids(self, name: str) -> bool:
        is_closed = self.schema.get("additionalProperties") is False and "patternProperties" not in self.schema
        return is_closed and name not in self.properties


def _types(schema: Mapping[str, Any]) -> set[str]:
    """The types that a schema may allow. Integers count as numbers."""
    named = schema.get("type", list(TYPES))
    return {"number" if each == "integer" else str(each) for each in (named if isinstance(named, list) else [named])}


def _values(schema: Any) -> set[Any]:
    """All that a schema may allow, if it lists them and they are scalars. Otherwise it is empty."""
    if not isinstance(schema, Mapping):
        return set()
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list) or any(isinstance(each, list | Mapping) for each in values):
        return set()
    return {(is_number(each), each) for each in values}  # In Python, True equals 1.
