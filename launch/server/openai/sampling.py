"""Turns a body's sampling fields and constraints into `SamplingParams`."""

import json
from dataclasses import replace
from typing import Any

from enfilade.launch.server.openai.body import check, fields_of
from enfilade.launch.server.openai.errors import Refusal
from enfilade.launch.server.openai.protocol import Constraints, GenerationBody, Sampling
from enfilade.launch.server.openai.served_model import ServedModel
from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.sampling.params import SamplingParams
from enfilade.runtime.sampling.structured import StructuredOutputs

# The field of `StructuredOutputs` that each of older vLLM's and SGLang's fields means.
_CONSTRAINTS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
}


def sampling_params(
    body: GenerationBody, served: ServedModel, default_max_tokens: int | None = None, **overrides: Any
) -> SamplingParams:
    """The route's `overrides` come first, then the body's fields, then the model's defaults."""
    given = {name: getattr(body, name) for name in Sampling.model_fields if name in body.model_fields_set}
    if given.get("stop") == "":
        del given["stop"]
    if given.get("top_p") == 0:  # OpenAI takes it to mean the likeliest token.
        given |= {"top_p": 1, "top_k": 1}
    if body.asked_max_tokens is not None:
        given["max_tokens"] = body.asked_max_tokens
    given["structured_outputs"] = constraint(body)
    defaults = {"max_tokens": default_max_tokens, **served.engine.config.model.default_sampling}
    return SamplingParams(**defaults | given | overrides)


def constraint(body: Constraints) -> StructuredOutputs | None:
    """The form that the body asks for, under any of its names."""
    asked = {name: {kind: getattr(body, name)} for name, kind in _CONSTRAINTS.items() if name in body.model_fields_set}
    structured = fields_of("structured_outputs", body.structured_outputs)
    is_compact = structured.pop("disable_any_whitespace", False)
    if given := {name: value for name, value in structured.items() if value is not False}:
        asked["structured_outputs"] = given
    if given := _response_format(body.response_format):
        asked["response_format"] = given
    if len(asked) > 1:
        raise InvalidRequest(f"{' and '.join(asked)} each constrain the answer: give one")
    form = next(map(StructuredOutputs.from_mapping, asked.values()), None)
    if check.switch("structured_outputs.disable_any_whitespace", is_compact) and form:
        return _without_whitespace(form)
    return form


def _without_whitespace(form: StructuredOutputs) -> StructuredOutputs:
    """JSON with nothing between its tokens. Other forms spell their whitespace out."""
    if form.json is None and not form.json_object:
        return form
    schema = json.loads(form.schema_text()) | {"x-guidance": {"whitespace_pattern": ""}}
    return replace(form, json=schema, json_object=False)


def _response_format(value: Any) -> dict[str, Any]:
    given = fields_of("response_format", value) or {"type": "text"}
    kind = check.choice("response_format.type", given.get("type"), ("text", "json_object", "json_schema"))
    if kind != "json_schema":
        return {"json_object": True} if kind == "json_object" else {}
    schema = fields_of("response_format.json_schema", given.get("json_schema")).get("schema")
    if schema is None:
        raise Refusal("response_format.json_schema.schema is missing", param="response_format")
    return {"json": schema}
