"""The `launch plan` command."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from enfilade.launch.cli.flags import with_engine_options
from enfilade.launch.output import check_writable, write_atomically
from enfilade.launch.tools.plan.gpus import GPU_SPECS
from enfilade.launch.tools.plan.server_flags import server_flags, with_server_flags
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError

_GPUS = typer.Option(help="How many GPUs. Default: --pp times --tp, if either is given, or else 1.", show_default=False)
_GPU = typer.Option(metavar="NAME", help=f"Their kind: {', '.join(GPU_SPECS)}.", show_default=False)
_MEMORY = typer.Option(metavar="GIB", help="Each GPU's memory, if it is not that kind's.")
_ONLY = "Plan only the layouts with this many"
_PP = typer.Option("--pipeline-parallel-size", "--pp", "-pp", help=f"{_ONLY} stages.")
_TP = typer.Option("--tensor-parallel-size", "--tp", "-tp", help=f"{_ONLY} shards in a stage.")
_JSON = typer.Option("--json", metavar="FILE", help="Also write the plan to FILE.")
_check = Checks(ConfigError)


@with_engine_options
@with_server_flags
def plan(
    options: EngineOptions,
    gpu: Annotated[str, _GPU],
    gpus: Annotated[int | None, _GPUS] = None,
    gpu_memory: Annotated[float | None, _MEMORY] = None,
    pipeline_parallel_size: Annotated[int | None, _PP] = None,
    tensor_parallel_size: Annotated[int | None, _TP] = None,
    json_file: Annotated[Path | None, _JSON] = None,
    **serving: Any,
) -> None:
    """Say which layouts fit on some GPUs, from the model's config alone. Exits with 1 if none does.

    It also takes every flag of `launch serve`, and repeats them in the commands that it prints.
    """
    for_server = server_flags(serving)
    if gpus is None:
        gpus = (pipeline_parallel_size or 1) * (tensor_parallel_size or 1)
    _check.integer("--gpus", gpus, 1, 64)
    spec = GPU_SPECS[_check.choice("--gpu", gpu.lower(), GPU_SPECS)]
    if gpu_memory is not None:
        spec = spec._replace(gibibytes=_check.real("--gpu-memory", gpu_memory, 0, 2**16, above=True))
    if json_file:
        check_writable(json_file)

    from enfilade.launch.tools.plan.layouts import make_plan
    from enfilade.launch.tools.plan.report import render

    only = pipeline_parallel_size, tensor_parallel_size, options.expert_parallel_size
    report = make_plan(options, gpus, gpu.lower(), spec, only, for_server)
    print(render(report))
    if json_file:
        write_atomically(json_file, json.dumps(report, indent=2) + "\n")
    if not any("command" in layout for layout in report["layouts"]):
        raise typer.Exit(1)
