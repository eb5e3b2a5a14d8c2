"""API keys for the HTTP server, and the checks that keep web pages away from a server that has no key."""

import ipaddress
import reprlib
from collections.abc import Sequence
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from enfilade.launch.access import KEY_WANTED, Access, host_of, is_loopback
from enfilade.launch.server.http.wire import refusal
from enfilade.launch.server.openai.errors import Refusal

HEALTH = "/health", "/ping"
CALLER = "enfilade.caller"
"""The entry of a request's ASGI scope that names its API key, as `Access.caller` does."""
_PRIVATE_NAMES = ".localhost", ".internal"
_FIX = "set --api-key, or name it in --allowed-origins"


class Guard:
    """Refuses a request before its body is read. Only health, and a browser's preflight, need no key.

    Any page that the user opens can post to loopback, or make its own name resolve there. A page cannot know a key.
    So a server with a key lets in all origins, unless some are named. Any other lets in only local and named ones.
    """

    def __init__(self, app: ASGIApp, access: Access, ip: str, origins: Sequence[str] = ()) -> None:
        self._app = app
        self._access = access
        self._origins = {origin.lower().rstrip("/") for origin in origins}
        if access.has_keys and not origins:
            self._origins = {"*"}
        self._hosts = set(map(host_of, self._origins))
        self._checks_host = is_loopback(ip) and not (access.has_keys or access.identity or "*" in self._origins)
        self._cors = CORSMiddleware(self._with_key, ["*"], ["GET", "POST"], ["*"], expose_headers=["x-request-id"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        cause = self._why_not(Headers(scope=scope))
        app = refusal(Refusal(cause, 403), scope) if cause else self._cors
        await app(scope, receive, send)

    async def _with_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[CALLER] = self._caller(Headers(scope=scope))
        allowed = scope["path"] in HEALTH or scope[CALLER] is not None
        app = self._app if allowed else refusal(Refusal(KEY_WANTED, 401, "invalid_api_key"), scope)
        await app(scope, receive, send)

    def _caller(self, headers: Headers) -> str | None:
        """Anthropic's clients send the key as `x-api-key`, at times beside a bearer token for some other service."""
        caller = self._access.caller(headers.get("authorization"))
        if caller is None and "x-api-key" in headers:
            return self._access.caller(f"Bearer {headers['x-api-key']}")
        return caller

    def _why_not(self, headers: Headers) -> str | None:
        origin = headers.get("origin", "").lower()
        host = host_of(f"//{headers.get('host', '')}")
        is_listed = "*" in self._origins or origin in self._origins
        if origin and not is_listed and not _is_local(origin):
            return f"pages from {reprlib.repr(origin)} may not use this server: {_FIX}"
        if self._checks_host and host not in self._hosts and _is_public_name(host):
            return f"this server has no key, so it does not answer to the name {reprlib.repr(host)}: {_FIX}"
        return None


def _is_local(origin: str) -> bool:
    """Whether it is a page on this machine, or a desktop program with its own scheme. A sandbox's "null" is neither."""
    scheme, found, _ = origin.partition("://")
    host = host_of(origin)
    return bool(found) and (scheme not in ("http", "https") or is_loopback(host) or host.endswith(".localhost"))


def _is_public_name(host: str) -> bool:
    """Whether a stranger's DNS could answer for it."""
    with suppress(ValueError):
        ipaddress.ip_address(host)
        return False
    return "." in host and host != "localhost." and not host.endswith(_PRIVATE_NAMES)
