"""The `launch doctor` command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from enfilade.kernels import backends
from enfilade.launch.output import check_writable
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError

_MODEL = typer.Argument(metavar="[MODEL]", help="Try the kernels at this model's shapes and formats, from its config.")
_LAYOUT = "Default: every free GPU, if neither --pp nor --tp is given."
_PP = typer.Option("--pipeline-parallel-size", "--pp", "-pp", help=f"The stages of the layout to try. {_LAYOUT}")
_TP = typer.Option("--tensor-parallel-size", "--tp", "-tp", help="Its shards. With MODEL, the kernels are a shard's.")
_DEVICE = typer.Option(help="The ranks' device: cuda or cpu. auto is cuda if there is a GPU.")
_RAY = typer.Option(metavar="HOST:PORT", help="The cluster to measure, as for `launch serve`. local is this machine.")
_SHARE = typer.Option("--share-gpus", help="Let ranks share GPUs. That tries the layout, but times no real link.")
_JSON = typer.Option("--json", metavar="FILE", help="Also write a report to FILE, for a bug or for `launch plan`.")
_QUANTIZATION = typer.Option("--quantization", "-q", help="With MODEL: as for `launch serve`.")
_INVARIANT = typer.Option(
    "--batch-invariant/--no-batch-invariant", help="Try the batch-invariant kernels, as for `launch serve`."
)
_KERNELS = typer.Option(help="The backend to check: triton or sm70. auto goes by the GPU.")
_CACHE = typer.Option(metavar="DIR", help="The folder of compiled CUDA kernels, as for `launch serve`.")
_COMPILE = typer.Option("--compile", metavar="sm_70", help="Check nothing, and compile the backend. It needs no GPU.")
_OUT = typer.Option(metavar="DIR", help="Where --compile writes each kernel's .ptx and .cubin.")
_check = Checks(ConfigError)


def doctor(
    model: Annotated[str | None, _MODEL] = None,
    pipeline_parallel_size: Annotated[int | None, _PP] = None,
    tensor_parallel_size: Annotated[int | None, _TP] = None,
    device: Annotated[str, _DEVICE] = "auto",
    ray_address: Annotated[str | None, _RAY] = None,
    share_gpus: Annotated[bool, _SHARE] = False,
    json_file: Annotated[Path | None, _JSON] = None,
    quantization: Annotated[str | None, _QUANTIZATION] = None,
    batch_invariant: Annotated[bool | None, _INVARIANT] = None,
    kernels: Annotated[str, _KERNELS] = "auto",
    kernel_cache: Annotated[str | None, _CACHE] = None,
    target: Annotated[str | None, _COMPILE] = None,
    out: Annotated[Path | None, _OUT] = None,
) -> None:
    """Check the GPUs, libraries and kernels, and time the links between ranks. Exits with 1 if something is wrong."""
    _check.choice("--kernels", kernels, ("auto", backends.TRITON, backends.VOLTA))
    if (target is None) != (out is None):
        raise ConfigError("--compile and --out go together")
    if out and json_file:
        raise ConfigError("--compile checks nothing, so it has no report for --json")
    if json_file:
        check_writable(json_file)
    options = EngineOptions(model or "any", batch_invariant=batch_invariant)
    if pipeline_parallel_size is not None:
        options = replace(options, pipeline_parallel_size=pipeline_parallel_size)
    if tensor_parallel_size is not None:
        options = replace(options, tensor_parallel_size=tensor_parallel_size)
    given = None
    if model:
        from enfilade.launch.tools.doctor.trial import model_trial

        given = model_trial(replace(options, quantization=quantization))
    elif quantization:
        raise ConfigError("--quantization needs a model")
    if out:
        _check.choice("--compile", target, ("sm_70",))
        from enfilade.launch.tools.doctor.compiling import compile_backend

        cuda, triton = compile_backend(out, given, bool(options.batch_invariant))
        print(f"Wrote {cuda} CUDA kernels to {out}, for --kernel-cache, and {triton} Triton ones to {out / 'triton'}")
        return

    from enfilade.launch.tools.doctor.examination import examine
    from enfilade.launch.tools.doctor.rank_checks import RankChecks
    from enfilade.launch.tools.doctor.report import write_report

    where: dict[str, Any] = {"device": device, "ray_address": ray_address, "share_gpus": share_gpus, "kernels": kernels}
    options = replace(options, **where, kernel_cache=backends.named_cache(kernel_cache))
    has_layout = (pipeline_parallel_size, tensor_parallel_size) != (None, None)
    findings = []
    with RankChecks(options, has_layout, may_skip=bool(model)) as ranks:
        for finding in examine(options, ranks, given):
            lines = finding.text.replace("\n", "\n" + " " * 18)
            print(f"{finding.verdict:6}{finding.subject:12}{lines}", flush=True)
            findings.append(finding)
        if json_file:
            write_report(json_file, findings, ranks.measurements, ranks.secrets())
    problems, warnings = sum(not each.fine for each in findings), sum(each.warns for each in findings)
    if warnings:
        print(f"Warnings: {warnings}")
    print(f"Problems: {problems}" if problems else "No problem found.")
    if problems:
        raise typer.Exit(1)
