"""The routes that take a body. Each is a `Call`, so the front end's limits and draining cover it."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from enfilade.launch.server.agents.exchange import TurnExchange
from enfilade.launch.server.agents.routes import COUNT_TOKENS, count_tokens, open_agent_exchange
from enfilade.launch.server.frontend import Call, Frontend
from enfilade.launch.server.http.access_log import RECORD, Record
from enfilade.launch.server.http.guard import CALLER
from enfilade.launch.server.http.wire import read_body, refusal, while_connected
from enfilade.launch.server.limits import KEEP_ALIVE
from enfilade.launch.server.openai.body import check
from enfilade.launch.server.openai.errors import StreamedRefusal, error_response
from enfilade.launch.server.openai.exchange import Exchange, to_json_in_parts
from enfilade.launch.server.openai.json_limits import parse_json
from enfilade.launch.server.openai.request_ids import usable_id
from enfilade.launch.server.openai.routes import URLS, detokenize, open_exchange, tokenize
from enfilade.launch.server.openai.served_model import ServedModel
from enfilade.runtime.driver.streams import Stream
from enfilade.runtime.errors import EnfiladeError
from enfilade.runtime.replicas.client import EngineClient
from enfilade.runtime.results import Output

_WRITE = 2**16
"""Bytes in one write. The server buffers all that it is given, and only a later write waits for a stalled reader."""
_JSON = [(b"content-type", b"application/json")]
_EVENTS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_PRIORITY = "X-Vllm-Priority"
_REPLICA = "X-data-parallel-rank"
_TOKENIZER_ROUTES = ("/tokenize", "/detokenize", COUNT_TOKENS)
_log = logging.getLogger("enfilade")


class Writer:
    """One call's response."""

    def __init__(self, call: Call, send: Send, record: Record) -> None:
        self.call = call
        self.record = record
        self._send = send

    async def start(self, headers: Iterable[tuple[bytes, bytes]]) -> None:
        await self.call.send(self._send({"type": "http.response.start", "status": 200, "headers": headers}))

    async def write(self, text: str, kept: Iterable[Output] = (), *, last: bool = False) -> None:
        for at in range(0, len(text), _WRITE):
            more = not last or at + _WRITE < len(text)
            message = {"type": "http.response.body", "body": text[at : at + _WRITE].encode(), "more_body": more}
            await self.call.send(self._send(message), kept)

    async def whole(self, make: Callable[[], Any], kept: Iterable[Output] = ()) -> None:
        text = await self.call.run(lambda: to_json_in_parts(make()), kept)
        await self.start([*_JSON, (b"content-length", b"%d" % len(text))])
        await self.write(text, kept, last=True)


class CallRoute:
    """An ASGI application. A closed connection cancels its work, and leaving a stream aborts its requests."""

    def __init__(self, frontend: Frontend, url: str) -> None:
        self._frontend = frontend
        self._url = url

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer(data: bytes) -> None:
            with self._frontend.call(f"http:{scope['client']}", len(data), scope[CALLER]) as call:
                writer = Writer(call, send, scope[RECORD])
                if self._url in _TOKENIZER_ROUTES:
                    await writer.whole(partial(self._ask_tokenizer, data, call))
                else:
                    await self._generate(data, _from_headers(scope, call.engine), writer)

        try:
            data = await read_body(scope, receive)
            await while_connected(receive, answer(data))
        except ClientDisconnect:
            pass
        except Exception as error:
            await refusal(_reported(error), scope)(scope, receive, send)

    def _ask_tokenizer(self, data: bytes, call: Call) -> dict[str, Any]:
        served = ServedModel(call.engine, self._frontend.names)
        if self._url == "/detokenize":
            return detokenize(_parsed(data, call), served)
        answer = count_tokens if self._url == COUNT_TOKENS else tokenize
        return answer(_parsed(data, call), served, self._frontend.chat_settings)

    def _open(self, data: bytes, call: Call, record: Record) -> Exchange | TurnExchange:
        names = self._frontend.names
        settings = self._frontend.chat_settings
        value = _parsed(data, call)
        if isinstance(value, dict):  # As in vLLM, the header wins over the field.
            record.request_id = value["request_id"] = record.request_id or usable_id(value.get("request_id"))
        if self._url in URLS:
            return open_exchange(self._url, value, call.engine, names=names, settings=settings)
        return open_agent_exchange(self._url, value, ServedModel(call.engine, names), settings)

    async def _generate(self, data: bytes, from_headers: dict[str, Any], writer: Writer) -> None:
        call = writer.call
        record = writer.record
        try:
            exchange = await call.run(partial(self._open, data, call, record))
        except StreamedRefusal as error:
            record.stream_error = error.status
            await writer.start(_EVENTS)
            return await writer.write(error.events, last=True)
        record.request_id = record.request_id or exchange.id
        requests = exchange.requests
        if from_headers:
            requests = [replace(request, **from_headers) for request in requests]
        async with call.stream(requests) as stream:
            record.prompt_tokens = sum(len(request.prompt) for request in requests)
            if exchange.stream:
                await writer.start(_EVENTS)  # The 200 waits until the engine has taken the requests.
                return await _send_events(exchange, stream, writer)
            answers: dict[int, Output] = {}
            while stream.unfinished:
                for piece in await _take(stream, record):
                    exchange.gather(piece, answers)
        await writer.whole(partial(exchange.response, answers.values()), answers.values())


