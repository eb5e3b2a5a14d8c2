"""Times a rank's links once, so that the log shows a stage that talks over TCP where InfiniBand was meant."""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from enfilade.parallel.collectives import Mesh

_BYTES = {"cuda": 16 * 2**20, "cpu": 2**20}


def measure_links(mesh: Mesh, device: torch.device) -> dict[str, float]:
    """Bytes of a message over its seconds, in GB/s, for each link into this rank. Every rank must call it."""
    speeds: dict[str, float] = {}
    message = torch.zeros(_BYTES[device.type] // 4, device=device)
    if mesh.shards:
        speeds["all-reduce"] = _speed(message, partial(dist.all_reduce, group=mesh.shards))
    if link := mesh.upstream:
        speeds[f"from rank {link.peer}"] = _speed(message, partial(dist.recv, src=link.peer, group=link.group))
    if link := mesh.downstream:
        _speed(message, partial(dist.send, dst=link.peer, group=link.group))
    return speeds


def _speed(message: torch.Tensor, transfer: Callable[[torch.Tensor], object]) -> float:
    """The first of two transfers brings the ranks into step, and opens the buffers."""
    for _ in range(2):
        began = time.perf_counter()
        transfer(message)
        if message.is_cuda:
            torch.cuda.synchronize(message.device)
    return message.nbytes / (time.perf_counter() - began) / 1e9
