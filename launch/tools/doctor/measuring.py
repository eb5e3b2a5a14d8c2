"""Starts the probe on ranks that the engine's executor places, and collects what they measure."""

import os
from collections.abc import Iterable, Iterator
from itertools import combinations
from math import gcd
from typing import Any, NamedTuple

import torch

from enfilade.launch.tools.doctor import nccl_log
from enfilade.launch.tools.doctor.probe import NCCL_WARNINGS, ProbeConfig
from enfilade.launch.tools.doctor.report import CollectiveTimes, Finding, LinkTimes, Measurements, RankFacts
from enfilade.parallel.executor.actors import RayRanks
from enfilade.parallel.executor.group import RankGroup, WorkerSpec
from enfilade.parallel.executor.stalls import STALLED
from enfilade.parallel.leaves import LEAVES
from enfilade.parallel.ray.cluster import find_cluster
from enfilade.parallel.ray.local_ray import connect_ray
from enfilade.parallel.ray.placement import list_nodes, reachable
from enfilade.runtime.config.hardware import Hardware
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import gpu_backend
from enfilade.runtime.errors import RankFailure

PROBE = "enfilade.launch.tools.doctor.probe:Probe"
HOST_MEMORY_SWITCH = "NCCL_CUMEM_HOST_ENABLE"
_SIZES = 2**13, 2**16, 2**18, 2**20, 2**23, 2**26
_LONGEST_COLLECTIVE = 0.01
"""Seconds. Once a size takes longer, the larger ones are left out."""
_MOST_CPU_SHARDS = 4
_TIMEOUT = 300


class Outcome(NamedTuple):
    measurements: Measurements | None
    findings: list[Finding]


