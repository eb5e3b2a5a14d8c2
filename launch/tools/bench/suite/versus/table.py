"""The comparison with vLLM, in Markdown."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from enfilade.launch.tools.bench.suite.figures import amount


class Line(NamedTuple):
    name: str
    work: str
    unit: str
    headline: bool
    enfilade: float | None
    vllm: float | None

    @property
    def lead(self) -> float | None:
        """How many times as fast as vLLM Enfilade is."""
        if self.enfilade is None or self.vllm is None:
            return None
        return self.vllm / self.enfilade if self.unit == "ms" else self.enfilade / self.vllm

    @property
    def lost(self) -> bool:
        """So is a line that only vLLM finished."""
        return self.vllm is not None and (self.lead is None or self.lead < 1)


def comparison(parts: Mapping[str, Mapping[str, Any]], headline: bool = False) -> str:
    """A table and the runs behind it. The headline has a few chosen lines, and every one that Enfilade loses."""
    rows = [["Model", "Work", "Enfilade", "vLLM", "Enfilade's lead"], ["---"] * 5]
    models_by_setup: dict[str, list[str]] = {}
    for part in parts.values():
        model, lines = part["details"]["model"], [Line(**line) for line in part["details"]["lines"]]
        shown = [line for line in lines if not headline or line.headline or line.lost]
        rows += [["" if number else model, *_cells(line)] for number, line in enumerate(shown)]
        models_by_setup.setdefault(_setup(part), []).append(model)
    if len(models_by_setup) == 1:
        notes = list(models_by_setup)
    else:
        notes = [f"- {'; '.join(models)}: {setup}" for setup, models in models_by_setup.items()]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *notes])


def _cells(line: Line) -> list[str]:
    figures = ["not timed" if value is None else amount(value, line.unit) for value in (line.enfilade, line.vllm)]
    if line.lead is None:
        lead = "**vLLM wins**" if line.lost else ""
    elif line.lost:
        lead = f"**{line.lead:.{3 if line.lead > 0.99 else 2}f}, vLLM wins**"
    else:
        lead = f"{line.lead:.2f}"
    return [line.work, *figures, lead]


def _setup(part: Mapping[str, Any]) -> str:
    engines, where = part["details"]["engines"], f"on {part['machine']}, with torch {part['versions']['torch']}."
    ours = f"Enfilade {engines['enfilade']['version']}"
    if "vllm" not in engines:
        setup = f"{ours} {where} vLLM was not timed, because it was not installed."
    elif theirs := engines["vllm"]["version"]:
        setup = f"{ours} and vLLM {theirs}, in turn {where}"
    else:
        setup = f"{ours} {where} vLLM was not timed."
    names = {"enfilade": "Enfilade", "vllm": "vLLM"}
    failures = [f"{names[name]} failed where it is not timed." for name, engine in engines.items() if engine["errors"]]
    return " ".join([setup, *failures])
