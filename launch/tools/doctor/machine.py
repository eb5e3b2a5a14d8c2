"""What this machine has. Cards are also looked for past PyTorch, which may be the very thing that cannot use them."""

import subprocess
import warnings
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

import torch

from enfilade.kernels.cuda import driver
from enfilade.kernels.errors import KernelError


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    gibibytes: float


class Machine(NamedTuple):
    cards: list[Card]
    usable: bool
    """Whether PyTorch finds them."""
    driver: tuple[int, int] | None
    """The newest CUDA that it knows."""
    driver_release: str
    torch: str
    cuda: str | None
    built_for: list[str]
    nccl: str | None
    triton: str | None
    complaint: str = ""
    """What nvidia-smi said, if it is there and described no card."""


def survey() -> Machine:
    with warnings.catch_warnings(action="ignore"):  # They say what the findings say, with less advice.
        usable = torch.cuda.is_available()
        found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if usable else 0))
        cards = [Card(each.name, (each.major, each.minor), each.total_memory / 2**30) for each in found]
    query = "--query-gpu=driver_version,compute_cap,memory.total,name", "--format=csv,noheader,nounits"
    release, newest, nccl, triton = "", None, None, None
    for line in (lines := _nvidia_smi(*query)):
        with suppress(ValueError):
            release, capability, mebibytes, name = line.split(", ", 3)
            major, minor = map(int, capability.split("."))
            cards += [] if usable else [Card(name, (major, minor), float(mebibytes) / 1024)]
    with suppress(KernelError):
        newest = driver.version()
    with suppress(PackageNotFoundError):
        triton = version("triton")
    if torch.distributed.is_available() and torch.distributed.is_nccl_available():
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
    built_for = torch.cuda.get_arch_list()
    software = torch.__version__, torch.version.cuda, built_for, nccl, triton
    return Machine(cards, usable, newest, release, *software, "" if cards else " ".join(lines).strip())


def links(count: int) -> str:
    """The groups of cards that reach each other's memory, and the driver's own table of the links."""
    groups: list[list[int]] = []
    for card in range(count):
        fitting = (g for g in groups if all(torch.cuda.can_device_access_peer(card, other) for other in g))
        if not (group := next(fitting, [])):
            groups.append(group)
        group.append(card)
    lines = [line.split() for line in _nvidia_smi("topo", "-m") if line.startswith("GPU")]
    table = ["".join(f"{cell:6}" for cell in cells[: 1 + len(lines)]).rstrip() for cells in lines]
    return "\n".join([f"direct access within {' and '.join(map(str, groups))}", *table])


def _nvidia_smi(*arguments: str) -> list[str]:
    try:
        done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60)
        return (done.stdout + done.stderr).split("\n")
    except (OSError, subprocess.TimeoutExpired):
        return []
