"""What the gate found, and how it is printed."""

from collections.abc import Sequence
from typing import NamedTuple

from enfilade.launch.output import table
from enfilade.launch.tools.gate.judge import Distance, Figures


class Verdict(NamedTuple):
    """The result of one pass."""

    name: str
    positions: int
    distance: Distance
    faults: Sequence[str]
    note: str | None


class Report(NamedTuple):
    setting: str
    reference_dtype: str
    limits: Figures
    reason: str
    verdicts: Sequence[Verdict]
    rounding: str
    """What the engine rounded to FP8, as a sentence."""

    @property
    def failed(self) -> list[str]:
        return [verdict.name for verdict in self.verdicts if verdict.faults]


def _cells(figures: Figures) -> list[str]:
    return [f"{figures.regret:.6f}", f"{figures.mean:.6f}", f"{figures.p99:.6f}", str(figures.missing)]


def render(report: Report) -> str:
    lines = [["pass", "positions", *Figures._fields, "max", "result"]]
    for name, positions, (figures, largest), faults, _ in report.verdicts:
        lines.append([name, str(positions), *_cells(figures), f"{largest:.6f}", "FAIL" if faults else "ok"])
    lines.append(["limit", "", *_cells(report.limits), "", ""])
    remarks = [f"Note: '{own.name}' {own.note}." for own in report.verdicts if own.note]
    remarks += [f"'{own.name}' failed: {', '.join(own.faults)}." for own in report.verdicts if own.faults]
    return "\n".join(
        [
            report.setting,
            report.rounding,
            f"Nats from transformers in {report.reference_dtype}. The limits are {report.reason}.",
            "",
            table(lines),
            "",
            *remarks,
            "The gate FAILED." if report.failed else "The gate passed.",
        ]
    )