def whole_layout(options: EngineOptions) -> tuple[int, int]:
    """The PP and TP that use every free GPU, with stages as large as the nodes allow."""
    cluster = find_cluster(options.ray_address)
    if cluster is None:
        slots = [0 if options.device == "cpu" else torch.cuda.device_count()]
    else:
        slots = _free_slots(connect_ray(cluster), options.device)
    tp = gcd(*slots, LEAVES if options.batch_invariant else 0) if any(slots) else 1
    return max(sum(slots) // tp, 1), tp


def _free_slots(ray: Any, device: str) -> list[int]:
    nodes = reachable(list_nodes(ray, "GPU"))
    if device != "cpu" and any(node.total for node in nodes):
        return [int(node.free) for node in nodes]
    return [min(int(node.free), _MOST_CPU_SHARDS) for node in reachable(list_nodes(ray, "CPU"))]


def measure(options: EngineOptions, hardware: Hardware) -> Outcome:
    """After a failure in NCCL's shared-memory transport it tries again, and leaves the cure in the environment."""
    outcome, warnings = _attempt(options, hardware)
    if not any(map(nccl_log.blames_shared_memory, warnings)) or os.environ.get(HOST_MEMORY_SWITCH) == "0":
        return outcome
    os.environ[HOST_MEMORY_SWITCH] = "0"
    second, _ = _attempt(options, hardware)
    retried = f"NCCL's shared-memory transport failed, so this was tried again with {HOST_MEMORY_SWITCH}=0"
    if second.measurements:
        note = Finding("nccl", f"{retried}\nthat works: set it for `launch serve`", warns=True)
    else:
        note = Finding("nccl", f"{retried}\nthat did not help; see whether /dev/shm is too small", warns=True)
    return Outcome(second.measurements, [*outcome.findings, note, *second.findings])


def _attempt(options: EngineOptions, hardware: Hardware) -> tuple[Outcome, list[str]]:
    """With NCCL's warnings, if a rank raised."""
    pp, tp = options.pipeline_parallel_size, options.tensor_parallel_size
    kernels = gpu_backend(options, hardware.gpu.name, hardware.gpu.has_bf16) if hardware.gpu else None
    config = ProbeConfig(pp * tp, hardware.ranks_per_gpu, kernels, options.kernel_cache, bool(options.batch_invariant))
    warnings: list[str] = []

    def on_event(rank: int, kind: str, data: Any) -> None:
        if kind == NCCL_WARNINGS:
            warnings.extend(data)

    ranks = RayRanks(config.ranks, hardware.ranks_per_gpu, on_event, lambda _: None, pp, hardware.cluster)
    try:
        ranks.start(WorkerSpec(PROBE, config))
        return _run(ranks, pp, tp, hardware.ranks_per_gpu > 1), []
    except RankFailure as failure:
        lines = [str(failure), *list(dict.fromkeys(warnings))[:3]]
        if hardware.gpu and failure.cause.startswith(STALLED):
            lines.append("if NCCL_P2P_DISABLE=1 cures it, the GPUs' direct links fail")
        return Outcome(None, [Finding("ranks", "\n".join(lines), False)]), warnings
    finally:
        ranks.close()


def _run(ranks: RankGroup, pp: int, tp: int, shared_gpus: bool) -> Outcome:
    """The user's layout, and then each smaller TP on the same ranks, since GPUs often come in groups."""
    described = zip(ranks.members(), ranks.call("describe", timeout=_TIMEOUT), strict=True)
    facts = [RankFacts(node=member.node, **own) for member, own in described]
    links: list[LinkTimes] = []
    collectives: list[CollectiveTimes] = []
    reasons: set[str] = set()
    for shards in [tp, *(size for size in range(tp - 1, 1, -1) if tp % size == 0)]:
        reasons.update(filter(None, ranks.call("connect", shards, timeout=_TIMEOUT)))
        if shards == tp:
            links = [_time_link(ranks, *pair) for pair in pairs(pp, tp)]
        if shards > 1:
            collectives += _time_collectives(ranks, shards)
        ranks.call("disconnect", timeout=_TIMEOUT)
    measurements = Measurements(
        pp=pp, tp=tp, shared_gpus=shared_gpus, ranks=facts, links=links, collectives=collectives
    )
    notes = [Finding("all-reduce", f"a stage uses NCCL alone, as {reason}") for reason in sorted(reasons)]
    return Outcome(measurements, notes)


def pairs(pp: int, tp: int) -> Iterator[tuple[int, int, str]]:
    """The ranks that talk to each other. With two stages, commits go back on the links that were timed forward."""
    for first in range(0, pp * tp, tp):
        for source, target in combinations(range(first, first + tp), 2):
            yield source, target, "shards"
    last = (pp - 1) * tp
    for rank in range(last):
        yield rank, rank + tp, "stages"
    for rank in range(last - tp):
        yield last + rank % tp, rank, "commits"


def _time_link(ranks: RankGroup, source: int, target: int, kind: Any) -> LinkTimes:
    replies = ranks.call("time_link", source, target, kind == "stages", timeout=_TIMEOUT)
    latency, bandwidth, _ = replies[source]
    transport = _joined(replies[rank][2] for rank in (source, target))
    return LinkTimes(
        source=source, target=target, kind=kind, transport=transport, latency_s=latency, bytes_per_s=bandwidth
    )


def _time_collectives(ranks: RankGroup, shards: int) -> list[CollectiveTimes]:
    """All stages at once, as they serve."""
    transports = ranks.call("shard_transports", timeout=_TIMEOUT)
    times: dict[tuple[int, Any, str], dict[int, float]] = {}
    for size in _SIZES:
        replies = ranks.call("time_collectives", size, timeout=_TIMEOUT)
        for first in range(0, ranks.size, shards):
            for name, form, seconds in replies[first]:
                times.setdefault((first, name, form), {})[size] = seconds
        if max(seconds for reply in replies for *_, seconds in reply) > _LONGEST_COLLECTIVE:
            break
    return [
        CollectiveTimes(
            name=name,
            form=form,
            ranks=list(range(first, first + shards)),
            transport=_joined(transports[first : first + shards]),
            sizes=list(by_size),
            seconds=list(by_size.values()),
        )
        for (first, name, form), by_size in times.items()
    ]


def _joined(transports: Iterable[list[str]]) -> str:
    return " and ".join(sorted({name for names in transports for name in names})) or "an unnamed transport"
