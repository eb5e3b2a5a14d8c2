"""The messages of `Generate` and `Chat`, to and from the engine's own types."""

import json
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from enfilade.launch.remote import protocol
from enfilade.launch.server.limits import MAX_MESSAGES
from enfilade.runtime.chat.parser import ReplyParser, Syntax
from enfilade.runtime.chat.reply import Reply
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.chat.token_limit import TokenLimit
from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.checks import longest_text
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.replicas.client import EngineClient
from enfilade.runtime.results import Output, TokenLogprobs
from enfilade.runtime.sampling.params import MAX_STOP_IDS, MAX_STOPS, SamplingParams

MakeParser = Callable[[], ReplyParser]
"""Makes the parser that splits one answer into reasoning, content and tool calls."""


def text_request(message: Any, engine: EngineClient) -> tuple[Request, MakeParser]:
    """The request that a `GenerateRequest` means. Its parser knows no markup, so all of an answer is content."""
    _tokenizer(engine)
    request = Request(message.prompt, _params(message, engine), _id(message), priority=message.priority)
    return request, lambda: ReplyParser(thinking=False, syntax=Syntax())


def chat_request(
    message: Any, engine: EngineClient, *, settings: ChatSettings | None = None
) -> tuple[Request, MakeParser]:
    """The request that a `ChatRequest` means, and what makes the parser of each answer."""
    tokenizer = _tokenizer(engine)
    params = _params(message, engine)
    _check_size(message, engine.capacity.max_model_len)
    if message.keep_reasoning and not tokenizer.has_built_in_format:
        raise InvalidRequest("keep_reasoning is only for DeepSeek-V4; a chat template has no place for it")
    turn = tokenizer.open_chat(
        [_turn(turn) for turn in message.messages],
        tools=_tools(message.tools_json),
        tool_choice=_tool_choice(message),
        parallel_tool_calls=message.parallel_tool_calls if message.HasField("parallel_tool_calls") else True,
        thinking=message.thinking if message.HasField("thinking") else None,
        reasoning_effort=message.reasoning_effort or None,
        template_kwargs={"drop_thinking": False} if message.keep_reasoning else None,
        settings=settings,
        limit=TokenLimit(engine.capacity.max_model_len, params),
    )
    return Request(turn.ids, turn.params(params), _id(message), priority=message.priority), turn.parser


def to_piece(piece: Output, reply: Reply) -> Any:
    return protocol.Piece(
        request_id=piece.request_id,
        index=piece.index,
        text=reply.content,
        reasoning=reply.reasoning,
        tool_calls=[asdict(call) for call in reply.tool_calls],
        call_pieces=[asdict(part) for part in reply.call_pieces],
        token_ids=piece.token_ids,
        logprobs=_logprobs(piece.logprobs),
        prompt_logprobs=_logprobs(piece.prompt_logprobs),
        finish_reason=piece.finish_reason,
        stop_token_id=piece.stop_reason if isinstance(piece.stop_reason, int) else None,
        stop_string=piece.stop_reason if isinstance(piece.stop_reason, str) else None,
        prompt_tokens=piece.prompt_tokens,
        cached_tokens=piece.cached_tokens,
        draft_tokens=piece.draft_tokens,
        accepted_tokens=piece.accepted_tokens,
    )


def _tool_choice(message: Any) -> str | dict[str, Any] | None:
    """A `ChatRequest`'s choice of tool, as OpenAI's `tool_choice`."""
    if message.HasField("tool_name"):
        return {"type": "function", "function": {"name": message.tool_name}}
    return message.tool_mode if message.HasField("tool_mode") else None


def _tokenizer(engine: EngineClient) -> Tokenizer:
    if engine.tokenizer is None:
        raise InvalidRequest("the model has no tokenizer, so only VllmEngine can serve it, with token ids")
    return engine.tokenizer


def _id(message: Any) -> str:
    return message.request_id or uuid.uuid4().hex


def _params(message: Any, engine: EngineClient) -> SamplingParams:
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise InvalidRequest("the request has a field that this server does not know: its client is newer")
    given = {field.name: value for field, value in message.sampling.ListFields()}
    for name, most in (("stop", MAX_STOPS), ("stop_token_ids", MAX_STOP_IDS)):
        if name in given:
            given[name] = given[name][: most + 1]  # One too many is enough for a refusal, so copy no more.
    if "logit_bias" in given:
        given["logit_bias"] = dict(given["logit_bias"])
    if "structured_outputs" in given:
        structure = given["structured_outputs"].ListFields()
        given["structured_outputs"] = {
            field.name: list(value) if field.name == "choice" else value for field, value in structure
        }
    return SamplingParams.from_mapping({"max_tokens": None, **engine.config.model.default_sampling, **given})


def _check_size(message: Any, max_model_len: int) -> None:
    """Refuse a conversation that is too large, before the work of rendering and tokenising it."""
    turns = message.messages
    if not turns:
        raise InvalidRequest("there are no messages")
    if len(turns) > MAX_MESSAGES or len(turns) + sum(len(turn.tool_calls) for turn in turns) > MAX_MESSAGES:
        raise InvalidRequest(f"a conversation may have {MAX_MESSAGES} messages and tool calls at most")
    size = sum(turn.ByteSize() for turn in turns) + len(message.tools_json)
    if size > (longest := longest_text(max_model_len)):
        raise InvalidRequest(f"the conversation has {size} bytes, and no more than {longest} are ever read")


def _turn(turn: Any) -> dict[str, Any]:
    if not turn.role:
        raise InvalidRequest("each message needs a role")
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _arguments(call.arguments)}}
        for call in turn.tool_calls
    ]
    rest = {
        "reasoning_content": turn.reasoning,
        "tool_calls": calls,
        "tool_call_id": turn.tool_call_id,
        "name": turn.name,
    }
    return {"role": turn.role, "content": turn.content} | {key: value for key, value in rest.items() if value}


def _arguments(text: str) -> Any:
    """Chat templates expect an object, and would quote its JSON a second time."""
    with suppress(ValueError, RecursionError):
        arguments = json.loads(text)
        if isinstance(arguments, dict):
            return arguments
    return text


def _tools(text: str) -> Any:
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"tools_json is not JSON: {error}") from None


def _logprobs(entries: Sequence[TokenLogprobs] | None) -> list[dict[str, Any]]:
    return [
        {"token_id": token, "logprob": logprob, "top_ids": list(top), "top_logprobs": list(top.values())}
        for token, logprob, top in entries or ()
    ]
