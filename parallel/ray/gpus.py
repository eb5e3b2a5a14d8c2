"""Turns Ray's GPU ids into CUDA devices, whether or not Ray hides the GPUs that it has not given to a process.

A rank sees all of its node's GPUs, since NCCL checks peer access only to those that it can see.
"""

import os
from typing import NamedTuple

from enfilade.kernels.cuda import driver
from enfilade.parallel.ray.compat import node_gpu_names

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class Gpu(NamedTuple):
    """GPUs sort by PCI address, which puts neighbours together."""

    pci_address: str
    name: str
    """Its number or UUID, as CUDA_VISIBLE_DEVICES would name it."""
    device: int
    """Its CUDA device number in a process that sees `visible`."""
    visible: str | None


def held_gpus() -> list[Gpu]:
    """In an actor that has not used CUDA yet: the GPUs that Ray has given it."""
    import ray

    names = [str(name) for name in ray.get_gpu_ids()]
    if not names:
        return []
    if names[0].startswith("MIG-"):  # A process can use only the first MIG instance that it sees.
        return [Gpu("", name, 0, name) for name in names]
    visible = show_node_gpus()
    devices = [int(name) if visible is None else visible.split(",").index(name) for name in names]
    return [Gpu(driver.pci_address(device), name, device, visible) for name, device in zip(names, devices, strict=True)]


def show_node_gpus() -> str | None:
    """In a Ray worker: undo Ray's masking. Returns the node's own CUDA_VISIBLE_DEVICES."""
    names = node_gpu_names()
    visible = None if names is None else ",".join(names)
    _show(visible)
    return visible


def use_gpu(gpu: Gpu) -> None:
    """Make it this thread's current device, in a process that has not used CUDA yet."""
    _show(gpu.visible)
    import torch

    torch.cuda.set_device(gpu.device)


def _show(visible: str | None) -> None:
    if visible is None:
        os.environ.pop(_VISIBLE, None)
    else:
        os.environ[_VISIBLE] = visible
