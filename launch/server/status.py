"""The answer to gRPC's `Status` and to `GET /status`."""

from functools import cache
from importlib.metadata import version
from typing import Any

from enfilade.launch.console import one_line
from enfilade.launch.remote import protocol
from enfilade.launch.server.frontend import Frontend
from enfilade.runtime.replicas.client import EngineClient

_version = cache(version)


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
    capacity = engine.capacity
    drafter = engine.config.speculative

    def counts(*names: str) -> dict[str, Any]:
        return {name: getattr(stats, name) for name in names}

    load = counts("running", "waiting", "generated_tokens", "preemptions", "prefix_cache_queries", "prefix_cache_hits")
    load |= {
        "max_running": capacity.max_num_seqs,
        "max_waiting": engine.config.options.max_queued_requests,
        "kv_used_tokens": capacity.tokens_in(stats.used_pages),
        "kv_total_tokens": capacity.tokens_in(capacity.num_pages),
    }
    acceptance = counts("draft_length", "draft_tokens", "accepted_tokens", "drafts_by_position", "accepted_by_position")
    rank_fields = protocol.message_class("Rank").DESCRIPTOR.fields_by_name
    return {
        "restarts": sum(replica.restarts for replica in replicas),
        "ranks": [{name: getattr(rank, name) for name in rank_fields} for each in replicas for rank in each.ranks],
        "load": load,
        "acceptance": acceptance | {"drafter": drafter.name if drafter else ""},
        "max_model_len": capacity.max_model_len,
    }
