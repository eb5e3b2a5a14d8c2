"""Tells Ray's autoscaler, and so KubeRay, what an engine is waiting for."""

import logging
import time
from typing import Any

from enfilade.parallel.ray import compat

GROW_TIMEOUT = 1800
"""The seconds that a start waits for new nodes."""
_GROUP_LABEL = "ray.io/node-group"
_SILENCE = 60
"""The seconds without a report after which no autoscaler is taken to run. One reports every 5."""
_PAUSE = 5
"""The seconds between a demand that was met and the next, in which the engine takes the slots."""
_log = logging.getLogger("enfilade")


def is_autoscaled(ray: Any) -> bool:
    """Whether an autoscaler may be adding nodes. KubeRay and Ray's cluster launcher label each with its group."""
    return any(_GROUP_LABEL in node["Labels"] for node in ray.nodes() if node["Alive"])


class Demand:
    """A pending placement group. It asks for all of its bundles together, and keeps none once they are there."""

    def __init__(self, ray: Any, bundles: list[dict[str, float]]) -> None:
        self._ray = ray
        self._bundles = bundles
        self._group: Any = None
        self._not_before = 0.0
        self._report = -1
        self._reported_at = 0.0

    def press(self) -> bool:
        """Call it again and again while waiting. Returns False if the autoscaler cannot add the nodes, or is off."""
        if self._group is None:
            if time.monotonic() > self._not_before:
                _log.warning("Waiting for Ray's autoscaler to find room for %s", self._bundles)
                self._group = self._ray.util.placement_group(self._bundles, "PACK")
            return True
        if self._ray.util.placement_group_table(self._group)["state"] == "CREATED":
            self.withdraw()
            return True
        report, refused = compat.autoscaler_report(self._ray, self._group)
        if report != self._report:
            self._report, self._reported_at = report, time.monotonic()
        return not refused and time.monotonic() < self._reported_at + _SILENCE

    def withdraw(self) -> None:
        if self._group is not None and self._ray.is_initialized():
            self._ray.util.remove_placement_group(self._group)
            self._group = None
            self._not_before = time.monotonic() + _PAUSE
