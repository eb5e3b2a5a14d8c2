"""The `launch doctor` command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from enfilade.kernels import backends
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError

_MODEL = typer.Argument(metavar="[MODEL]", help="Try the kernels at this model's shapes and formats, from its config.")
_TP = typer.Option("--tensor-parallel-size", "--tp", "-tp", help="With MODEL: try one of this many shards.")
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
    tensor_parallel_size: Annotated[int, _TP] = 1,
    quantization: Annotated[str | None, _QUANTIZATION] = None,
    batch_invariant: Annotated[bool | None, _INVARIANT] = None,
    kernels: Annotated[str, _KERNELS] = "auto",
    kernel_cache: Annotated[str | None, _CACHE] = None,
    target: Annotated[str | None, _COMPILE] = None,
    out: Annotated[Path | None, _OUT] = None,
) -> None:
    """Check this machine's GPUs, links, driver, libraries and kernels. Exits with 1 if something is wrong."""
    _check.choice("--kernels", kernels, ("auto", backends.TRITON, backends.VOLTA))
    if (target is None) != (out is None):
        raise ConfigError("--compile and --out go together")
    options = EngineOptions(model or "any", batch_invariant=batch_invariant)
    given, invariant = None, bool(options.batch_invariant)
    if model:
        from enfilade.launch.tools.doctor.trial import model_trial

        given = model_trial(replace(options, tensor_parallel_size=tensor_parallel_size, quantization=quantization))
    elif quantization or tensor_parallel_size != 1:
        raise ConfigError("--tensor-parallel-size and --quantization need a model")
    if out:
        _check.choice("--compile", target, ("sm_70",))
        from enfilade.launch.tools.doctor.compiling import compile_backend

        cuda, triton = compile_backend(out, given, invariant)
        print(f"Wrote {cuda} CUDA kernels to {out}, for --kernel-cache, and {triton} Triton ones to {out / 'triton'}")
        return

    from enfilade.launch.tools.doctor.examination import examine

    problems = 0
    for finding in examine(kernels, backends.named_cache(kernel_cache), given, invariant):
        lines = finding.text.replace("\n", "\n" + " " * 18)
        print(f"{'ok' if finding.fine else 'WRONG':6}{finding.subject:12}{lines}", flush=True)
        problems += not finding.fine
    print(f"Problems: {problems}" if problems else "No problem found.")
    if problems:
        raise typer.Exit(1)
