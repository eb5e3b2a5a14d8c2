"""Lets a child process join this process's Ray, and use its placement group. Ray itself passes on neither."""

import json
import os
from typing import Any, NamedTuple

from enfilade.parallel.ray import compat

_VARIABLE = "ENFILADE_PARENT_RAY"


class ParentRay(NamedTuple):
    address: str
    node_ip: str
    multi_node: bool
    runtime_env: dict[str, Any]
    placement_group: str | None
    """Its id, in hex."""


def child_environment(ray: Any) -> dict[str, str]:
    """The variables to add to a child's copy of `os.environ`, where Ray's token already is.

    `ray` is from `connect_ray`. In the child, `connect_ray` then joins that Ray as a job of its own, and never starts
    or ends a private one.
    """
    context = ray.get_runtime_context()
    group = current_group(ray)
    parent = ParentRay(
        context.gcs_address,
        ray.util.get_node_ip_address(),
        compat.is_multi_node(ray),
        dict(context.runtime_env),
        group.id.hex() if group else None,
    )
    # In a submitted job, Ray would refuse the runtime environment because the job has the same.
    return {_VARIABLE: json.dumps(parent), "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}


def parent_ray() -> ParentRay | None:
    """What `child_environment` gave this process."""
    text = os.environ.get(_VARIABLE)
    return ParentRay(*json.loads(text)) if text else None


def current_group(ray: Any) -> Any:
    """The placement group of this actor or task, or of the one that started this process. None if there is none."""
    if (parent := parent_ray()) and parent.placement_group:
        return compat.placement_group_by_id(ray, parent.placement_group)
    return ray.util.get_current_placement_group()
