"""Which node each stage goes to. A stage's shards stay on one node, and only the pipeline crosses between nodes."""

import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from enfilade.parallel.ray.compat import free_resources

_PROBE_TIMEOUT = 2


class Node(NamedTuple):
    id: str
    address: str
    port: int
    """The port of its raylet."""
    total: float
    """Its GPUs, or for CPU ranks its CPUs."""
    free: float


def list_nodes(ray: Any, resource: str) -> list[Node]:
    """The living nodes, this process's first."""
    free = free_resources(ray)
    here = ray.get_runtime_context().get_node_id()
    nodes = [
        Node(
            node["NodeID"],
            node["NodeManagerAddress"],
            node["NodeManagerPort"],
            node["Resources"].get(resource, 0),
            free.get(node["NodeID"], {}).get(resource, 0),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    return sorted(nodes, key=lambda node: (node.id != here, -node.free, node.address))


def reachable(nodes: Sequence[Node]) -> list[Node]:
    """The nodes whose raylets accept a connection. Ray itself takes most of a minute to notice a lost node."""

    def answers(node: Node) -> bool:
        try:
            socket.create_connection((node.address, node.port), _PROBE_TIMEOUT).close()
        except OSError:
            return False
        return True

    with ThreadPoolExecutor(max(len(nodes), 1)) as pool:
        return [node for node, up in zip(nodes, pool.map(answers, nodes), strict=True) if up]


def slots(amount: float, share: float) -> int:
    """How many ranks fit in an amount of the resource, if each takes `share` of one unit and none takes two."""
    whole = int(amount + 1e-6)
    return whole * int(1 / share + 1e-6) + int((amount - whole) / share + 1e-3)


def amount_for(ranks: int, share: float) -> float:
    """The least amount of the resource that has this many `slots`."""
    whole, rest = divmod(ranks, slots(1, share))
    return whole + rest * share


def choose_nodes(nodes: Sequence[Node], stages: int, shards: int, share: float) -> list[Node] | None:
    """A node for each stage, on as few nodes as will do, or None if they have too little room."""
    room = {node: slots(node.free, share) // shards for node in nodes}
    if whole := [node for node in nodes if room[node] >= stages]:
        return whole[:1] * stages
    chosen = [node for node in sorted(nodes, key=lambda node: -room[node]) for _ in range(room[node])]
    return chosen[:stages] if len(chosen) >= stages else None


def shortage(nodes: Sequence[Node], stages: int, shards: int, share: float, unit: str, pool: str = "Ray") -> str:
    """Why `choose_nodes` found no room."""
    wanted = stages * shards * share
    free = sum(n.free for n in nodes)
    total = sum(n.total for n in nodes)
    text = f"the ranks need {wanted:g} {unit}, and {pool} has {free:g} free of {total:g}"
    if len(nodes) > 1:
        text += f" ({', '.join(f'{node.free:g} on {node.address}' for node in nodes[:16])})"
    if free >= wanted:
        text += f"; the {shards} shards of a stage must be on one node"
    return text


def shared_gpu_env(rank: int) -> dict[str, str]:
    """NCCL refuses two ranks on one GPU unless it takes them for two machines."""
    return {"NCCL_HOSTID": f"enfilade-{rank}", "NCCL_IB_DISABLE": "1"}
