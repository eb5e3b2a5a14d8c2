"""Every use of torch.distributed's private API. Recovery rests on these, so check them with each PyTorch release."""

import torch.distributed as dist


def abort_all_groups() -> None:
    """Abort every process group, without waiting for its peers."""
    dist.distributed_c10d._abort_process_group()


def reset_group_names() -> None:
    """PyTorch names groups by a counter. An interrupted start advances it on some ranks only, so set it back."""
    dist.distributed_c10d._world.group_count = 0
