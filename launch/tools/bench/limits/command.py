"""The `launch bench limits` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from enfilade.launch.output import check_writable, table, write_atomically

_MODEL = typer.Argument(metavar="MODEL", help="Only its config and its tokenizer are read.")
_JSON = typer.Option("--json", metavar="FILE", help="Also write the results to FILE.")


def limits(
    model: Annotated[str, _MODEL],
    context: Annotated[int, typer.Option(min=2**16, max=2**18, help="The context to serve, in tokens.")] = 2**17,
    json_file: Annotated[Path | None, _JSON] = None,
) -> None:
    """Measure the CPU time and memory that the HTTP server spends on a request, past each limit and below it."""
    if json_file:
        check_writable(json_file)

    from enfilade.launch.tools.bench.limits.run import MEMORY_CAP, run_limits_bench

    report = run_limits_bench(model, context)
    print(f"A context of {context:,} tokens, on {report['machine']}. Refusals had {MEMORY_CAP >> 20} MiB to allocate\n")
    refusals = [
        [row["name"], f"{row['request_bytes']:,}", str(row["status"]), f"{row['cpu_s']:.3f}", f"{row['megabytes']:.0f}"]
        for row in report["refusals"]
    ]
    print(table([["Past the limit", "Bytes", "Status", "CPU s", "MB"], *refusals]), end="\n\n")
    scaling = [
        [row["name"], f"{row['size']:,}", f"{row['tenth_cpu_s']:.3f}", f"{row['cpu_s']:.3f}", f"{row['ratio']:.1f}"]
        for row in report["scaling"]
    ]
    print(table([["Below it", "Size", "CPU s at a tenth", "CPU s", "Ratio"], *scaling]))
    if json_file:
        write_atomically(json_file, json.dumps(report, indent=2) + "\n")
