"""Has each stage choose its all-reduce's limits once, and gives rebuilt ranks and other engines the same ones.

Other limits would round differently, so these neither time the forms again nor read their file.
"""

import logging
from collections.abc import Sequence

from enfilade.parallel.custom_all_reduce import SHOTS, Limits
from enfilade.parallel.executor.group import RankGroup

_log = logging.getLogger("enfilade")


class SameSums:
    """Make it before any rank runs the model. A stage has `shards` ranks. `given` are another engine's `limits`."""

    def __init__(
        self, ranks: RankGroup, shards: int, timeout: float, given: Sequence[Sequence[int]] | None = None
    ) -> None:
        self._ranks = ranks
        self._shards = shards
        self._timeout = timeout
        self.limits: list[Limits] = []
        """Of each stage."""
        if shards == 1:
            return
        if given is None:
            chosen = ranks.call("choose_all_reduce", timeout=timeout)[::shards]
        else:
            chosen = [(limits, "as the first engine chose" if any(limits) else "") for limits in given]
        for stage, (limits, origin) in enumerate(chosen):
            self.limits.append(Limits(*limits))
            if origin:
                _log.info("All-reduces of stage %d: %s; %s", stage, _describe(self.limits[stage]), origin)
        if given is not None:
            self.restore()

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
