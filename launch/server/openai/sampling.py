"""How a body asks for its tokens to be picked, and what it may not ask for."""

from typing import Any

from enfilade.launch.server.openai.body import Body, check, fields_of
from enfilade.launch.server.openai.errors import Refusal
from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.sampling.params import SamplingParams
from enfilade.runtime.sampling.structured import StructuredOutputs

_SAME_MEANING = (
    "n",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "seed",
    "min_tokens",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "prompt_logprobs",
    "truncate_prompt_tokens",
    "truncation_side",
    "cache_salt",
    "skip_special_tokens",
    "include_stop_str_in_output",
)
# OpenAI's, vLLM's and SGLang's fields that would change the answer, each with what to use instead.
_UNSUPPORTED = {
    "allowed_token_ids": "logit_bias",
    "audio": "",
    "bad_words": "logit_bias",
    "best_of": "n",
    "chat_template": "a server with --chat-template",
    "custom_logit_processor": "",
    "ec_transfer_params": "",
    "function_call": "tool_choice",
    "functions": "tools",
    "guided_whitespace_pattern": "",
    "kv_transfer_params": "",
    "logits_processors": "",
    "logprob_token_ids": "top logprobs",
    "lora_path": "",
    "modalities": "",
    "moderation": "",
    "no_stop_trim": "include_stop_str_in_output",
    "priority": "",
    "prompt_embeds": "prompt",
    "repetition_detection": "repetition_penalty",
    "return_prompt_text": "return_token_ids",
    "return_weight_versions": "",
    "stop_regex": "stop",
    "structural_tag": "",
    "suffix": "",
    "thinking_token_budget": "",
    "use_beam_search": "",
    "verbosity": "",
    "vllm_xargs": "",
    "watermarking": "",
    "web_search_options": "",
}
_ASKED_WHEN_EMPTY = ("thinking_token_budget", "web_search_options")
# The names that older vLLM and SGLang give to the kinds of constraint.
_CONSTRAINTS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
}


def refuse_unsupported(body: Body) -> None:
    """A field that is empty, or asks for what happens anyway, is let through."""
    harmless = {
        "best_of": (1, body.get("n")),
        "modalities": (["text"],),
        "thinking_token_budget": (-1,),
        "verbosity": ("medium",),
    }
    for name, instead in _UNSUPPORTED.items():
        asked = name in body if name in _ASKED_WHEN_EMPTY else body.get(name)
        if asked and body[name] not in harmless.get(name, ()):
            hint = f"; use {instead}" if instead else ""
            raise Refusal(f"{name} is not supported{hint}", code="unsupported_parameter", param=name)


def asked_max_tokens(body: Body) -> Any:
    return body.get("max_completion_tokens", body.get("max_tokens"))


def sampling_params(body: Body, default_max_tokens: int | None = None, **own: Any) -> SamplingParams:
    """What the route has worked out comes first, then the body's fields, then the model's defaults."""
    given = {name: body[name] for name in _SAME_MEANING if name in body}
    if given.get("stop") == "":
        del given["stop"]
    if given.get("top_p") == 0:  # OpenAI takes it to mean the likeliest token.
        given |= {"top_p": 1, "top_k": 1}
    if (max_tokens := asked_max_tokens(body)) is not None:
        given["max_tokens"] = max_tokens
    defaults = {"max_tokens": default_max_tokens, **body.engine.config.model.default_sampling}
    return SamplingParams(**{**defaults, **given, **own})


def constraint(body: Body) -> StructuredOutputs | None:
    """The form that the body asks for, under any of its names."""
    asked = {name: {kind: body[name]} for name, kind in _CONSTRAINTS.items() if name in body}
    structured = fields_of("structured_outputs", body.get("structured_outputs"))
    if given := {name: value for name, value in structured.items() if value is not False}:
        asked["structured_outputs"] = given
    if given := _response_format(body.get("response_format")):
        asked["response_format"] = given
    if len(asked) > 1:
        raise InvalidRequest(f"{' and '.join(asked)} each constrain the answer: give one")
    return next(map(StructuredOutputs.from_mapping, asked.values()), None)


def _response_format(value: Any) -> dict[str, Any]:
    given = fields_of("response_format", value) or {"type": "text"}
    kind = check.choice("response_format.type", given.get("type"), ("text", "json_object", "json_schema"))
    if kind != "json_schema":
        return {"json_object": True} if kind == "json_object" else {}
    schema = fields_of("response_format.json_schema", given.get("json_schema")).get("schema")
    if schema is None:
        raise Refusal("response_format.json_schema.schema is missing", param="response_format")
    return {"json": schema}


def fit(body: Body, name: str, ids: list[int], params: SamplingParams) -> list[int]:
    """A prompt's ids, cut if that is asked for, and checked to leave room for the `max_tokens` that the body sets."""
    reserved = (params.max_tokens or 1) if asked_max_tokens(body) is not None else 1
    room = body.engine.capacity.max_model_len - reserved
    ids = params.truncate(ids, room) if room > 0 else ids
    if len(ids) > room:
        body.too_long(f"the request needs {len(ids) + reserved}: {len(ids)} in {name}, {reserved} to answer", name)
    return ids
