"""Serves `/metrics` on a port of its own, behind the same key and TLS as the model."""

import logging
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from enfilade.launch.access import KEY_WANTED, Access, bindable
from enfilade.launch.server.http.connection import Connection
from enfilade.launch.server.http.server import Listener
from enfilade.launch.server.metrics.collector import CONTENT_TYPE

_MAX_CONNECTIONS = 64
_SCRAPE_SECONDS = 10.0
_log = logging.getLogger("enfilade")


class MetricsServer(Listener):
    def __init__(
        self, registry: CollectorRegistry, host: str = "127.0.0.1", port: int = 0, *, access: Access | None = None
    ) -> None:
        self._registry = registry
        self._access = access or Access()
        app = Starlette(routes=[Route("/{path:path}", self._respond)])
        super().__init__(app, bindable(host, port), port, self._access, _ScrapeConnection)
        _log.info("Metrics are at %s/metrics", self.url)

    def _respond(self, request: Request) -> Response:
        headers = {"Connection": "close"}
        if not self._access.allows(request.headers.get("authorization")):
            return PlainTextResponse(f"{KEY_WANTED}\n", 401, headers | {"WWW-Authenticate": "Bearer"})
        if request.path_params["path"].rstrip("/") != "metrics":
            return PlainTextResponse("the only page is /metrics\n", 404, headers)
        return Response(generate_latest(self._registry), headers=headers, media_type=CONTENT_TYPE)


class _ScrapeConnection(Connection):
    """Scrapes are few and short, so this port may not use up the descriptors that the model's ports need."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        is_over_limit = len(self.connections) > _MAX_CONNECTIONS
        self._expiry = self.loop.call_later(0 if is_over_limit else _SCRAPE_SECONDS, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._expiry.cancel()
        super().connection_lost(exc)
