"""A cluster's nodes and slots, as its head sees them."""

from typing import Any

from enfilade.parallel.ray.cluster import is_here
from enfilade.parallel.ray.compat import Gcs, runs_method
from enfilade.parallel.ray.gcs import open_gcs


def survey(address: str) -> list[dict[str, Any]]:
    """The nodes that are alive, the head first. A node's slots are its GPUs, or with no GPUs its CPUs.

    A slot is in use once an actor, a task or a placement group holds it.
    """
    with open_gcs(address) as gcs:
        nodes, free = gcs.nodes(), gcs.free_resources()
        slotless = _slotless_ranks(gcs, nodes)
    rows = []
    for node in sorted(nodes, key=lambda node: (not node.is_head_node, node.node_manager_address)):
        total = dict(node.resources_total)
        resource = "GPU" if total.get("GPU") else "CPU"
        slots = total.get(resource, 0)
        used = slots - free.get(node.node_id, total).get(resource, 0) + slotless
        row = {"address": node.node_manager_address, "head": node.is_head_node, "state": "alive"}
        rows.append(row | {"device": resource.lower(), "slots": round(slots), "used": round(used, 3)})
    return rows


def _slotless_ranks(gcs: Gcs, nodes: list[Any]) -> int:
    """CPU ranks on a cluster of one node hold nothing of Ray's. Only that node can tell them from idle spares."""
    if len(nodes) != 1 or nodes[0].resources_total.get("GPU") or not is_here(nodes[0].node_manager_address):
        return 0
    return sum(runs_method(pid, "RankActor.serve") for pid in gcs.ungrouped_actors("RankActor"))
