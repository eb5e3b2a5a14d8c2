"""Every use of Ray's private API. Check these with each Ray release.

Nothing here imports Ray until it is called, since Ray reads its settings from the environment when it is imported.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

CLI_MODULE = "ray.scripts.scripts"
"""`python -m` of this is the `ray` command, for the interpreter in use."""
READY_FILE = "ray_current_cluster"
"""`ray start` writes it in its temporary folder once the node is up."""
_CALL_TIMEOUT = 10


def reload_settings(ray: Any, multi_node: bool) -> None:
    """Replace what Ray has cached: the program may have imported it, or used another token, before our settings."""
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = multi_node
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


def logs_folder() -> Path:
    """Where Ray keeps the logs of this process's node."""
    import ray

    return Path(ray._private.worker._global_node.get_logs_dir_path())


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

    def value(self, namespace: str, key: str) -> str:
        return self._call("InternalKV", "InternalKVGet", namespace=namespace.encode(), key=key.encode()).value.decode()

    def _call(self, service: str, method: str, **fields: Any) -> Any:
        request = getattr(self._messages, f"{method}Request")(**fields).SerializeToString()
        call = self._channel.unary_unary(f"/ray.rpc.{service}GcsService/{method}")
        reply = call(request, metadata=self._headers, timeout=_CALL_TIMEOUT)
        return getattr(self._messages, f"{method}Reply").FromString(reply)
