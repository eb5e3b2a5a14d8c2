"""Schemas as pydantic, zod and MCP servers generate them. jsonschema judges what their grammars allow."""

import datetime
import decimal
import enum
import json
import pathlib
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import llguidance
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from enfilade import InvalidRequest
from enfilade.runtime.sampling.grammars import _source
from enfilade.runtime.sampling.schema_rewrite import enforceable
from tests.runtime.chat_models import arguments_of
from tests.runtime.schemas import record
from tests.runtime.test_chat import HI
from tests.runtime.test_chat_turns import parse, vocabulary, wander
from tests.runtime.test_strict_tools import allows, written


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    friend: Annotated["Cat | Dog", Field(discriminator="kind")] | None = None


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


class Order(BaseModel, extra="forbid"):
    """An order."""

    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    id: uuid.UUID
    day: datetime.date
    price: decimal.Decimal
    file: pathlib.Path
    secret: pydantic.SecretStr
    stock: dict[Colour, bool]
    size: tuple[bool, Colour]
    count: int = Field(ge=-(2**63), le=2**63 - 1, examples=[1], deprecated=True, json_schema_extra={"x-unit": "kg"})
    note: str | None = None


S, B = {"type": "string"}, {"type": "boolean"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
ZOD = record(
    home=record(town=S),
    work={"$ref": "#/properties/home"},
    nick={"anyOf": [{"not": {}}, S]},
    flags={"type": "object", "propertyNames": S, "additionalProperties": B},
    codes={"type": "object", "propertyNames": {"pattern": "^[a-z]{9}$"}, "additionalProperties": B},
    next={"anyOf": [{"$ref": "#"}, {"type": "null"}]},
)
MCP = record(
    url={"type": "string", "format": "uri-reference", "nullable": True, "x-mcp-header": "Url"},
    tags={"type": "array", "items": B, "uniqueItems": False, "default": []},
    page=DIGIT | {"format": "uint32", "not": {"const": 0}},
    branch={"type": "string", "not": {"enum": ["main", "a.b"]}},
    by=record(id=DIGIT, name=S) | {"required": [], "oneOf": [{"required": ["id"]}, {"required": ["name"]}]},
    span=record(start=DIGIT, end=DIGIT) | {"required": [], "dependentRequired": {"end": ["start"]}},
)
PET = {"kind": "cat", "friend": {"kind": "dog"}}
ORDER = {"pet": PET, "id": str(uuid.UUID(int=1)), "day": "2026-01-02", "price": "1.50", "file": "a", "secret": "b"}
ZOD_VALUE = {"home": {"town": "a"}, "work": {"town": "b"}, "nick": "n", "flags": {"a": True}, "codes": {}, "next": None}
GENERATED = {
    "pydantic": (Order.model_json_schema(), ORDER | {"stock": {"red": True}, "size": [True, "red"], "count": -5}),
    "zod": (ZOD | {"$schema": "http://json-schema.org/draft-07/schema#"}, ZOD_VALUE),
    "named zod": ({"$ref": "#/definitions/A", "definitions": {"A": record(a=B)}}, {"a": True}),
    "mcp": (MCP, {"url": "/a", "tags": [True, True], "page": 1, "branch": "mai", "by": {"name": "n"}, "span": {}}),
}


def accepts(tokenizer, schema, value):
    matcher = llguidance.LLMatcher(vocabulary(tokenizer), _source("json", json.dumps(schema)), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(tokenizer.encode(json.dumps(value), False)) and matcher.is_accepting()


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_schema_is_served_as_a_response_format(model, name):
    (schema, example), tokenizer, rng = GENERATED[name], model("plain"), random.Random(0)
    assert accepts(tokenizer, schema, example)
    for _ in range(4):
        jsonschema.validate(json.loads(wander(tokenizer, _source("json", json.dumps(schema)), rng)), schema)


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", pytest.param("deepseek", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_schema_is_served_in_forced_calls_and_strict_tools(model, name, family):
    (schema, example), tokenizer, rng = GENERATED[name], model(family), random.Random(0)
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    turn = tokenizer.open_chat(HI, tools=[tool], tool_choice=tool, thinking=False)
    for _ in range(3):
        ((_, arguments),) = arguments_of(parse(turn, wander(tokenizer, turn.constraint(None).grammar, rng)))
        jsonschema.validate(arguments, schema)

    turn = tokenizer.open_chat(HI, tools=[tool], thinking=False)
    assert not allows(tokenizer, turn.constraint(None), written(turn, "f", {}))
    if family == "qwen3" or name == "named zod":  # In a tag, a string with conditions has quotes.
        assert allows(tokenizer, turn.constraint(None), written(turn, "f", example))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": EMAIL}, ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
        (pydantic.TypeAdapter(decimal.Decimal).json_schema(mode="serialization"), ["-1.5", ".5"], []),
        (
            {"oneOf": [record(a=B) | {"additionalProperties": True}, {"type": "object", "required": ["b"]}]},
            [{"a": True}, {"b": 1}],
            [{"a": True, "b": 1}],
        ),
        ({"oneOf": [{"const": "auto"}, S]}, ["aut", "autos", ""], ["auto"]),
        ({"type": "integer", "oneOf": [{"maximum": 5}, {"minimum": 3}]}, [2, 6], [3, 5]),
        (
            record(a=B, b=DIGIT)
            | {"if": {"properties": {"a": {"const": True}}}, "then": {"properties": {"b": {"const": 1}}}},
            [{"a": True, "b": 1}, {"a": False, "b": 2}],
            [{"a": True, "b": 2}],
        ),
        ({"type": "object", "propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
        (
            record(title=B, format=B, **{"not": {"const": {"title": 1}}}),
            [{"title": True, "format": True, "not": {"title": 1}}],
            [{}],
        ),
        ({"type": "number", "maximum": 1.7976931348623157e308}, [1.5, -2], ["1"]),
    ],
)
def test_a_keyword_that_llguidance_lacks_is_enforced_through_others(model, schema, good, bad):
    for value in good + bad:
        assert accepts(model("plain"), schema, value) == (value in good), value
        assert jsonschema.Draft202012Validator(schema).is_valid(value) == (value in good)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (pydantic.TypeAdapter(set[int]).json_schema(), "uniqueItems"),
        ({"not": {"pattern": "a"}}, "not"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "array", "contains": S}, "contains"),
        ({"type": "string", "pattern": "^(?=a).b$"}, "pattern"),
    ],
)
def test_a_restriction_that_cannot_be_enforced_is_refused_by_name(schema, keyword):
    try:
        refusal = llguidance.LLMatcher.validate_grammar(_source("json", json.dumps(schema)))
    except InvalidRequest as error:
        refusal = str(error)
    assert keyword in refusal


