"""Where the replicas' ranks go: into Ray, or with one rank each and no cluster, into their engines' own processes."""

import os

import torch

from enfilade.parallel.ray.handover import child_environment
from enfilade.parallel.ray.local_ray import connect_ray
from enfilade.parallel.ray.placement import Node, list_nodes, reachable
from enfilade.runtime.config.engine import EngineConfig


class Sites:
    """If the replicas need Ray, making this starts the private one, or finds the cluster."""

    def __init__(self, config: EngineConfig) -> None:
        self._variables = dict(os.environ)
        self._own_node: Node | None = None
        self._gpus: list[str] = []
        if config.uses_ray:
            ray = connect_ray(config.cluster)
            self._variables = os.environ | child_environment(ray)
            self._own_node = list_nodes(ray, "CPU")[0]
        elif config.device == "cuda" and config.options.data_parallel_size > 1:
            count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
            self._gpus = visible.split(",")[:count] if visible else [str(gpu) for gpu in range(count)]

    def environment(self, replica: int) -> dict[str, str]:
        """The variables of its engine's process. A rank that is a thread of that takes the first GPU that it sees."""
        if self._gpus:
            return self._variables | {"CUDA_VISIBLE_DEVICES": self._gpus[replica % len(self._gpus)]}
        return self._variables

    def has_lost_ray(self) -> bool:
        """Whether the Ray node that every engine joins has ended. Nothing starts it again."""
        return bool(self._own_node and not reachable([self._own_node]))
