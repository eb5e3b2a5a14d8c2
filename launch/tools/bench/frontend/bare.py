"""The baseline: a loop that writes server-sent events, on the same uvicorn, with no framework and no engine."""

import asyncio
import json
import sys
import threading

from starlette.types import Receive, Scope, Send

from enfilade.launch.access import Access
from enfilade.launch.server.http.server import Listener
from enfilade.launch.server.http.wire import read_body


async def app(scope: Scope, receive: Receive, send: Send) -> None:
    """Each event is like a completion's. It is encoded and written, and then the other streams have their turn."""
    request = json.loads(await read_body(scope, receive))
    head = {"id": f"cmpl-{'0' * 32}", "object": "text_completion", "created": 2**31, "model": "bench"}
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    for _ in range(request["max_tokens"]):
        event = head | {"choices": [{"index": 0, "text": " word", "logprobs": None, "finish_reason": None}]}
        await send({"type": "http.response.body", "body": f"data: {json.dumps(event)}\n\n".encode(), "more_body": True})
        await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


if __name__ == "__main__":
    print(f"Serving a bare loop at {Listener(app, '127.0.0.1', 0, Access()).url}/v1", file=sys.stderr, flush=True)
    threading.Event().wait()
