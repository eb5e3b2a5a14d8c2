"""One log line for each request, and the request id in each response."""

import logging
import time
import uuid
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from enfilade.launch.server.http.guard import CALLER, HEALTH
from enfilade.launch.server.openai.request_ids import usable_id

RECORD = "enfilade.record"
"""The entry of a request's ASGI scope that holds its `Record`."""
_POLLED = (*HEALTH, "/metrics", "/metrics/")
_log = logging.getLogger("enfilade.access")


@dataclass
class Record:
    """What is logged of one request. A route fills in what only it knows."""

    request_id: str | None
    status: int | None = None
    stream_error: int | None = None
    """The status that a stream's error would have had, if its 200 had not been sent."""
    is_complete: bool = False
    prompt_tokens: int | None = None
    answer_tokens: int = 0


class AccessLog:
    """It logs no body, query or error message, and only paths that are routes: any of those may hold a secret."""

    def __init__(self, app: ASGIApp, routes: Collection[str], enabled: bool = True) -> None:
        self._app = app
        self._routes = routes
        self._enabled = enabled

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope[RECORD] = Record(usable_id(Headers(scope=scope).get("x-request-id")))
        started = time.monotonic()

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                record.request_id = record.request_id or f"req-{uuid.uuid4().hex}"
                # OpenAI's clients read the first name, and Anthropic's the second.
                ids = [(name, record.request_id.encode()) for name in (b"x-request-id", b"request-id")]
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
            elif not message.get("more_body"):
                record.is_complete = True
            await send(message)

        try:
            await self._app(scope, receive, send_and_record)
        finally:
            if self._enabled and not (scope["path"] in _POLLED and record.status == 200):
                _log.info("%s", self._line(scope, record, time.monotonic() - started))

    def _line(self, scope: Scope, record: Record, seconds: float) -> str:
        host, _ = scope.get("client") or ("-", 0)
        route = scope["path"] if scope["path"] in self._routes else "(other path)"
        words = [host, scope["method"], route, str(record.status or "-"), f"{seconds:.3f}s"]
        if record.request_id:
            words.append(f"id={record.request_id}")
        if caller := scope.get(CALLER):
            words.append(caller.replace(" ", "="))  # The key's number among the server's.
        if record.prompt_tokens is not None:
            words += [f"prompt_tokens={record.prompt_tokens}", f"output_tokens={record.answer_tokens}"]
        if record.stream_error:
            words.append(f"error={record.stream_error}")
        if not record.is_complete:
            words.append("disconnected")
        return " ".join(words)
