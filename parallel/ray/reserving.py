"""Takes the slots for an engine's stages, all or none, while other engines try to take theirs."""

import random
import time
from collections import Counter
from contextlib import ExitStack

from enfilade.parallel.errors import ConfigError
from enfilade.parallel.ray.autoscaler import GROW_TIMEOUT, Demand
from enfilade.parallel.ray.placement import Node, choose_nodes, shortage
from enfilade.parallel.ray.pools import START_TIMEOUT, Pool, Reservation

_POLL = 0.2
_FIRST_PATIENCE = 5.0
_STALE = 3
"""The seconds for which Ray may still count slots that were given back as taken."""
_random = random.SystemRandom()  # Engines with one seed must not back off alike.


def reserve(pool: Pool, stages: int, timeout: float, recovering: bool, nodes: list[Node]) -> list[Reservation]:
    """A reservation for each stage. Stages on one node share theirs. `nodes` is a recent `pool.nodes()`.

    It waits `timeout` seconds for busy slots, and while `recovering` for new nodes too. At the start it waits for
    new nodes only if an autoscaler may add them, and then for longer. It never waits while it holds some slots.
    """
    sizes = stages, pool.shards, pool.share
    began = time.monotonic()
    deadline = began + timeout
    patience = _FIRST_PATIENCE
    demand = Demand(pool.ray, [pool.stage_bundle()] * stages)
    try:
        while True:
            if chosen := choose_nodes(nodes, *sizes):
                demand.withdraw()
                if reservations := claim_all(pool, chosen, patience * _random.uniform(1, 2)):
                    return reservations
                patience = min(1.5 * patience, START_TIMEOUT)
                deadline = max(deadline, time.monotonic() + _STALE)
                if time.monotonic() > began + timeout + START_TIMEOUT and not pool.may_grow:
                    raise ConfigError(f"Ray does not hand out the slots that it shows as free on {chosen[0].address}")
                pause = _random.uniform(0, 1)
            else:
                growing = pool.may_grow and demand.press() and not recovering
                possible = recovering or choose_nodes([node._replace(free=node.total) for node in nodes], *sizes)
                last_moment = began + GROW_TIMEOUT if growing else deadline
                if not (possible or growing) or time.monotonic() > last_moment:
                    unit = "GPUs" if pool.resource == "GPU" else "CPU slots"
                    raise ConfigError(shortage(nodes, *sizes, unit, pool.name))
                pause = _POLL
            if pool.closed.wait(pause):
                raise ConfigError("the engine was shut down while it waited for slots")
            nodes = pool.nodes()
    finally:
        demand.withdraw()


def claim_all(pool: Pool, chosen: list[Node], patience: float = _FIRST_PATIENCE) -> list[Reservation] | None:
    """A reservation for each of the chosen nodes, or none at all, even after an error or Ctrl-C."""
    claimed: dict[Node, Reservation] = {}
    with ExitStack() as undo:
        for node, stages in Counter(chosen).items():
            if not (reservation := pool.claim(node, stages, patience)):
                return None
            undo.callback(reservation.release)
            claimed[node] = reservation
        undo.pop_all()
    return [claimed[node] for node in chosen]
