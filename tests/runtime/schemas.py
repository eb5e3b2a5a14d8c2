"""JSON schemas of many kinds, whose values are short enough for a small model to finish."""

import json

import jsonschema


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def text(longest):
    return {"type": "string", "maxLength": longest}


def array(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


SMALL = {"type": "integer", "minimum": -5, "maximum": 120}
SCHEMAS = [
    record(name=text(8), age=SMALL),
    array(record(id=SMALL, ok={"type": "boolean"}), 2, 3),
    {"enum": ["red", "grün", "青", None, 3, ["a"]]},
    record(day={"type": "string", "format": "date"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, note=text(3)) | {"required": ["code"]},
    {"anyOf": [record(kind={"const": "a"}, x=SMALL), record(kind={"const": "b"}, y=text(4))]},
    {"$ref": "#/$defs/n", "$defs": {"n": record(v=SMALL, n={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/n"}]})}},
    {"type": "array", "prefixItems": [SMALL, text(5), {"type": "null"}], "items": False, "minItems": 3},
    record(a=record(b=array({"enum": [0.5, 1.25]}, 1, 4))),
    {"allOf": [{"type": "integer", "multipleOf": 7}, {"minimum": 100, "maximum": 999}]},
]


def assert_valid(answer, schema):
    jsonschema.validate(json.loads(answer), schema, format_checker=jsonschema.FormatChecker())
