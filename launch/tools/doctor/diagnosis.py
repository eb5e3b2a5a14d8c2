"""Measurements as findings: what each rank, link and collective did, and which links would slow the engine."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from enfilade.launch.output import duration, layout_name, rate, table
from enfilade.launch.tools.doctor import nccl_log
from enfilade.launch.tools.doctor.report import CollectiveTimes, Finding, LinkTimes, Measurements

_SLOW_LATENCY = 1e-3
_SLOW_SHARE = {"shards": 1 / 30, "stages": 1 / 1000, "commits": 0}
"""A link is slow below this share of its device's memory bandwidth. For an H100 that is 100 GB/s, and 3 GB/s."""
_KINDS = {"shards": "in a stage", "stages": "to the next stage", "commits": "back from the last stage"}


def diagnose(measured: Measurements) -> Iterator[Finding]:
    yield Finding("layout", layout_name(measured.pp, measured.tp, 1))
    if measured.shared_gpus:
        text = "ranks take turns on a GPU, and talk over TCP, so these times say nothing of real links"
        yield Finding("layout", text, warns=True)
    for number, rank in enumerate(measured.ranks):
        speeds = f"copies {rate(rank.bytes_per_s)}, multiplies at {rank.flops / 1e12:.3g} TFLOP/s"
        yield Finding("rank", f"{number} is {rank.device} on {rank.node}: {speeds}")
    for link in measured.links:
        speeds = f"{duration(link.latency_s)}, {rate(link.bytes_per_s)}"
        yield Finding("link", f"{link.source} to {link.target}, {_KINDS[link.kind]}: {speeds}, by {link.transport}")
    for _, of_a_stage in groupby(measured.collectives, lambda collective: collective.ranks):
        yield Finding("collectives", _collectives(list(of_a_stage)))
    yield from _slow_stages(measured)
    yield from _slow_pipeline(measured)
    yield from _unused_infiniband(measured)


def _collectives(timed: Sequence[CollectiveTimes]) -> str:
    sizes = sorted({size for collective in timed for size in collective.sizes})
    lines = [["", *(f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB" for size in sizes)]]
    for collective in timed:
        times = dict(zip(collective.sizes, map(duration, collective.seconds), strict=True))
        lines.append([f"{collective.name}, {collective.form}", *(times.get(size, "") for size in sizes)])
    first = timed[0]
    return f"ranks {first.ranks[0]} to {first.ranks[-1]}, by {first.transport}\n{table(lines)}"


def _slow_links(measured: Measurements, *kinds: str) -> list[LinkTimes]:
    def is_slow(link: LinkTimes) -> bool:
        least = _SLOW_SHARE[link.kind] * measured.ranks[link.source].bytes_per_s
        return link.latency_s > _SLOW_LATENCY or link.bytes_per_s < least

    return [link for link in measured.links if link.kind in kinds and is_slow(link)]


def _slow_stages(measured: Measurements) -> Iterator[Finding]:
    for stage, links in groupby(_slow_links(measured, "shards"), lambda link: link.source // measured.tp):
        worst = min(links, key=lambda link: link.bytes_per_s)
        text = f"the TP group of stage {stage} spans a slow link: {_describe(measured, worst)}"
        yield Finding("slow link", f"{text}\nevery layer waits for it; a lower --tp may be faster", warns=True)


def _slow_pipeline(measured: Measurements) -> Iterator[Finding]:
    def stages(link: LinkTimes) -> tuple[int, int]:
        return link.source // measured.tp, link.target // measured.tp

    for (source, target), links in groupby(_slow_links(measured, "stages", "commits"), stages):
        worst = min(links, key=lambda link: link.bytes_per_s)
        text = f"the link from stage {source} to stage {target} is slow: {_describe(measured, worst)}"
        advice = "every step crosses it; if the model fits on one side, replicas (--dp) avoid it"
        yield Finding("slow link", f"{text}\n{advice}", warns=True)


def _unused_infiniband(measured: Measurements) -> Iterator[Finding]:
    if measured.shared_gpus:  # Sharing turns InfiniBand off.
        return
    devices: dict[str, list[str]] = {}
    for link in measured.links:
        ends = measured.ranks[link.source], measured.ranks[link.target]
        if nccl_log.TCP in link.transport and measured.crosses_nodes(link) and all(end.infiniband for end in ends):
            devices |= {end.node: end.infiniband for end in ends}
    if devices:
        where = "; ".join(f"{', '.join(names)} on {node}" for node, names in devices.items())
        advice = "it needs libibverbs, /dev/infiniband and unlimited locked memory, and NCCL_IB_DISABLE must not be 1"
        yield Finding("infiniband", f"NCCL uses TCP, though InfiniBand is up: {where}\n{advice}", warns=True)


def _describe(measured: Measurements, link: LinkTimes) -> str:
    source, target = (f"rank {rank} on {measured.ranks[rank].node}" for rank in (link.source, link.target))
    return f"{duration(link.latency_s)} and {rate(link.bytes_per_s)} from {source} to {target}"
