"""The messages of `Generate` and `Chat`, to and from the engine's own types."""

import json
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from enfilade.launch.remote import protocol
from enfilade.launch.server.limits import MAX_MESSAGES
from enfilade.runtime.chat.parser import ReplyParser
from enfilade.runtime.chat.reply import Reply
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.chat.token_limit import TokenLimit
from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.checks import longest_text
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.results import Output, TokenLogprobs
from enfilade.runtime.sampling.params import MAX_STOP_IDS, MAX_STOPS, SamplingParams

Parse = Callable[[Output], Reply]
"""What each piece of one answer adds to its reasoning, content and tool calls."""


def text_request(message: Any, engine: Engine) -> tuple[Request, Callable[[], Parse]]:
    """The request that a `GenerateRequest` means, and what makes the parser of each answer."""
    _tokenizer(engine)
    return Request(message.prompt, _params(message, engine), _id(message)), lambda: _unparsed


def chat_request(
    message: Any, engine: Engine, *, settings: ChatSettings | None = None
) -> tuple[Request, Callable[[], Parse]]:
    """The request that a `ChatRequest` means, and what makes the parser of each answer."""
    tokenizer, params = _tokenizer(engine), _params(message, engine)
    _check_size(message, engine.capacity.max_model_len)
    thinking = message.thinking if message.HasField("thinking") else None
    turns, steering = [_turn(turn) for turn in message.messages], _steering(message)
    if message.keep_reasoning and not tokenizer.has_built_in_format:
        raise InvalidRequest("keep_reasoning is only for DeepSeek-V4; a chat template has no place for it")
    asks_for_parsing = steering or params.structured_outputs or settings not in (None, ChatSettings())
    if tokenizer.has_built_in_format and not asks_for_parsing:
        thinking = bool(thinking)  # A reasoning_effort alone does not turn it on.
    turn = tokenizer.open_chat(
        turns,
        tools=_tools(message.tools_json),
        thinking=thinking,
        reasoning_effort=message.reasoning_effort or None,
        template_kwargs={"drop_thinking": False} if message.keep_reasoning else None,
        settings=settings,
        limit=TokenLimit(engine.capacity.max_model_len, params),
        **steering,
    )
    request = Request(turn.ids, turn.params(params), _id(message))
    if asks_for_parsing or tokenizer.has_built_in_format:
        return request, lambda: _parsing(turn.parser())
    return request, lambda: _unparsed


def to_piece(piece: Output, reply: Reply) -> Any:
    return protocol.Piece(
        request_id=piece.request_id,
        index=piece.index,
        text=reply.content,
        reasoning=reply.reasoning,
        tool_calls=[asdict(call) for call in reply.tool_calls],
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


def _steering(message: Any) -> dict[str, Any]:
    """Those of OpenAI's `tool_choice` and `parallel_tool_calls` that a `ChatRequest` has."""
    given = {}
    if message.HasField("tool_choice"):
        named = {"type": "function", "function": {"name": message.tool_name}}
        given["tool_choice"] = named if message.HasField("tool_name") else message.tool_mode
    if message.HasField("parallel_tool_calls"):
        given["parallel_tool_calls"] = message.parallel_tool_calls
    return given


def _parsing(parser: ReplyParser) -> Parse:
    return lambda piece: parser.feed(piece.text, last=piece.finish_reason is not None)


def _unparsed(piece: Output) -> Reply:
    return Reply(content=piece.text)


def _tokenizer(engine: Engine) -> Tokenizer:
    if engine.tokenizer is None:
        raise InvalidRequest("the model has no tokenizer, so only VllmEngine can serve it, with token ids")
    return engine.tokenizer


def _id(message: Any) -> str:
    return message.request_id or uuid.uuid4().hex


def _params(message: Any, engine: Engine) -> SamplingParams:
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise InvalidRequest("the request has a field that this server does not know: its client is newer")
    given = {field.name: value for field, value in message.sampling.ListFields()}
    for name, most in (("stop", MAX_STOPS), ("stop_token_ids", MAX_STOP_IDS)):
        if name in given:
            given[name] = given[name][: most + 1]  # Enough to be refused.
    if "logit_bias" in given:
        given["logit_bias"] = dict(given["logit_bias"])
    if "structured_outputs" in given:
        structure = given["structured_outputs"].ListFields()
        given["structured_outputs"] = {
            field.name: list(value) if field.name == "choice" else value for field, value in structure
        }
    return SamplingParams.from_mapping({"max_tokens": None, **engine.config.model.default_sampling, **given})


def _check_size(message: Any, max_model_len: int) -> None:
    """Before the work of rendering and tokenising. The bound on length is the engine's for a text, in bytes."""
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
        if isinstance(arguments := json.loads(text), dict):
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
