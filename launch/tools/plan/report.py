"""A plan as text."""

from collections.abc import Mapping
from typing import Any

from enfilade.launch.output import layout_name, table
from enfilade.launch.tools.plan.layouts import FLOOR_CONTEXT

_SIZES = "weight_bytes", "working_bytes", "row_bytes", "cache_bytes"
_TITLES = (
    "layout",
    "stage",
    "layers",
    "weights",
    "working",
    "rows",
    "cache",
    "requests",
    "checkpoints",
    "cache tokens",
    "longest context",
    "floor ms",
)


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f}"


def render(report: Mapping[str, Any]) -> str:
    lines, commands, misfits = [], [], []
    for layout in report["layouts"]:
        name = layout_name(layout["pp"], layout["tp"], layout["ep"])
        if "command" in layout:
            totals = [f"{layout[key]:,}" for key in ("max_num_seqs", "checkpoints", "cache_tokens", "longest_context")]
            totals.append(f"{layout['floor_ms']:.2f}")
            for i, stage in enumerate(layout["stages"]):
                sizes = [str(stage["layers"]), *(_gib(stage[key]) for key in _SIZES)]
                if i == 0:
                    lines.append([name, "0", *sizes, *totals])
                else:
                    lines.append(["", str(i), *sizes, *[""] * len(totals)])
            commands.append(layout["command"])
        elif "refused" in layout:
            misfits.append(f"{name} is not possible: {layout['refused']}")
        else:
            weights = max(stage["weight_bytes"] for stage in layout["stages"])
            short = layout["short_by_bytes"]
            misfits.append(f"{name} is {_gib(short)} GiB short on its fullest GPU; the weights are {_gib(weights)} GiB")
            misfits += [f"  It fits with {flags}" for flags in layout["fits_with"]]
    parts = [
        f"{report['model']} in {report['dtype']} on {report['gpus']} x {report['gpu']}. "
        f"The engine may fill {_gib(report['allowed_bytes'])} GiB of each GPU."
    ]
    if lines:
        parts.append(table([_TITLES, *lines]))
        parts.append(
            f"Sizes are GiB on each GPU of a stage. The floor is the time to read one step's bytes, for one request "
            f"of {FLOOR_CONTEXT:,} tokens, at {report['bytes_per_s'] / 1e9:.0f} GB/s.\n"
            "It leaves out the traffic between GPUs, which grows with TP: keep a stage's GPUs on one NVLink group."
        )
    return "\n\n".join([*parts, *filter(None, ("\n".join(misfits), "\n".join(commands)))])
