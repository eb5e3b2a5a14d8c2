"""Compiles the sm70 backend with no GPU. Afterwards Triton only compiles, for the rest of the process."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import torch

from enfilade.kernels import backends
from enfilade.kernels.cuda.kernel import KERNELS, Kernel, Variant, save
from enfilade.kernels.cuda.nvrtc import INSTALL, Built, find_nvrtc
from enfilade.launch.tools.doctor.trial import Trial, run_trial
from enfilade.runtime.errors import ConfigError

_TARGET = 70


def compile_backend(out: Path, trial: Trial | None = None, invariant: bool = False) -> tuple[int, int]:
    """Returns how many CUDA and Triton kernels it wrote. Triton's depend on the model, and are those of the trial."""
    if not find_nvrtc(_TARGET):
        raise ConfigError(f"no NVRTC here builds for sm_{_TARGET}; run: {INSTALL}")
    os.environ["TRITON_INTERPRET"] = "0"
    try:
        from enfilade.kernels.triton.offline import compile_only
    except ModuleNotFoundError as error:
        raise ConfigError(f"compiling needs Triton ({error}); run: pip install triton") from None
    (out / "triton").mkdir(parents=True, exist_ok=True)
    for declares_kernels in (f"invariant.{backends.VOLTA}" if invariant else backends.VOLTA, "cuda.all_reduce"):
        import_module(f"enfilade.kernels.{declares_kernels}")

    def build(kernel: Kernel, variant: Variant) -> None:
        with backends.choosing(backends.VOLTA, str(out)):
            # `build` caches too, but ignores a failure to write. This command must report one.
            save(kernel.build(variant, _TARGET), out, kernel.stem(variant, _TARGET))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        kernels = [each for each in KERNELS if each.target == _TARGET]
        builds = [pool.submit(build, each, variant) for each in kernels for variant in each.variants]
        compiled = compile_only(_TARGET)
        with backends.choosing(backends.VOLTA, invariant=invariant), torch.no_grad():
            run_trial(torch.device("meta"), "float16", trial)
        for each in builds:
            each.result()
    distinct = {kernel.asm["ptx"]: kernel for kernel in compiled}
    for ptx, kernel in distinct.items():
        stem = f"{kernel.name.lstrip('_')}-sm_{_TARGET}-{hashlib.sha256(ptx.encode()).hexdigest()[:12]}"
        noted = f"// {kernel.metadata.shared} bytes of shared memory\n{ptx}"
        save(Built(noted.encode(), kernel.asm["cubin"]), out / "triton", stem)
    return len(builds), len(distinct)
