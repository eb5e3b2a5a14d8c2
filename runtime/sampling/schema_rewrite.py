"""Rewrites a JSON schema, as pydantic, zod or an MCP server makes it, in the keywords that llguidance enforces.

Every value of the result is a value of the original. A keyword that has no equivalent stays, for llguidance to refuse
by name.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.sampling.schema_negation import Inexpressible, any_of, are_strings, is_number, negate
from enfilade.runtime.sampling.schema_unions import exclusions

Schema = dict[str, Any]
_HOLD_SCHEMAS = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "additionalItems"}
_HOLD_SCHEMAS |= {"contains", "unevaluatedItems", "additionalProperties", "unevaluatedProperties", "propertyNames"}
_HOLD_SCHEMAS_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_KEYWORDS = {*_HOLD_SCHEMAS, *_HOLD_SCHEMAS_BY_NAME, *_BOUNDS, "$ref", "$dynamicRef", "$recursiveRef", "type", "enum"}
_KEYWORDS |= {"const", "multipleOf", "minLength", "maxLength", "pattern", "format", "minItems", "maxItems", "required"}
_KEYWORDS |= {"uniqueItems", "minContains", "maxContains", "minProperties", "maxProperties", "dependentRequired"}
"""All that can restrict a value. Any other key is an annotation."""
_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"}
_LARGEST_BOUND = 9 * 10**18
"""llguidance counts in 64 bits."""
_LOOK_AHEADS = {
    r"^(?!^[-+.]*$)": r"[^-+.]",  # pydantic's Decimal.
    r"^(?!\.)(?!.*\.\.)": r"^([^.]+\.)*[^.]*$",  # zod's email.
}
_ESCAPES_AND_CLASSES = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?", re.DOTALL)
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_MAX_LINKS = 8
_WORK_PER_CHARACTER = 32
"""How many characters may be copied or compared for each one of a schema, so that rewriting takes linear time."""
_WORK_FOR_ANY = 2**15


class _NamedReference(Exception):
    """A schema refers to its parts by `$id` or `$anchor`, which only llguidance resolves."""


def enforceable(schema: Mapping[str, Any]) -> Schema:
    """The schema with no annotations, and with all that its references lead to under `$defs`."""
    text = json.dumps(dict(schema))
    try:
        return _Rewriter(json.loads(text), _WORK_FOR_ANY + _WORK_PER_CHARACTER * len(text)).run()
    except _NamedReference:
        return dict(schema)


class _Rewriter:
    def __init__(self, root: Schema, max_work: int) -> None:
        self._root = root
        self._max_work = max_work
        self._names: dict[tuple[str, str], str] = {}
        self._pending: list[tuple[str, Any, list[Any]]] = []
        self._work = 0
        self._has_inner_id = False

    def run(self) -> Schema:
        rewritten = self._rewrite(self._resolved(self._root))
        result = rewritten if isinstance(rewritten, dict) else {"allOf": [rewritten]}
        definitions = {}
        while self._pending:  # A loop, since a chain of references can be longer than Python's stack.
            name, target, conditions = self._pending.pop()
            definitions[name] = _all_of(self._rewrite(target), conditions)
        if definitions and self._has_inner_id:
            raise _NamedReference
        if definitions:
            result["$defs"] = definitions
        if "x-guidance" in self._root:
            result["x-guidance"] = self._root["x-guidance"]
        return result

    def _rewrite(self, given: Any, negated: bool = False) -> Any:
        """A `oneOf` may lose some of its values. So it stays as it is in a schema that will be `negated`."""
        if not isinstance(given, dict):
            return given
        self._has_inner_id |= "$id" in given and given is not self._root
        schema = _restrictions(given)
        conditions = []
        # These two look through references, so they come before the references are renamed.
        with suppress(Inexpressible):
            schema = self._without_property_names(schema)
        with suppress(Inexpressible):
            if isinstance(schema.get("oneOf"), list) and not negated:
                conditions.append(self._union(schema))
                del schema["oneOf"]
        tests: Schema = {keyword: schema.pop(keyword) for keyword in ("not", "if") if keyword in schema}
        schema = _with_parts(schema, partial(self._rewrite, negated=negated))
        schema |= _with_parts(tests, partial(self._rewrite, negated=True))
        if isinstance(schema.get("$ref"), str):
            schema["$ref"] = self._define(schema["$ref"], [])
        for replace_keyword in (_not, _conditional, _dependencies, _look_ahead):
            with suppress(Inexpressible):
                equivalent = replace_keyword(schema)
                self._spend(len(json.dumps(equivalent)) if equivalent else 0)
                conditions += equivalent
        return _all_of(schema, conditions)

    def _define(self, reference: str, conditions: list[Any]) -> str:
        """The reference to a definition of the values that fit both what `reference` names and `conditions`."""
        key = (reference, json.dumps(conditions))
        if key not in self._names:
            target = self._target(reference)
            self._spend(len(json.dumps(target)))
            self._names[key] = f"d{len(self._names)}"
            self._pending.append((self._names[key], target, conditions))
        return f"#/$defs/{self._names[key]}"

    def _target(self, reference: str) -> Any:
        if reference != "#" and not reference.startswith("#/"):
            raise _NamedReference
        found: Any = self._root
        try:
            for key in unquote(reference).split("/")[1:]:
                found = found[int(key) if isinstance(found, list) else key.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise InvalidRequest(f"the schema has nothing at its $ref {reference[:200]!r}") from None
        return found

    def _resolved(self, schema: Any) -> Any:
        """What a schema refers to, if it says no more than that."""
        for _ in range(_MAX_LINKS):
            if not isinstance(schema, dict) or not isinstance(schema.get("$ref"), str):
                break
            target = self._target(schema["$ref"])
            beside = schema.keys() & _KEYWORDS - {"$ref"}
            if not isinstance(target, dict) or any(schema[keyword] != target.get(keyword) for keyword in beside):
                break
            schema = target
        return schema

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > self._max_work:
            raise InvalidRequest("the schema is too complex to enforce: it has too many references or conditions")

    def _outline(self, schema: Any, copies: int = 1) -> Schema:
        """What a schema refers to, without annotations."""
        resolved = self._resolved(schema)
        if not isinstance(resolved, dict) or self._work > self._max_work // 2:
            raise Inexpressible
        self._spend(len(json.dumps(resolved)))
        outline = _without_annotations(resolved)
        comparisons = copies * (8 + len(json.dumps(outline)) // 8)
        if self._work + comparisons > self._max_work // 2:
            raise Inexpressible
        self._spend(comparisons)
        return outline

    def _union(self, schema: Schema) -> Any:
        branches = schema["oneOf"]
        shared = {"type": "object"} if schema.get("type") == "object" else {}
        outlines = [shared | self._outline(branch, len(branches)) for branch in branches]
        choices = []
        for branch, conditions in zip(branches, exclusions(outlines), strict=True):
            self._spend(len(json.dumps(conditions)))
            if isinstance(branch.get("$ref"), str) and branch.keys() & _KEYWORDS == {"$ref"}:
                choices.append({"$ref": self._define(branch["$ref"], conditions)})
            else:
                choices.append(_all_of(self._rewrite(branch), conditions))
        return any_of(choices)

    def _without_property_names(self, schema: Schema) -> Schema:
        if "propertyNames" not in schema:
            return schema
        names = self._outline(schema["propertyNames"])
        rest = {keyword: value for keyword, value in schema.items() if keyword != "propertyNames"}
        if names.pop("type", "string") != "string":
            raise Inexpressible
        names.pop("format", None)
        if not names:
            return rest
        listed = rest.get("properties", {})
        others = rest.get("additionalProperties", True)
        if "patternProperties" in rest or not isinstance(listed, dict):
            raise Inexpressible
        closed = rest | {"additionalProperties": False}
        choices = [names["const"]] if "const" in names else names.get("enum")
        if len(names) == 1 and choices and are_strings(choices):
            self._spend(len(choices) * len(json.dumps(others)))
            return closed | {"properties": {name: listed.get(name, others) for name in choices}}
        if not listed and names.keys() == {"pattern"}:
            return closed | {"patternProperties": {str(names["pattern"]): others}}
        if not listed and names.keys() <= {"minLength", "maxLength"}:
            lengths = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
            return closed | {"patternProperties": {rf"^[\s\S]{{{lengths}}}$": others}}
        raise Inexpressible


def _restrictions(given: Schema) -> Schema:
    """A schema's own keywords, less those that allow every value."""
    schema = {key: value for key, value in given.items() if key in _KEYWORDS and (value is not None or key == "const")}
    idle = {
        "format": schema.get("format") not in _FORMATS,
        "required": isinstance(schema.get("required"), bool),
        "uniqueItems": not schema.get("uniqueItems") or schema.get("maxItems") in (0, 1),
        "minProperties": schema.get("minProperties") == 0,
        "if": "then" not in schema and "else" not in schema,
        **dict.fromkeys(["then", "else"], "if" not in schema),
        **dict.fromkeys(["minContains", "maxContains"], "contains" not in schema),
        **{
            key: schema.get(key) in (True, {}) for key in ("propertyNames", "unevaluatedProperties", "unevaluatedItems")
        },
    }
    schema = {keyword: value for keyword, value in schema.items() if not idle.get(keyword)}
    if "unevaluatedProperties" in schema and _IN_PLACE.isdisjoint(schema):
        schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
    if schema.get("additionalProperties") == {}:
        schema["additionalProperties"] = True
    for keyword, sign in _BOUNDS.items():
        if is_number(schema.get(keyword)) and sign * schema[keyword] > _LARGEST_BOUND:
            schema[keyword] = sign * _LARGEST_BOUND
    return schema


