"""How much memory a rank has for rows and pages."""

from collections.abc import Callable

import psutil
import torch

from enfilade.runtime.config import EngineConfig
from enfilade.runtime.sampling import logprobs

_UNTRACKED = 2**30
"""Kept free on a card for what PyTorch does not count: the context, NCCL's buffers, kernels and graphs."""
_CPU_POOL = 4 * 2**30


def working_bytes(device: torch.device, step: Callable[[], None]) -> int:
    """The room that a step needs while it runs: twice its peak, since graphs have a pool of their own."""
    if device.type == "cpu":
        return 0
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    step()
    torch.cuda.synchronize()
    return 2 * (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())


def spare_bytes(config: EngineConfig, device: torch.device) -> int:
    """The bytes that the engine may still take."""
    if device.type == "cpu":
        return min(_CPU_POOL, psutil.virtual_memory().available // 2) // config.num_ranks
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    allowed = int(total * config.options.gpu_memory_utilization) // config.ranks_per_gpu - torch.cuda.memory_reserved()
    scoring = 3 * logprobs.SLICE * config.model.vocab_size * 4  # Three copies of a slice's logits.
    return min(allowed, free // config.ranks_per_gpu) - scoring - _UNTRACKED
