"""A sweep's report: as text, and read back from its JSON."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from enfilade.launch.console import one_line
from enfilade.launch.output import table
from enfilade.launch.tools.bench.serve.load import Load
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError

FORMAT, VERSION = "enfilade-bench-serve", 1
LATENCIES = {"first_token_ms": "First token", "per_token_ms": "Time per output token"}
_MAX_BYTES = 2**24
_BUSY = 0.8


def load_name(result: Mapping[str, Any]) -> str:
    return str(Load(result["request_rate"], result["max_concurrency"]))


def render(report: Mapping[str, Any]) -> str:
    results, ranks = report["results"], ("p50", "p90", "p99")
    lines = [["load", "done", "failed", "req/s", "out tok/s", "first token ms: p50", *ranks[1:]]]
    lines[0] += ["per token ms: p50", *ranks[1:]]
    for result in results:
        counts = [str(result["completed"]), str(result["failed"])]
        rates = [f"{result['requests_per_s']:.2f}", f"{result['output_tokens_per_s']:.1f}"]
        times = [f"{result[key][rank]:.1f}" if result[key] else "-" for key in LATENCIES for rank in ranks]
        lines.append([load_name(result), *counts, *rates, *times])
    heading = one_line(f"{report['model']} at {report['url']}, seed {report['settings']['seed']}")
    if done := sum(result["completed"] for result in results):
        prompt, output = (sum(result[key] for result in results) / done for key in ("prompt_tokens", "output_tokens"))
        heading += f"\nOn average, {f'prompts of {prompt:.0f} tokens and ' if prompt else ''}answers of {output:.0f}."
    notes = [one_line(f"At {load_name(result)}, {note}") for result in results for note in _notes(result)]
    return "\n\n".join(filter(None, [heading, table(lines), "\n".join(notes + report["notes"])]))


def _notes(result: Mapping[str, Any]) -> Iterator[str]:
    for failure in result["failures"]:
        yield f"{failure['count']} failed: {failure['kind']}" + (
            f" ({failure['example']})" if failure["example"] else ""
        )
    if count := result["without_usage"]:
        yield f"{count} answers had no usage, so each of their events counts as one token."
    if count := result["without_text"]:
        yield f"{count} answers had no text, so they have no time to a first token."
    if (share := result["cached_tokens"] / max(result["prompt_tokens"], 1)) >= 0.05:
        yield f"{share:.0%} of the prompts' tokens came from the server's cache."
    if result["client_cpu_share"] > _BUSY:
        yield "this client's core was nearly full, so the server may be faster than it looks."


def read_report(path: Path) -> dict[str, Any]:
    """An earlier report, checked as far as a plot needs."""
    check = Checks(ValueError)
    try:
        with path.open("rb") as file:
            report = json.loads(file.read(_MAX_BYTES))
        if (report["format"], report["version"]) != (FORMAT, VERSION) or not isinstance(report["label"], str):
            raise ValueError
        for result in report["results"]:
            load_name(result)
            times = [result[key][rank] for key in LATENCIES for rank in ("p50", "p99") if result[key]]
            for value in result["output_tokens_per_s"], result["failed"], *times:
                check.real("a figure", value, 0)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ConfigError(f"{path} is not a report of `launch bench serve --json`, version {VERSION}") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    return report