def _with_parts(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    """A copy in which each schema directly inside is changed."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            changed[keyword] = list(map(change, value)) if isinstance(value, list) else change(value)
        elif keyword in _HOLD_SCHEMAS_BY_NAME and isinstance(value, dict):
            changed[keyword] = {name: change(each) for name, each in value.items()}
    return changed


def _without_annotations(schema: Any) -> Any:
    return _with_parts(_restrictions(schema), _without_annotations) if isinstance(schema, dict) else schema


def _all_of(schema: Any, conditions: list[Any]) -> Any:
    parts = [each for each in (schema, *conditions) if each not in (True, {})]
    if any(each is False for each in parts):
        return False
    if len(parts) > 1:
        return {"allOf": parts}
    return parts[0] if parts else {}


# Each of these takes its keywords out of a schema, and returns the conditions that say the same.


def _not(schema: Schema) -> list[Any]:
    if "not" not in schema:
        return []
    opposite = negate(schema["not"])
    del schema["not"]
    return [opposite]


def _conditional(schema: Schema) -> list[Any]:
    if "if" not in schema:
        return []
    opposite = negate(schema["if"])
    holds = _all_of(schema.pop("if"), [schema.pop("then", True)])
    return [any_of([holds, _all_of(opposite, [schema.pop("else", True)])])]


def _dependencies(schema: Schema) -> list[Any]:
    conditions = []
    for keyword in ("dependentRequired", "dependentSchemas", "dependencies"):
        if isinstance(schema.get(keyword), dict):
            for name, needs in schema.pop(keyword).items():
                present = {"required": needs} if isinstance(needs, list) else needs
                conditions.append(any_of([{"properties": {name: False}}, present]))
    return conditions


def _look_ahead(schema: Schema) -> list[Any]:
    pattern = schema.get("pattern")
    if not isinstance(pattern, str):
        return []
    conditions = []
    for start, equivalent in _LOOK_AHEADS.items():
        if pattern.startswith(start):
            schema["pattern"] = "^" + pattern.removeprefix(start)
            conditions.append({"pattern": equivalent})
    if _LOOK_AROUND.search(_ESCAPES_AND_CLASSES.sub("_", schema["pattern"])):
        raise InvalidRequest(f"the schema's pattern {pattern[:200]!r} has a look-around, which cannot be enforced")
    return conditions
