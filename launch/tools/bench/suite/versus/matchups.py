"""The models on which Enfilade meets vLLM, each with its work and its options."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from enfilade.launch.tools.bench.suite.versus.work import Load, Prefill, Steps, Work
from enfilade.launch.tools.shapes import SHAPES


@dataclass(frozen=True)
class Matchup:
    model: str
    folder: Path
    headline: tuple[Work, ...]
    """The lines that the README shows even if Enfilade wins them."""
    work: tuple[Work, ...]
    max_model_len: int = 32768
    max_num_seqs: int = 256
    gpu_memory_utilization: float = 0.9
    temperature: float = 0.0
    dflash: Path | None = None
    """A drafter whose rounds are forced: they verify every draft, and keep one token."""
    drafts: int = 15
    vllm_options: dict[str, Any] = field(default_factory=dict)
    token_ids: range = range(1000, 40000)
    """What prompts are drawn from."""

    @property
    def options(self) -> dict[str, Any]:
        """What both engines are given."""
        return {
            "load_format": "dummy",
            "max_model_len": self.max_model_len,
            "max_num_seqs": self.max_num_seqs,
            "gpu_memory_utilization": self.gpu_memory_utilization,
        }


_ONE, _EIGHT, _MANY, _FULL = Steps(1, 4096), Steps(8, 1024), Steps(64, 1024), Steps(256, 256)
_PREFILL = Prefill(4096)
_CHAT = Load("chat_load", 512, prompt=(16, 1024), answer=(16, 512))
_LONG = Load("long_load", 64, prompt=(2048, 8192), answer=(64, 256))

MATCHUPS = {
    "vllm-dense": Matchup(
        "Qwen3-4B",
        SHAPES / "qwen3-4b",
        headline=(_ONE, _MANY, _PREFILL, _CHAT),
        work=(_ONE, _EIGHT, _MANY, _FULL, Prefill(128), _PREFILL, Prefill(32000, repeats=3), _CHAT, _LONG),
    ),
    "vllm-drafts": Matchup(
        "Qwen3-4B with 15 DFlash drafts, forced",
        SHAPES / "qwen3-4b",
        headline=(_ONE,),
        work=(_ONE, _EIGHT, _MANY),
        max_num_seqs=64,
        dflash=SHAPES / "qwen3-4b-dflash",
    ),
    "vllm-moe": Matchup(
        "Qwen3-30B-A3B",
        SHAPES / "qwen3-30b-a3b",
        headline=(_ONE, _CHAT),
        work=(_ONE, _EIGHT, _MANY, _PREFILL, _CHAT),
        max_model_len=8192,
        gpu_memory_utilization=0.95,
        temperature=1.0,  # Greedy rows of a random model soon repeat one token, and would share their experts.
    ),
    "vllm-hybrid": Matchup(
        "Qwen3.8-27B",
        SHAPES / "qwen3.8-27b",
        headline=(_ONE, _MANY),
        work=(_ONE, _MANY, _PREFILL),
        max_model_len=8192,
        max_num_seqs=64,
        vllm_options={"language_model_only": True, "enable_prefix_caching": True, "gdn_prefill_backend": "triton"},
    ),
}
"""By the name of their part."""
