"""A stand-in for a NCCL transfer that waits, for benchmarks on one GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from enfilade.kernels.cuda.kernel import Kernel

HOLD_SMS = Kernel("cuda/hold_sms.cu", target=None)
_LONGEST_HOLD = 30 * 10**9
"""In nanoseconds."""


@contextmanager
def holding_sms(device: torch.device, count: int) -> Iterator[Tensor]:
    """Occupy `count` SMs until the work that is queued in the block has run.

    The block must not wait for the whole device. Afterwards, the tensor says how many SMs were held to the end.
    """
    released, held = flags = torch.zeros(2, dtype=torch.int32, device=device)
    released.fill_(0)  # Loads the kernel that releases them, which later would wait for the device.
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        HOLD_SMS((count,), flags, _LONGEST_HOLD)
    try:
        yield held
    finally:
        released.fill_(1)
        torch.cuda.synchronize(device)
