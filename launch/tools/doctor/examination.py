"""The doctor's checks, in an order in which each needs the ones before it."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from enfilade.kernels import backends
from enfilade.kernels.cuda.nvrtc import INSTALL, find_nvrtc
from enfilade.launch.tools.doctor.comparing import TOLERANCES, compare_ops
from enfilade.launch.tools.doctor.machine import Machine, links, survey
from enfilade.launch.tools.doctor.peers import try_collectives
from enfilade.parallel.executor.group import describe
from enfilade.runtime.config.hardware import install_torch, unfit
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import gpu_route
from enfilade.runtime.errors import ConfigError

_DRIVER = "install NVIDIA's driver 580, which serves every card from Volta on; a V100 needs its proprietary module"


class Finding(NamedTuple):
    subject: str
    text: str
    fine: bool = True


def examine(kernels: str, cache: str | None) -> Iterator[Finding]:
    machine = survey()
    yield from (findings := list(judge(machine, kernels)))
    if not (machine.usable and all(finding.fine for finding in findings)):
        return
    route = _backend(machine, kernels)
    if (count := len(machine.cards)) > 1:  # First, since a card may allow only one process at a time.
        yield Finding("links", links(count))
        for text, fine in try_collectives(_visible(count), route, cache):
            yield Finding("all-reduce", text, fine)
    with backends.choosing(route, cache):
        yield _compiler(machine, route)
        yield from _kernels(route)


def judge(machine: Machine, kernels: str) -> Iterator[Finding]:
    """All that can be said without running a kernel."""
    if machine.complaint:
        yield Finding("driver", f"nvidia-smi says: {machine.complaint}\n{_DRIVER}", False)
    if not machine.cards:
        yield Finding(
            "cards", "none found" + f", and --kernels {kernels} needs one" * (kernels != "auto"), kernels == "auto"
        )
        yield Finding("torch", machine.torch)
        yield Finding("route", "reference: PyTorch on the CPU, which is slow")
        return
    for (name, (major, minor), gibibytes), count in Counter(machine.cards).items():
        yield Finding("cards", f"{count} x {name}, sm_{major}{minor}, {gibibytes:.1f} GiB")
    oldest, driver = min(card.capability for card in machine.cards), machine.driver or (0, 0)
    install = "run: " + install_torch(oldest, driver)
    about = f"{machine.driver_release}, for CUDA up to {driver[0]}.{driver[1]}"
    yield _finding("driver", about, driver < (12 if oldest < (10, 0) else 13, 0) and _DRIVER)
    built = f"CUDA {machine.cuda}" if machine.cuda else "the CPU"
    yield _finding("torch", f"{machine.torch}, built for {built}", _torch_problem(machine, install))
    if len(machine.cards) > 1 or machine.nccl:
        lacks = "this PyTorch has none" if not machine.nccl else ""
        lacks = lacks or "CUDA 13's has no kernels for Volta" * (oldest < (7, 5) and _major(machine) >= 13)
        yield _finding("nccl", machine.nccl or "absent", lacks and f"{lacks}; {install}")
    yield _finding("triton", machine.triton or "absent", not machine.triton and f"it comes with PyTorch; {install}")
    try:
        route = _backend(machine, kernels)
        yield Finding(
            "route", f"{route}, in {'float16' if route == backends.VOLTA else 'bfloat16, float16 or float32'}"
        )
    except ConfigError as error:
        yield Finding("route", str(error), False)


def _finding(subject: str, about: str, problem: str | bool | None) -> Finding:
    return Finding(subject, f"{about}\n{problem}" if problem else about, not problem)


def _major(machine: Machine) -> int:
    return int((machine.cuda or "0").partition(".")[0])


def _torch_problem(machine: Machine, install: str) -> str | None:
    if not machine.cuda:
        return f"it cannot use a card; {install}"
    if _major(machine) > (machine.driver or (0, 0))[0]:
        return f"that is too new for the driver; {install}"
    if not machine.usable:
        return "it finds no card; see whether CUDA_VISIBLE_DEVICES hides them, and whether /dev/nvidia* can be opened"
    return next(filter(None, (unfit(card.name, card.capability, machine.built_for) for card in machine.cards)), None)


def _backend(machine: Machine, kernels: str) -> str:
    oldest = min(machine.cards, key=lambda card: card.capability)
    return gpu_route(EngineOptions("any", kernels=kernels), oldest.name, oldest.capability >= (8, 0))


def _compiler(machine: Machine, route: str) -> Finding:
    """Without one the cache may still serve, which the kernels' check then shows."""
    major, minor = machine.cards[0].capability
    target = 70 if route == backends.VOLTA else 10 * major + minor
    found = find_nvrtc(target)
    about = f"NVRTC {found.version}" if found else f"no NVRTC for sm_{target}; to add one, run: {INSTALL}"
    return Finding("compiler", f"{about}\nkernels are kept in {backends.cache_folder()}")


def _kernels(route: str) -> Iterator[Finding]:
    dtype = "float16" if route == backends.VOLTA else "bfloat16"
    yield Finding("kernels", "comparing each with its reference; compiling them may take a few minutes")
    try:
        errors = compare_ops(torch.device("cuda", 0), dtype)
    except Exception as error:  # Whatever a compiler or a card does wrong is a finding.
        yield Finding("kernels", describe(error), False)
        return
    for name, worst in sorted(errors.items()):
        yield Finding("kernel", f"{name:17}{worst:.1e} from its reference", worst <= TOLERANCES[dtype])


def _visible(count: int) -> list[str]:
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(card) for card in range(count)]
