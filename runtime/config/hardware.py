"""The GPUs that the ranks will get: this machine's, or a cluster's, whose head may have none."""

import math
import re
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from enfilade.parallel.ray.autoscaler import GROW_TIMEOUT, Demand, is_autoscaled
from enfilade.parallel.ray.cluster import connected_address, find_cluster
from enfilade.parallel.ray.compat import Bundle, bundles
from enfilade.parallel.ray.gpus import show_node_gpus
from enfilade.parallel.ray.handover import current_group, parent_ray
from enfilade.parallel.ray.local_ray import connect_ray
from enfilade.parallel.ray.placement import Node, list_nodes, reachable
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError

_FREE_TIMEOUT, _PROBE_TIMEOUT = 20, 300


class GpuInfo(NamedTuple):
    """What all of the ranks' GPUs can do. If they differ, it has the oldest's features and the smallest's memory."""

    name: str
    has_bf16: bool
    memory: int
    has_fp8: bool = False
    other_names: frozenset[str] = frozenset()


class Hardware(NamedTuple):
    cluster: str | None
    ranks_per_gpu: int
    """Zero on the CPU."""
    gpu: GpuInfo | None


def find_hardware(options: EngineOptions) -> Hardware:
    cluster = find_cluster(options.ray_address)
    dp, pp, tp = options.data_parallel_size, options.pipeline_parallel_size, options.tensor_parallel_size
    ranks = dp * pp * tp
    if options.device == "cpu":
        return Hardware(cluster, 0, None)
    if given := _given_gpus():
        if ranks == 1 and connect_ray().get_gpu_ids():  # The actor or task that runs the engine has the GPU itself.
            cluster, given = None, []
        else:
            cluster = cluster or connected_address()
    may_grow = False
    if given:
        ray = connect_ray(cluster)
        count = math.ceil(sum(bundle.total for bundle in given))
    elif cluster:
        ray = connect_ray(cluster)
        if (may_grow := is_autoscaled(ray)) and options.device == "cuda":
            _await_gpu_node(ray, [{"GPU": tp}] * pp)
        count = int(sum(node.total for node in list_nodes(ray, "GPU")))
    else:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        if options.device == "cuda":
            raise ConfigError(f"device is cuda, but {'the cluster has' if cluster else 'PyTorch finds'} no CUDA GPU")
        return Hardware(cluster, 0, None)
    if ranks > count and not (options.share_gpus or may_grow):
        owner = "the placement group that the engine runs in" if given else "the cluster" if cluster else "this machine"
        layout = f"DP {dp} x PP {pp} x TP {tp}" if dp > 1 else f"PP {pp} x TP {tp}"
        raise ConfigError(
            f"{layout} needs {ranks} GPUs, and {owner} has {count}; share_gpus lets ranks share them, slowly"
        )
    # A single rank takes the first GPU. Ray may give its actors any.
    gpu = (
        _cluster_gpus(ray, _nodes_to_probe(ray, given, may_grow))
        if cluster
        else _local_gpus(1 if ranks == 1 else count)
    )
    return Hardware(cluster, math.ceil(ranks / count) if options.share_gpus else 1, gpu)


