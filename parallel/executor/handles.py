"""Starts and ends the ranks' Ray actors, so that each rank has one on a node where it fits."""

import math
import threading
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from enfilade.parallel.errors import ConfigError, EnfiladeError, RankFailure
from enfilade.parallel.executor.rank_actor import RankActor
from enfilade.parallel.ray.placement import Node, choose_nodes, list_nodes, reachable, shortage

START_TIMEOUT = 300
_RELEASE_TIMEOUT = 10


class WorkerHandle(NamedTuple):
    actor: Any
    node: Node
    pid: int = 0
    gpu: int | str | None = None
    log: Path | None = None
    """The file that the worker prints to, on its own node."""


class WorkerHandles:
    """The handles of `stages` x `shards` workers, with `ranks_per_gpu` on each GPU, or on the CPU if that is zero."""

    def __init__(self, ray: Any, stages: int, shards: int, ranks_per_gpu: int, closed: threading.Event) -> None:
        self._ray = ray
        self._shards = shards
        self._closed = closed
        self._resource = "GPU" if ranks_per_gpu else "CPU"
        self._share = math.floor(1000 / max(ranks_per_gpu, 1)) / 1000
        self.here, *others = list_nodes(ray, self._resource)
        self.multi_node = bool(others)
        """Whether ranks may be on other machines. If not, they meet on loopback, and CPU ranks take no slots."""
        self.handles: dict[int, WorkerHandle] = {}
        self._nodes: list[Node | None] = [None] * stages
        self._lock = threading.Lock()

    def fill(self, timeout: float, may_grow: bool) -> None:
        """Start an actor for every rank that has none.

        It waits for busy slots, and with `may_grow` for new nodes too.
        """
        deadline = time.monotonic() + timeout
        vacant = [i for i, node in enumerate(self._nodes) if node is None]
        while vacant:
            nodes = self._unclaimed(self._usable())
            sizes = (len(vacant), self._shards, self._share)
            if chosen := choose_nodes(nodes, *sizes):
                for stage, node in zip(vacant, chosen, strict=True):
                    self._nodes[stage] = node
                break
            possible = may_grow or choose_nodes([node._replace(free=node.total) for node in nodes], *sizes)
            if not possible or time.monotonic() > deadline or self._closed.wait(0.2):
                raise ConfigError(shortage(nodes, *sizes, "GPUs" if self._resource == "GPU" else "CPU slots"))
        self._start([rank for rank in range(len(self._nodes) * self._shards) if rank not in self.handles])

    def clear(self, lost: int, avoid_node: bool) -> None:
        """After a halt, end the rank `lost`, any rank that cannot leave its group, and those whose stage must move.

        A stage moves if its node is gone. With `avoid_node`, the lost rank's stage also moves if another node has room.
        """
        nodes = self._usable()
        blamed = self._nodes[lost // self._shards]
        others = [node for node in self._unclaimed(nodes) if blamed and node.id != blamed.id]
        for stage, node in enumerate(self._nodes):
            moves = avoid_node and stage == lost // self._shards and choose_nodes(others, 1, self._shards, self._share)
            if moves or not (node and any(node.id == each.id for each in nodes)):
                self._nodes[stage] = moves[0] if moves else None
                self._end(range(stage * self._shards, (stage + 1) * self._shards))
        self._end([lost])
        answers = {rank: handle.actor.release.remote() for rank, handle in list(self.handles.items())}
        self._wait(list(answers.values()), _RELEASE_TIMEOUT)
        self._end([rank for rank, answer in answers.items() if not self._result(answer)])

    def check_own_node(self) -> None:
        """Fail at once if this node's raylet is gone.

        A call to Ray would wait for a minute, and then end the process.
        """
        if not reachable([self.here]):
            raise EnfiladeError("Ray has ended on the driver's node")

    def close(self) -> None:
        """End every actor. Set `closed` first, so that no more are started."""
        self._end(range(len(self._nodes) * self._shards))

    def _usable(self) -> list[Node]:
        nodes = list_nodes(self._ray, self._resource)
        if self.multi_node:
            return reachable(nodes)
        return nodes[:1] if self._resource == "GPU" else [nodes[0]._replace(total=2**20, free=2**20)]

    def _unclaimed(self, nodes: list[Node]) -> list[Node]:
        """The nodes, less the slots reserved for ranks that have a node but no actor yet."""
        unstarted = (rank for rank in range(len(self._nodes) * self._shards) if rank not in self.handles)
        claims = Counter(node.id for rank in unstarted if (node := self._nodes[rank // self._shards]))
        return [node._replace(free=max(node.free - claims[node.id] * self._share, 0)) for node in nodes]

    def _start(self, ranks: list[int]) -> None:
        ray = self._ray
        cpus = int(self.multi_node and self._resource == "CPU")
        actors = ray.remote(num_cpus=cpus, num_gpus=self._share if self._resource == "GPU" else 0)(RankActor)
        with self._lock:
            if self._closed.is_set():
                raise RankFailure(0, "was shut down")
            for rank in ranks:
                node = self._nodes[rank // self._shards]
                assert node is not None
                there = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node.id, soft=False)
                self.handles[rank] = WorkerHandle(actors.options(scheduling_strategy=there).remote(), node)
            new = {rank: (self.handles[rank], self.handles[rank].actor.identify.remote()) for rank in ranks}
        self._wait([answer for _, answer in new.values()], START_TIMEOUT)
        for rank, (handle, answer) in new.items():
            if not self._result(answer):
                self._end(ranks)
                raise RankFailure(rank, f"did not start on {handle.node.address}; is Enfilade installed there?")
        # Ray hands out GPUs in no order, and the shards of a stage should be on neighbouring ones.
        handles = [WorkerHandle(handle.actor, handle.node, *self._result(answer)) for handle, answer in new.values()]
        handles.sort(key=lambda handle: str(handle.gpu).zfill(8))
        with self._lock:
            if self._closed.is_set():
                return
            for rank in ranks:
                node_id = new[rank][0].node.id
                first = next(i for i, handle in enumerate(handles) if handle.node.id == node_id)
                self.handles[rank] = handles.pop(first)

    def _end(self, ranks: Collection[int]) -> None:
        with self._lock:
            for rank in ranks:
                if (handle := self.handles.pop(rank, None)) and self._ray.is_initialized():
                    self._ray.kill(handle.actor)

    def _wait(self, answers: list[Any], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while answers and time.monotonic() < deadline and not self._closed.is_set():
            answers = self._ray.wait(answers, num_returns=len(answers), timeout=0.2)[1]

    def _result(self, answer: Any) -> Any:
        """The result of an actor's call, or None if it failed or has not finished."""
        try:
            return self._ray.get(answer, timeout=0.05)
        except (self._ray.exceptions.RayError, TimeoutError):
            return None
