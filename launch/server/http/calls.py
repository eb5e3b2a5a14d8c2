"""The routes that take a body. Each is a `Call`, so the front end's limits and draining cover it."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from enfilade.launch.server.frontend import Call, Frontend
from enfilade.launch.server.http.guard import CALLER
from enfilade.launch.server.http.wire import read_body, refusal, while_connected
from enfilade.launch.server.openai.errors import error_response
from enfilade.launch.server.openai.exchange import Exchange, to_json, to_json_in_parts
from enfilade.launch.server.openai.json_limits import parse_json
from enfilade.launch.server.openai.routes import detokenize, open_exchange, tokenize
from enfilade.launch.server.openai.served_model import ServedModel
from enfilade.runtime.driver.streams import Stream
from enfilade.runtime.errors import EnfiladeError
from enfilade.runtime.results import Output

_WRITE = 2**16
"""Bytes in one write. The server buffers all that it is given, and only a later write waits for a stalled reader."""
_JSON = [(b"content-type", b"application/json")]
_EVENTS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_log = logging.getLogger("enfilade")


class Writer:
    """One call's response."""

    def __init__(self, call: Call, send: Send) -> None:
        self.call = call
        self._send = send

    async def start(self, headers: Iterable[tuple[bytes, bytes]]) -> None:
        await self.call.send(self._send({"type": "http.response.start", "status": 200, "headers": headers}))

    async def write(self, text: str, kept: Iterable[Output] = (), *, last: bool = False) -> None:
        for at in range(0, len(text), _WRITE):
            more = not last or at + _WRITE < len(text)
            message = {"type": "http.response.body", "body": text[at : at + _WRITE].encode(), "more_body": more}
            await self.call.send(self._send(message), kept)

    async def whole(self, make: Callable[[], Any], kept: Iterable[Output] = (), *headers: tuple[bytes, bytes]) -> None:
        text = await self.call.run(lambda: to_json_in_parts(make()), kept)
        await self.start([*_JSON, (b"content-length", b"%d" % len(text)), *headers])
        await self.write(text, kept, last=True)


class CallRoute:
    """An ASGI application. A closed connection cancels its work, and leaving a stream aborts its requests."""

    def __init__(self, frontend: Frontend, url: str) -> None:
        self._frontend = frontend
        self._url = url
        routes = {"/tokenize": self._tokenize, "/detokenize": self._detokenize}
        self._answer: Callable[[bytes, Writer], Awaitable[None]] = routes.get(url, self._generate)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer(data: bytes) -> None:
            with self._frontend.call(f"http:{scope['client']}", len(data), scope[CALLER]) as call:
                await self._answer(data, Writer(call, send))

        try:
            data = await read_body(scope, receive)
            await while_connected(receive, answer(data))
        except ClientDisconnect:
            pass
        except Exception as error:
            await refusal(_reported(error))(scope, receive, send)

    async def _tokenize(self, data: bytes, writer: Writer) -> None:
        served = ServedModel(writer.call.engine, self._frontend.names)
        await writer.whole(lambda: tokenize(_parsed(data, writer.call), served, self._frontend.chat_settings))

    async def _detokenize(self, data: bytes, writer: Writer) -> None:
        served = ServedModel(writer.call.engine, self._frontend.names)
        await writer.whole(lambda: detokenize(_parsed(data, writer.call), served))

    async def _generate(self, data: bytes, writer: Writer) -> None:
        call = writer.call
        names = self._frontend.names
        settings = self._frontend.chat_settings
        exchange = await call.run(
            lambda: open_exchange(self._url, _parsed(data, call), call.engine, names=names, settings=settings)
        )
        id_header = (b"x-request-id", exchange.id.encode())
        async with call.stream(exchange.requests) as stream:
            if exchange.stream:
                await writer.start([*_EVENTS, id_header])  # The 200 waits until the engine has taken the requests.
                return await _send_events(exchange, stream, writer)
            answers: dict[int, Output] = {}
            while stream.unfinished:
                for piece in await stream.take(_WRITE):
                    exchange.gather(piece, answers)
        await writer.whole(partial(exchange.response, answers.values()), answers.values(), id_header)


def _parsed(data: bytes, call: Call) -> Any:
    return parse_json(data, call.engine.capacity.max_model_len)


async def _send_events(exchange: Exchange, stream: Stream, writer: Writer) -> None:
    """Each piece is an event. Those that came while the loop was busy go out in one write."""

    def events() -> str:
        return "".join(map(exchange.event, pieces))

    try:
        while stream.unfinished:
            pieces = await stream.take(_WRITE)
            # Prompt logprobs are slow to encode, so another thread does it. `take` stops after a piece that large.
            is_slow = bool(pieces[-1].prompt_logprobs)
            text = await writer.call.run(events, pieces) if is_slow else events()
            await writer.write(text, pieces)
        last = exchange.last_events()
    except Exception as error:
        stream.close()
        _, error_body = error_response(_reported(error))
        last = f"data: {to_json(error_body)}\n\ndata: [DONE]\n\n"
    await writer.write(last, last=True)


def _reported(error: Exception) -> EnfiladeError:
    if isinstance(error, EnfiladeError):
        return error
    _log.error("A request could not be answered", exc_info=error)
    return EnfiladeError(f"the server failed with {type(error).__name__}; its log has the cause")
