"""What form an answer must take. The names and meanings are vLLM's, but for `after` and `prefix`."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import Any

from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import InvalidRequest

MAX_SIZE = 2**18
"""Characters in a schema, a regex, a grammar or all the choices."""
MAX_NESTING = 100
"""Levels of objects and arrays in a schema."""
MAX_MARKER_LENGTH = 256
_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_NOT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]+', re.DOTALL)
_check = Checks(InvalidRequest)


@dataclass(frozen=True)
class StructuredOutputs:
    """Set exactly one of `json`, `json_object`, `regex`, `choice` and `grammar`."""

    json: Mapping[str, Any] | str | None = None
    """A JSON schema, or its text."""
    json_object: bool = False
    """Any JSON object."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In llguidance's Lark syntax, or in GBNF."""
    after: str | None = None
    """A marker, such as "</think>". The answer is free until it has written that, and constrained from there on."""
    prefix: str | None = None
    """The start of the text that must take the form, if the prompt ends with it. The answer is the rest."""

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "StructuredOutputs":
        """Like the constructor, with a clear error for an unknown field. None is absent."""
        given = {name: value for name, value in values.items() if value is not None}
        _check.known("field of structured_outputs", given, [field.name for field in fields(cls)])
        return cls(**given)

    def __post_init__(self) -> None:
        if self.json_object is None:
            object.__setattr__(self, "json_object", False)
        given = [kind for kind in _KINDS if getattr(self, kind) is not None]
        if not _check.switch("json_object", self.json_object):
            given.remove("json_object")
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise InvalidRequest(f"structured_outputs needs exactly one of {', '.join(_KINDS)}, and has {found}")
        if self.json is not None:
            self.schema_text()
        if self.choice is not None:
            object.__setattr__(self, "choice", _checked_choices(self.choice))
        limits = {"regex": MAX_SIZE, "grammar": MAX_SIZE, "prefix": MAX_SIZE, "after": MAX_MARKER_LENGTH}
        for name, longest in limits.items():
            text = getattr(self, name)
            if text is not None:
                _check_text(name, text, longest)

    def schema_text(self) -> str:
        """The schema that `json` or `json_object` means, as JSON."""
        schema: Any = {"type": "object"} if self.json_object else self.json
        if not isinstance(schema, Mapping | str):
            _check.refuse("json", "a JSON schema or its text", schema)
        try:
            text = schema.removeprefix("\ufeff") if isinstance(schema, str) else _dump(schema)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"the schema cannot be written as JSON: {error}") from None
        _check_text("the schema", text, MAX_SIZE)
        depths = accumulate(1 if bracket in "[{" else -1 for bracket in _NOT_BRACKETS.sub("", text))
        depth = max(depths, default=0)
        if depth > MAX_NESTING:
            raise InvalidRequest(f"the schema is nested {depth} levels deep, and may be {MAX_NESTING} at most")
        try:
            schema = json.loads(text)
        except ValueError as error:
            raise InvalidRequest(f"the schema is not JSON: {error}") from None
        if not isinstance(schema, dict):
            _check.refuse("the schema", "a JSON object", schema)
        return text


StructuredOutputsParams = StructuredOutputs
"""vLLM's name."""


def read_structure(structure: Any) -> StructuredOutputs | None:
    if isinstance(structure, Mapping):
        return StructuredOutputs.from_mapping(structure)
    if structure is not None and not isinstance(structure, StructuredOutputs):
        _check.refuse("structured_outputs", "StructuredOutputs or a mapping", structure)
    return structure


def _dump(schema: Mapping[str, Any]) -> str:
    return json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _check_text(name: str, text: Any, longest: int) -> None:
    if not isinstance(text, str) or not text:
        _check.refuse(name, "a string that is not empty", text)
    if len(text) > longest:
        raise InvalidRequest(f"{name} has {len(text)} characters, and may have {longest} at most")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{name} is not valid Unicode at character {error.start}") from None


def _checked_choices(choices: Any) -> tuple[str, ...]:
    if not isinstance(choices, list | tuple) or not choices or not all(isinstance(each, str) for each in choices):
        _check.refuse("choice", "a list of one or more strings", choices)
    _check_text("choice", "|".join(choices) or "|", MAX_SIZE)
    return tuple(choices)
