"""A gRPC server on a thread of its own. It listens before it has an engine, so a taken port is found at once."""

import asyncio
import ipaddress
import logging
import socket
import threading
from concurrent.futures import Future
from typing import Self

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto import vllm_engine_pb2_grpc

from enfilade.launch.grpc.service import SERVICE_NAME, EngineService, HealthService
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.errors import ConfigError

MAX_REQUEST_BYTES = 16 * 2**20
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Or a second server would share the port, and take some of the calls.
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Gateways ping idle connections.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    # gRPC cancels calls once a thousand wait to be picked up. It is for the engine's queue to refuse a burst.
    ("grpc.server.max_pending_requests", 2**16),
    ("grpc.server.max_pending_requests_hard_limit", 2**16),
)
_STOP_GRACE = 0.5
_log = logging.getLogger("enfilade")


class GrpcServer:
    """Listens on `address` from when it is made until `close`. It does not own the engine that it serves."""

    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        ip = _bindable(host, port)
        self._service = EngineService()
        self._closed: Future[None] = Future()
        bound: Future[str] = Future()
        serving = self._serve(f"[{ip}]" if ":" in ip else ip, port, bound)
        self._thread = threading.Thread(target=asyncio.run, args=(serving,), name="enfilade-grpc", daemon=True)
        self._thread.start()
        self.address = bound.result()
        _log.info("Listening for gRPC on %s", self.address)
        if not ipaddress.ip_address(ip).is_loopback:
            _log.warning("There is no TLS and no authentication: anyone who can reach this port can use the model")

    def attach(self, engine: Engine, served_model_name: str | None = None) -> None:
        """Start to serve requests."""
        self._service.attach(engine, served_model_name)
        _log.info("Serving %s on %s", served_model_name or engine.config.options.model, self.address)

    def close(self) -> None:
        if not self._closed.done():
            self._closed.set_result(None)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _serve(self, host: str, port: int, bound: Future[str]) -> None:
        try:
            server = grpc.aio.server(options=_OPTIONS)
            vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(self._service, server)
            health_pb2_grpc.add_HealthServicer_to_server(HealthService(self._service), server)
            reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
            address = f"{host}:{server.add_insecure_port(f'{host}:{port}')}"
            await server.start()
        except Exception as error:
            bound.set_exception(ConfigError(f"cannot listen on {host} port {port}: {error}"))
            return
        bound.set_result(address)
        await asyncio.wrap_future(self._closed)
        await server.stop(_STOP_GRACE)


def _bindable(host: str, port: int) -> str:
    """The one address of `host` to use, IPv4 first. It is tried here because gRPC does not say why a bind failed."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {getattr(error, 'strerror', error)}") from None
    return str(address[0])
