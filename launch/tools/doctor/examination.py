"""The doctor's checks, in an order in which each needs the ones before it."""

from collections import Counter
from collections.abc import Iterator

import torch

from enfilade.kernels import backends
from enfilade.kernels.cuda.nvrtc import INSTALL, find_nvrtc
from enfilade.launch.tools.doctor.comparing import TOLERANCES, compare_ops
from enfilade.launch.tools.doctor.machine import Machine, links, survey
from enfilade.launch.tools.doctor.rank_checks import RankChecks
from enfilade.launch.tools.doctor.report import Finding
from enfilade.launch.tools.doctor.trial import Trial
from enfilade.parallel.executor.group import describe
from enfilade.runtime.config.hardware import install_torch, unfit
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import gpu_backend
from enfilade.runtime.errors import ConfigError

_DRIVER = "install NVIDIA's driver 580, which serves every GPU from Volta on; a V100 needs its proprietary module"
# The labels of two of the printed lines.
_GPUS, _BACKEND = "cards", "route"


def examine(options: EngineOptions, ranks: RankChecks, given: Trial | None = None) -> Iterator[Finding]:
    machine = survey()
    findings = list(judge(machine, options.kernels))
    yield from findings
    if not all(finding.fine for finding in findings):
        return
    has_gpus = machine.usable and options.device != "cpu"
    if has_gpus and len(machine.gpus) > 1:
        yield Finding("links", links(len(machine.gpus)))
    yield from ranks.run_layout()  # Before this process takes a GPU, which may allow only one at a time.
    if has_gpus:
        backend = _backend(machine, options.kernels)
        with backends.choosing(backend, options.kernel_cache, bool(options.batch_invariant)):
            yield _compiler(machine, backend)
            yield from _kernels(backend, given)
        torch.cuda.empty_cache()
    yield from ranks.compare_small_model()


def judge(machine: Machine, kernels: str) -> Iterator[Finding]:
    """All that can be said without running a kernel."""
    if machine.complaint:
        yield Finding("driver", f"nvidia-smi says: {machine.complaint}\n{_DRIVER}", False)
    if not machine.gpus:
        if kernels == "auto":
            yield Finding(_GPUS, "none found")
        else:
            yield Finding(_GPUS, f"none found, and --kernels {kernels} needs one", False)
        yield Finding("torch", machine.torch)
        yield Finding(_BACKEND, "reference: PyTorch on the CPU, which is slow")
        return
    for (name, (major, minor), gibibytes), count in Counter(machine.gpus).items():
        yield Finding(_GPUS, f"{count} x {name}, sm_{major}{minor}, {gibibytes:.1f} GiB")

    oldest = min(gpu.capability for gpu in machine.gpus)
    driver = machine.driver or (0, 0)
    install = "run: " + install_torch(oldest, driver)

    needed_cuda = (12, 0) if oldest < (10, 0) else (13, 0)
    about = f"{machine.driver_release}, for CUDA up to {driver[0]}.{driver[1]}"
    yield _finding("driver", about, _DRIVER if driver < needed_cuda else None)

    built = f"CUDA {machine.cuda}" if machine.cuda else "the CPU"
    yield _finding("torch", f"{machine.torch}, built for {built}", _torch_problem(machine, install))
    if len(machine.gpus) > 1 or machine.nccl:
        yield _finding("nccl", machine.nccl or "absent", _nccl_problem(machine, oldest, install))
    if machine.triton:
        yield Finding("triton", machine.triton)
    else:
        yield _finding("triton", "absent", f"it comes with PyTorch; {install}")

    try:
        backend = _backend(machine, kernels)
    except ConfigError as error:
        yield Finding(_BACKEND, str(error), False)
    else:
        dtypes = "float16" if backend == backends.VOLTA else "bfloat16, float16 or float32"
        yield Finding(_BACKEND, f"{backend}, in {dtypes}")


def _finding(subject: str, about: str, problem: str | None) -> Finding:
    return Finding(subject, f"{about}\n{problem}" if problem else about, not problem)


def _nccl_problem(machine: Machine, oldest: tuple[int, int], install: str) -> str | None:
    if not machine.nccl:
        return f"this PyTorch has none; {install}"
    if oldest < (7, 5) and _major(machine) >= 13:
        return f"CUDA 13's has no kernels for Volta; {install}"
    return None


def _major(machine: Machine) -> int:
    return int((machine.cuda or "0").partition(".")[0])


def _torch_problem(machine: Machine, install: str) -> str | None:
    if not machine.cuda:
        return f"it cannot use a GPU; {install}"
    if _major(machine) > (machine.driver or (0, 0))[0]:
        return f"that is too new for the driver; {install}"
    if not machine.usable:
        return "it finds no GPU; see whether CUDA_VISIBLE_DEVICES hides them, and whether /dev/nvidia* can be opened"
    for gpu in machine.gpus:
        if problem := unfit(gpu.name, gpu.capability, machine.built_for):
            return problem
    return None


def _backend(machine: Machine, kernels: str) -> str:
    oldest = min(machine.gpus, key=lambda gpu: gpu.capability)
    return gpu_backend(EngineOptions.from_keywords("any", kernels=kernels), oldest.name, oldest.capability >= (8, 0))


def _compiler(machine: Machine, backend: str) -> Finding:
    """A missing NVRTC is no problem in itself, since the cache may hold the kernels. The next check runs them."""
    major, minor = machine.gpus[0].capability
    target = 70 if backend == backends.VOLTA else 10 * major + minor
    found = find_nvrtc(target)
    about = f"NVRTC {found.version}" if found else f"no NVRTC for sm_{target}; to add one, run: {INSTALL}"
    return Finding("compiler", f"{about}\nkernels are kept in {backends.cache_folder()}")


def _kernels(backend: str, given: Trial | None) -> Iterator[Finding]:
    dtype = "float16" if backend == backends.VOLTA else "bfloat16"
    yield Finding("kernels", "comparing each with its reference; compiling them may take a few minutes")
    try:
        errors = compare_ops(torch.device("cuda", 0), dtype, given)
    except Exception as error:  # Whatever a compiler or a GPU does wrong is a finding.
        yield Finding("kernels", describe(error), False)
        return
    for name, worst in sorted(errors.items()):
        yield Finding("kernel", f"{name:17}{worst:.1e} from its reference", worst <= TOLERANCES[dtype])
