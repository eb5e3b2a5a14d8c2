"""A shard's timings as text."""

from collections.abc import Mapping
from typing import Any

from enfilade.launch.output import layout_name, table


def render(report: Mapping[str, Any]) -> str:
    options = report["options"]
    layout = layout_name(*(options[f"{kind}_parallel_size"] for kind in ("pipeline", "tensor", "expert")))
    parts = [
        f"{options['model']} with random weights: rank {report['rank']} of {layout}, {options['dtype']}, "
        f"{report['device']}\n"
        f"{report['weight_bytes'] / 2**30:.2f} GiB of weights. Batch {report['batch_size']}. "
        f"Copy bandwidth: {report['copy_bytes_per_s'] / 1e9:.0f} GB/s, read plus written.\n"
        "Collectives and the traffic between stages are left out of the times."
    ]
    plain = {result["context_len"]: result["step_us"] for result in report["results"] if not result["drafts"]}
    for result in report["results"]:
        context, step = result["context_len"], result["step_us"]
        title = f"A plain step at {context} tokens."
        if result["drafts"]:
            title = f"A forced round of {result['drafts']} drafts at {context} tokens: "
            title += f"{step / plain[context]:.2f} plain steps."
        ops = sorted(result["ops"], key=lambda op: -op["time_us"])
        lines = [_line(op["op"], op["calls"], op["launches"], op["time_us"], op["floor_us"]) for op in ops]
        lines.append(_line("whole step", sum(op["calls"] for op in ops), result["launches"], step, result["floor_us"]))
        titles = ["op", "calls", "launches", "time us", "floor us", "ratio"]
        title += f" The prefill took {result['prefill_ms']:.0f} ms."
        parts.append("\n".join([title, table([titles, *lines]), *_traffic(result)]))
    return "\n\n".join(parts)


def _traffic(result: Mapping[str, Any]) -> list[str]:
    lines = [f"{kind}: {each['calls']} calls, {each['bytes']:,} bytes" for kind, each in result["collectives"].items()]
    if result["sent_bytes"]:
        lines.append(f"to the next stage: {result['sent_bytes']:,} bytes")
    return lines


def _line(name: str, calls: int, launches: int | None, time: float, floor: float) -> list[str]:
    against = [f"{floor:.1f}", f"{time / floor:.2f}"] if floor else ["", ""]
    return [name, str(calls), "" if launches is None else str(launches), f"{time:.1f}", *against]
