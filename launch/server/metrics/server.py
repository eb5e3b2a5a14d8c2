"""Serves a registry at `/metrics`, behind the same key and TLS as the model."""

import logging
import socket
import socketserver
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, Self

from prometheus_client import CollectorRegistry, generate_latest

from enfilade.launch.access import KEY_WANTED, Access, as_host, bindable
from enfilade.runtime.errors import ConfigError

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MAX_CONNECTIONS = 64
_SILENCE = 10.0
_log = logging.getLogger("enfilade")


class MetricsServer:
    """Listens on `address` from when it is made until `close`."""

    def __init__(
        self, registry: CollectorRegistry, host: str = "127.0.0.1", port: int = 0, *, access: Access | None = None
    ) -> None:
        ip, access = bindable(host, port), access or Access()
        try:
            self._listener = _Listener(ip, port, registry, access)
        except OSError as error:
            raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}") from None
        self.address = f"{as_host(ip)}:{self._listener.server_address[1]}"
        threading.Thread(target=self._listener.serve_forever, args=(0.1,), name="enfilade-metrics", daemon=True).start()
        _log.info("Metrics are at %s://%s/metrics", "https" if access.identity else "http", self.address)

    def close(self) -> None:
        self._listener.shutdown()
        self._listener.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Listener(socketserver.ThreadingTCPServer):
    """A thread for each connection, up to a limit. The handshake is on that thread, so it holds up no other."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(self, ip: str, port: int, registry: CollectorRegistry, access: Access) -> None:
        self.address_family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        self.registry, self.access, self._tls = registry, access, access.ssl_context()
        self._room = threading.Semaphore(_MAX_CONNECTIONS)
        super().__init__((ip, port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(_SILENCE)
            with self._tls.wrap_socket(request, server_side=True) if self._tls else request as connection:
                super().finish_request(connection, client_address)
        except OSError as error:
            _log.debug("A connection to the metrics port failed: %s", error)
        finally:
            self._room.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.exception("The metrics could not be served")


class _Handler(BaseHTTPRequestHandler):
    server: _Listener

    def do_GET(self) -> None:
        if not self.server.access.allows(self.headers.get("Authorization")):
            self._respond(HTTPStatus.UNAUTHORIZED, f"{KEY_WANTED}\n".encode())
        elif self.path.partition("?")[0].rstrip("/") != "/metrics":
            self._respond(HTTPStatus.NOT_FOUND, b"the only page is /metrics\n")
        else:
            self._respond(HTTPStatus.OK, generate_latest(self.server.registry))

    def _respond(self, status: HTTPStatus, body: bytes) -> None:
        self.send_response(status)
        if status is HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        self.send_header("Content-Type", CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def version_string(self) -> str:
        return "enfilade"

    def log_message(self, format: str, *args: Any) -> None:
        """A request line is a stranger's text, and may hold a key."""
