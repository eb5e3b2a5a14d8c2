"""The answer to gRPC's `Status` and to `GET /status`."""

from functools import cache
from importlib.metadata import version
from typing import Any

from enfilade.launch.console import one_line
from enfilade.launch.remote import protocol
from enfilade.launch.server.frontend import Frontend
from enfilade.runtime.driver.watching import ReplicaStatus, Stats
from enfilade.runtime.replicas.client import EngineClient

_version = cache(version)
_RANK_FIELDS = [name for name in protocol.message_class("Rank").DESCRIPTOR.fields_by_name if name != "replica"]


def status(frontend: Frontend) -> Any:
    state, trouble = frontend.condition()
    return protocol.StatusResponse(
        state=state,
        trouble=one_line(str(trouble or "")),
        model=frontend.model_name,
        version=_version("enfilade"),
        uptime_seconds=frontend.uptime(),
        **_of_engine(frontend.engine) if frontend.engine else {},
    )


def _of_engine(engine: EngineClient) -> dict[str, Any]:
    stats = engine.stats()
    replicas = engine.replica_status()
    drafter = engine.config.speculative
    acceptance = _fields(
        stats, "draft_length", "draft_tokens", "accepted_tokens", "drafts_by_position", "accepted_by_position"
    )
    return {
        "restarts": sum(replica.restarts for replica in replicas),
        "ranks": [_fields(rank, *_RANK_FIELDS) | {"replica": each.number} for each in replicas for rank in each.ranks],
        "load": _load(engine, stats, len(replicas)),
        "acceptance": acceptance | {"drafter": drafter.name if drafter else ""},
        "max_model_len": engine.capacity.max_model_len,
        "replicas": [_of_replica(engine, replica) for replica in replicas],
    }


def _of_replica(engine: EngineClient, replica: ReplicaStatus) -> dict[str, Any]:
    own = _fields(replica, "number", "pid", "state", "engine_restarts", "restarts")
    return own | {"trouble": one_line(replica.trouble), "load": _load(engine, replica.stats, 1)}


def _load(engine: EngineClient, stats: Stats, replicas: int) -> dict[str, Any]:
    capacity = engine.capacity
    counts = "running", "waiting", "generated_tokens", "preemptions", "prefix_cache_queries", "prefix_cache_hits"
    return _fields(stats, *counts) | {
        "max_running": replicas * capacity.max_num_seqs,
        "max_waiting": engine.config.options.max_queued_requests,
        "kv_used_tokens": capacity.tokens_in(stats.used_pages),
        "kv_total_tokens": replicas * capacity.tokens_in(capacity.num_pages),
    }


def _fields(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}
