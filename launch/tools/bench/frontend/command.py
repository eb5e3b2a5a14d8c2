"""The `launch bench frontend` command."""

import json
import statistics
from pathlib import Path
from typing import Annotated

import typer

from enfilade.launch.output import check_writable, write_atomically

_MODEL = typer.Argument(metavar="MODEL", help="Only its config and its tokenizer are read.")
_JSON = typer.Option("--json", metavar="FILE", help="Also write the results to FILE.")


def frontend(
    model: Annotated[str, _MODEL],
    streams: Annotated[int, typer.Option(min=1, max=960, help="Streams that are open at once.")] = 256,
    output_len: Annotated[int, typer.Option(min=1, help="Tokens in each, one to an event.")] = 1024,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs of each server, in turn, after one to warm up.")] = 5,
    json_file: Annotated[Path | None, _JSON] = None,
) -> None:
    """Time HTTP streams with a rank that answers at once, beside a bare loop on the same server library."""
    if json_file:
        check_writable(json_file)

    from enfilade.launch.tools.bench.frontend.run import run_frontend_bench

    report = run_frontend_bench(model, streams, output_len, repeats)
    print(f"{streams} streams of {output_len} one-token events, on {report['machine']}")
    for name, key in (("Bare loop", "bare_events"), ("Enfilade", "events")):
        rates = report[f"{key}_per_s"]
        notes = f"({min(rates):,.0f} to {max(rates):,.0f}), {report[f'{key}_per_read']:.1f} to a read"
        print(f"{name:<10}{statistics.median(rates):>9,.0f} events/s {notes}")
    print(f"{'Ratio':<10}{report['ratio']:>9.2f}")
    print(
        f"A prompt of {report['huge_prompt_characters']:,} characters took {report['huge_prompt_s'] * 1000:.0f} ms, "
        f"in which other streams paused for {report['longest_pause_s'] * 1000:.0f} ms at most"
    )
    if json_file:
        write_atomically(json_file, json.dumps(report, indent=2) + "\n")
