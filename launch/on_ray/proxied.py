"""The HTTP routes behind Ray Serve's proxy, which owns the port."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from enfilade.launch.access import Access
from enfilade.launch.server.frontend import Frontend
from enfilade.launch.server.http.app import make_app
from enfilade.launch.server.http.server import guarded


class ProxiedApp:
    def __init__(self, frontend: Frontend, registry: CollectorRegistry, access: Access, origins: Sequence[str]) -> None:
        self._routes = make_app(frontend, registry)
        self._access = access
        self._origins = origins
        self._by_address: dict[str, ASGIApp] = {}
        """The guards depend on the address that the proxy was reached at, which only a request tells."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._routes(scope, receive, send)
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})

        async def send_without_id(message: Message) -> None:
            if message["type"] == "http.response.start":  # The proxy adds this header, with the same value.
                message["headers"] = [header for header in message["headers"] if header[0] != b"x-request-id"]
            await send(message)

        ip, _ = scope["server"]
        if ip not in self._by_address:
            self._by_address[ip] = guarded(self._routes, self._access, ip, self._origins)
            if scope["scheme"] == "http":
                self._access.warn_if_exposed(ip)
        path = scope["path"].removeprefix(scope["root_path"].rstrip("/"))  # Without the application's route_prefix.
        await self._by_address[ip]({**scope, "path": path, "root_path": ""}, receive, send_without_id)
