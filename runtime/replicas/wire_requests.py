"""A request as plain data, for an engine in another process."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from enfilade.runtime.chat.call_format import CallFormat
from enfilade.runtime.chat.harmony.header import Header
from enfilade.runtime.chat.harmony.parser import HarmonyParser
from enfilade.runtime.chat.harmony.turn import HarmonyTurn
from enfilade.runtime.chat.parser import ReplyParser, Syntax
from enfilade.runtime.chat.reasoning import ReasoningTags
from enfilade.runtime.chat.tools import Tools
from enfilade.runtime.chat.turn import Turn
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.driver.seqs import Seq
from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.replicas import wire
from enfilade.runtime.sampling.params import DEFAULTS, SamplingParams
from enfilade.runtime.sampling.structured import StructuredOutputs


def pack_request(request: Request, seq: Seq) -> bytes:
    """`seq` is one that `make_seqs` made of it, so its prompt is ids, and is cut already."""
    params = {name: value for name, default in DEFAULTS.items() if (value := getattr(request.params, name)) != default}
    params.pop("truncate_prompt_tokens", None)
    if tags := params.get("reasoning_tags"):
        params["reasoning_tags"] = vars(tags)
    if isinstance(structure := params.get("structured_outputs"), StructuredOutputs):
        params["structured_outputs"] = vars(structure) | {
            "json": (structure.json is not None and structure.schema_text()) or None
        }
    if (make_parser := params.pop("reply_parser", None)) and request.params.stop:  # Only stop strings need it.
        params["reply_parser"] = _write_parser(make_parser)
    switches = bool(request.speculate), bool(request.forced), bool(request.single_token)
    return wire.pack((seq.tokens, params, request.request_id, seq.script, request.caller, seq.priority, *switches))


def unpack_request(data: bytes) -> Request:
    prompt, params, request_id, script, caller, priority, speculate, forced, single_token = wire.unpack(data)
    if tags := params.get("reasoning_tags"):
        params["reasoning_tags"] = ReasoningTags(**tags)
    if parser := params.get("reply_parser"):
        params["reply_parser"] = _read_parser(parser)
    return Request(
        prompt, SamplingParams(**params), request_id, speculate, script, forced, single_token, caller, priority
    )


def _write_parser(make_parser: Callable[[], Any]) -> dict[str, Any]:
    turn = getattr(make_parser, "__self__", None)
    if not isinstance(turn, Turn):
        raise InvalidRequest("with an engine in another process, reply_parser must be the one that Turn.params sets")
    calls = turn.syntax.calls
    syntax = vars(turn.syntax) | {
        "tags": asdict(turn.syntax.tags),
        "calls": calls and (type(calls).__qualname__, _write_tools(calls.tools)),
    }
    if isinstance(turn, HarmonyTurn):
        return {"syntax": syntax, "harmony": (_write_tools(turn.tools), turn.open_message)}
    return {"syntax": syntax, "thinking": turn.thinking}


def _read_parser(written: dict[str, Any]) -> Callable[[], ReplyParser]:
    parts = written["syntax"]
    parts["tags"], parts["ends"] = ReasoningTags(**parts["tags"]), tuple(parts["ends"])
    if parts["calls"]:
        name, tools = parts["calls"]
        call_format = next(each for each in _subclasses(CallFormat) if each.__qualname__ == name)
        parts["calls"] = call_format(_read_tools(tools))
    syntax = Syntax(**parts)
    if "harmony" in written:
        tools, open_message = written["harmony"]
        return partial(HarmonyParser, syntax, _read_tools(tools), open_message and Header(*open_message))
    return partial(ReplyParser, written["thinking"], syntax=syntax)


def _write_tools(tools: Tools) -> Sequence[Any]:
    """No parser reads what the model was shown. Schemas go as JSON, whose integers may pass msgpack's 64 bits."""
    try:
        schemas = json.dumps(tools.schemas, default=dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"the tools cannot be written as JSON: {error}") from None
    return schemas, tools.forced, tools.parallel, list(tools.strict), tools.forbidden


def _read_tools(written: Sequence[Any]) -> Tools:
    schemas, forced, parallel, strict, forbidden = written
    return Tools((), json.loads(schemas), forced, parallel, frozenset(strict), forbidden)


def _subclasses(base: type[Any]) -> Iterator[type[Any]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
