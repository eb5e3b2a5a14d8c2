"""Where an engine's slots come from: the cluster, or the placement group that it was started in.

A slot is a rank's GPU, its share of one, or its CPU. Ranks hold no slots themselves: a `Reservation` holds them, so a
warm process can take a dead rank's place at once, and nobody else can.
"""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from enfilade.parallel.errors import ConfigError, last_line
from enfilade.parallel.ray import compat
from enfilade.parallel.ray.autoscaler import is_autoscaled
from enfilade.parallel.ray.gpus import Gpu, held_gpus
from enfilade.parallel.ray.handover import current_group
from enfilade.parallel.ray.placement import Node, amount_for, list_nodes, reachable, slots

START_TIMEOUT = 300
"""The seconds for which a new process of Ray's may stay silent."""
_NODE_LABEL = "ray.io/node-id"
_REFUSED = ("NO_RESOURCES", "INFEASIBLE", "FAILED_TO_COMMIT_RESOURCES")
_PLENTY = 2**20


class SlotHolder:
    """An idle actor that takes slots. Only a process that has a GPU can learn from Ray which one it is."""

    def gpus(self) -> list[Gpu]:
        return held_gpus()


@dataclass
class Reservation:
    """The slots of one or more stages on one node."""

    ray: Any
    node: Node
    strategy: Any
    """The scheduling strategy of the ranks that use them."""
    group: Any = None
    """The placement group that was made for them."""
    holders: list[Any] = field(default_factory=list)
    answers: list[Any] = field(default_factory=list)
    """Each holder's GPUs."""

    def hold(self, strategy: Any, resource: str, amount: float) -> None:
        gpus, cpus = (amount, 0) if resource == "GPU" else (0, amount)
        holder = self.ray.remote(num_gpus=gpus, num_cpus=cpus, scheduling_strategy=strategy)(SlotHolder).remote()
        self.holders.append(holder)
        self.answers.append(holder.gpus.remote())

    def gpus(self) -> list[Gpu]:
        """One for each slot, in PCI order, once the holders have answered. CPU slots have none."""
        try:
            return sorted(gpu for held in self.ray.get(self.answers, timeout=1) for gpu in held)
        except (self.ray.exceptions.RayError, TimeoutError) as error:
            cause = last_line(str(error))
            raise ConfigError(f"the GPUs that Ray has on {self.node.address} cannot be used: {cause}") from error

    def keep_if(self, is_granted: Callable[[], bool]) -> bool:
        """Wait for Ray's answer. After a refusal, an error or Ctrl-C, the slots are given back."""
        granted = False
        try:
            granted = is_granted()
        finally:
            if not granted:
                self.release()
        return granted

    def release(self) -> None:
        if not self.ray.is_initialized():
            return
        for holder in self.holders:
            self.ray.kill(holder)
        if self.group:
            self.ray.util.remove_placement_group(self.group)


class Pool(ABC):
    """Slots for stages of `shards` ranks, with `ranks_per_gpu` on each GPU, or on the CPU if that is zero."""

    name = "Ray"
    may_grow = False

    def __init__(self, ray: Any, shards: int, ranks_per_gpu: int, closed: threading.Event) -> None:
        self.ray = ray
        self.shards = shards
        self.resource = "GPU" if ranks_per_gpu else "CPU"
        self.share = math.floor(1000 / max(ranks_per_gpu, 1)) / 1000
        self.closed = closed

    @abstractmethod
    def nodes(self) -> list[Node]:
        """The nodes that answer, with what they have of this pool. The driver's comes first."""

    @abstractmethod
    def claim(self, node: Node, stages: int, patience: float) -> Reservation | None:
        """Take slots on a node, or return None if someone else was quicker.

        Where Ray does not say so, that is assumed after `patience` seconds.
        """

    def stage_bundle(self) -> dict[str, float]:
        """What one stage needs. Above one GPU, Ray takes only whole numbers."""
        amount = self.shards * self.share
        return {self.resource: amount if amount < 1 else math.ceil(amount)}

    def _amounts(self, ranks: int) -> list[float]:
        """The requests to Ray that make up the slots of these ranks. Each share of a GPU is a request of its own."""
        return [ranks] if self.share == 1 else [self.share] * ranks

    def _once_held(self, reservation: Reservation, patience: float) -> Reservation | None:
        kept = reservation.keep_if(lambda: wait_for(self.ray, reservation.answers, patience, self.closed))
        return reservation if kept else None


class OneMachine(Pool):
    """CPU ranks on a Ray of one node take no slots."""

    def nodes(self) -> list[Node]:
        return [list_nodes(self.ray, "CPU")[0]._replace(total=_PLENTY, free=_PLENTY)]

    def claim(self, node: Node, stages: int, patience: float) -> Reservation:
        return Reservation(self.ray, node, on_node(self.ray, node))


