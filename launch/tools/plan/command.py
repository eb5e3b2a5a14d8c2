"""The `launch plan` command."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from enfilade.launch.cli.flags import with_engine_options
from enfilade.launch.output import check_writable, write_atomically
from enfilade.launch.tools.doctor.report import read_measurements
from enfilade.launch.tools.plan.fabric import (
    LINK_KINDS,
    NETWORK_GIGABITS,
    fill_nodes,
    gpu_link,
    measured_gpu,
    network_link,
    usual_fabric,
    with_measurements,
)
from enfilade.launch.tools.plan.gpus import GPU_SPECS
from enfilade.launch.tools.plan.ranking import SCORES
from enfilade.launch.tools.plan.server_flags import server_flags, with_server_flags
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError

_GPUS = typer.Option(
    help="How many GPUs. Default: --dp x --pp x --tp, or with no --pp or --tp the report's.", show_default=False
)
_GPU = typer.Option(metavar="NAME", help=f"Their kind: {', '.join(GPU_SPECS)}.", show_default=False)
_MEMORY = typer.Option(metavar="GIB", help="Each GPU's memory, if it is not that kind's.")
_ONLY = "Plan only the layouts with this many"
_PP = typer.Option("--pipeline-parallel-size", "--pp", "-pp", help=f"{_ONLY} stages.")
_TP = typer.Option("--tensor-parallel-size", "--tp", "-tp", help=f"{_ONLY} shards in a stage.")
_PER_NODE = typer.Option(help="The GPUs of each node. Default: equal nodes of up to 8.", show_default=False)
_LINK = typer.Option(
    metavar="KIND", help="Between a node's GPUs: nvlink or pcie. Default: what such GPUs usually have."
)
_NETWORK = typer.Option(metavar="GBIT", help=f"The speed between nodes, in Gbit/s. Default: {NETWORK_GIGABITS}.")
_REPORT = typer.Option(
    "--doctor-report", metavar="FILE", help="Take the GPUs, nodes and links from `launch doctor --json`. Flags win."
)
_RANK_BY = typer.Option(metavar="WORK", help=f"What ranks the layouts: {', '.join(SCORES)}.")
_REPLICAS = typer.Option("--compare-replicas", help="Plan each --dp that divides the GPUs.")
_JSON = typer.Option("--json", metavar="FILE", help="Also write the plan to FILE.")
_check = Checks(ConfigError)
_log = logging.getLogger("enfilade")


@with_engine_options
@with_server_flags
def plan(
    options: EngineOptions,
    gpu: Annotated[str | None, _GPU] = None,
    gpus: Annotated[int | None, _GPUS] = None,
    gpu_memory: Annotated[float | None, _MEMORY] = None,
    pipeline_parallel_size: Annotated[int | None, _PP] = None,
    tensor_parallel_size: Annotated[int | None, _TP] = None,
    gpus_per_node: Annotated[int | None, _PER_NODE] = None,
    link: Annotated[str | None, _LINK] = None,
    network: Annotated[float | None, _NETWORK] = None,
    doctor_report: Annotated[Path | None, _REPORT] = None,
    rank_by: Annotated[str, _RANK_BY] = "latency",
    compare_replicas: Annotated[bool, _REPLICAS] = False,
    json_file: Annotated[Path | None, _JSON] = None,
    **serving: Any,
) -> None:
    """Say which layouts fit on some GPUs and which is fastest, from the model's config. Exits with 1 if none fits.

    It also takes every flag of `launch serve`, and repeats them in the commands that it prints.
    """
    for_server = server_flags(serving)
    _check.choice("--rank-by", rank_by, SCORES)
    if compare_replicas and options.data_parallel_size > 1:
        raise ConfigError("--compare-replicas tries each --dp, so give only one of them")
    measured = read_measurements(doctor_report) if doctor_report else None

    if gpus is None and measured and not (pipeline_parallel_size or tensor_parallel_size):
        gpus = len(measured.ranks)
    elif gpus is None:
        gpus = options.data_parallel_size * (pipeline_parallel_size or 1) * (tensor_parallel_size or 1)
    _check.integer("--gpus", gpus, 1, 64 * options.data_parallel_size)
    if gpu is not None:
        name = _check.choice("--gpu", gpu.lower(), GPU_SPECS)
        spec = GPU_SPECS[name]
    elif measured:
        name, spec = measured_gpu(measured)
    else:
        raise ConfigError("give the kind of GPU with --gpu, or a --doctor-report")
    if gpu_memory is not None:
        spec = spec._replace(gibibytes=_check.real("--gpu-memory", gpu_memory, 0, 2**16, above=True))

    fabric = usual_fabric(spec, gpus, tensor_parallel_size)
    if measured:
        fabric = with_measurements(fabric, measured, not options.disable_custom_all_reduce)
        if measured.shared_gpus:
            _log.warning("The report's ranks shared GPUs, so its times are not those of real links")
    if gpus_per_node is not None:
        nodes = fill_nodes([_check.integer("--gpus-per-node", gpus_per_node, 1)], gpus)
        fabric = replace(fabric, nodes=nodes, nodes_are_guessed=False)
    if link is not None:
        fabric = replace(fabric, inside=gpu_link(spec, _check.choice("--link", link.lower(), LINK_KINDS)), timed={})
    if network is not None:
        fabric = replace(fabric, across=network_link(_check.real("--network", network, 1e-6, 1e6)))
    if json_file:
        check_writable(json_file)

    from enfilade.launch.tools.plan.layouts import make_plan
    from enfilade.launch.tools.plan.report import render

    only = pipeline_parallel_size, tensor_parallel_size, options.expert_parallel_size
    report = make_plan(
        options, gpus, name, spec, only, for_server, fabric=fabric, rank_by=rank_by, compare_replicas=compare_replicas
    )
    print(render(report))
    if json_file:
        write_atomically(json_file, json.dumps(report, indent=2) + "\n")
    if not any("command" in layout for layout in report["layouts"]):
        raise typer.Exit(1)
