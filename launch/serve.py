"""`launch serve`."""

import time
from typing import Annotated

import typer

from enfilade.launch.flags import with_engine_options
from enfilade.runtime.options import EngineOptions


@with_engine_options
def serve(
    options: EngineOptions,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help="The port for gRPC. 0 picks a free one.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    served_model_name: Annotated[str | None, typer.Option(help="The name that clients see. Default: MODEL.")] = None,
) -> None:
    """Serve a model over gRPC, as vllm.grpc.engine.VllmEngine."""
    from enfilade.launch.grpc.server import GrpcServer
    from enfilade.runtime.driver.engine import Engine

    with GrpcServer(host, grpc_port) as server:
        engine = Engine(options)
        try:
            server.attach(engine, served_model_name)
            # Any thread may be handed a signal, and only this one can act on it, so it never sleeps for long.
            while True:
                time.sleep(0.2)
        finally:
            engine.close()  # First, so that calls in progress end with a status that says why.
