"""What NCCL_DEBUG=INFO says of each connection, and of a failure."""

import re
from collections.abc import Iterable

TCP = "NET/Socket"
# As in "Channel 00/0 : 0[0] -> 1[1] [send] via NET/IB/0/GDRDMA". Lines such as "Using network IB" name only what
# NCCL could use.
_CONNECTION = re.compile(r"NCCL INFO Channel \d+(?:/\d+)? : \d+\[\w+\] -> \d+\[\w+\] (?:\[\w+\] )?via (.+)")
_WARNING = re.compile(r"\S+:\d+ (?:\(.*?\) )?NCCL WARN .*")
_SHARED_MEMORY_SOURCE = re.compile(r"\bshm(utils)?\.cc:\d+")


def transports(lines: Iterable[str]) -> set[str]:
    """Such as P2P/CUMEM, SHM, NET/Socket and NET/IB/GDRDMA."""
    names = set()
    for connection in filter(None, map(_CONNECTION.search, lines)):
        kind, *details = connection[1].strip().split("/")
        parts = [kind] if kind == "SHM" else [kind, *details[:1]]
        if any(detail.startswith("GDRDMA") for detail in details):
            parts.append("GDRDMA")
        names.add("/".join(parts))
    return names


def warnings(lines: Iterable[str]) -> list[str]:
    """Each with its place in NCCL's source."""
    return [warning[0] for warning in map(_WARNING.search, lines) if warning]


def blames_shared_memory(warning: str) -> bool:
    return bool(_SHARED_MEMORY_SOURCE.search(warning))
