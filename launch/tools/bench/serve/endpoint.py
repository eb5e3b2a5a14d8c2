"""Sends one streamed request, and notes when its tokens came or why it failed."""

import asyncio
import json
import os
import ssl
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from enfilade.launch.access import client_context
from enfilade.launch.tools.bench.serve.prompts import Body
from enfilade.runtime.errors import ConfigError, EnfiladeError

_MAX_EVENT_BYTES = 2**24
_CONTENT = "content", "reasoning", "reasoning_content", "tool_calls", "refusal"


@dataclass
class Answer:
    """Times are seconds from the request's start."""

    arrivals: list[float] = field(default_factory=list)
    """When each event that held output came."""
    finished: float | None = None
    """When the finish reason came."""
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    failure: str | None = None
    """The kind of failure, by which they are counted."""
    detail: str = ""


class _Failure(Exception):
    def __init__(self, kind: str, detail: object = "") -> None:
        self.kind, self.detail = kind, str(detail)


def api_root(url: str) -> str:
    """A base URL with or without its `/v1`."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in parts.netloc or parts.query or parts.fragment:
        raise ConfigError("--base-url must look like http://HOST:PORT, with no login or query; a key goes in --api-key")
    return url.rstrip("/") + ("" if "v1" in parts.path.split("/") else "/v1")


def client_tls(root: str, ca_certs: str | None, certfile: str | None, keyfile: str | None) -> ssl.SSLContext | None:
    """None is the default: the public authorities, and no certificate of our own."""
    if not (ca_certs or certfile or keyfile):
        return None
    if urlsplit(root).scheme != "https":
        raise ConfigError("the --ssl- flags need a --base-url with https://")
    return client_context(ca_certs, certfile, keyfile)


class Endpoint:
    """It uses no proxy, follows no redirect and tries nothing twice. `shared` fields go into every body."""

    def __init__(
        self, root: str, chat: bool, shared: Body, timeout: float, key: str | None, tls: ssl.SSLContext | None
    ) -> None:
        self.root, self.shared, self._chat, self._timeout, self._key, self._tls = root, shared, chat, timeout, key, tls

    async def __aenter__(self) -> Self:
        # A connection for each request: the server may close an idle one just as it is reused.
        connector = aiohttp.TCPConnector(limit=0, force_close=True, ssl=self._tls or True)
        headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        self._session = aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def first_model(self) -> str:
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._session.get(f"{self.root}/models", allow_redirects=False) as reply,
            ):
                await _check_status(reply)
                return str(json.loads(await _start_of(reply, _MAX_EVENT_BYTES))["data"][0]["id"])
        except (_Failure, aiohttp.ClientError, OSError) as error:
            raise EnfiladeError(f"{self.root}/models: {': '.join(filter(None, self._explain(error)))}") from None
        except (ValueError, LookupError, TypeError, RecursionError):
            raise EnfiladeError(f"{self.root}/models lists no model; give --model") from None

    def encode(self, body: Body) -> bytes:
        body = {"stream": True, "stream_options": {"include_usage": True}} | body
        if self._chat:
            body["max_completion_tokens"] = body.pop("max_tokens")
            if "prompt" in body:
                body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        return json.dumps(body | self.shared | {"stream": True}).encode()

    async def ask(self, data: bytes, start: float) -> Answer:
        """`start` is on the loop's clock."""
        answer, clock = Answer(), asyncio.get_running_loop().time
        url = f"{self.root}/chat/completions" if self._chat else f"{self.root}/completions"
        headers = {"Content-Type": "application/json"}
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._session.post(url, data=data, headers=headers, allow_redirects=False) as reply,
            ):
                await _check_status(reply)
                if reply.content_type != "text/event-stream":
                    raise _Failure("not a stream", f"the reply is {reply.content_type}")
                async for event in _events(reply.content.iter_any()):
                    if event == b"[DONE]":
                        break
                    _take(answer, event, clock() - start)
            if answer.finished is None:
                raise _Failure("cut short", "the stream ended with no finish_reason")
        except (_Failure, aiohttp.ClientError, OSError) as error:
            answer.failure, answer.detail = self._explain(error)
        return answer

    def _explain(self, error: Exception) -> tuple[str, str]:
        if isinstance(error, _Failure):
            kind, detail = error.kind, error.detail
        elif isinstance(error, TimeoutError):
            kind, detail = "timeout", f"no end after {self._timeout:g} s"
        elif isinstance(error, aiohttp.ClientConnectorError):
            plain = (error.errno or 0) > 0 and not isinstance(error, aiohttp.ClientSSLError)
            kind, detail = "no connection", os.strerror(error.errno or 0) if plain else str(error.os_error)
        else:
            kind, detail = "cut short", str(error) or type(error).__name__
        if self._key:
            detail = detail.replace(self._key, "KEY")
        return kind, " ".join(detail.split())[:300]


async def _start_of(reply: aiohttp.ClientResponse, size: int) -> bytes:
    try:
        return await reply.content.readexactly(size)
    except asyncio.IncompleteReadError as whole:
        return whole.partial


async def _check_status(reply: aiohttp.ClientResponse) -> None:
    if reply.status != 200:
        text = (await _start_of(reply, 2**16)).decode(errors="replace")
        try:
            text = json.loads(text)["error"]["message"]
        except (ValueError, LookupError, TypeError, RecursionError):
            text = text or reply.reason or ""
        raise _Failure(f"HTTP {reply.status}", text)


async def _events(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The data of each server-sent event."""
    rest, data = b"", b""
    async for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data += line[5:]
            elif not line.strip() and data.strip():
                yield data.strip()
                data = b""
        if len(rest) + len(data) > _MAX_EVENT_BYTES:
            raise _Failure("bad event", f"it is larger than {_MAX_EVENT_BYTES >> 20} MiB")


def _take(answer: Answer, data: bytes, now: float) -> None:
    try:
        event = json.loads(data)
        if error := event.get("error") or (event.get("object") == "error" and event):
            raise _Failure("error event", error.get("message", error) if isinstance(error, dict) else error)
        for choice in event.get("choices") or ():
            if choice.get("index"):
                raise _Failure("several answers", "n must be 1, and a prompt cannot be a list of prompts")
            if choice.get("finish_reason") in ("error", "abort"):
                raise _Failure(f"finish_reason {choice['finish_reason']}")
            if choice.get("text") or any(map((choice.get("delta") or {}).get, _CONTENT)):
                answer.arrivals.append(now)
            if choice.get("finish_reason"):
                answer.finished = now
        if usage := event.get("usage"):
            answer.prompt_tokens, answer.output_tokens = _count(usage, "prompt"), _count(usage, "completion")
            answer.cached_tokens = _count(usage.get("prompt_tokens_details") or {}, "cached")
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise _Failure("bad event", data[:2000].decode(errors="replace")) from None


def _count(usage: dict[str, Any], kind: str) -> int | None:
    value = usage.get(f"{kind}_tokens")
    if value is not None and not (type(value) is int and 0 <= value < 2**40):
        raise ValueError(kind)
    return value