class Cluster(Pool):
    """Free slots of the cluster. Each node's become a placement group, with a bundle for each stage.

    One group for all nodes would not do: when a stage moves, its bundle could not be given back.
    """

    def __init__(self, ray: Any, shards: int, ranks_per_gpu: int, closed: threading.Event, multi_node: bool) -> None:
        super().__init__(ray, shards, ranks_per_gpu, closed)
        self.may_grow = is_autoscaled(ray)
        self._multi_node = multi_node

    def nodes(self) -> list[Node]:
        nodes = list_nodes(self.ray, self.resource)
        return reachable(nodes) if self._multi_node else nodes[:1]

    def claim(self, node: Node, stages: int, patience: float) -> Reservation | None:
        ray, amounts = self.ray, self._amounts(self.shards) * stages
        if not compat.is_driver(ray):  # A group would outlive the actor or task that made it, until its job ends.
            reservation = Reservation(ray, node, on_node(ray, node))
            for amount in amounts:
                reservation.hold(reservation.strategy, self.resource, amount)
            return self._once_held(reservation, patience)
        bundles = [{self.resource: amount} for amount in amounts]
        group = ray.util.placement_group(bundles, bundle_label_selector=[{_NODE_LABEL: node.id}] * len(bundles))
        reservation = Reservation(ray, node, _in_bundle(ray, group, 0), group)
        if not reservation.keep_if(lambda: self._is_granted(group, patience)):
            return None
        if self.resource == "GPU":
            for index, amount in enumerate(amounts):
                reservation.hold(_in_bundle(ray, group, index), self.resource, amount)
        return reservation

    def _is_granted(self, group: Any, patience: float) -> bool:
        deadline = time.monotonic() + patience
        while (entry := self.ray.util.placement_group_table(group))["state"] != "CREATED":
            if entry["stats"]["scheduling_state"] in _REFUSED or time.monotonic() > deadline or self.closed.wait(0.02):
                return False
        return True


class GivenGroup(Pool):
    """Free slots of someone else's placement group. A stage may span bundles that are on one node."""

    name = "the placement group that the engine runs in"

    def __init__(self, ray: Any, shards: int, ranks_per_gpu: int, closed: threading.Event, group: Any) -> None:
        super().__init__(ray, shards, ranks_per_gpu, closed)
        self._group = group

    def nodes(self) -> list[Node]:
        bundles = compat.bundles(self.ray, self._group, self.resource)
        nodes = []
        for node in list_nodes(self.ray, self.resource):
            if there := [bundle for bundle in bundles if bundle.node_id == node.id]:
                total = sum(slots(bundle.total, self.share) for bundle in there)
                free = sum(slots(bundle.free, self.share) for bundle in there)
                nodes.append(node._replace(total=amount_for(total, self.share), free=amount_for(free, self.share)))
        return reachable(nodes)

    def claim(self, node: Node, stages: int, patience: float) -> Reservation | None:
        ray, wanted = self.ray, stages * self.shards
        requests = []
        # The first bundle comes last, since it is usually meant for the actor that the engine runs in.
        for bundle in reversed(compat.bundles(ray, self._group, self.resource)):
            if bundle.node_id == node.id and (ranks := min(slots(bundle.free, self.share), wanted)):
                requests += [(_in_bundle(ray, self._group, bundle.number), amount) for amount in self._amounts(ranks)]
                wanted -= ranks
        if wanted:
            return None
        reservation = Reservation(ray, node, requests[0][0])
        for strategy, amount in requests:
            reservation.hold(strategy, self.resource, amount)
        return self._once_held(reservation, patience)


def find_pool(ray: Any, shards: int, ranks_per_gpu: int, closed: threading.Event, multi_node: bool) -> Pool:
    if group := current_group(ray):
        return GivenGroup(ray, shards, ranks_per_gpu, closed, group)
    if ranks_per_gpu or multi_node:
        return Cluster(ray, shards, ranks_per_gpu, closed, multi_node)
    return OneMachine(ray, shards, ranks_per_gpu, closed)


def is_multi_node(ray: Any) -> bool:
    """Whether ranks may be on other machines, now or once the cluster has grown."""
    return sum(node["Alive"] for node in ray.nodes()) > 1 or is_autoscaled(ray)


def wait_for(ray: Any, answers: list[Any], seconds: float, closed: threading.Event) -> bool:
    """Whether all of these calls end in time, well or badly."""
    deadline = time.monotonic() + seconds
    while answers and time.monotonic() < deadline and not closed.is_set():
        answers = ray.wait(answers, num_returns=len(answers), timeout=0.2)[1]
    return not answers


def on_node(ray: Any, node: Node) -> Any:
    return ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.id, soft=False)


def _in_bundle(ray: Any, group: Any, index: int) -> Any:
    return ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
