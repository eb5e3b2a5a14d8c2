"""What the two draft heads share. They are DeepSeek-V4 layers under `mtp.` in its checkpoint, on the last stage."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import LIVE, Rows, Sampling, Tokens
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import EngineConfig, ModelInfo, SpeculativeConfig
from enfilade.runtime.drafters.base import Drafter
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.norm import RMSNorm
from enfilade.runtime.layers.state import Pass, Spec
from enfilade.runtime.loader.formats.choice import Quantization
from enfilade.runtime.loader.weights import Weights
from enfilade.runtime.models import model_class
from enfilade.runtime.models.base import Model
from enfilade.runtime.models.deepseek.model import DeepSeekV4

_check = Checks(ConfigError)


class DraftHead(Drafter, ABC):
    settings: Collection[str] = ("draft_sample_method",)

    @classmethod
    def configure(cls, config: SpeculativeConfig, target: ModelInfo) -> SpeculativeConfig:
        if (own := model_class(target.architecture).draft_method(target)) != config.method:
            if not own:  # Qwen3.5's checkpoints do hold a head, so the message must not deny it.
                raise ConfigError(f"{target.architecture} has no draft head that is supported; use ngram or dflash")
            raise ConfigError(f'the checkpoint has no {config.method} head; its draft head is {{"method": "{own}"}}')
        # Drafts are drawn with the target's own noise either way.
        drawing = config.settings.get("draft_sample_method", "greedy")
        _check.choice("draft_sample_method", drawing, ("greedy", "probabilistic"))
        return replace(config, in_target=True)

    def __init__(self, config: EngineConfig, mesh: Mesh, weights: Weights, target: Model) -> None:
        super().__init__(config, mesh, weights, target)
        assert isinstance(target, DeepSeekV4)
        self.config = target.config
        build = Builder(config, mesh, weights, Quantization.of_target(config), target.cos_sin_caches)
        if mesh.parallel.is_last:
            self.embedding, self.head = target.input_embedding(build), target.head
        self._build(build, f"{target.prefix}mtp", target)
        self.features, self.feature_span = tuple(self.row_state), self.config.sliding_window

    @abstractmethod
    def _build(self, build: Builder, prefix: str, target: Model) -> None:
        """Build this stage's layers of the head, and declare their state."""

    def _norm(self, build: Builder, prefix: str) -> RMSNorm:
        return RMSNorm(build, prefix, self.config.hidden_size, self.config.rms_norm_eps)

    def _declare_logits(self, positions: int) -> None:
        self.scratch = {"drafter.logits": Spec((positions, self.config.vocab_size), torch.float32)}

    def _logits(self, hidden: Tensor, step: Pass) -> Tensor:
        return self.head.logits(hidden, step.state["drafter.logits"].flatten(0, 1)[: len(hidden)])


def with_tokens(step: Pass, ids: Tensor, tokens: Tokens) -> Pass:
    """The pass for a head's own tokens, in place of the target's."""
    return step._replace(batch=step.batch._replace(ids=ids), tokens=tokens)


class Drafting:
    """The rows that draft in one step."""

    def __init__(self, step: Pass, rows: Rows, sampling: Sampling, row_ids: Tensor, drafts: int) -> None:
        self._rows, self._sampling, self._ids = rows, sampling, row_ids
        self._batch = step.batch._replace(depth=torch.ones_like(row_ids))
        self._lengths = rows.length + torch.arange(drafts, dtype=torch.int32, device=row_ids.device)[:, None]
        self.live = (rows.finish.index_select(0, row_ids) == LIVE).to(torch.int32)
        self.anchor_positions = (rows.length.index_select(0, row_ids) - 1).clamp_(min=0)
        self.anchors = rows.tokens[row_ids, self.anchor_positions]

    def tokens(self, first: Tensor, size: int, direct: bool) -> Tokens:
        """`size` tokens for each row, from the positions `first` on. Finished rows are padding."""
        before = torch.arange(size, dtype=torch.int32, device=first.device)
        fields = torch.broadcast_tensors(self._ids[:, None], first[:, None] + before, before, size - 1 - before)
        rows, positions, before, after = (torch.stack(fields) * self.live[:, None]).flatten(1)
        return Tokens(rows, positions, before, after, len(rows) if direct else 0)

    def draw(self, logits: Tensor, draft: int) -> Tensor:
        """What the target's sampler would pick from `logits`, [sequences, vocabulary], at that draft's position."""
        ahead = self._rows._replace(length=self._lengths[draft])
        return ops.sample(logits[:, None], ahead, self._sampling, self._batch)[:, 0].clamp_(min=0)
