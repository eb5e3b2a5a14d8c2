"""Every use of torch.distributed's private API. Recovery rests on these, so check them with each PyTorch release."""

from datetime import timedelta

import torch.distributed as dist

all_gather_into_tensor = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
"""PyTorch 2.13 warns of the old name, and 2.11 lacks the new one."""


def nccl_options(sms: int, timeout: timedelta) -> "dist.ProcessGroupNCCL.Options":
    """For a communicator whose kernels take at most `sms` SMs. `new_group` warns unless its `timeout` is the same."""
    options = dist.ProcessGroupNCCL.Options()
    options.config.min_ctas, options.config.max_ctas = 1, sms
    options._timeout = timeout
    return options


def abort_all_groups() -> None:
    """Abort every process group, without waiting for its peers."""
    dist.distributed_c10d._abort_process_group()


def reset_group_names() -> None:
    """PyTorch names groups by a counter. An interrupted start advances it on some ranks only, so set it back."""
    dist.distributed_c10d._world.group_count = 0
