"""What this machine has. nvidia-smi is asked too, since PyTorch may be what cannot use the GPUs."""

import subprocess
import warnings
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

import torch

from enfilade.kernels.cuda import driver
from enfilade.kernels.errors import KernelError


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    gibibytes: float


class Machine(NamedTuple):
    gpus: list[Gpu]
    usable: bool
    """Whether PyTorch finds them."""
    driver: tuple[int, int] | None
    """The newest CUDA version that the driver supports."""
    driver_release: str
    torch: str
    cuda: str | None
    built_for: list[str]
    nccl: str | None
    triton: str | None
    complaint: str = ""
    """What nvidia-smi said, if it is there and described no GPU."""


def survey() -> Machine:
    with warnings.catch_warnings(action="ignore"):  # PyTorch's warnings repeat the findings, with less advice.
        usable = torch.cuda.is_available()
        gpus = _torch_gpus() if usable else []
    lines = _nvidia_smi("--query-gpu=driver_version,compute_cap,memory.total,name", "--format=csv,noheader,nounits")
    release = ""
    for line in lines:
        with suppress(ValueError):
            release, capability, mebibytes, name = line.split(", ", 3)
            major, minor = map(int, capability.split("."))
            if not usable:
                gpus.append(Gpu(name, (major, minor), float(mebibytes) / 1024))
    newest_cuda = nccl = triton = None
    with suppress(KernelError):
        newest_cuda = driver.version()
    with suppress(PackageNotFoundError):
        triton = version("triton")
    if torch.distributed.is_available() and torch.distributed.is_nccl_available():
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return Machine(
        gpus=gpus,
        usable=usable,
        driver=newest_cuda,
        driver_release=release,
        torch=torch.__version__,
        cuda=torch.version.cuda,
        built_for=torch.cuda.get_arch_list(),
        nccl=nccl,
        triton=triton,
        complaint="" if gpus else " ".join(lines).strip(),
    )


def links(count: int) -> str:
    """The groups of GPUs that reach each other's memory, and the driver's own table of the links."""
    groups: list[list[int]] = []
    for gpu in range(count):
        for group in groups:
            if all(torch.cuda.can_device_access_peer(gpu, other) for other in group):
                group.append(gpu)
                break
        else:
            groups.append([gpu])
    rows = [line.split() for line in _nvidia_smi("topo", "-m") if line.startswith("GPU")]
    table = ["".join(f"{cell:6}" for cell in cells[: 1 + len(rows)]).rstrip() for cells in rows]
    return "\n".join([f"direct access within {' and '.join(map(str, groups))}", *table])


def _torch_gpus() -> list[Gpu]:
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [Gpu(gpu.name, (gpu.major, gpu.minor), gpu.total_memory / 2**30) for gpu in found]


def _nvidia_smi(*arguments: str) -> list[str]:
    try:
        done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60)
        return (done.stdout + done.stderr).split("\n")
    except (OSError, subprocess.TimeoutExpired):
        return []
