"""Two dependent phases in one launch, for GPUs on which each launch must wait for the one before to drain.

The first phase's blocks each add one to a counter as they finish. The second's wait for that, and add one each too, and
the last of all clears the counter. They have the highest ids, so they never hold a place that the first phase needs.
"""

import threading

import torch
from torch import Tensor


class _Counters(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[torch.device, Tensor] = {}


_counters = _Counters()


def counter(device: torch.device) -> Tensor:
    """An int32 that is zero between launches. A thread's ops run in order, so they all share it."""
    if device not in _counters.by_device:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return torch.zeros(1, dtype=torch.int32, device=device)  # Only its own graph would clear it.
        _counters.by_device[device] = torch.zeros(1, dtype=torch.int32, device=device)
    return _counters.by_device[device]
