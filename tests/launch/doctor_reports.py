"""Measurements of made-up machines, as `launch doctor` would take them."""

from enfilade.launch.tools.doctor.measuring import pairs
from enfilade.launch.tools.doctor.report import CollectiveTimes, LinkTimes, Measurements, RankFacts

NVLINK, PCIE = ("P2P/CUMEM", 15e-6, 350e9), ("SHM", 25e-6, 18e9)
INFINIBAND, ETHERNET = ("NET/IB/GDRDMA", 25e-6, 45e9), ("NET/Socket", 80e-6, 1.1e9)


def h100s(pp, tp, inside=NVLINK, across=INFINIBAND, infiniband=(), all_reduces=None):
    """A node for each stage. `all_reduces` has the seconds of each form, for 8 KiB and for 8 MiB."""
    gpu = {"device": "NVIDIA H100", "has_bf16": True, "memory_bytes": 79 * 2**30, "bytes_per_s": 3e12, "flops": 7e14}
    ranks = [RankFacts(node=f"node{rank // tp}", infiniband=list(infiniband), **gpu) for rank in range(pp * tp)]
    links = []
    for source, target, kind in pairs(pp, tp):
        speeds = dict(
            zip(("transport", "latency_s", "bytes_per_s"), inside if kind == "shards" else across, strict=True)
        )
        links.append(LinkTimes(source=source, target=target, kind=kind, **speeds))
    common = {"name": "all-reduce", "transport": inside[0], "sizes": [2**13, 2**23]}
    collectives = [
        CollectiveTimes(form=form, ranks=list(range(first, first + tp)), seconds=seconds, **common)
        for first in range(0, pp * tp, tp)
        for form, seconds in (all_reduces or {}).items()
    ]
    return Measurements(pp=pp, tp=tp, shared_gpus=False, ranks=ranks, links=links, collectives=collectives)
