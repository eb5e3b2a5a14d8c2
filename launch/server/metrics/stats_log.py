"""A server's periodic log line of throughput and load."""

import logging

from enfilade.launch.server.metrics.recorder import Recorder
from enfilade.runtime.replicas.client import EngineClient

INTERVAL = 10.0
_log = logging.getLogger("enfilade")


class StatsLog:
    """Each line covers the time since the last, and an idle server logs none. `recorder` must watch `engine`."""

    def __init__(self, engine: EngineClient, recorder: Recorder, now: float) -> None:
        self._engine = engine
        self._recorder = recorder
        self._since = now
        self._before = self._totals()

    def tick(self, now: float) -> None:
        """Log a line if one is due."""
        seconds = now - self._since
        if seconds < INTERVAL:
            return
        totals = self._totals()
        added = {name: total - self._before[name] for name, total in totals.items()}
        self._since = now
        self._before = totals
        stats = self._engine.stats()
        if not (stats.running or stats.waiting or any(added.values())):
            return

        computed = added["prompt"] - added["cached"]
        parts = [
            f"Prefill {computed / seconds:.1f} tokens/s",
            f"generation {added['generated'] / seconds:.1f} tokens/s",
            f"{stats.running} running",
            f"{stats.waiting} waiting",
            f"KV cache {stats.used_pages / self._engine.capacity.num_pages:.1%} full",
        ]
        if added["prompt"]:
            parts.append(f"prefix cache hits {added['cached'] / added['prompt']:.1%}")
        if added["drafts"]:
            parts.append(f"drafts accepted {added['accepted'] / added['drafts']:.1%}")
        if added["preemptions"]:
            parts.append(f"{added['preemptions']} preempted")
        _log.info("%s", ", ".join(parts))

    def _totals(self) -> dict[str, int]:
        stats = self._engine.stats()
        return {
            "cached": self._recorder.cached_tokens,  # Read before `prompt`, which the engine's thread adds to first.
            "prompt": self._recorder.prompt_tokens,
            "generated": stats.generated_tokens,
            "drafts": stats.draft_tokens,
            "accepted": stats.accepted_tokens,
            "preemptions": stats.preemptions,
        }
