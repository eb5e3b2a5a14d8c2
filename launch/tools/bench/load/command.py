"""The `launch bench load` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from enfilade.launch.cli.flags import with_engine_options
from enfilade.launch.output import check_writable, write_atomically
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError

_RANK = typer.Option(help="The rank of the layout to load.")
_REPEATS = typer.Option(help="How often to time each. The median is reported.")
_JSON = typer.Option("--json", metavar="FILE", help="Also write the results to FILE.")
_check = Checks(ConfigError)


@with_engine_options
def bench_load(
    options: EngineOptions,
    rank: Annotated[int, _RANK] = 0,
    repeats: Annotated[int, _REPEATS] = 3,
    json_file: Annotated[Path | None, _JSON] = None,
) -> None:
    """Time how one rank loads from a cold page cache, against a plain sequential read of the same files."""
    _check.integer("--rank", rank, 0, options.pipeline_parallel_size * options.tensor_parallel_size - 1)
    _check.integer("--repeats", repeats, 1, 100)
    if options.load_format == "dummy":
        raise ConfigError("load_format dummy reads no files, so there is no load to time")
    if json_file:
        check_writable(json_file)

    from enfilade.launch.tools.bench.load.run import render, run_load

    report = run_load(options, rank, repeats)
    print(render(report))
    if json_file:
        write_atomically(json_file, json.dumps(report, indent=2) + "\n")
