"""The process in which one engine does a matchup's work. It rewrites a report after every line."""

import json
import pickle
import sys
import time
import traceback
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path

from enfilade.launch.output import write_atomically
from enfilade.launch.tools.bench.suite.versus.engines import start_enfilade, start_vllm
from enfilade.launch.tools.bench.suite.versus.matchups import Matchup
from enfilade.parallel.errors import first_line


@dataclass
class Report:
    version: str | None = None
    start_seconds: float | None = None
    figures: dict[str, float] = field(default_factory=dict)
    """By the line's name."""
    errors: dict[str, str] = field(default_factory=dict)
    """By the line's name, or under "engine" if the engine did not start or its process died."""
    done: bool = False


def measure(engine: str, matchup: Matchup, file: Path) -> None:
    report, began = Report(), time.perf_counter()

    def save() -> None:
        write_atomically(file, json.dumps(asdict(report)))

    try:
        if engine == "vllm":
            report.version = import_module("vllm").__version__
        started = start_vllm(matchup) if engine == "vllm" else start_enfilade(matchup)
    except Exception as error:
        report.errors["engine"] = _cause(error)
    else:
        report.start_seconds = time.perf_counter() - began
        for work in matchup.work:
            save()
            try:
                report.figures[work.name] = work.measure(started.generate, matchup.token_ids)
            except Exception as error:
                report.errors[work.name] = _cause(error)
    report.done = True
    save()


def _cause(error: Exception) -> str:
    traceback.print_exception(error)
    return f"{type(error).__name__}: {first_line(error)}"


if __name__ == "__main__":
    measure(sys.argv[1], pickle.load(sys.stdin.buffer), Path(sys.argv[2]))
