"""The `launch bench recovery` command."""

from dataclasses import replace
from typing import Annotated

import typer

from enfilade.launch.cli.flags import with_engine_options
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError

_KILLS = typer.Option(help="How many ranks to kill, one after another. Default: each rank once.")


@with_engine_options
def recovery(options: EngineOptions, kills: Annotated[int | None, _KILLS] = None) -> None:
    """Kill ranks while eight streams are open, and time the pause until each stream has its next token."""
    ranks = options.pipeline_parallel_size * options.tensor_parallel_size
    if ranks == 1 or options.data_parallel_size > 1:
        raise ConfigError("this times one engine with several ranks; give --pp or --tp, and no --data-parallel-size")
    kills = Checks(ConfigError).integer("--kills", ranks if kills is None else kills, 1, 1000)

    from enfilade.launch.tools.bench.recovery.run import run_recovery

    run_recovery(replace(options, max_restarts=max(options.max_restarts, kills)), kills)
