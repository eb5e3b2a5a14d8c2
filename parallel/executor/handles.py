"""Starts and ends the ranks' Ray actors, so that each rank has one, on a slot that is reserved for it."""

import logging
import threading
from collections.abc import Collection
from typing import Any, NamedTuple

from enfilade.parallel.errors import EnfiladeError, RankFailure, last_line
from enfilade.parallel.executor.group import describe
from enfilade.parallel.executor.rank_actor import RELEASE_TIMEOUT, Process, RankActor
from enfilade.parallel.executor.spares import Spares
from enfilade.parallel.executor.timeline import DRIVER, Timeline
from enfilade.parallel.ray.gpus import Gpu
from enfilade.parallel.ray.placement import Node, choose_nodes, list_nodes, reachable
from enfilade.parallel.ray.pools import START_TIMEOUT, Reservation, find_pool, is_multi_node, wait_for
from enfilade.parallel.ray.reserving import claim_all, reserve

_log = logging.getLogger("enfilade")


class WorkerHandle(NamedTuple):
    actor: Any
    node: Node
    process: Process = Process()
    gpu: Gpu | None = None


class WorkerHandles:
    """The handles of `stages` x `shards` workers, with `ranks_per_gpu` on each GPU, or on the CPU if that is zero."""

    def __init__(
        self, ray: Any, stages: int, shards: int, ranks_per_gpu: int, closed: threading.Event, timeline: Timeline
    ) -> None:
        self._ray = ray
        self._timeline = timeline
        self._shards = shards
        self._closed = closed
        self.here = list_nodes(ray, "CPU")[0]
        self.multi_node = is_multi_node(ray)
        """Whether ranks may be on other machines. If not, they meet on loopback."""
        self._pool = find_pool(ray, shards, ranks_per_gpu, closed, self.multi_node)
        self._actors = ray.remote(num_cpus=0)(RankActor)
        self.spares = Spares(ray, self._actors)
        self.handles: dict[int, WorkerHandle] = {}
        self.ended: list[WorkerHandle] = []
        """The latest ranks to be ended. A frozen one lingers, with its GPU memory."""
        self._ranks = range(stages * shards)
        self._reservations: list[Reservation | None] = [None] * stages
        self._lock = threading.Lock()

    def fill(self, timeout: float, recovering: bool = False) -> None:
        """Reserve the slots, waiting `timeout` seconds for busy ones, and start every rank's actor."""
        self._reserve_vacant(timeout, self._pool.nodes(), recovering)
        self._start_missing()

    def refill(self, lost: int, avoid_node: bool, timeout: float) -> None:
        """After a halt, replace the rank `lost`, any rank that cannot leave its group, and those that must move.

        A node's stages move if it is gone. With `avoid_node`, those of the lost rank's also move if others have room.
        """
        predecessor = self.handles.get(lost)
        self._end([lost])
        answers = {rank: handle.actor.release.remote() for rank, handle in list(self.handles.items())}
        nodes = self._pool.nodes()
        living = {node.id for node in nodes}
        for reservation in self._reservations:
            if reservation and reservation.node.id not in living:
                _log.warning("Ranks %s move, because their node does not answer", self._ranks_of(reservation))
                self._give_up(reservation)
        if avoid_node and (suspect := self._reservations[lost // self._shards]):
            self._move(suspect, [node for node in nodes if node.id != suspect.node.id])
        if predecessor:
            self._start_early(lost, predecessor)
        self._timeline.enter(DRIVER, "waiting for the survivors")
        self._end_unfit({rank: answer for rank, answer in answers.items() if rank in self.handles})
        _log.info("%d of the %d ranks keep their weights", len(self.handles.keys() - {lost}), len(self._ranks))
        self._timeline.enter(DRIVER, "starting processes")
        self._reserve_vacant(timeout, nodes, recovering=True)
        self._start_missing()

    def check_own_node(self) -> None:
        """Fail at once if this node's raylet is gone.

        A call to Ray would wait for a minute, and then end the process.
        """
        if not reachable([self.here]):
            raise EnfiladeError("Ray has ended on the driver's node")

    def close(self) -> None:
        """End every actor, and give the slots back. Set `closed` first, so that no more are started."""
        self.spares.close()
        for reservation in self._reservations:
            if reservation:
                self._give_up(reservation)

    def _stages_of(self, reservation: Reservation) -> list[int]:
        return [stage for stage, each in enumerate(self._reservations) if each is reservation]

    def _ranks_of(self, reservation: Reservation) -> list[int]:
        return [rank for rank in self._ranks if self._reservations[rank // self._shards] is reservation]

    def _reserve_vacant(self, timeout: float, nodes: list[Node], recovering: bool) -> None:
        if vacant := [stage for stage, reservation in enumerate(self._reservations) if reservation is None]:
            self._assign(vacant, reserve(self._pool, len(vacant), timeout, recovering, nodes))

    def _assign(self, stages: list[int], reservations: list[Reservation]) -> None:
        for stage, reservation in zip(stages, reservations, strict=True):
            self._reservations[stage] = reservation
        if self._closed.is_set():  # `close` may have come too early to see them.
            self.close()
            raise RankFailure(0, "was shut down")

    def _move(self, reservation: Reservation, others: list[Node]) -> None:
        stages = self._stages_of(reservation)
        chosen = choose_nodes(others, len(stages), self._shards, self._pool.share)
        if chosen and (reservations := claim_all(self._pool, chosen)):
            _log.warning("Ranks %s move, because their node failed again", self._ranks_of(reservation))
            self._give_up(reservation)
            self._assign(stages, reservations)

    def _give_up(self, reservation: Reservation) -> None:
        self._end(self._ranks_of(reservation))
        for stage in self._stages_of(reservation):
            self._reservations[stage] = None
        reservation.release()

    def _end_unfit(self, releases: dict[int, Any]) -> None:
        wait_for(self._ray, list(releases.values()), RELEASE_TIMEOUT, self._closed)
        for rank, answer in releases.items():
            try:
                problem, phases = self._ray.get(answer, timeout=0.05)
                for phase, seconds in phases.items():
                    self._timeline.add(rank, phase, seconds)
            except TimeoutError:
                problem = f"it did not leave its collectives in {RELEASE_TIMEOUT} s"
            except self._ray.exceptions.RayActorError:
                problem = "its process ended"
            except self._ray.exceptions.RayTaskError as error:
                problem = f"it {describe(error.cause)}"
            except self._ray.exceptions.RayError as error:
                problem = last_line(str(error))
            if problem and not self._closed.is_set():
                _log.warning("Rank %d gets a new process too, because %s", rank, problem)
                self._end([rank])

    def _start_early(self, rank: int, predecessor: WorkerHandle) -> None:
        """While the survivors leave their collectives, a process can start, and a spare can take over the GPU."""
        reservation = self._reservations[rank // self._shards]
        if reservation and reservation.node.id == predecessor.node.id:
            self._start(rank, reservation).take_over.remote(predecessor.process, predecessor.gpu)

    def _start_missing(self) -> None:
        new = {}
        for rank in self._ranks:
            handle, reservation = self.handles.get(rank), self._reservations[rank // self._shards]
            if reservation and not (handle and handle.process.pid):
                actor = handle.actor if handle else self._start(rank, reservation)
                new[rank] = reservation, actor.identify.remote()
        answers = {each for reservation, answer in new.values() for each in (answer, *reservation.answers)}
        wait_for(self._ray, list(answers), START_TIMEOUT, self._closed)
        for rank, (reservation, answer) in new.items():
            if self._closed.is_set():
                raise RankFailure(0, "was shut down")
            try:
                process = self._ray.get(answer, timeout=0.05)
            except (self._ray.exceptions.RayError, TimeoutError):
                self._end(new)
                cause = f"did not start on {reservation.node.address}; is Enfilade installed there?"
                raise RankFailure(rank, cause) from None
            # A node's GPUs go to its ranks in order, so that the shards of a stage are on neighbouring ones.
            gpu = dict(zip(self._ranks_of(reservation), reservation.gpus(), strict=False)).get(rank)
            with self._lock:
                if rank in self.handles:
                    self.handles[rank] = self.handles[rank]._replace(process=process, gpu=gpu)

    def _start(self, rank: int, reservation: Reservation) -> Any:
        actor = self.spares.take(reservation.node)
        with self._lock:
            if self._closed.is_set():
                raise RankFailure(0, "was shut down")
            if actor is None:
                actor = self._actors.options(scheduling_strategy=reservation.strategy).remote()
            self.handles[rank] = WorkerHandle(actor, reservation.node)
        return actor

    def _end(self, ranks: Collection[int]) -> None:
        with self._lock:
            for rank in ranks:
                if (handle := self.handles.pop(rank, None)) and self._ray.is_initialized():
                    self._ray.kill(handle.actor)
                    self.ended = [*self.ended[-2 * len(self._ranks) :], handle]