def test_a_schema_that_would_grow_without_bound_is_refused():
    schema = B
    for _ in range(12):
        schema = {"propertyNames": {"enum": list("abcdefgh")}, "additionalProperties": schema}
    source = _source("json", json.dumps(schema))
    assert len(source) < 2**17 and "propertyNames" in llguidance.LLMatcher.validate_grammar(source)


SCALARS = st.sampled_from([None, True, False, 0, 1, 2.5, "", "a", "ab", "b."])
KEYS = st.sampled_from("ab")
VALUES = SCALARS | st.dictionaries(KEYS, SCALARS) | st.just([])
LEAVES = st.fixed_dictionaries(
    {},
    optional={
        "type": st.sampled_from(["object", "object", "string", "integer", "number", ["null", "boolean"]]),
        "required": st.lists(KEYS, unique=True),
    },
) | st.builds(lambda values: {"enum": values}, st.lists(SCALARS, min_size=1, max_size=2))


def composed(inner):
    parts = {"properties": st.dictionaries(KEYS, inner), "oneOf": st.lists(inner, min_size=2, max_size=3)}
    parts |= {"not": inner, "if": inner, "then": inner, "additionalProperties": st.booleans()}
    parts |= {"propertyNames": st.just({"enum": ["a"]}), "minimum": st.just(1)}
    keywords = st.one_of(*(st.tuples(st.just(keyword), part) for keyword, part in parts.items()))
    return st.builds(lambda leaf, more: leaf | dict(more), LEAVES, st.lists(keywords, min_size=1, max_size=3))


@settings(max_examples=150)
@given(schema=st.recursive(LEAVES, composed, max_leaves=6), values=st.lists(VALUES, min_size=8, max_size=8))
def test_a_rewritten_schema_allows_no_value_that_the_original_forbids(schema, values):
    original, rewritten = map(jsonschema.Draft202012Validator, (schema, enforceable(schema)))
    for value in values:
        assert original.is_valid(value) or not rewritten.is_valid(value), value


@pytest.mark.parametrize("keyword", ["not", "if"])
def test_a_union_is_not_narrowed_where_it_is_negated(keyword):
    union = {"type": "object", "oneOf": [{"required": ["a", "b"]}, {"required": ["c"]}]}
    schema, value = {keyword: union, "then": False}, {"a": 1, "c": 1}
    for each in (schema, enforceable(schema)):
        assert not jsonschema.Draft202012Validator(each).is_valid(value)


def test_a_huge_opposite_is_not_made():
    schema = {"not": {"anyOf": [{"enum": [f"{number:-<64}" for number in range(64)]}] * 50}}
    assert enforceable(schema) == schema
