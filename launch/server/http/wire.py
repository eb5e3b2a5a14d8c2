"""Bodies in and responses out, in ASGI's terms."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope

from enfilade.launch.server.agents.anthropic.errors import anthropic_error
from enfilade.launch.server.agents.routes import MESSAGES
from enfilade.launch.server.limits import MAX_REQUEST_BYTES, SILENCE
from enfilade.launch.server.openai.errors import Refusal, error_response
from enfilade.launch.server.openai.exchange import to_json


async def read_body(scope: Scope, receive: Receive) -> bytes:
    headers = Headers(scope=scope)
    parts = []
    size = 0
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise Refusal("the body must not be compressed", 415)
    announced = int(headers.get("content-length", 0))
    while max(size, announced) <= MAX_REQUEST_BYTES:
        try:
            async with asyncio.timeout(SILENCE):
                message = await receive()
        except TimeoutError:
            raise Refusal(f"the body stopped coming for {SILENCE:g} s", 408) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        parts.append(message["body"])
        size += len(parts[-1])
        if not message["more_body"] and size <= MAX_REQUEST_BYTES:
            return b"".join(parts)
    raise Refusal(f"the body is larger than {MAX_REQUEST_BYTES >> 20} MiB", 413)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Run `work`, and cancel it if the client disconnects. After the body, a disconnect is all that can be received."""
    working = asyncio.ensure_future(work)
    gone = asyncio.ensure_future(receive())
    gone.add_done_callback(lambda _: working.cancel())
    try:
        await asyncio.wait([working])
    finally:
        gone.cancel()
        working.cancel()
    if not working.cancelled():
        working.result()


def json_response(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


def refusal(error: BaseException, scope: Scope) -> Response:
    """The error, in the shape of the API that the request speaks."""
    is_anthropic = scope["path"].startswith(MESSAGES) or "anthropic-version" in Headers(scope=scope)
    status, body = anthropic_error(error) if is_anthropic else error_response(error)
    response = json_response(body, status)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
