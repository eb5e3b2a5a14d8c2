"""Every use of Ray's private API. Check these with each Ray release.

Nothing here imports Ray until it is called, since Ray reads its settings from the environment when it is imported.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

CLI_MODULE = "ray.scripts.scripts"
"""`python -m` of this is the `ray` command, for the interpreter in use."""
READY_FILE = "ray_current_cluster"
"""`ray start` writes it in its temporary folder once the node is up."""
_CALL_TIMEOUT = 10


def reload_settings(ray: Any, multi_node: bool) -> None:
    """Replace what Ray has cached: the program may have imported it, or used another token, before our settings."""
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = multi_node
    ray._private.auto_init_hook.enable_auto_connect = False
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


def is_multi_node(ray: Any) -> bool:
    """What `reload_settings` set, or else what Ray read from the environment."""
    return ray._private.ray_constants.ENABLE_RAY_CLUSTER


def placement_group_by_id(ray: Any, hex_id: str) -> Any:
    from ray.util.placement_group import PlacementGroup

    return PlacementGroup(ray.PlacementGroupID.from_hex(hex_id))


def redirect_messages(ray: Any, show: Callable[[list[str]], None]) -> None:
    """Pass the lines that Ray would print on the program's standard output to `show`."""
    ray._private.worker.print_to_stdstream = lambda data, ignore_prefix: show(data["lines"])


def node_options(node_ip: str | None) -> dict[str, str]:
    """The arguments of `ray.init` that make this process a driver on the node with that address."""
    return {} if node_ip is None else {"_node_ip_address": node_ip}


def free_resources(ray: Any) -> dict[str, dict[str, float]]:
    """What each node has free, by its id."""
    return ray._private.state.available_resources_per_node()


class Bundle(NamedTuple):
    number: int
    node_id: str
    total: float
    free: float


def bundles(ray: Any, group: Any, resource: str) -> list[Bundle]:
    """What a placement group's bundles have of a resource. A node keeps each bundle's under a name of its own."""
    entry, free = ray.util.placement_group_table(group), free_resources(ray)
    found = []
    for number, node_id in sorted(entry["bundles_to_node_id"].items()):
        name = f"{resource}_group_{number}_{group.id.hex()}"
        total = entry["bundles"][number].get(resource, 0)
        found.append(Bundle(number, node_id, total, free.get(node_id, {}).get(name, 0)))
    return found


def autoscaler_report(ray: Any, group: Any) -> tuple[int, bool]:
    """The number of the autoscaler's last report, and whether no nodes that it may add would hold a pending group."""
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    reply = ray._private.worker.global_worker.gcs_client.get_cluster_status(timeout_s=_CALL_TIMEOUT)
    state = GetClusterStatusReply.FromString(reply).autoscaling_state
    refused = any(group.id.hex() in request.details for request in state.infeasible_gang_resource_requests)
    return state.last_seen_cluster_resource_state_version, refused


def is_driver(ray: Any) -> bool:
    """Whether this process is a job's own program, and not an actor or a task."""
    return ray._private.worker.global_worker.mode == ray.SCRIPT_MODE


def node_gpu_names() -> list[str] | None:
    """In a Ray worker: the entries of CUDA_VISIBLE_DEVICES before Ray changed it, or None if it was not set."""
    import ray

    return ray._private.worker.global_worker.original_visible_accelerator_ids["GPU"]


def bind_serve_replica(host: str) -> None:
    """In a Ray Serve replica's constructor. Serve then opens a gRPC port, on every interface unless this is called."""
    from ray._common.tls_utils import add_port_to_grpc_server
    from ray.serve._private import replica

    replica.add_port_to_grpc_server = lambda server, address: add_port_to_grpc_server(server, f"{host}:0")


def logs_folder() -> Path:
    """Where Ray keeps the logs of this process's node."""
    import ray

    return Path(ray._private.worker._global_node.get_logs_dir_path())


def runs_method(pid: int, method: str) -> bool:
    """Whether an actor on this machine is inside `Class.method`. Ray puts that in its process's title."""
    try:
        return psutil.Process(pid).cmdline()[:1] == [f"ray::{method}"]
    except psutil.Error:
        return False


def count_gpus() -> int:
    """The GPUs that `ray start` would find on this machine."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    count = NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()
    visible = NvidiaGPUAcceleratorManager.get_current_process_visible_accelerator_ids()
    return count if visible is None else min(count, len(visible))


class Gcs:
    """A client of a Ray cluster's control service, which speaks Ray's internal protobufs over a gRPC channel."""

    def __init__(self, channel: Any, token: str | None) -> None:
        from ray.core.generated import gcs_service_pb2

        self._channel, self._messages = channel, gcs_service_pb2
        self._headers = [("authorization", f"Bearer {token}")] if token else []
        self._headers.append(("ray_cluster_id", self._call("NodeInfo", "GetClusterId").cluster_id.hex()))

    def nodes(self) -> list[Any]:
        """The nodes that are alive, as Ray's `GcsNodeInfo`."""
        return [node for node in self._call("NodeInfo", "GetAllNodeInfo").node_info_list if node.state == node.ALIVE]

    def free_resources(self) -> dict[bytes, dict[str, float]]:
        """What each node has free, by its id."""
        nodes = self._call("NodeResourceInfo", "GetAllAvailableResources").resources_list
        return {node.node_id: dict(node.resources_available) for node in nodes}

    def ungrouped_actors(self, class_name: str) -> list[int]:
        """The process ids of a class's living actors that are in no placement group."""
        actors = self._call("ActorInfo", "GetAllActorInfo", filters={"state": "ALIVE"}).actor_table_data
        return [actor.pid for actor in actors if actor.class_name == class_name and not actor.placement_group_id]

    def value(self, namespace: str, key: str) -> str:
        return self._call("InternalKV", "InternalKVGet", namespace=namespace.encode(), key=key.encode()).value.decode()

    def _call(self, service: str, method: str, **fields: Any) -> Any:
        request = getattr(self._messages, f"{method}Request")(**fields).SerializeToString()
        call = self._channel.unary_unary(f"/ray.rpc.{service}GcsService/{method}")
        reply = call(request, metadata=self._headers, timeout=_CALL_TIMEOUT)
        return getattr(self._messages, f"{method}Reply").FromString(reply)


def agree_in_dataset(ray: Any, name: str, value: bytes) -> bytes:
    """In an actor of Ray Data: the value that the first actor of this run of its dataset gave for `name`."""
    from ray.data import DataContext
    from ray.experimental import internal_kv

    if (run := DataContext.get_current().dataset_logger_id) is None:
        return value
    key = f"enfilade {ray.get_runtime_context().get_job_id()} {run} {name}"
    internal_kv._internal_kv_put(key, value, overwrite=False)
    return internal_kv._internal_kv_get(key)
