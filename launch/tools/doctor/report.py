"""The doctor's report: its findings and measurements, as `--json` writes them and `launch plan` reads them."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from enfilade.launch.output import write_atomically
from enfilade.launch.tools.stored import read_stored
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.validation import validated

FORMAT, VERSION = "enfilade-doctor", 1
CPU = "CPU"
"""The device of a rank that has no GPU."""
_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASS|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 6
"""A shorter value, such as that of TOKENIZERS_PARALLELISM, is a switch."""
_SETTING = re.compile(r"(NCCL|GLOO|TORCH_NCCL)_.*|CUDA_VISIBLE_DEVICES")

_Seconds = Annotated[float, Field(gt=0, le=1e6)]
_Rate = Annotated[float, Field(ge=1, le=1e21)]
_Bytes = Annotated[int, Field(ge=1, le=2**46)]
_RankNumber = Annotated[int, Field(ge=0)]


class Finding(NamedTuple):
    subject: str
    text: str
    fine: bool = True
    warns: bool = False
    """Of something that works, but slowly."""

    @property
    def verdict(self) -> str:
        if not self.fine:
            return "WRONG"
        return "WARN" if self.warns else "ok"


class _Record(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class RankFacts(_Record):
    node: str
    device: Annotated[str, Field(pattern=r"^[ -~]{1,100}$")]
    has_bf16: bool
    memory_bytes: _Bytes
    """The GPU's, or for a CPU rank the node's."""
    bytes_per_s: _Rate
    """Read plus written, in a copy."""
    flops: _Rate
    infiniband: list[str]
    """The node's RDMA devices that have an active port."""


class LinkTimes(_Record):
    source: _RankNumber
    target: _RankNumber
    kind: Literal["shards", "stages", "commits"]
    """Within a stage, on to the next stage, or back from the last."""
    transport: str
    latency_s: _Seconds
    """One way."""
    bytes_per_s: _Rate


class CollectiveTimes(_Record):
    name: Literal["all-reduce", "all-gather"]
    form: str
    ranks: Annotated[list[_RankNumber], Field(min_length=2)]
    transport: str
    sizes: Annotated[list[_Bytes], Field(min_length=1)]
    """The bytes of each result, smallest first."""
    seconds: list[_Seconds]

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if len(self.seconds) != len(self.sizes) or self.sizes != sorted(set(self.sizes)):
            raise ValueError("must have rising sizes, and seconds for each")
        return self


class Measurements(_Record):
    pp: Annotated[int, Field(ge=1)]
    tp: Annotated[int, Field(ge=1)]
    shared_gpus: bool
    ranks: list[RankFacts]
    links: list[LinkTimes]
    collectives: list[CollectiveTimes]

    @model_validator(mode="after")
    def _check_ranks(self) -> Self:
        named = [rank for link in self.links for rank in (link.source, link.target)]
        named += [rank for collective in self.collectives for rank in collective.ranks]
        if len(self.ranks) != self.pp * self.tp or any(rank >= len(self.ranks) for rank in named):
            raise ValueError("its measurements do not match its list of ranks")
        return self

    def crosses_nodes(self, link: LinkTimes) -> bool:
        return self.ranks[link.source].node != self.ranks[link.target].node


class Report(_Record):
    format: str = FORMAT
    version: int = VERSION
    enfilade: str
    environment: dict[str, str]
    findings: list[dict[str, str]]
    measurements: Measurements | None


def write_report(
    path: Path, findings: Iterable[Finding], measurements: Measurements | None, secrets: Iterable[str] = ()
) -> None:
    """A finding may quote an error, so `secrets` and the environment's are struck from each."""
    from importlib.metadata import version

    hidden = sorted({*secrets, *_secrets_in(os.environ)}, key=len, reverse=True)

    def redact(text: str) -> str:
        for secret in hidden:
            text = text.replace(secret, "[hidden]")
        return text

    settings = (name for name in sorted(os.environ) if _SETTING.fullmatch(name) and not _SECRET_NAME.search(name))
    report = Report(
        enfilade=version("enfilade"),
        environment={name: redact(os.environ[name]) for name in settings},
        findings=[
            {"verdict": each.verdict.lower(), "subject": each.subject, "text": redact(each.text)} for each in findings
        ],
        measurements=measurements,
    )
    write_atomically(path, report.model_dump_json(indent=2) + "\n")


def read_measurements(path: Path) -> Measurements:
    content = read_stored(
        path, FORMAT, VERSION, noun="report", not_ours="a doctor's report; `launch doctor --json FILE` writes one"
    )
    try:
        measurements = validated(Report, content, ValueError).measurements
    except ValueError as error:
        raise ConfigError(f"{path} is damaged: {error}") from None
    if measurements is None:
        raise ConfigError(f"{path} has no measurements: that run of `launch doctor` had only one rank, or failed")
    return measurements


def _secrets_in(environment: Mapping[str, str]) -> list[str]:
    values = (value for name, value in environment.items() if _SECRET_NAME.search(name))
    parts = (part.strip() for value in values for part in (value, *value.split(",")))
    return [part for part in parts if len(part) >= _SHORTEST_SECRET]
