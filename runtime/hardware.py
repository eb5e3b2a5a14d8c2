"""The cards that the ranks will get: this machine's, or a cluster's, whose head may have none."""

import time
from typing import Any, NamedTuple

import torch

from enfilade.parallel.cluster import find_cluster
from enfilade.parallel.local_ray import connect_ray
from enfilade.parallel.placement import list_nodes, reachable
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.options import EngineOptions

_SLIVER = 0.001
"""Of a GPU: enough for Ray to show it to a task."""
_FREE_TIMEOUT, _PROBE_TIMEOUT = 20, 300


class Cards(NamedTuple):
    """Where they differ, this describes the least of them."""

    name: str
    has_bf16: bool
    memory: int


class Hardware(NamedTuple):
    cluster: str | None
    ranks_per_gpu: int
    """Zero on the CPU."""
    cards: Cards | None


def find_hardware(options: EngineOptions) -> Hardware:
    cluster, (pp, tp) = (
        find_cluster(options.ray_address),
        (options.pipeline_parallel_size, options.tensor_parallel_size),
    )
    if options.device == "cpu":
        return Hardware(cluster, 0, None)
    if cluster:
        ray = connect_ray(cluster)
        count = int(sum(node.total for node in list_nodes(ray, "GPU")))
    else:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        if options.device == "cuda":
            raise ConfigError(f"device is cuda, but {'the cluster has' if cluster else 'PyTorch finds'} no CUDA card")
        return Hardware(cluster, 0, None)
    if pp * tp > count and not options.share_gpus:
        raise ConfigError(
            f"PP {pp} x TP {tp} needs {pp * tp} GPUs, and {'the cluster' if cluster else 'this machine'} has {count}; "
            "share_gpus lets ranks share them, slowly"
        )
    return Hardware(cluster, -(-pp * tp // count), _cluster_cards(ray) if cluster else _local_cards())


def _local_cards() -> Cards:
    properties = torch.cuda.get_device_properties(0)
    return Cards(properties.name, properties.major >= 8, properties.total_memory)


def _cluster_cards(ray: Any) -> Cards:
    deadline = time.monotonic() + _FREE_TIMEOUT
    while not (nodes := [node for node in reachable(list_nodes(ray, "GPU")) if node.free >= _SLIVER]):
        if time.monotonic() > deadline:
            raise ConfigError("all of the cluster's GPUs are in use")
        time.sleep(0.2)
    probe, on = ray.remote(num_cpus=0, num_gpus=_SLIVER)(_local_cards), ray.util.scheduling_strategies
    asked = [probe.options(scheduling_strategy=on.NodeAffinitySchedulingStrategy(n.id, False)).remote() for n in nodes]
    found = []
    for node, answer in zip(nodes, asked, strict=True):
        try:
            found.append(ray.get(answer, timeout=_PROBE_TIMEOUT))
        except (ray.exceptions.RayError, TimeoutError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise ConfigError(f"Ray says that {node.address} has a GPU, but PyTorch cannot use it: {cause}") from error
    return min(found, key=lambda cards: cards.has_bf16)._replace(memory=min(cards.memory for cards in found))
