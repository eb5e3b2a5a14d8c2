"""The `launch` command. It imports no PyTorch until a command needs it, so that `--help` is quick."""

import gc
import logging
import os
import sys
import threading
from typing import Annotated, Any

from enfilade.launch.cli.signals import StopSignals
from enfilade.launch.cli.vllm_flags import respell
from enfilade.launch.cluster.job_folder import enter_job_folder
from enfilade.launch.console import UNTIMED, log_to_stderr
from enfilade.parallel.executor.group import RANK_THREAD
from enfilade.parallel.ray.cluster import restore_home
from enfilade.runtime.errors import ConfigError, EnfiladeError, InvalidRequest

_log = logging.getLogger("enfilade")


def _commands() -> Any:
    """The commands are imported here, after the signal handlers are in place, so that an early Ctrl-C is clean."""
    import typer

    from enfilade.launch.batch.command import generate
    from enfilade.launch.cli.help import Command, show_whole_summaries
    from enfilade.launch.client.commands import chat, status
    from enfilade.launch.cluster.command import cluster
    from enfilade.launch.cluster.submit import submit
    from enfilade.launch.server.command import serve
    from enfilade.launch.tools.bench.command import bench
    from enfilade.launch.tools.bench.frontend.command import frontend
    from enfilade.launch.tools.bench.limits.command import limits
    from enfilade.launch.tools.bench.links.command import links
    from enfilade.launch.tools.bench.load.command import bench_load
    from enfilade.launch.tools.bench.recovery.command import recovery
    from enfilade.launch.tools.bench.serve.command import bench_serve
    from enfilade.launch.tools.bench.shard.command import shard
    from enfilade.launch.tools.bench.suite.command import bench_all
    from enfilade.launch.tools.doctor.command import doctor
    from enfilade.launch.tools.gate.command import gate
    from enfilade.launch.tools.plan.command import plan

    app = typer.Typer(
        add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
    )

    def show_version(wanted: bool) -> None:
        if wanted:
            from importlib.metadata import version

            print(f"enfilade {version('enfilade')}")
            raise typer.Exit

    flag = typer.Option("--version", callback=show_version, is_eager=True, help="Show the version and exit.")

    @app.callback()
    def launch(version: Annotated[bool, flag] = False) -> None:
        """Enfilade: a multi-GPU LLM inference runtime."""

    for command in (serve, generate, chat, status, submit, plan, doctor, gate, bench):
        app.command(cls=Command)(command)
    app.add_typer(cluster, name="cluster")
    app.command("bench all", cls=Command)(bench_all)
    app.command("bench serve", cls=Command)(bench_serve)
    app.command("bench shard", cls=Command)(shard)
    app.command("bench load", cls=Command)(bench_load)
    app.command("bench frontend", cls=Command)(frontend)
    app.command("bench limits", cls=Command)(limits)
    app.command("bench links", cls=Command)(links)
    app.command("bench recovery", cls=Command)(recovery)
    group = typer.main.get_command(app)
    show_whole_summaries(group)
    return group


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit code. An error that the user can act on is logged in one line."""
    group = _commands()
    try:
        enter_job_folder()
        return group.main(respell(group, arguments), prog_name="launch", standalone_mode=False) or 0
    except EnfiladeError as error:
        _report(str(error))
        return 2 if isinstance(error, ConfigError | InvalidRequest) else 1
    except OSError as error:
        _report(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return 1
    except Exception as error:
        if not hasattr(error, "format_message"):  # The class of usage errors has moved between releases of typer.
            raise
        _report(error.format_message())
        return 2


def _report(cause: str) -> None:
    """The line that ends a command has no time, so that a script finds it by its `error: `."""
    _log.error("%s", cause, exc_info=_log.isEnabledFor(logging.DEBUG), extra={UNTIMED: True})


def main() -> None:
    gc.set_threshold(*gc.get_threshold()[:2], 200)  # Imports would set off full collections that free nothing.
    restore_home()
    log_to_stderr()
    signals = StopSignals()
    try:
        code = run(sys.argv[1:])
        code = signals.exit_code() or code
    except BaseException:  # An interrupt can surface as any error, such as that of a half-imported module.
        if not (code := signals.exit_code() or 0):
            raise
    if any(thread.name == RANK_THREAD for thread in threading.enumerate()):
        # A rank's thread is stuck in a step. A normal exit would wait for the GPU, or abort when the step returns.
        sys.stdout.flush()
        os._exit(code)
    sys.exit(code)
