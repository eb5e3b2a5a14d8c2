"""Structured output through both gRPC services."""

import json
import re
from contextlib import closing

import pytest

from enfilade import Client, InvalidRequest, StructuredOutputs
from tests.launch import clients
from tests.runtime.schemas import SMALL, assert_valid, record

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = record(n=SMALL)
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("add", "sub")]
CASES = [
    ("json_schema", "json", json.dumps({"enum": [1, "two"]}), '1|"two"'),
    ("json_object", "json_object", True, r"(?s)\{.*"),
    ("regex", "regex", "[a-c]{5}", "[a-c]{5}"),
    ("grammar", "grammar", 'root ::= "x" [0-9]', "x[0-9]"),
    ("choice", "choice", ["yes", "nö"], "yes|nö"),
]


@pytest.fixture(scope="module")
def address(shared_engine):
    with clients.attached(shared_engine) as server:
        yield server.address


@pytest.fixture
def client(address, engine):
    with Client(address) as client:
        yield client


@pytest.mark.parametrize(("field", "kind", "value", "language"), CASES, ids=[case[0] for case in CASES])
def test_both_services_give_the_same_constrained_answer(client, address, field, kind, value, language):
    answer = client.generate("a", structured_outputs={kind: value}, seed=3, max_tokens=9)
    assert re.fullmatch(language, answer.text)
    with closing(clients.Client(address)) as raw:
        given = {field: {"choices": value} if kind == "choice" else value}
        assert raw.complete("a", seed=3, max_tokens=9, **given).output_ids == answer.token_ids


def test_chat_takes_a_schema_and_a_marker(client, engine):
    bias = dict.fromkeys(engine.tokenizer.encode(" \t\r\n"), -99)
    assert_valid(client.chat(HELLO, structured_outputs=StructuredOutputs(SCHEMA), seed=1, logit_bias=bias).text, SCHEMA)
    late = StructuredOutputs(choice=["end"], after="!")
    assert client.chat(HELLO, structured_outputs=late, logit_bias={0: 99}).text == "!end"


def test_a_tool_can_be_required_or_named(client):
    (call,) = client.chat(HELLO, tools=TOOLS, tool_choice=TOOLS[1], seed=1).tool_calls
    assert call.name == "sub"
    assert_valid(call.arguments, SCHEMA)
    (call,) = client.chat(HELLO, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, seed=1).tool_calls
    assert call.name in ("add", "sub")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"structured_outputs": {"json": {"type": "nothing"}}}, "schema cannot be used"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": "always", "tools": TOOLS}, "tool_choice must be"),
    ],
)
def test_a_bad_constraint_is_refused(client, options, named):
    with pytest.raises(InvalidRequest, match=named):
        client.chat(HELLO, **options)
