"""The messages of `Generate`, to and from the engine's own types."""

import uuid
from collections.abc import Collection, Sequence
from typing import Any

from smg_grpc_proto import vllm_engine_pb2 as pb

from enfilade.runtime.driver.requests import Request, check_prompt_size
from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.results import Output, PositionCounts, TokenLogprobs
from enfilade.runtime.sampling.params import MAX_STOP_IDS, MAX_STOPS, SamplingParams
from enfilade.runtime.sampling.structured import StructuredOutputs

# The protocol gains fields often. Listing what is understood makes a new one an error, not a silent no-op.
_REQUEST_FIELDS = {"request_id", "tokenized", "text", "sampling_params", "stream", "data_parallel_rank"}
_SAME_MEANING = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "max_tokens",
    "min_tokens",
    "stop",
    "stop_token_ids",
    "skip_special_tokens",
    "ignore_eos",
    "n",
    "logprobs",
    "prompt_logprobs",
    "seed",
    "include_stop_str_in_output",
    "logit_bias",
    "truncate_prompt_tokens",
}
_CONSTRAINTS = {
    "json_schema": "json",
    "json_object": "json_object",
    "regex": "regex",
    "grammar": "grammar",
    "choice": "choice",
}
# The first only affects text, which this service does not return. Grammars always apply from the first token.
_NO_EFFECT = {"spaces_between_special_tokens", "grammar_from_first_token"}


def to_request(message: Any, max_model_len: int) -> Request:
    """The request that a `GenerateRequest` means, or an `InvalidRequest`."""
    _refuse_others(message, _REQUEST_FIELDS)
    if not message.WhichOneof("input"):
        raise InvalidRequest("the request has no prompt: set tokenized or text")
    check_prompt_size(message.tokenized.input_ids, max_model_len)
    prompt = message.text if message.HasField("text") else list(message.tokenized.input_ids)
    replica = message.data_parallel_rank if message.HasField("data_parallel_rank") else None
    request_id = message.request_id or uuid.uuid4().hex
    return Request(prompt, _to_params(message.sampling_params), request_id, data_parallel_rank=replica)


def _to_params(message: Any) -> SamplingParams:
    _refuse_others(message, {*_SAME_MEANING, *_CONSTRAINTS, *_NO_EFFECT})
    # `ListFields` has an optional field whenever it is present, and any other only when it is not zero. So
    # temperature 0 is a value, while top_p 0 falls back to the default.
    given = {field.name: value for field, value in message.ListFields() if field.name in _SAME_MEANING}
    given |= {
        "stop": message.stop[: MAX_STOPS + 1],  # One too many is enough for a refusal, so copy no more.
        "stop_token_ids": message.stop_token_ids[: MAX_STOP_IDS + 1],
        "logit_bias": dict(message.logit_bias) or None,
        "top_k": min(message.top_k, 2**31 - 1),  # The field is unsigned, so -1 (off) arrives as 2**32 - 1.
        "structured_outputs": _to_structure(message),
    }
    unset: dict[str, Any] = {"max_tokens": None, "skip_special_tokens": False}
    return SamplingParams(detokenize=False, **unset | given)


def _to_structure(message: Any) -> StructuredOutputs | None:
    name = message.WhichOneof("constraint")
    if name not in _CONSTRAINTS:
        return None
    value = getattr(message, name)
    if value is False:  # `json_object: false` asks for nothing.
        return None
    if name == "choice":
        value = list(value.choices)
    return StructuredOutputs.from_mapping({_CONSTRAINTS[name]: value})


def _refuse_others(message: Any, understood: Collection[str]) -> None:
    """A field that is present but empty, such as mm_inputs with nothing in it, asks for nothing."""
    for field, value in message.ListFields():
        if field.name in understood:
            continue
        is_empty = not (value.ByteSize() if hasattr(value, "ByteSize") else value)
        if not is_empty:
            raise InvalidRequest(f"{field.name} is not supported")


def to_chunk(piece: Output) -> Any:
    return pb.GenerateResponse(chunk=pb.GenerateStreamChunk(token_ids=piece.token_ids, **_shared(piece)))


def to_complete(answer: Output) -> Any:
    complete = pb.GenerateComplete(
        output_ids=answer.token_ids,
        finish_reason=answer.finish_reason,
        matched_token_id=answer.stop_reason if isinstance(answer.stop_reason, int) else None,
        matched_stop_str=answer.stop_reason if isinstance(answer.stop_reason, str) else None,
        spec_accepted_tokens=answer.accepted_tokens,
        spec_draft_tokens=answer.draft_tokens,
        **_shared(answer),
    )
    return pb.GenerateResponse(complete=complete)


def to_trailers(counts: PositionCounts) -> tuple[tuple[str, str], ...]:
    """The messages have fields for the totals only, so the counts by position go in the call's trailing metadata."""
    columns = {"spec-draft-tokens-by-position": counts.verified, "spec-accepted-tokens-by-position": counts.accepted}
    return tuple((key, ",".join(map(str, column))) for key, column in columns.items() if column)


def _shared(output: Output) -> dict[str, Any]:
    """The fields that a stream's chunks and its final message both have."""
    fields: dict[str, Any] = {
        "index": output.index,
        "prompt_tokens": output.prompt_tokens,
        "completion_tokens": len(output.token_ids),
        "cached_tokens": output.cached_tokens,
    }
    if output.logprobs is not None:
        values = [entry.logprob for entry in output.logprobs]
        fields["output_logprobs"] = pb.OutputLogProbs(token_logprobs=values, **_tokens_and_tops(output.logprobs))
    if output.prompt_logprobs is not None:
        values = [pb.InputTokenLogProb(value=entry.logprob) for entry in output.prompt_logprobs]
        fields["input_logprobs"] = pb.InputLogProbs(token_logprobs=values, **_tokens_and_tops(output.prompt_logprobs))
    return fields


def _tokens_and_tops(entries: Sequence[TokenLogprobs]) -> dict[str, Any]:
    tops = [pb.TopLogProbs(token_ids=list(entry.top), values=list(entry.top.values())) for entry in entries]
    return {"token_ids": [entry.token_id for entry in entries], "top_logprobs": tops}
