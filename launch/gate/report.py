"""What the gate found, and how it is printed."""

from collections.abc import Sequence
from typing import NamedTuple

from enfilade.launch.gate.judge import Distance, Figures
from enfilade.launch.gate.output import table


class Verdict(NamedTuple):
    """On one pass."""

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

    @property
    def failed(self) -> list[str]:
        return [verdict.name for verdict in self.verdicts if verdict.faults]


def render(report: Report) -> str:
    lines = [["pass", "positions", *Figures._fields, "max", "missing", "result"]]
    for name, positions, (figures, largest, missing), faults, _ in report.verdicts:
        cells = [f"{value:.6f}" for value in (*figures, largest)]
        lines.append([name, str(positions), *cells, str(missing), "FAIL" if faults else "ok"])
    lines.append(["limit", "", *(f"{limit:.6f}" for limit in report.limits), "", "0", ""])
    remarks = [f"Note: '{own.name}' {own.note}." for own in report.verdicts if own.note]
    remarks += [f"'{own.name}' failed: {', '.join(own.faults)}." for own in report.verdicts if own.faults]
    return "\n".join(
        [
            report.setting,
            f"Nats from transformers in {report.reference_dtype}. The limits are {report.reason}.",
            "",
            table(lines),
            "",
            *remarks,
            "The gate FAILED." if report.failed else "The gate passed.",
        ]
    )
