"""One replica of Ray Serve: an engine, and the HTTP routes in front of it."""

import asyncio
import gc
from collections.abc import Sequence
from typing import NamedTuple

from starlette.types import ASGIApp

from enfilade.launch.access import Access, as_host
from enfilade.launch.console import log_to_stderr
from enfilade.launch.on_ray.pinning import Pinned, start_pinned
from enfilade.launch.on_ray.placing import for_this_actor
from enfilade.launch.on_ray.proxied import ProxiedApp
from enfilade.launch.server.frontend import Frontend
from enfilade.launch.server.metrics.collector import Metrics
from enfilade.parallel.ray.compat import bind_serve_replica
from enfilade.parallel.ray.local_ray import connect_ray
from enfilade.runtime.chat.settings import ChatSettings


class Blueprint(NamedTuple):
    """What every replica of one application is made from. Ray stores it, so the keys are hashed."""

    pinned: Pinned
    model_names: Sequence[str]
    hashed_keys: Sequence[str]
    allowed_origins: Sequence[str]
    chat_settings: ChatSettings


class ServeReplica:
    def __init__(self, blueprint: Blueprint) -> None:
        log_to_stderr()
        self._blueprint = blueprint
        self._frontend = frontend = Frontend()
        frontend.aliases, frontend.chat_settings = blueprint.model_names[1:], blueprint.chat_settings
        self._metrics = Metrics(frontend)
        ray = connect_ray()
        bind_serve_replica(as_host(ray.util.get_node_ip_address()))
        engine = start_pinned(blueprint.pinned, for_this_actor(ray, blueprint.pinned.options))
        self._metrics.watch(engine)
        frontend.attach(engine, blueprint.model_names[0])
        gc.freeze()  # Otherwise each full collection would pause every stream while it walks the imported modules.

    def __serve_build_asgi_app__(self) -> ASGIApp:
        access = Access(self._blueprint.hashed_keys)
        return ProxiedApp(self._frontend, self._metrics.registry, access, self._blueprint.allowed_origins)

    async def check_health(self) -> None:
        """It passes while the engine recovers. Serve would otherwise replace the replica, and cut its streams."""
        if failure := self._frontend.loaded().failure:
            raise failure.with_traceback(None)

    async def __del__(self) -> None:
        """Serve awaits this once the replica's requests have ended."""
        if engine := self._frontend.engine:
            await asyncio.to_thread(engine.close)
