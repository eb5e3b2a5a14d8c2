"""`grpc.health.v1.Health`."""

import asyncio
from collections.abc import Sequence
from typing import Any, Protocol

from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from enfilade.launch.server.grpc.refusals import refuse

MAX_WATCHES = 256
"""Open `Watch` calls. They are limited because they need no key, and each polls the engine twenty times a second."""
_POLL = 0.05


class _Service(Protocol):
    def trouble(self) -> str | None: ...


class HealthService(health_pb2_grpc.HealthServicer):
    """It asks `service` each time, so it cannot disagree with `HealthCheck`."""

    def __init__(self, service: _Service, names: Sequence[str] = ("vllm.grpc.engine.VllmEngine",)) -> None:
        self._service = service
        self._names = names
        self._watches = 0

    async def Check(self, request: Any, context: Any) -> Any:
        status = self._status(request.service)
        if status == "SERVICE_UNKNOWN":
            await refuse(context, StatusCode.NOT_FOUND, f"the services are {' and '.join(self._names)}")
        return health_pb2.HealthCheckResponse(status=status)

    async def Watch(self, request: Any, context: Any) -> None:
        if self._watches >= MAX_WATCHES or request.ByteSize() > 1024:
            cause = f"there may be {MAX_WATCHES} watches of health, each with a request of 1 KiB at most"
            await refuse(context, StatusCode.RESOURCE_EXHAUSTED, cause)
        sent = None
        self._watches += 1
        try:
            while True:
                status = self._status(request.service)
                if status != sent:
                    await context.write(health_pb2.HealthCheckResponse(status=status))
                    sent = status
                await asyncio.sleep(_POLL)
        finally:
            self._watches -= 1

    def _status(self, name: str) -> str:
        if name and name not in self._names:
            return "SERVICE_UNKNOWN"
        return "NOT_SERVING" if self._service.trouble() else "SERVING"
