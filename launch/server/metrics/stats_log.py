"""A server's periodic log line of throughput and load."""

import logging

from enfilade.launch.server.metrics.recorder import Recorder
from enfilade.runtime.driver.watching import ReplicaStatus, Stats, cache_usage
from enfilade.runtime.replicas.client import EngineClient

INTERVAL = 10.0
_log = logging.getLogger("enfilade")


class StatsLog:
    """Each line covers one replica since the last, and an idle one logs none. `recorder` must watch `engine`."""

    def __init__(self, engine: EngineClient, recorder: Recorder, now: float) -> None:
        self._engine = engine
        self._recorder = recorder
        self._since = now
        self._before = list(map(self._totals, engine.replica_status()))

    def tick(self, now: float) -> None:
        """Log the lines if they are due."""
        seconds = now - self._since
        if seconds < INTERVAL:
            return
        self._since = now
        replicas = self._engine.replica_status()
        for replica in replicas:
            totals = self._totals(replica)
            added = {name: total - self._before[replica.number][name] for name, total in totals.items()}
            self._before[replica.number] = totals
            if replica.stats.running or replica.stats.waiting or any(added.values()):
                label = f"Replica {replica.number}: " if len(replicas) > 1 else ""
                _log.info("%s%s", label, self._line(replica.stats, added, seconds))

    def _line(self, stats: Stats, added: dict[str, int], seconds: float) -> str:
        computed = added["prompt"] - added["cached"]
        parts = [
            f"Prefill {computed / seconds:.1f} tokens/s",
            f"generation {added['generated'] / seconds:.1f} tokens/s",
            f"{stats.running} running",
            f"{stats.waiting} waiting",
            f"KV cache {cache_usage(stats, self._engine.capacity):.1%} full",
        ]
        if added["prompt"]:
            parts.append(f"prefix cache hits {added['cached'] / added['prompt']:.1%}")
        if added["drafts"]:
            parts.append(f"drafts accepted {added['accepted'] / added['drafts']:.1%}")
        if added["preemptions"]:
            parts.append(f"{added['preemptions']} preempted")
        return ", ".join(parts)

    def _totals(self, replica: ReplicaStatus) -> dict[str, int]:
        stats, record = replica.stats, self._recorder.of(replica.number)
        return {
            "cached": record.cached_tokens,  # Read before `prompt`, which the engine's thread adds to first.
            "prompt": record.prompt_tokens,
            "generated": stats.generated_tokens,
            "drafts": stats.draft_tokens,
            "accepted": stats.accepted_tokens,
            "preemptions": stats.preemptions,
        }
