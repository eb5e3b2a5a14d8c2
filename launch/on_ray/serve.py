"""`build_serve_app`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from enfilade.launch.access import checked_key, hashed_key, key_from_environment, read_origins
from enfilade.launch.on_ray.pinning import pin
from enfilade.launch.on_ray.placing import num_ranks, refuse_replicas, with_device
from enfilade.launch.on_ray.serve_replica import Blueprint, ServeReplica
from enfilade.launch.on_ray.start import init_ray
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError

_DRAIN_SECONDS = 600
"""For the open requests of a replica that is no longer needed. Serve's 20 s would cut long answers."""
_check = Checks(ConfigError)


def build_serve_app(
    model: str | os.PathLike[str],
    *,
    min_replicas: int = 1,
    max_replicas: int | None = None,
    autoscaling_config: Mapping[str, Any] | None = None,
    deployment_options: Mapping[str, Any] | None = None,
    served_model_name: str | Sequence[str] | None = None,
    api_key: str | Sequence[str] | None = None,
    allowed_origins: str | Sequence[str] | None = None,
    chat_template: str | None = None,
    default_chat_template_kwargs: Mapping[str, Any] | None = None,
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
    **engine_options: Any,
) -> Any:
    """An application for `ray.serve.run`, with the HTTP routes of `launch serve` and an engine in each replica.

    It calls `init_ray`, so that Serve never starts a Ray with Ray's default settings. `max_replicas` defaults to as
    many as the cluster holds now. The two mappings replace keys of Serve's autoscaling config and deployment options.
    """
    options = EngineOptions.from_keywords(model, **{"show_progress": False} | engine_options)
    refuse_replicas(options, "min_replicas and max_replicas")
    _check.integer("min_replicas", min_replicas, 0)
    if max_replicas is not None:
        _check.integer("max_replicas", max_replicas, max(min_replicas, 1))
    keys = _as_list(api_key) or _as_list(key_from_environment())
    hashed_keys = [hashed_key(checked_key(key, "api_key")) for key in keys]
    origins = read_origins(_as_list(allowed_origins))
    chat = ChatSettings(chat_template, tool_call_parser, reasoning_parser, default_chat_template_kwargs)
    names = [name for name in _as_list(served_model_name) if name] or [options.model]
    pinned = pin(options)

    init_ray(options.ray_address)
    import ray
    from ray import serve

    options = with_device(ray, pinned.options)
    bundles = replica_bundles(options)
    most = max_replicas or max(_replicas_that_fit(ray, bundles), min_replicas, 1)
    rows = options.max_num_seqs or 256
    scaling = {"min_replicas": min_replicas, "max_replicas": most, "target_ongoing_requests": max(rows // 2, 1)}
    defaults = {
        "name": "enfilade",
        "autoscaling_config": scaling | dict(autoscaling_config or {}),
        # The rest wait in Serve's own queue, from where a new replica can take them.
        "max_ongoing_requests": rows + min(rows, options.max_queued_requests),
        "max_queued_requests": max(options.max_queued_requests, 1),
        "graceful_shutdown_timeout_s": _DRAIN_SECONDS,
        "logging_config": {"enable_access_log": False},  # A request line may hold a key, so replicas write their own.
        "placement_group_bundles": bundles,
        "placement_group_strategy": "PACK",
        "ray_actor_options": {"num_cpus": 0, "num_gpus": int(options.device == "cuda" and num_ranks(options) == 1)},
    }
    deployment = serve.deployment(serve.ingress()(ServeReplica), **defaults | dict(deployment_options or {}))
    return deployment.bind(Blueprint(pinned._replace(options=options), names, hashed_keys, origins, chat))


def replica_bundles(options: EngineOptions) -> list[dict[str, int]]:
    """A bundle for each stage, since a bundle never spans nodes. The replica's own actor sits in the first."""
    if options.device == "cuda" and options.share_gpus:
        return [{"GPU": 1}]
    resource = "GPU" if options.device == "cuda" else "CPU"
    return [{resource: options.tensor_parallel_size} for _ in range(options.pipeline_parallel_size)]


def _replicas_that_fit(ray: Any, bundles: list[dict[str, int]]) -> int:
    ((resource, amount),) = bundles[0].items()
    stages = sum(node["Resources"].get(resource, 0) // amount for node in ray.nodes() if node["Alive"])
    return int(stages) // len(bundles)


def _as_list(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())
