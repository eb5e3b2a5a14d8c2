"""The grammar of a call's arguments in Gemma 4's notation.

A value whose schema asks for more than these rules can say, such as a string with a `pattern`, is left to llguidance.
The model then writes that value as JSON, which the parser reads too.
"""

from collections.abc import Mapping
from typing import Any

from enfilade.runtime.chat.gemma.values import in_order, write_key, write_value
from enfilade.runtime.chat.lark import Lark, json_value, literal
from enfilade.runtime.chat.markers import GEMMA_QUOTE as QUOTE
from enfilade.runtime.chat.schema_rules import SchemaRules, definition
from enfilade.runtime.chat.schemas import DEFINITIONS, NOTES, refers_only_to_definitions
from enfilade.runtime.chat.tools import Schema

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_KEYWORDS = {
    "string": {"minLength", "maxLength"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
"""What these rules can say of each type whose notation is not JSON's."""
_ANY_KEY = r"/[\w$@.-]+([\w$@.\/ -]*[\w$@.-])?:/"


def arguments_rule(lark: Lark, schema: Schema) -> str:
    if not refers_only_to_definitions(schema):
        return lark.rule(json_value(schema))
    arguments = {keyword: value for keyword, value in schema.items() if keyword not in DEFINITIONS}
    if arguments.keys() == {"type", "$ref"}:
        target = definition(arguments["$ref"], schema)
        arguments = dict(target) if isinstance(target, Mapping) and target.get("type") == "object" else arguments
    return _GemmaRules(lark, schema).rule(arguments)


class _GemmaRules(SchemaRules):
    comma = ","

    def __init__(self, lark: Lark, root: Schema) -> None:
        super().__init__(lark, root)
        self._any_value = ""

    def _key(self, key: str) -> str:
        return literal(write_key(key))

    def _value(self, schema: Any) -> str:
        if schema is True or schema == {}:
            return self._any()
        if not isinstance(schema, Mapping):
            return super()._value(schema)
        schema = {keyword: value for keyword, value in schema.items() if keyword not in NOTES}
        return self._lark.rule(self._native(schema) or json_value(self._standalone(schema)))

    def _any(self) -> str:
        if not self._any_value:
            self._any_value = self._lark.reserve()
            self._lark.define(self._any_value, " | ".join(self._value({"type": kind}) for kind in _TYPES))
        return self._any_value

    def _native(self, schema: Schema) -> str:
        """The body of a rule, or "" if the value must be JSON."""
        keywords, kind = schema.keys() - {"type"}, schema.get("type")
        if schema.keys() == {"$ref"} and definition(schema["$ref"], self._root) is not None:
            return self._reference(schema["$ref"])
        if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list):
            return " | ".join(self._value(each) for each in schema["anyOf"] if not _is_impossible(each))
        if keywords in ({"enum"}, {"const"}):
            return self._choices(schema.get("enum", [schema.get("const")]), kind)
        if isinstance(kind, list) and keywords <= set().union(*_KEYWORDS.values()):
            return " | ".join(self._value(_of_type(schema, each)) for each in kind)
        if not isinstance(kind, str) or kind not in _KEYWORDS or not keywords <= _KEYWORDS[kind]:
            return ""
        return {"string": self._string, "array": self._array, "object": self._members}[kind](schema)

    def _choices(self, choices: Any, kind: Any) -> str:
        """Strings out of a list, and perhaps null."""
        kinds = _TYPES if kind is None else kind if isinstance(kind, list) else [kind]
        if not isinstance(choices, list) or "string" not in kinds:
            return ""
        if not all(each is None or (isinstance(each, str) and QUOTE not in each) for each in choices):
            return ""
        quote = self._lark.text(QUOTE)
        texts = [f"{quote} {literal(each) if each else ''} {quote}" for each in choices if each is not None]
        null = [literal(write_value(None))] if None in choices and "null" in kinds else []
        return " | ".join(texts + null)

    def _string(self, schema: Schema) -> str:
        lark = self._lark
        if not (bounds := _bounds(schema, "minLength", "maxLength")):
            return ""
        text = lark.text_without([QUOTE])
        if bounds != (0, None):
            text = lark.terminal(f"{text} & /(?s:.{_repeat(*bounds)})/")
        return f"{lark.text(QUOTE)} {lark.until(QUOTE, text)}"

    def _array(self, schema: Schema) -> str:
        items, bounds = schema.get("items", True), _bounds(schema, "minItems", "maxItems")
        if not bounds or isinstance(items, list) or _is_impossible(items):
            return ""
        return self._sequence("[", self._value(items), "]", *bounds)

    def _members(self, schema: Schema) -> str:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        others = schema.get("additionalProperties", "properties" not in schema)
        if not isinstance(properties, Mapping) or not isinstance(required, list):
            return ""
        if not all(isinstance(key, str) and key in properties for key in required):
            return ""
        if any(map(_is_impossible, properties.values())):
            return ""
        if others is False:
            return self._object({key: properties[key] for key in in_order(properties)}, required)
        if properties or _is_impossible(others):
            return ""
        return self._sequence("{", self._lark.rule(f"{_ANY_KEY} {self._value(others)}"), "}", 0, None)

    def _sequence(self, opener: str, item: str, closer: str, least: int, most: int | None) -> str:
        more = "" if most == 1 else f'("," {item}){_repeat(max(least - 1, 0), most and most - 1)}'
        return f'"{opener}" ({item} {more}){"" if least else "?"} "{closer}"'


def _of_type(schema: Schema, kind: Any) -> Schema:
    return {"type": kind} | {key: value for key, value in schema.items() if key in _KEYWORDS.get(str(kind), ())}


def _is_impossible(schema: Any) -> bool:
    return schema is False or (isinstance(schema, Mapping) and schema.get("not") in ({}, True))


def _bounds(schema: Schema, lower: str, upper: str) -> tuple[int, int | None] | None:
    """None for bounds that are invalid or leave nothing to repeat, which llguidance then judges."""
    least, most = schema.get(lower, 0), schema.get(upper)
    if type(least) is int and least >= 0 and (most is None or (type(most) is int and most >= max(least, 1))):
        return least, most
    return None


def _repeat(least: int, most: int | None) -> str:
    return "*" if (least, most) == (0, None) else f"{{{least},{most or ''}}}"
