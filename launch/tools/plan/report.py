"""A plan as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from enfilade.launch.output import duration, layout_name, rate, table
from enfilade.launch.tools.plan.prediction import BUSY_CONTEXT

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
_PREDICTED = {
    "latency_ms": ("latency ms", ",.2f"),
    "communication_ms": ("of which links", ",.2f"),
    "tokens_per_s": ("throughput tokens/s", ",.0f"),
    "requests": ("requests", ","),
    "prefill_ms": ("prefill ms", ",.1f"),
}
_LINK_NAMES = {"nvlink": "NVLink", "pcie": "PCIe", "network": "the network"}


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f}"


def _name(layout: Mapping[str, Any]) -> str:
    replicas = f"DP {layout['dp']} x " if layout["dp"] > 1 else ""
    return replicas + layout_name(layout["pp"], layout["tp"], layout["ep"])


def render(report: Mapping[str, Any]) -> str:
    lines, misfits = [], []
    for layout in report["layouts"]:
        name = _name(layout)
        if "command" in layout:
            totals = [f"{layout[key]:,}" for key in ("max_num_seqs", "checkpoints", "cache_tokens", "longest_context")]
            totals.append(f"{layout['floor_ms']:.2f}")
            for i, stage in enumerate(layout["stages"]):
                sizes = [str(stage["layers"]), *(_gib(stage[key]) for key in _SIZES)]
                if i == 0:
                    lines.append([name, "0", *sizes, *totals])
                else:
                    lines.append(["", str(i), *sizes, *[""] * len(totals)])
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
    ranked = sorted((layout for layout in report["layouts"] if "place" in layout), key=lambda layout: layout["place"])
    if ranked:
        parts.append(table([_TITLES, *lines]))
        parts.append(
            f"Sizes are GiB on each GPU of a stage. The floor is the time to read one step's bytes, for one request "
            f"of {report['context']:,} tokens, at {report['bytes_per_s'] / 1e9:.0f} GB/s."
        )
        parts += [f"Predicted, best {report['ranked_by']} first:\n{_predictions(ranked)}", _assumptions(report)]
    commands = [layout["command"] for layout in ranked]
    return "\n\n".join([*parts, *filter(None, ("\n".join(misfits), "\n".join(commands)))])


def _predictions(layouts: Sequence[Mapping[str, Any]]) -> str:
    lines = [["layout", *(title for title, _ in _PREDICTED.values())]]
    for layout in layouts:
        lines.append([_name(layout), *(format(layout["predicted"][key], how) for key, (_, how) in _PREDICTED.items())])
    return table(lines)


def _assumptions(report: Mapping[str, Any]) -> str:
    context, nodes = report["context"], report["nodes"]
    lines = [
        f"Latency is a decode step of one request of {context:,} tokens, and prefill the wait for its first token.",
        f"Throughput is decoding alone, with that many requests of {min(BUSY_CONTEXT, context):,} tokens.",
        "These are estimates for comparing layouts: `launch bench` measures one.",
    ]
    if max(nodes) > 1:
        lines.append(f"Between a node's GPUs: {_link(report['gpu_link'])}.")
    if len(nodes) > 1:
        lines.append(f"Between the nodes, of {' + '.join(map(str, nodes))} GPUs: {_link(report['network'])}.")
    return "\n".join(lines)


def _link(link: Mapping[str, Any]) -> str:
    source = "as measured" if link["kind"] == "measured" else f"assumed for {_LINK_NAMES[link['kind']]}"
    return f"{duration(link['latency_s'])} and {rate(link['bytes_per_s'])}, {source}"
