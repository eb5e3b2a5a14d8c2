"""Where each replica's ranks go, as the variables of its engine's process."""

import os

import torch

from enfilade.parallel.ray.handover import child_environment
from enfilade.parallel.ray.local_ray import connect_ray
from enfilade.runtime.config.engine import EngineConfig


def environments(config: EngineConfig) -> list[dict[str, str]]:
    """One for each replica. If they need Ray, this process starts the private one, or finds the cluster."""
    replicas = range(config.options.data_parallel_size)
    if config.num_ranks > 1 or config.cluster:
        joining = child_environment(connect_ray(config.cluster))
        return [os.environ | joining for _ in replicas]
    if config.device == "cpu" or len(replicas) == 1:
        return [dict(os.environ) for _ in replicas]
    # A single rank is a thread of its engine, and takes the first GPU that it sees.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    gpus = visible.split(",") if visible else [str(gpu) for gpu in range(count)]
    return [os.environ | {"CUDA_VISIBLE_DEVICES": gpus[replica % count]} for replica in replicas]
