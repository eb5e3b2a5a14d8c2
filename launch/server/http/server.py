"""An HTTP server on a thread of its own. It listens before it has an engine, so a taken port is found at once."""

import logging
import socket
import threading
import time
from collections.abc import Sequence
from typing import Self

import uvicorn
from fastapi import FastAPI
from starlette.routing import Route
from starlette.types import ASGIApp

from enfilade.launch.access import Access, as_host, bindable
from enfilade.launch.server.frontend import Frontend
from enfilade.launch.server.http.access_log import AccessLog
from enfilade.launch.server.http.app import make_app
from enfilade.launch.server.http.connection import Connection
from enfilade.launch.server.http.guard import Guard
from enfilade.launch.server.metrics.collector import Metrics
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.replicas.client import EngineClient

_IDLE = 120
"""Seconds of keep-alive. Clients and proxies give up sooner, so no connection closes just as they send on it."""
_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}
"""TCP keep-alive probes. By the system's default, a client that vanished would keep its request for two hours."""
_log = logging.getLogger("enfilade")


class Listener:
    """Serves an ASGI application on `address`, from when it is made until `close`."""

    def __init__(
        self, app: ASGIApp, ip: str, port: int, access: Access, protocol: type[Connection] = Connection
    ) -> None:
        config = uvicorn.Config(
            app,
            http=protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,  # A request line may hold a key, so `AccessLog` writes its own.
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE,
            backlog=2**14,
            workers=1,
        )
        config.load()
        config.ssl = access.ssl_context()
        listening = _listen(ip, port)
        self.address = f"{as_host(ip)}:{listening.getsockname()[1]}"
        self.url = f"{'https' if access.identity else 'http'}://{self.address}"
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listening],), name="enfilade-http", daemon=True)
        self._thread.start()
        while not self._server.started:
            if not self._thread.is_alive():
                raise ConfigError(f"cannot serve HTTP on {self.address}")
            time.sleep(0.005)

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class HttpServer(Listener):
    """It does not own the engine that it serves. Give it the `frontend` of a `GrpcServer` to serve beside that."""

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        access: Access | None = None,
        frontend: Frontend | None = None,
        metrics: Metrics | None = None,
        allowed_origins: Sequence[str] = (),
        access_log: bool = True,
    ) -> None:
        ip = bindable(host, port)
        access = access or Access()
        self.frontend = frontend or Frontend()
        self.metrics = metrics or Metrics(self.frontend)
        app = make_app(self.frontend, self.metrics.registry)
        super().__init__(guarded(app, access, ip, allowed_origins, access_log), ip, port, access)
        _log.info("Listening for HTTP on %s", self.url)
        access.warn_if_exposed(ip)

    def attach(self, engine: EngineClient, served_model_name: str | None = None) -> None:
        """Start to serve requests."""
        self.metrics.watch(engine)
        self.frontend.attach(engine, served_model_name)
        _log.info("Serving %s at %s/v1", self.frontend.model_name, self.url)


def guarded(app: FastAPI, access: Access, ip: str, origins: Sequence[str], access_log: bool = True) -> ASGIApp:
    """The routes as a client at `ip` may reach them: behind the keys and the guards, and logged."""
    routes = {route.path for route in app.routes if isinstance(route, Route)}
    return AccessLog(Guard(app, access, ip, origins), routes, access_log)


def _listen(ip: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    try:
        listening = socket.create_server((ip, port), family=family, dualstack_ipv6=ip == "::")
    except OSError as error:
        raise ConfigError(f"cannot listen on {ip} port {port}: {error.strerror}") from None
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # Connections inherit these.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for name, value in _PROBES.items():
        if hasattr(socket, name):
            listening.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return listening