def unfit(name: str, capability: tuple[int, int], built_for: Sequence[str]) -> str | None:
    """Why a GPU cannot serve, or None if it can. `built_for` is `torch.cuda.get_arch_list()`."""
    if capability < (7, 0):
        return f"{name} is older than Volta, and has no tensor cores"
    targets = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(built_for))]
    own = 10 * capability[0] + capability[1]
    # PTX (compute_) runs on any later GPU. A binary (sm_) runs only on later GPUs of the same major version.
    usable = [number for kind, number in targets if number <= own and (kind == "compute" or number // 10 == own // 10)]
    if usable or not targets:
        return None
    return f"this PyTorch has no kernels for {name} (sm_{own}); run: {install_torch(capability)}"


def has_fp8_cores(capability: tuple[int, int]) -> bool:
    """Whether the kernels multiply in FP8 on a GPU: Ada and Hopper."""
    return capability in ((8, 9), (9, 0))


def install_torch(capability: tuple[int, int], driver: tuple[int, int] = (13, 0)) -> str:
    """The command that installs a PyTorch for this GPU and driver."""
    dropped_by_cuda13 = capability < (7, 5)
    known_to_cuda12 = capability < (10, 0)
    build = "cu126" if dropped_by_cuda13 or (driver < (13, 0) and known_to_cuda12) else "cu130"
    return f"pip install torch==2.13.0+{build} --index-url https://download.pytorch.org/whl/{build}"


def _local_gpus(count: int) -> GpuInfo:
    """What this machine's first `count` GPUs have in common."""
    found = []
    for index in range(count):
        properties = torch.cuda.get_device_properties(index)
        if problem := unfit(properties.name, (properties.major, properties.minor), torch.cuda.get_arch_list()):
            raise ConfigError(problem)
        has_fp8 = has_fp8_cores((properties.major, properties.minor))
        found.append(GpuInfo(properties.name, properties.major >= 8, properties.total_memory, has_fp8))
    return _in_common(found)


def _in_common(found: Sequence[GpuInfo]) -> GpuInfo:
    oldest = min(found, key=lambda gpu: gpu.has_bf16)
    names = frozenset(name for gpu in found for name in (gpu.name, *gpu.other_names))
    return oldest._replace(
        memory=min(gpu.memory for gpu in found),
        has_fp8=all(gpu.has_fp8 for gpu in found),
        other_names=names - {oldest.name},
    )


def _given_gpus() -> list[Bundle]:
    """The bundles with GPUs, if this process runs in a placement group."""
    parent = parent_ray()
    if not (connected_address() or (parent and parent.placement_group)):
        return []
    group = current_group(ray := connect_ray())
    return [bundle for bundle in bundles(ray, group, "GPU") if bundle.total] if group else []


def _await_gpu_node(ray: Any, stages: list[dict[str, float]]) -> None:
    """A cluster that has scaled down to its head has no GPU to look at yet."""
    demand = Demand(ray, stages)
    deadline = time.monotonic() + GROW_TIMEOUT
    try:
        while not any(node.total for node in list_nodes(ray, "GPU")) and time.monotonic() < deadline and demand.press():
            time.sleep(0.2)
    finally:
        demand.withdraw()


def _nodes_to_probe(ray: Any, given: list[Bundle], may_grow: bool) -> list[Node]:
    """The nodes that ranks may get. New nodes are taken to be like the ones that are there."""
    if given:
        return [node for node in list_nodes(ray, "GPU") if any(bundle.node_id == node.id for bundle in given)]
    deadline = time.monotonic() + _FREE_TIMEOUT
    while not (
        nodes := [node for node in reachable(list_nodes(ray, "GPU")) if (node.total if may_grow else node.free) > 0]
    ):
        if time.monotonic() > deadline:
            raise ConfigError("all of the cluster's GPUs are in use")
        time.sleep(0.2)
    return nodes


def _node_gpus(count: int) -> GpuInfo:
    """In a task on a node: Ray hands out the first `count` of its GPUs."""
    show_node_gpus()
    return _local_gpus(count)


def _cluster_gpus(ray: Any, nodes: list[Node]) -> GpuInfo:
    probe = ray.remote(num_cpus=0, max_calls=1)(_node_gpus)
    asked = []
    for node in nodes:
        on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.id, False)
        asked.append(probe.options(scheduling_strategy=on_node).remote(int(node.total)))
    found = []
    for node, answer in zip(nodes, asked, strict=True):
        try:
            found.append(ray.get(answer, timeout=_PROBE_TIMEOUT))
        except (ray.exceptions.RayError, TimeoutError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise ConfigError(f"Ray says that {node.address} has a GPU, but PyTorch cannot use it: {cause}") from error
    return _in_common(found)
