"""The suite's results: their file, and the table and plots of the performance page."""

import json
import os
from pathlib import Path
from typing import Any

from enfilade.launch.output import write_atomically
from enfilade.launch.tools.bench.suite.figures import PARTS, Figure
from enfilade.launch.tools.bench.suite.plots import draw_bars, draw_batches
from enfilade.runtime.errors import ConfigError

FORMAT, VERSION = "enfilade-bench-all", 1
BEGIN, END = "<!-- `make bench` writes from here -->", "<!-- to here -->"
_TARGETS_PLOT = "targets.svg"
Results = dict[str, Any]


def read_results(file: Path) -> Results:
    """With no file, there are none yet."""
    try:
        results = json.loads(file.read_bytes())
        if (results["format"], results["version"]) != (FORMAT, VERSION):
            raise ValueError(f"it is not version {VERSION} of {FORMAT}")
        table(results)
    except FileNotFoundError:
        return {"format": FORMAT, "version": VERSION, "parts": {}}
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise ConfigError(f"cannot add to {file} ({type(error).__name__}: {error}); choose another --out") from None
    return results


def table(results: Results, targets: bool = True) -> str:
    """The figures and their machines, in Markdown. The targets are the last column."""
    rows = [["Work", "Measured", "Against", "Ratio", "Target"], ["---"] * 5]
    rows += [_cells(figure) for figure in _figures(results)]
    if not targets:
        rows = [row[:-1] for row in rows]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    machines: dict[str, list[str]] = {}
    for name, part in _parts(results):
        tools = ", ".join(f"{tool} {part['versions'][tool]}" for tool in ("torch", "triton", "transformers"))
        machines.setdefault(f"{part['machine']}; {tools}", []).append(f"`{name}`")
    return "\n".join([*lines, "", *(f"- {', '.join(names)}: {machine}." for machine, names in machines.items())])


def write_plots(results: Results, folder: Path) -> dict[str, Path]:
    """Returns each one's file, by what it shows."""
    plots = {"Each figure beside its target": (_TARGETS_PLOT, draw_bars(_figures(results)))}
    if dense := results["parts"].get("dense"):
        plots["A step's time by batch size"] = "batches.svg", draw_batches(dense["details"]["batches"])
    for name, picture in plots.values():
        write_atomically(folder / name, picture)
    return {title: folder / name for title, (name, _) in plots.items()}


def split_page(page: Path) -> tuple[str, str]:
    """The text before the figures, and the text after."""
    try:
        before, _, rest = page.read_bytes().decode().partition(BEGIN)
    except UnicodeDecodeError:
        raise ConfigError(f"{page} is not UTF-8") from None
    if END not in rest:
        raise ConfigError(f"{page} has no place for the figures: it needs a line {BEGIN} and then a line {END}")
    return before, rest.partition(END)[2]


def write_page(page: Path, results: Results, plots: dict[str, Path]) -> None:
    """The page is for users, so it leaves out the targets, with which developers spot regressions."""
    before, after = split_page(page)
    shown = {title: file for title, file in plots.items() if file.name != _TARGETS_PLOT}
    images = [f"![{title}](<{os.path.relpath(file, page.parent)}>)" for title, file in shown.items()]
    write_atomically(page, before + "\n\n".join([BEGIN, table(results, targets=False), *images, END]) + after)


def _parts(results: Results) -> list[tuple[str, dict[str, Any]]]:
    return [(name, results["parts"][name]) for name in PARTS if name in results["parts"]]


def _figures(results: Results) -> list[Figure]:
    return [Figure(**figure) for _, part in _parts(results) for figure in part["figures"]]


def _cells(figure: Figure) -> list[str]:
    against = "" if figure.baseline is None else f"{figure.amount(figure.baseline)}, {figure.against}"
    ratio = "" if figure.baseline is None else f"{figure.score:.2f}"
    target = figure.target + ("" if figure.met else ": **missed**")
    return [figure.work, figure.amount(figure.value), against, ratio, target]
