"""Leaves some SMs to kernels that run beside ours.

A persistent kernel has one block for each SM, with a fixed share of the work. If even one SM is taken, it needs a
second wave and twice the time. That is as true of cuBLAS's kernels as of ours.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from enfilade.kernels import backends
from enfilade.kernels.errors import KernelError


def reserve_sms(device: torch.device, count: int) -> None:
    """From now on, size this thread's grids for `count` fewer SMs."""
    if device.type != "cuda" or count == backends.chosen.reserved_sms:
        return
    backends.chosen.reserved_sms = count
    for_cublas = 2 * count  # Its blocks come in pairs, so each SM that is taken may leave another without a partner.
    torch._C._set_sm_carveout_experimental(for_cublas or None)  # For cuBLASLt. PyTorch has no setting for cuBLAS.
    assert torch.version.cuda
    cublas = ctypes.CDLL(f"libcublas.so.{torch.version.cuda.partition('.')[0]}")
    target = torch.cuda.get_device_properties(device).multi_processor_count - for_cublas
    if status := cublas.cublasSetSmCountTarget(ctypes.c_void_p(torch.cuda.current_blas_handle()), target):
        raise KernelError(f"cublasSetSmCountTarget failed with status {status}")


@contextmanager
def reserving_sms(device: torch.device, count: int) -> Iterator[None]:
    before = backends.chosen.reserved_sms
    reserve_sms(device, count)
    try:
        yield
    finally:
        reserve_sms(device, before)
