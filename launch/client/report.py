"""A server's status as text."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from enfilade.launch.console import one_line

_HEADINGS = "rank", "stage", "shard", "node", "device", "pid", "health", "memory", "step"


def report(status: dict[str, Any]) -> str:
    state = status["state"] + (f" ({status['trouble']})" if status["trouble"] else "")
    lines = [f"{status['model'] or 'The server'}: {state}"]
    lines.append(f"Up {timedelta(seconds=round(status['uptime_seconds']))}, restarts: {status['restarts']}")
    if status["ranks"]:
        lines += ["", *_table(status["ranks"])]
    if status["load"]["max_running"]:
        lines += ["", *_load(status["load"]), *_acceptance(status["acceptance"])]
    return "\n".join(map(one_line, lines))


def _table(ranks: list[dict[str, Any]]) -> Iterator[str]:
    rows = [list(_HEADINGS)]
    for rank in ranks:
        step = f"{1000 * rank['step_seconds'] / rank['timed_steps']:.2f} ms" if rank["timed_steps"] else "-"
        measured = "ok" if rank["healthy"] else "down", f"{rank['memory_bytes'] / 2**30:.2f} GiB", step
        rows.append([*(str(rank[name]) for name in _HEADINGS[:6]), *measured])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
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
