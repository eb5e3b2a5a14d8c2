"""The `launch bench shard` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from enfilade.launch.cli.flags import with_engine_options
from enfilade.launch.output import check_writable, write_atomically
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError

_RANK = typer.Option(help="The rank to run. Default: the last stage's first, which has the head and the drafter.")
_BATCH = typer.Option(help="Requests in a step.")
_CONTEXTS = typer.Option(metavar="N,N,...", help="The context lengths to time.")
_JSON = typer.Option("--json", metavar="FILE", help="Also write the results to FILE.")
_check = Checks(ConfigError)


@with_engine_options
def shard(
    options: EngineOptions,
    rank: Annotated[int | None, _RANK] = None,
    batch_size: Annotated[int, _BATCH] = 1,
    context_len: Annotated[str, _CONTEXTS] = "4096",
    json_file: Annotated[Path | None, _JSON] = None,
) -> None:
    """Time one rank of a layout on one GPU, op by op, with random weights and without its collectives."""
    try:
        contexts = sorted({_check.integer("a context length", int(size), 1) for size in context_len.split(",")})
    except ValueError:
        _check.refuse("--context-len", "numbers with commas between them", context_len)
    stages, shards = options.pipeline_parallel_size, options.tensor_parallel_size
    rank = _check.integer("--rank", (stages - 1) * shards if rank is None else rank, 0, stages * shards - 1)
    _check.integer("--batch-size", batch_size, 1, 512)
    if json_file:
        check_writable(json_file)

    from enfilade.launch.tools.bench.shard.report import render
    from enfilade.launch.tools.bench.shard.run import run_shard

    report = run_shard(options, rank, batch_size, contexts)
    print(render(report))
    if json_file:
        write_atomically(json_file, json.dumps(report, indent=2) + "\n")
