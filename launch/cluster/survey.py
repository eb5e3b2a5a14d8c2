"""A cluster's nodes and slots, as its head sees them."""

from typing import Any

from enfilade.parallel.ray.gcs import open_gcs


def survey(address: str) -> list[dict[str, Any]]:
    """The nodes that are alive, the head first. A node's slots are its GPUs, or with no GPUs its CPUs."""
    with open_gcs(address) as gcs:
        nodes, free = gcs.nodes(), gcs.free_resources()
    rows = []
    for node in sorted(nodes, key=lambda node: (not node.is_head_node, node.node_manager_address)):
        total = dict(node.resources_total)
        resource = "GPU" if total.get("GPU") else "CPU"
        slots = total.get(resource, 0)
        used = slots - free.get(node.node_id, total).get(resource, 0)
        row = {"address": node.node_manager_address, "head": node.is_head_node, "state": "alive"}
        rows.append(row | {"device": resource.lower(), "slots": round(slots), "used": round(used, 3)})
    return rows
