"""Whether a GPU of Ampere or later can have the CUDA kernels. Where it cannot, Triton's slower ones run."""

import logging
from functools import cache

import torch

from enfilade.kernels.cuda.hold_sms import HOLD_SMS
from enfilade.kernels.cuda.kernel import HOPPER
from enfilade.kernels.cuda.nvrtc import find_nvrtc
from enfilade.kernels.errors import KernelError


@cache
def can_build(device: torch.device) -> bool:
    """PyTorch's wheels bring the compiler. It is tried on the smallest kernel, which is loaded but not run."""
    if device.type != "cuda":
        return False
    major, minor = torch.cuda.get_device_capability(device)
    if not find_nvrtc(10 * major + minor):
        return False
    try:
        HOLD_SMS.load(device, ())
    except KernelError as error:
        logging.getLogger("enfilade").warning("Matmuls and attention will use Triton's slower kernels: %s", error)
        return False
    return True


@cache
def can_build_for_hopper(device: torch.device) -> bool:
    return can_build(device) and torch.cuda.get_device_capability(device) == divmod(HOPPER, 10)
