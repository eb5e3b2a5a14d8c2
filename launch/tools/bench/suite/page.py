"""The suite's results: their file, and the tables and plots of the performance page and the README."""

import json
import os
from pathlib import Path
from typing import Any

from enfilade.launch.output import write_atomically
from enfilade.launch.tools.bench.suite.figures import PARTS, Figure
from enfilade.launch.tools.bench.suite.plots import draw_bars, draw_batches
from enfilade.launch.tools.bench.suite.versus.matchups import MATCHUPS
from enfilade.launch.tools.bench.suite.versus.table import comparison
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
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ConfigError(f"cannot add to {file} ({type(error).__name__}: {error}); choose another --out") from None
    return results


def table(results: Results, targets: bool = True) -> str:
    """The comparison with vLLM and then the other figures, in Markdown. It is empty if there are none."""
    tables = [comparison(compared)] if (compared := _compared(results)) else []
    if _figures(results):
        tables.append(_own_table(results, targets))
    return "\n\n".join(tables)


def _own_table(results: Results, targets: bool) -> str:
    """The figures and their machines. The targets are the last column."""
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
    plots = {}
    if figures := _figures(results):
        plots["Each figure beside its target"] = _TARGETS_PLOT, draw_bars(figures)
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
    shown = {title: file for title, file in plots.items() if file.name != _TARGETS_PLOT}
    images = [f"![{title}](<{os.path.relpath(file, page.parent)}>)" for title, file in shown.items()]
    _fill(page, table(results, targets=False), *images)


def write_headline(page: Path, results: Results) -> None:
    if compared := _compared(results):
        _fill(page, comparison(compared, headline=True))


def _fill(page: Path, *paragraphs: str) -> None:
    before, after = split_page(page)
    write_atomically(page, before + "\n\n".join([BEGIN, *paragraphs, END]) + after)


def _compared(results: Results) -> dict[str, dict[str, Any]]:
    return {name: results["parts"][name] for name in MATCHUPS if name in results["parts"]}


def _parts(results: Results) -> list[tuple[str, dict[str, Any]]]:
    return [(name, results["parts"][name]) for name in PARTS if name in results["parts"] and name not in MATCHUPS]


def _figures(results: Results) -> list[Figure]:
    return [Figure(**figure) for _, part in _parts(results) for figure in part["figures"]]


def _cells(figure: Figure) -> list[str]:
    against = "" if figure.baseline is None else f"{figure.amount(figure.baseline)}, {figure.against}"
    ratio = "" if figure.baseline is None else f"{figure.score:.2f}"
    target = figure.target + ("" if figure.met else ": **missed**")
    return [figure.work, figure.amount(figure.value), against, ratio, target]
