"""The `launch bench links` command."""

from typing import Annotated

import typer

from enfilade.launch.cli.flags import with_engine_options
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError

_STAGE = typer.Option(help="The stage to run. Default: the middle one, whose links take most.")
_TOKENS = typer.Option(help="Tokens in the prefill.")
_check = Checks(ConfigError)


@with_engine_options
def links(
    options: EngineOptions, stage: Annotated[int | None, _STAGE] = None, context_len: Annotated[int, _TOKENS] = 4096
) -> None:
    """Time a stage's prefill on one GPU, while a stand-in holds as many SMs as its links may take."""
    stages = _check.integer("--pp", options.pipeline_parallel_size, 2)
    stage = _check.integer("--stage", (stages - 1) // 2 if stage is None else stage, 0, stages - 1)
    _check.integer("--context-len", context_len, 1)

    from enfilade.launch.tools.bench.links.run import run_links

    print(run_links(options, stage, context_len))
