"""API keys and TLS for the gRPC server."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc

from enfilade.launch.access import KEY_WANTED, Access
from enfilade.launch.server.grpc.refusals import refuse

_OPEN = {"/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch", "/vllm.grpc.engine.VllmEngine/HealthCheck"}


class KeyGuard(grpc.aio.ServerInterceptor):
    """Refuses any call but health that lacks the key, before its message is read."""

    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        if details.method in _OPEN or self._access.allows(authorization(details.invocation_metadata)):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_turn_away)


async def _turn_away(requests: Any, context: Any) -> None:
    await refuse(context, grpc.StatusCode.UNAUTHENTICATED, KEY_WANTED)


def authorization(metadata: Iterable[tuple[str, Any]] | None) -> str | None:
    return next((value for key, value in metadata or () if key == "authorization"), None)


def caller_of(access: Access, context: Any) -> str:
    """The name of the API key with which `KeyGuard` let a call in."""
    caller = access.caller(authorization(context.invocation_metadata()))
    assert caller is not None
    return caller


def credentials(access: Access) -> Any:
    """The server's TLS credentials, or None if TLS is off."""
    if access.identity is None:
        return None
    pair = (access.identity.key, access.identity.chain)
    authorities = access.client_authorities
    return grpc.ssl_server_credentials([pair], authorities, require_client_auth=authorities is not None)