def _parsed(data: bytes, call: Call) -> Any:
    return parse_json(data, call.engine.capacity.max_model_len)


def pinned_replica(scope: Scope, engine: EngineClient) -> int | None:
    return _integer_header(scope, _REPLICA, 0, engine.config.options.data_parallel_size - 1)


def _from_headers(scope: Scope, engine: EngineClient) -> dict[str, Any]:
    """The fields of `Request` that headers set. They win over the body's."""
    priority = _integer_header(scope, _PRIORITY, -(2**31), 2**31 - 1)
    given = {"priority": priority, "data_parallel_rank": pinned_replica(scope, engine)}
    return {name: value for name, value in given.items() if value is not None}


def _integer_header(scope: Scope, name: str, lowest: int, highest: int) -> int | None:
    given = Headers(scope=scope).get(name)
    if given is None:
        return None
    return check.integer(name, int(given) if re.fullmatch(r"[-+]?[0-9]{1,10}", given) else given, lowest, highest)


async def _take(stream: Stream, record: Record) -> list[Output]:
    pieces = await stream.take(_WRITE)
    record.answer_tokens += sum([len(piece.token_ids) for piece in pieces])
    return pieces


async def _send_events(exchange: Exchange | TurnExchange, stream: Stream, writer: Writer) -> None:
    try:
        if isinstance(exchange, TurnExchange):
            await _send_blocks(exchange, stream, writer)
        else:
            await _send_chunks(exchange, stream, writer)
        last = exchange.last_events()
    except Exception as error:
        stream.close()
        reported = _reported(error)
        writer.record.stream_error, _ = error_response(reported)
        last = exchange.error_events(reported)
    await writer.write(last, last=True)


async def _send_chunks(exchange: Exchange, stream: Stream, writer: Writer) -> None:
    """Each piece is an event. Those that came while the loop was busy go out in one write."""

    def events() -> str:
        return "".join(map(exchange.event, pieces))

    while stream.unfinished:
        pieces = await _take(stream, writer.record)
        # Prompt logprobs are slow to encode, so another thread does it. `take` stops after a piece that large.
        is_slow = bool(pieces[-1].prompt_logprobs)
        text = await writer.call.run(events, pieces) if is_slow else events()
        await writer.write(text, pieces)


async def _send_blocks(exchange: TurnExchange, stream: Stream, writer: Writer) -> None:
    """Agents give up on a silent stream. It can be silent in the queue, in a long prefill, or while text is held."""
    clock = asyncio.get_running_loop().time
    await writer.write(exchange.first_events())
    deadline = clock() + KEEP_ALIVE
    while stream.unfinished:
        pieces: list[Output] = []
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                pieces = await _take(stream, writer.record)
        text = "".join(map(exchange.event, pieces))
        if text or not pieces:
            await writer.write(text or exchange.keep_alive(), pieces)
            deadline = clock() + KEEP_ALIVE


def _reported(error: Exception) -> EnfiladeError:
    if isinstance(error, EnfiladeError):
        return error
    _log.error("A request could not be answered", exc_info=error)
    return EnfiladeError(f"the server failed with {type(error).__name__}; its log has the cause")
