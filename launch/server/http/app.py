"""The routes, and the answers of those that take no body."""

import reprlib
import time
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException

from enfilade.launch.remote.protocol import to_plain
from enfilade.launch.server.agents.routes import AGENT_URLS
from enfilade.launch.server.frontend import Frontend
from enfilade.launch.server.http.calls import CallRoute, pinned_replica
from enfilade.launch.server.http.guard import CALLER, HEALTH
from enfilade.launch.server.http.wire import json_response, refusal
from enfilade.launch.server.metrics.collector import CONTENT_TYPE
from enfilade.launch.server.openai.errors import Refusal
from enfilade.launch.server.openai.routes import URLS
from enfilade.launch.server.openai.served_model import check_model
from enfilade.launch.server.status import status
from enfilade.runtime.errors import EnfiladeError, EngineClosed


def make_app(frontend: Frontend, registry: CollectorRegistry) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    created = int(time.time())
    release = version("enfilade")
    for url in (*URLS, *AGENT_URLS, "/tokenize", "/detokenize"):
        app.router.add_route(url, CallRoute(frontend, url), ["POST"])  # type: ignore[arg-type]

    async def health(request: Request) -> Response:
        replica = pinned_replica(request.scope, frontend.engine) if frontend.engine else None
        healthy, cause = frontend.health(request.scope[CALLER] is not None, replica)
        if not healthy:
            raise EngineClosed(cause)
        return Response()

    for url in HEALTH:
        app.router.add_route(url, health, ["GET", "POST"])

    def model_entry(name: str) -> dict[str, Any]:
        engine = frontend.loaded()
        about = {"root": engine.config.options.model, "parent": None, "max_model_len": engine.capacity.max_model_len}
        return {"id": name, "object": "model", "created": created, "owned_by": "enfilade"} | about

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(model_entry, frontend.names))})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        found = model_entry(name)
        check_model(name, frontend.names)
        return json_response(found)

    @app.get("/status")
    def show_status() -> Response:
        return json_response(to_plain(status(frontend)))

    @app.get("/version")
    async def show_version() -> Response:
        return json_response({"version": release})

    @app.get("/metrics")
    @app.get("/metrics/")
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        engine = frontend.loaded()
        if engine.trouble:
            raise EngineClosed(str(engine.trouble))
        engine.reset_prefix_cache(request.scope[CALLER])
        return json_response({"success": True})

    @app.exception_handler(EnfiladeError)
    async def refused(request: Request, error: EnfiladeError) -> Response:
        return refusal(error, request.scope)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        cause = f"there is no route for {request.method} {reprlib.repr(path)}{_hint(path)}"
        response = refusal(Refusal(cause, error.status_code), request.scope)
        response.headers.update(error.headers or {})
        return response

    return app


def _hint(path: str) -> str:
    """The likely mistake in a client's base URL."""
    if f"/v1{path}" in (*URLS, *AGENT_URLS, "/v1/models"):
        return "; a base URL ends in /v1"
    if path.startswith("/v1/v1/"):
        return "; this client adds /v1 itself, so leave it out of the base URL"
    return ""
