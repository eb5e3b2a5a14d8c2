"""A gRPC server on a thread of its own. It listens before it has an engine, so a taken port is found at once."""

import asyncio
import logging
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self

import grpc
from google.protobuf import descriptor_pool  # type: ignore[import-untyped]
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto import vllm_engine_pb2_grpc

from enfilade.launch.access import Access, as_host, bindable
from enfilade.launch.remote import protocol
from enfilade.launch.server.frontend import Frontend
from enfilade.launch.server.grpc.guard import KeyGuard, credentials
from enfilade.launch.server.grpc.health import HealthService
from enfilade.launch.server.grpc.service import SERVICE_NAME, EngineService
from enfilade.launch.server.grpc.text.service import TextService
from enfilade.launch.server.limits import MAX_REQUEST_BYTES
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.replicas.client import EngineClient

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Or a second server would share the port, and take some of the calls.
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Gateways ping idle connections.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    # A client that vanished would keep its calls for two hours.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    # gRPC cancels calls once a thousand wait to be picked up. It is for the engine's queue to refuse a burst.
    ("grpc.server.max_pending_requests", 2**16),
    ("grpc.server.max_pending_requests_hard_limit", 2**16),
)
_STOP_GRACE = 0.5
_log = logging.getLogger("enfilade")


class GrpcServer:
    """Listens on `address` from when it is made until `close`. It does not own the engine that it serves."""

    def __init__(
        self, host: str = "127.0.0.1", port: int = 0, *, access: Access | None = None, frontend: Frontend | None = None
    ) -> None:
        ip = bindable(host, port)
        self._access = access or Access()
        self.frontend = frontend or Frontend()
        self._service = EngineService(self.frontend, self._access)
        self._closed: Future[None] = Future()
        bound: Future[str] = Future()
        serving = self._serve(as_host(ip), port, bound)
        self._thread = threading.Thread(target=asyncio.run, args=(serving,), name="enfilade-grpc", daemon=True)
        self._thread.start()
        self.address = bound.result()
        _log.info("Listening for gRPC on %s", self.address)
        self._access.warn_if_exposed(ip)

    def attach(self, engine: EngineClient, served_model_name: str | None = None) -> None:
        """Start to serve requests."""
        self._service.attach(engine, served_model_name)
        _log.info("Serving %s on %s", self.frontend.model_name, self.address)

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
            server = grpc.aio.server(options=_OPTIONS, interceptors=[KeyGuard(self._access)])
            self._add_services(server)
            target = f"{host}:{port}"
            tls = credentials(self._access)
            bound_port = server.add_secure_port(target, tls) if tls else server.add_insecure_port(target)
            await server.start()
        except Exception as error:
            bound.set_exception(ConfigError(f"cannot listen on {host} port {port}: {error}"))
            return
        bound.set_result(f"{host}:{bound_port}")
        await asyncio.wrap_future(self._closed)
        await server.stop(_STOP_GRACE)

    def _add_services(self, server: Any) -> None:
        names = SERVICE_NAME, protocol.SERVICE.full_name
        vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(self._service, server)
        server.add_generic_rpc_handlers([TextService(self.frontend, self._access).handler()])
        health_pb2_grpc.add_HealthServicer_to_server(HealthService(self._service, names), server)
        with suppress(TypeError):  # The program already holds stubs of the service, which reflection finds instead.
            descriptor_pool.Default().AddSerializedFile(protocol.FILE.SerializeToString())
        reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
