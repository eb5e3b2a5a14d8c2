"""Gives a matchup to each engine in turn, in a new process, and passes their figures on as they arrive."""

import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from enfilade.launch.tools.bench.suite.versus import child
from enfilade.launch.tools.bench.suite.versus.child import Report
from enfilade.launch.tools.bench.suite.versus.engines import RENDEZVOUS_VARIABLE, VLLM_ENVIRONMENT
from enfilade.launch.tools.bench.suite.versus.matchups import Matchup
from enfilade.launch.tools.bench.suite.versus.table import Line

_POLL_SECONDS = 0.5
_EXIT_SECONDS = 30
_log = logging.getLogger("enfilade")


def compare(matchup: Matchup, save: Callable[[dict[str, Any]], None]) -> bool:
    """Returns whether nothing failed. From the first figure on, `save` gets this run's details at each change."""
    reports: dict[str, Report] = {}

    def on_report(engine: str, report: Report) -> None:
        _log_news(engine, reports[engine], report)
        reports[engine] = report
        if any(each.figures for each in reports.values()):
            save(_details(matchup, reports))

    reports["enfilade"] = Report()
    if find_spec("vllm"):
        reports["vllm"] = Report()
    else:
        _log.warning("vLLM is not installed, so only Enfilade is timed")
    for engine in list(reports):
        _run(engine, matchup, on_report)
    return not any(report.errors for report in reports.values())


def _run(engine: str, matchup: Matchup, on_report: Callable[[str, Report], None]) -> None:
    with tempfile.TemporaryDirectory() as folder, _process(engine, matchup, file := Path(folder, "report")) as process:
        report = Report()
        while not report.done:
            ended = _ends_within(process, _POLL_SECONDS)
            latest = Report(**json.loads(file.read_bytes())) if file.exists() else report
            if ended and not latest.done:
                cause = {"engine": f"its process ended with code {process.returncode}"}
                latest = replace(latest, errors=latest.errors | cause, done=True)
            if latest != report:
                on_report(engine, report := latest)
        _ends_within(process, _EXIT_SECONDS)


@contextmanager
def _process(engine: str, matchup: Matchup, file: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Whatever it started ends with it, so that the next engine has the whole GPU. It prints to standard error."""
    command = [sys.executable, "-m", child.__name__, engine, str(file)]
    for_vllm = VLLM_ENVIRONMENT | {RENDEZVOUS_VARIABLE: str(file.with_name("rendezvous"))}
    environment = os.environ | (for_vllm if engine == "vllm" else {})
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, env=environment, start_new_session=True) as process:
        try:
            assert process.stdin
            with process.stdin:
                pickle.dump(matchup, process.stdin)
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _log_news(engine: str, before: Report, now: Report) -> None:
    for name, figure in now.figures.items():
        if name not in before.figures:
            _log.info("%s, %s: %.2f", engine, name, figure)
    for name, cause in now.errors.items():
        if name not in before.errors:
            _log.error("%s, %s: %s", engine, name, cause)


def _details(matchup: Matchup, reports: dict[str, Report]) -> dict[str, Any]:
    ours, theirs = reports["enfilade"].figures, reports.get("vllm", Report()).figures
    lines = [
        Line(work.name, work.title, work.unit, work in matchup.headline, ours.get(work.name), theirs.get(work.name))
        for work in matchup.work
    ]
    engines = {
        engine: {"version": report.version, "start_seconds": report.start_seconds, "errors": report.errors}
        for engine, report in reports.items()
    }
    engines["enfilade"]["version"] = _own_version()
    return {"model": matchup.model, "lines": [line._asdict() for line in lines], "engines": engines}


def _own_version() -> str:
    try:
        return version("enfilade")
    except PackageNotFoundError:  # It runs from a checkout.
        project = Path(__file__).resolve().parents[5] / "pyproject.toml"
        return tomllib.loads(project.read_text())["project"]["version"]
