"""A spare process on each of an engine's nodes, with its imports done, to take the place of a rank that fails."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from enfilade.parallel.executor.group import describe
from enfilade.parallel.executor.rank_actor import Setup
from enfilade.parallel.ray.placement import Node
from enfilade.parallel.ray.pools import on_node

_CHECK_SECONDS = 1
_ANSWER_TIMEOUT = 2
_RETRY_SECONDS = 30
"""The pause after a spare that died before it was warm, since the next may too."""
_log = logging.getLogger("enfilade")


@dataclass
class _Spare:
    actor: Any
    answer: Any
    """Of its latest call, which fails if it has died."""
    pid: int = 0
    """Known once it is warm."""

    @property
    def warm(self) -> bool:
        return self.pid != 0


class Spares:
    """They hold no slot and no GPU memory. `actors` is the Ray class of the ranks."""

    def __init__(self, ray: Any, actors: Any) -> None:
        self._ray = ray
        self._actors = actors
        self._spares: dict[str, _Spare] = {}
        self._next_check: dict[str, float] = {}
        self._failing: set[str] = set()
        """The nodes whose latest spare did not warm up. The log has said so."""
        self._lock = threading.Lock()

    def keep(self, nodes: Iterable[Node], setup_for: Callable[[Node], Setup]) -> None:
        """Start the spares that are missing or dead, and end those on other nodes. It never waits, so call it often."""
        by_id = {node.id: node for node in nodes}
        with self._lock:
            for node_id in self._spares.keys() - by_id.keys():
                self._ray.kill(self._spares.pop(node_id).actor)
            for node in by_id.values():
                if time.monotonic() < self._next_check.get(node.id, 0):
                    continue
                self._next_check[node.id] = time.monotonic() + _CHECK_SECONDS
                if node.id in self._spares:
                    self._check(node)
                else:
                    actor = self._actors.options(scheduling_strategy=on_node(self._ray, node)).remote()
                    self._spares[node.id] = _Spare(actor, actor.warm_up.remote(setup_for(node)))

    def take(self, node: Node) -> Any:
        """The actor of the node's spare, which may still be importing. None if it has none, or a dead or frozen one."""
        with self._lock:
            spare = self._spares.pop(node.id, None)
        if spare is None:
            return None
        try:
            if not spare.warm and not self._ray.wait([spare.answer], timeout=0)[0]:
                return spare.actor
            self._ray.get(spare.actor.identify.remote(), timeout=_ANSWER_TIMEOUT)
        except (self._ray.exceptions.RayError, TimeoutError):
            self._ray.kill(spare.actor)
            return None
        return spare.actor

    def pids(self) -> list[int]:
        """The process ids of the spares that are warm."""
        with self._lock:
            return [spare.pid for spare in self._spares.values() if spare.warm]

    def close(self) -> None:
        with self._lock:
            while self._spares and self._ray.is_initialized():
                self._ray.kill(self._spares.popitem()[1].actor)

    def _check(self, node: Node) -> None:
        spare = self._spares[node.id]
        if not self._ray.wait([spare.answer], timeout=0)[0]:
            return
        try:
            spare.pid = self._ray.get(spare.answer).pid
        except self._ray.exceptions.RayError as error:
            self._ray.kill(self._spares.pop(node.id).actor)
            self._next_check[node.id] = time.monotonic() + (0 if spare.warm else _RETRY_SECONDS)
            if not spare.warm and node.id not in self._failing:
                self._failing.add(node.id)
                cause = error.cause if isinstance(error, self._ray.exceptions.RayTaskError) else error
                _log.warning(
                    "The spare process on %s did not warm up: it %s. Until one does, a failed rank there takes longer "
                    "to replace. Trying again every %d s",
                    node.address,
                    describe(cause),
                    _RETRY_SECONDS,
                )
        else:
            self._failing.discard(node.id)
            spare.answer = spare.actor.identify.remote()
