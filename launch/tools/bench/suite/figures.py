"""What the suite measures, at which sizes, and what it calls a result."""

from pathlib import Path
from typing import Any, NamedTuple

from enfilade.launch.tools.bench.suite.versus.matchups import MATCHUPS
from enfilade.launch.tools.shapes import SHAPES
from enfilade.runtime.config.options import EngineOptions

PARTS = (*MATCHUPS, "dense", "drafts", "moe", "deepseek", "start", "stages", "pipeline", "throughput", "idle")
"""In the order in which they run. The comparisons with vLLM are first, while this process holds no GPU memory. `idle`
is last, because its trace slows what follows."""


class Model(NamedTuple):
    name: str
    folder: Path

    def options(self, **options: Any) -> EngineOptions:
        fixed = {"load_format": "dummy", "show_progress": False, "ray_address": "local"}
        return EngineOptions.from_keywords(self.folder, **fixed, **options)


class Sizes(NamedTuple):
    dense: Model = Model("Qwen3-4B", SHAPES / "qwen3-4b")
    drafter: Model = Model("DFlash", SHAPES / "qwen3-4b-dflash")
    moe: Model = Model("Qwen3-30B-A3B", SHAPES / "qwen3-30b-a3b")
    deepseek: Model = Model("DeepSeek-V4-Flash", SHAPES / "deepseek-v4-flash-0731")
    context: int = 4096
    short_context: int = 1024
    """The context of the batched steps, and the longest of the mixed prompts."""
    long_context: int = 32768
    answer: int = 256
    """The tokens that are timed, and the longest of mixed answers."""
    batch: int = 64
    rows: int = 256
    """The requests that run at once."""
    step_tokens: int = 8192
    drafts: int = 7
    """The drafts in a round of the simulation."""


class Figure(NamedTuple):
    """With a `baseline`, the bar is for the ratio to it. Otherwise it is for the value itself."""

    work: str
    value: float
    unit: str
    bar: float
    against: str = ""
    baseline: float | None = None
    at_least: bool = False

    @property
    def score(self) -> float:
        return self.value if self.baseline is None else self.value / self.baseline

    @property
    def met(self) -> bool:
        return self.score >= self.bar if self.at_least else self.score <= self.bar

    @property
    def target(self) -> str:
        bar = f"{self.bar:g} {self.unit}".replace(" %", "%") if self.baseline is None else f"{self.bar:.2f}"
        return f"at {'least' if self.at_least else 'most'} {bar}"

    def amount(self, value: float) -> str:
        return amount(value, self.unit)


def amount(value: float, unit: str) -> str:
    if value >= 100:
        digits = 0
    elif value >= 10 or unit != "ms":
        digits = 1
    else:
        digits = 2
    return f"{value:,.{digits}f} {unit}".replace(" %", "%")


Measured = tuple[list[Figure], dict[str, Any]]
"""A part's figures, and the details behind them."""
