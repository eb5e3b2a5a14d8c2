"""A server's status as text."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from enfilade.launch.console import one_line

_RANK_HEADINGS = "rank", "stage", "shard", "node", "device", "pid", "health", "memory", "step"
_REPLICA_HEADINGS = "replica", "pid", "state", "restarts", "running", "waiting", "KV", "hits"


def report(status: dict[str, Any]) -> str:
    state = status["state"] + (f" ({status['trouble']})" if status["trouble"] else "")
    lines = [f"{status['model'] or 'The server'}: {state}"]
    replicas = status["replicas"]
    restarts = sum(map(_restarts, replicas))
    lines.append(f"Up {timedelta(seconds=round(status['uptime_seconds']))}, restarts: {restarts}")
    if len(replicas) > 1:
        lines += ["", *_table([_REPLICA_HEADINGS, *map(_replica_row, replicas)])]
        lines += [f"Replica {each['number']}: {each['trouble']}" for each in replicas if each["trouble"]]
        rows = [[rank["replica"], *_rank_row(rank)] for rank in status["ranks"]]
        lines += ["", *_table([["replica", *_RANK_HEADINGS], *rows])]
    elif status["ranks"]:
        lines += ["", *_table([_RANK_HEADINGS, *map(_rank_row, status["ranks"])])]
    if status["load"]["max_running"]:
        lines += ["", *_load(status["load"]), *_acceptance(status["acceptance"])]
    return "\n".join(map(one_line, lines))


def _restarts(replica: dict[str, Any]) -> int:
    return int(replica["restarts"] + replica["engine_restarts"])


def _replica_row(replica: dict[str, Any]) -> list[object]:
    load = replica["load"]
    used = load["kv_used_tokens"] / max(load["kv_total_tokens"], 1)
    hits = load["prefix_cache_hits"] / max(load["prefix_cache_queries"], 1)
    about = replica["number"], replica["pid"] or "-", replica["state"], _restarts(replica)
    return [*about, load["running"], load["waiting"], f"{used:.0%}", f"{hits:.0%}"]


def _rank_row(rank: dict[str, Any]) -> list[object]:
    step = f"{1000 * rank['step_seconds'] / rank['timed_steps']:.2f} ms" if rank["timed_steps"] else "-"
    measured = "ok" if rank["healthy"] else "down", f"{rank['memory_bytes'] / 2**30:.2f} GiB", step
    return [*(rank[name] for name in _RANK_HEADINGS[:6]), *measured]


def _table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    texts = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _load(load: dict[str, int]) -> Iterator[str]:
    yield f"Requests: {load['running']} of {load['max_running']} running, {load['waiting']} waiting"
    yield f"KV cache: {_share(load['kv_used_tokens'], load['kv_total_tokens'])} tokens in use"
    yield f"Prefix cache: {_share(load['prefix_cache_hits'], load['prefix_cache_queries'])} prompt tokens found"
    yield f"Generated: {load['generated_tokens']:,} tokens, preemptions: {load['preemptions']:,}"


def _acceptance(drafts: dict[str, Any]) -> Iterator[str]:
    if not drafts["drafter"]:
        yield "Acceptance: no drafter"
        return
    yield f"Acceptance: {_share(drafts['accepted_tokens'], drafts['draft_tokens'])} drafts of {drafts['drafter']}"
    pairs = zip(drafts["accepted_by_position"], drafts["drafts_by_position"], strict=False)
    if shares := [f"{accepted / verified:.2f}" for accepted, verified in pairs if verified]:
        yield f"By position: {' '.join(shares)}"


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,}" + (f" ({part / whole:.0%})" if whole else "")
