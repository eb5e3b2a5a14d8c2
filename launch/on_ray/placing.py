"""Where the ranks go when an engine runs in an actor of Ray Serve or Ray Data."""

from dataclasses import replace
from typing import Any

from enfilade.parallel.ray.autoscaler import is_autoscaled
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError


def num_ranks(options: EngineOptions) -> int:
    return options.pipeline_parallel_size * options.tensor_parallel_size


def refuse_replicas(options: EngineOptions, instead: str) -> None:
    if options.data_parallel_size > 1:
        raise ConfigError(f"Ray makes the replicas here, so leave data_parallel_size out, and use {instead}")


def with_device(ray: Any, options: EngineOptions) -> EngineOptions:
    """Settle `device` by the cluster's GPUs, since this process's node may have none."""
    if options.device != "auto":
        return options
    if ray.cluster_resources().get("GPU"):
        return replace(options, device="cuda")
    if is_autoscaled(ray):
        raise ConfigError("the cluster has no GPU now, but it may get some; set device to cuda or cpu")
    return replace(options, device="cpu")


def for_this_actor(ray: Any, options: EngineOptions) -> EngineOptions:
    """A single rank runs beside the actor, on the GPU that the actor holds. Ray places any others."""
    options = with_device(ray, options)
    ranks, held = num_ranks(options), len(ray.get_gpu_ids())
    if held and ranks > 1:
        raise ConfigError(f"the engine's {ranks} ranks take their own GPUs from Ray, so give its actor num_gpus=0")
    is_beside = ranks == 1 and (held or options.device == "cpu")
    return replace(options, ray_address="local" if is_beside else ray.get_runtime_context().gcs_address)
