"""The nodes that a plan is for, and how long their links take: assumed from their kind, or as the doctor measured."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import NamedTuple

from enfilade.launch.tools.doctor.report import CPU, LinkTimes, Measurements
from enfilade.launch.tools.plan.gpus import GpuSpec
from enfilade.runtime.errors import ConfigError

LINK_KINDS = "nvlink", "pcie"
NETWORK_GIGABITS = 100
_USUAL_NODE = 8
_LATENCIES = {"nvlink": 4e-6, "pcie": 10e-6, "network": 30e-6}
_REACHED = {"nvlink": 0.75, "pcie": 0.6, "network": 0.9}
"""The share of a link's rated speed that transfers are assumed to reach."""
_BRIDGE = 56
"""GB/s of an NVLink bridge, for a GPU that usually has none."""

Curve = Mapping[int, float]
"""Seconds by bytes."""


class Link(NamedTuple):
    kind: str
    latency_s: float
    bytes_per_s: float

    @classmethod
    def rated(cls, kind: str, gigabytes_per_s: float) -> "Link":
        return cls(kind, _LATENCIES[kind], _REACHED[kind] * gigabytes_per_s * 1e9)


@dataclass(frozen=True)
class Fabric:
    nodes: Sequence[int]
    """The GPUs of each."""
    inside: Link
    """Between two GPUs of a node."""
    across: Link
    """Between two nodes. The shards of a stage share it."""
    timed: Mapping[tuple[str, int], Curve] = field(default_factory=dict)
    """By collective and number of shards."""
    nodes_are_guessed: bool = False

    def with_room_for(self, shards: int) -> "Fabric":
        """A guess must not rule a layout out, so nodes that would split a stage give way to some that do not."""
        if not self.nodes_are_guessed or all(gpus % shards == 0 for gpus in self.nodes):
            return self
        return replace(self, nodes=fill_nodes([max(_USUAL_NODE // shards, 1) * shards], sum(self.nodes)))

    def all_reduce(self, shards: int, size: float) -> float:
        """Unless it was timed, a reduce-scatter and an all-gather."""
        if curve := self.timed.get(("all-reduce", shards)):
            return interpolate(curve, size)
        return 2 * self.all_gather(shards, size)

    def all_gather(self, shards: int, size: float) -> float:
        """`size` is the result's."""
        if shards == 1:
            return 0
        if curve := self.timed.get(("all-gather", shards)):
            return interpolate(curve, size)
        turns = 1 if self.inside.kind == "nvlink" else shards - 1  # Without NVLink, data goes round a ring.
        return turns * self.inside.latency_s + size * (shards - 1) / shards / self.inside.bytes_per_s

    def place(self, replicas: int, stages: int, shards: int) -> list[list[int]]:
        """The node of each replica's stages. As in the engine, a replica takes as few nodes as it can."""
        room = [gpus // shards for gpus in self.nodes]
        if sum(room) < replicas * stages:
            sizes = " and ".join(map(str, sorted(set(self.nodes))))
            raise ConfigError(f"a stage must be on one node, and the nodes have {sizes} GPUs; see --gpus-per-node")
        placed = []
        for _ in range(replicas):
            roomiest_first = sorted(range(len(room)), key=lambda node: -room[node])
            placed.append([node for node in roomiest_first for _ in range(room[node])][:stages])
            for node in placed[-1]:
                room[node] -= 1
        return placed


def interpolate(curve: Curve, size: float) -> float:
    """Linear between the timed sizes, flat below them, and in proportion above."""
    sizes = sorted(curve)
    if size <= sizes[0]:
        return curve[sizes[0]]
    if size >= sizes[-1]:
        return curve[sizes[-1]] * size / sizes[-1]
    high = sizes[index := bisect_left(sizes, size)]
    low = sizes[index - 1]
    return curve[low] + (curve[high] - curve[low]) * (size - low) / (high - low)


def usual_fabric(spec: GpuSpec, gpus: int, shards: int | None = None) -> Fabric:
    """Equal nodes of up to 8 GPUs, or of more if stages of that many `shards` are asked for."""
    unit = shards if shards and gpus % shards == 0 else 1
    per_node = max(size for size in range(unit, max(_USUAL_NODE, unit) + 1, unit) if gpus % size == 0)
    inside = gpu_link(spec, "nvlink" if spec.nvlink else "pcie")
    return Fabric(fill_nodes([per_node], gpus), inside, network_link(NETWORK_GIGABITS), nodes_are_guessed=True)


def gpu_link(spec: GpuSpec, kind: str) -> Link:
    return Link.rated(kind, spec.pcie if kind == "pcie" else spec.nvlink or _BRIDGE)


def network_link(gigabits: float) -> Link:
    return Link.rated("network", gigabits / 8)


def fill_nodes(sizes: Sequence[int], gpus: int) -> list[int]:
    """Nodes of these sizes, in turn, until they hold `gpus`."""
    nodes: list[int] = []
    for size in cycle(sizes):
        if sum(nodes) == gpus:
            break
        nodes.append(min(size, gpus - sum(nodes)))
    return nodes


def with_measurements(fabric: Fabric, measured: Measurements, custom_all_reduce: bool) -> Fabric:
    """The slowest link of each kind stands for all. A kind that was not timed stays as assumed."""
    sizes = sorted(Counter(rank.node for rank in measured.ranks).values(), reverse=True)
    inside = _slowest(link for link in measured.links if not measured.crosses_nodes(link))
    across = _slowest(filter(measured.crosses_nodes, measured.links))
    return replace(
        fabric,
        nodes=fill_nodes(sizes, sum(fabric.nodes)),
        nodes_are_guessed=False,
        inside=inside or fabric.inside,
        across=across or fabric.across,
        timed=_curves(measured, custom_all_reduce),
    )


def measured_gpu(measured: Measurements) -> tuple[str, GpuSpec]:
    """The name of the slowest rank's device, and what all the ranks have in common."""
    ranks = measured.ranks
    slowest = min(ranks, key=lambda rank: rank.bytes_per_s)
    on_node = Counter(rank.node for rank in ranks)
    memory = min(rank.memory_bytes / (on_node[rank.node] if rank.device == CPU else 1) for rank in ranks)
    return slowest.device, GpuSpec(
        gibibytes=memory / 2**30,
        gigabytes_per_s=slowest.bytes_per_s / 1e9,
        teraflops=min(rank.flops for rank in ranks) / 1e12,
        has_bf16=all(rank.has_bf16 for rank in ranks),
        device="cpu" if slowest.device == CPU else "cuda",
    )


def _slowest(links: Iterable[LinkTimes]) -> Link | None:
    if not (found := list(links)):
        return None
    return Link("measured", max(link.latency_s for link in found), min(link.bytes_per_s for link in found))


def _curves(measured: Measurements, custom_all_reduce: bool) -> dict[tuple[str, int], Curve]:
    """Each stage takes its fastest form, as the engine does, and the slowest stage counts."""
    by_stage: dict[tuple[str, int, int], dict[int, float]] = {}
    for collective in measured.collectives:
        if custom_all_reduce or collective.form in ("NCCL", "Gloo"):
            curve = by_stage.setdefault((collective.name, len(collective.ranks), collective.ranks[0]), {})
            for size, seconds in zip(collective.sizes, collective.seconds, strict=True):
                curve[size] = min(seconds, curve.get(size, seconds))
    curves: dict[tuple[str, int], Curve] = {}
    for (name, shards, _), curve in by_stage.items():
        others = curves.get((name, shards), curve)
        curves[name, shards] = {size: max(seconds, interpolate(others, size)) for size, seconds in curve.items()}
    return curves
