"""Priorities, as in vLLM: a lower value is admitted sooner and preempted later.

They only order one caller's requests. Each caller keeps the places that its requests took on arrival, and its most
urgent requests get the best of those. So a caller gains nothing over another by the priorities that it gives.
"""

from collections import defaultdict
from collections.abc import Collection, Container
from operator import attrgetter

from enfilade.runtime.driver.seqs import Seq

_priority = attrgetter("priority")


def by_priority(queue: Collection[Seq], fixed: Container[Seq]) -> list[Seq]:
    """The queue with each caller's sequences sorted within its own places. Those in `fixed` stay where they are."""
    of_caller = defaultdict(list)
    for seq in queue:
        if seq not in fixed:
            of_caller[seq.caller].append(seq)
    most_urgent = {caller: iter(sorted(seqs, key=_priority)) for caller, seqs in of_caller.items()}
    return [seq if seq in fixed else next(most_urgent[seq.caller]) for seq in queue]


def preemption_victim(running: dict[Seq, None]) -> Seq:
    """The youngest row's caller gives up a row: the youngest of its least urgent."""
    caller = next(reversed(running)).caller
    return max((seq for seq in reversed(running) if seq.caller == caller), key=_priority)
