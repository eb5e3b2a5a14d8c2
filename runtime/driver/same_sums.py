"""Has each stage choose its all-reduce's limits once, and gives rebuilt ranks the same ones.

Other limits would round differently, so a recovery neither times the forms again nor reads their file.
"""

import logging

from enfilade.parallel.custom_all_reduce import SHOTS, Limits
from enfilade.parallel.executor.group import RankGroup

_log = logging.getLogger("enfilade")


class SameSums:
    """Make it before any rank runs the model. A stage has `shards` ranks."""

    def __init__(self, ranks: RankGroup, shards: int, timeout: float) -> None:
        self._ranks = ranks
        self._shards = shards
        self._timeout = timeout
        self.limits: list[Limits] = []
        """Of each stage."""
        if shards == 1:
            return
        for stage, (limits, origin) in enumerate(ranks.call("choose_all_reduce", timeout=timeout)[::shards]):
            self.limits.append(Limits(*limits))
            if origin:
                _log.info("All-reduces of stage %d: %s; %s", stage, _describe(self.limits[stage]), origin)

    def restore(self) -> None:
        if not any(map(any, self.limits)):
            return
        problems = self._ranks.call("limit_all_reduce", self.limits, timeout=self._timeout)
        for stage, problem in enumerate(problems[:: self._shards]):
            if problem:
                _log.warning(
                    "Stage %d now sums with NCCL alone, as %s. Its answers may round otherwise", stage, problem
                )


def _describe(limits: Limits) -> str:
    custom = [f"{form} up to {limit // 2**10} KiB" for form, limit in zip(SHOTS, limits, strict=True) if limit]
    return f"{', '.join(custom)}, and NCCL above" if custom else "NCCL at every size"
