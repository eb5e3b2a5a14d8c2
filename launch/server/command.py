"""`launch serve`."""

import gc
import resource
import threading
import time
from contextlib import ExitStack, closing, suppress
from typing import Annotated, Any

import typer

from enfilade.launch.cli.flags import (
    ChatTemplate,
    ReasoningParser,
    TemplateKwargs,
    ToolCallParser,
    read_template_kwargs,
    with_engine_options,
)
from enfilade.launch.cli.signals import StopSignals
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.replicas.start import EarlyStart

_USUAL_PORT = 8000
_DESCRIPTORS = 2**16
_ERROR_GRACE = 2.0
"""Seconds in which the open calls of a dead engine may send their errors."""


def _port(text: str) -> Any:
    return typer.Option(min=0, max=65535, help=f"{text} 0 picks a free one.")


def _access(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Access")


@with_engine_options
def serve(
    options: EngineOptions,
    grpc_port: Annotated[int | None, _port("Serve gRPC on this port.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="The name that clients use. May be repeated. Default: MODEL.")
    ] = None,
    metrics_port: Annotated[int | None, _port("Serve Prometheus metrics on a port of their own.")] = None,
    drain_timeout: Annotated[float, typer.Option(help="Seconds that open calls get to finish after SIGTERM.")] = 25.0,
    api_key: Annotated[
        list[str] | None,
        _access("Calls must bring this key. May be repeated. Default: $ENFILADE_API_KEY or $VLLM_API_KEY.", "KEY"),
    ] = None,
    ssl_certfile: Annotated[str | None, _access("Use TLS, with this PEM certificate chain.", "FILE")] = None,
    ssl_keyfile: Annotated[str | None, _access("Its private key, unless that is in the same file.", "FILE")] = None,
    ssl_ca_certs: Annotated[str | None, _access("Clients must show a certificate that these signed.", "FILE")] = None,
    ssl_cert_reqs: Annotated[
        int | None, _access("2 requires client certificates, and 0 does not. Default: 2 with --ssl-ca-certs.", "0|2")
    ] = None,
    *,
    port: Annotated[int | None, _port("Serve HTTP on this port. Default: 8000, unless --grpc-port is given.")] = None,
    allowed_origins: Annotated[
        list[str] | None,
        _access("Web pages that may call. May be repeated. Default: any with a key, or else local ones.", "ORIGIN"),
    ] = None,
    disable_log_stats: Annotated[
        bool, typer.Option("--disable-log-stats", help="Do not log throughput and load every 10 seconds.")
    ] = False,
    disable_uvicorn_access_log: Annotated[
        bool, typer.Option("--disable-uvicorn-access-log", help="Do not log a line for each HTTP request.")
    ] = False,
    chat_template: ChatTemplate = None,
    default_chat_template_kwargs: TemplateKwargs = None,
    tool_call_parser: ToolCallParser = None,
    reasoning_parser: ReasoningParser = None,
    enable_auto_tool_choice: Annotated[
        bool,
        typer.Option(
            "--enable-auto-tool-choice", help="Taken for vLLM's sake: it is always on.", rich_help_panel="Chat"
        ),
    ] = False,
) -> None:
    """Serve a model over HTTP with OpenAI's and Anthropic's APIs, over gRPC, or both."""
    from enfilade.launch.access import Access, key_from_environment, read_origins

    Checks(ConfigError).real("--drain-timeout", drain_timeout, 0, 86400)
    keys = api_key or []
    if not keys and (key := key_from_environment()):
        keys = [key]
    access = Access(keys, certfile=ssl_certfile, keyfile=ssl_keyfile, ca_certs=ssl_ca_certs, cert_reqs=ssl_cert_reqs)
    origins = read_origins(allowed_origins or ())
    template_kwargs = read_template_kwargs(default_chat_template_kwargs)
    settings = ChatSettings(chat_template, tool_call_parser, reasoning_parser, template_kwargs)
    names = [served_model_name] if isinstance(served_model_name, str) else served_model_name
    name, *aliases = [each for each in names or () if each] or [options.model]
    if port is None and grpc_port is None:
        port = _USUAL_PORT
    _allow_many_connections()

    with ExitStack() as opened:
        early = opened.enter_context(EarlyStart(options))  # The engines' imports overlap those below.

        from enfilade.launch.server.frontend import Frontend
        from enfilade.launch.server.metrics.collector import Metrics
        from enfilade.launch.server.metrics.server import MetricsServer
        from enfilade.launch.server.metrics.stats_log import StatsLog

        frontend = Frontend()
        frontend.model_name, frontend.aliases, frontend.chat_settings = name, aliases, settings
        metrics = Metrics(frontend)
        servers: list[Any] = []
        if grpc_port is not None:
            from enfilade.launch.server.grpc.server import GrpcServer

            servers.append(opened.enter_context(GrpcServer(host, grpc_port, access=access, frontend=frontend)))
        if port is not None:
            from enfilade.launch.server.http.server import HttpServer

            http = HttpServer(
                host,
                port,
                access=access,
                frontend=frontend,
                metrics=metrics,
                allowed_origins=origins,
                access_log=not disable_uvicorn_access_log,
            )
            servers.append(opened.enter_context(http))
        if metrics_port is not None:
            opened.enter_context(MetricsServer(metrics.registry, host, metrics_port, access=access))
        # The engine closes first, so that calls in progress end with a status that says why.
        engine = opened.enter_context(closing(early.start(options)))
        metrics.watch(engine)
        stats_log = None if disable_log_stats else StatsLog(engine, metrics.recorder, time.monotonic())
        gc.freeze()  # Otherwise each full collection would pause every stream while it walks the imported modules.
        opened.callback(gc.unfreeze)
        signals = StopSignals.installed
        stop = signals.defer_sigterm(drain_timeout) if signals else threading.Event()
        for server in servers:
            server.attach(engine, name)
        # Only the main thread runs signal handlers, and a signal to another thread would not wake it. So it polls.
        while not stop.is_set() and not engine.failure:
            time.sleep(0.05)
            if stats_log:
                stats_log.tick(time.monotonic())
        if failure := engine.failure:  # The process ends, so that a supervisor can start another.
            frontend.wait_for_calls(_ERROR_GRACE)
            raise failure
        frontend.drain(drain_timeout)


def _allow_many_connections() -> None:
    """Each HTTP stream takes a descriptor, and a shell's usual 1024 is less than the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
