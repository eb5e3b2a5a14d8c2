"""`launch serve`."""

import threading
import time
from contextlib import ExitStack, closing
from typing import Annotated, Any

import typer

from enfilade.launch.flags import with_engine_options
from enfilade.launch.signals import StopSignals
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.options import EngineOptions


def _access(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Access")


@with_engine_options
def serve(
    options: EngineOptions,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help="The port for gRPC. 0 picks a free one.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    served_model_name: Annotated[str | None, typer.Option(help="The name that clients see. Default: MODEL.")] = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve Prometheus metrics on this port. 0 picks a free one.")
    ] = None,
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
) -> None:
    """Serve a model over gRPC, as vllm.grpc.engine.VllmEngine and enfilade.v1.Enfilade."""
    from enfilade.launch.access import Access, key_from_environment

    Checks(ConfigError).real("--drain-timeout", drain_timeout, 0, 86400)
    keys = api_key or ([key] if (key := key_from_environment()) else [])
    access = Access(keys, certfile=ssl_certfile, keyfile=ssl_keyfile, ca_certs=ssl_ca_certs, cert_reqs=ssl_cert_reqs)

    from enfilade.launch.grpc.server import GrpcServer
    from enfilade.launch.metrics.collector import Metrics
    from enfilade.launch.metrics.server import MetricsServer
    from enfilade.runtime.driver.engine import Engine

    with ExitStack() as opened:
        server = opened.enter_context(GrpcServer(host, grpc_port, access=access))
        server.frontend.model_name = served_model_name or options.model
        metrics = Metrics(server.frontend)
        if metrics_port is not None:
            opened.enter_context(MetricsServer(metrics.registry, host, metrics_port, access=access))
        # It closes first, so that calls in progress end with a status that says why.
        engine = opened.enter_context(closing(Engine(options)))
        if metrics_port is not None:
            metrics.watch(engine)
        signals = StopSignals.installed
        stop = signals.defer_sigterm(drain_timeout) if signals else threading.Event()
        server.attach(engine, served_model_name)
        # Any thread may be handed a signal, and only this one can act on it, so it never sleeps for long.
        while not stop.is_set():
            time.sleep(0.05)
        server.frontend.drain(drain_timeout)
