"""The loop that drafts one token after another, inside the round's graph."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from enfilade.kernels.layouts import Rows, Sampling
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import EngineConfig, ModelInfo, SpeculativeConfig
from enfilade.runtime.drafters.autoregressive.drafting import Drafting
from enfilade.runtime.drafters.base import Drafter
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.embedding import VocabParallelEmbedding
from enfilade.runtime.layers.state import Pass, Spec
from enfilade.runtime.loader.weights import Weights
from enfilade.runtime.models.base import Model

_LOGITS, _WIDENED = "drafter.logits", "drafter.widened"
_check = Checks(ConfigError)


class AutoregressiveDrafter(Drafter, ABC):
    """On the last stage a subclass builds its layers and calls `use_head`. It writes `first_pass` and `forward`.

    Its attention may store the drafts' keys in pages, which the scheduler reserves. Its caches must be in the full KV
    cache group, so their `Spec` has no window.
    """

    autoregressive = True
    longest_automatic = 3
    """The most drafts when the engine picks the length."""
    first_key = 0
    """The first position that has a key in its caches."""
    max_positions: int | None = None
    """It drafts for no position from this one on."""

    @classmethod
    def configure(cls, config: SpeculativeConfig, target: ModelInfo) -> SpeculativeConfig:
        drawing = config.settings.get("draft_sample_method", "greedy")
        _check.choice("draft_sample_method", drawing, ("greedy", "probabilistic"))
        drafts_are_ours = cls.propose is AutoregressiveDrafter.propose and cls.pick is AutoregressiveDrafter.pick
        config = replace(config, has_distributions=drafts_are_ours)
        return replace(config, num_speculative_tokens=cls.longest_automatic) if config.automatic else config

    def __init__(self, config: EngineConfig, mesh: Mesh, weights: Weights, target: Model) -> None:
        super().__init__(config, mesh, weights, target)
        self.page_size, self.vocab_size = config.options.block_size, config.model.vocab_size
        self._drafts_proposed = config.drafts_proposed

    @property
    def lookahead(self) -> int:
        return self.max_drafts if self.paged_state else 0

    def use_head(self, head: VocabParallelEmbedding, target_ids: Tensor | None = None) -> None:
        """Score drafts with `head`. For a reduced vocabulary, `target_ids` is the target's id of each row, in int64."""
        self.head, self.target_ids = head, target_ids
        # With another vocabulary a shard has other ids than the target's, so the logits are gathered.
        has_targets_ids = target_ids is None and head.vocab_size == self.vocab_size
        self.scratch = {_LOGITS: Spec((head.padded_size if has_targets_ids else head.vocab_size,), torch.float32)}
        if target_ids is not None:
            self.scratch = {**self.scratch, _WIDENED: Spec((self.vocab_size,), torch.float32)}

    @abstractmethod
    def first_pass(self, drafting: Drafting) -> tuple[Tensor, Tensor]:
        """`forward` for the anchors, from wherever the drafter's context ends."""

    @abstractmethod
    def forward(self, step: Pass, carried: Tensor) -> tuple[Tensor, Tensor]:
        """Read one token of each sequence, `step.batch.ids`. Returns the head's input, and what to carry on."""

    def propose(self, step: Pass, rows: Rows, sampling: Sampling, row_ids: Tensor) -> tuple[Tensor, Tensor]:
        count = self._drafts_proposed(step.batch.plan.width, step.batch.plan.num_rounds)
        drafting = Drafting(step, rows, sampling, row_ids, count, self.page_size, self.first_key)
        if self.target_ids is not None:
            step.state[_WIDENED][: len(row_ids)].fill_(-torch.inf)

        hidden, carried = self.first_pass(drafting)
        drafts = [self.pick(hidden, drafting, 0)]
        for index in range(1, count):
            hidden, carried = self.forward(drafting.pass_for(index, drafts[-1]), carried)
            drafts.append(self.pick(hidden, drafting, index))

        counts = drafting.counts
        if self.max_positions is not None and self.max_positions < rows.tokens.shape[1]:
            room = self.max_positions - rows.length.index_select(0, row_ids)
            counts = torch.minimum(counts, room.clamp_(min=0))
        return torch.stack(drafts, dim=1).clamp_(min=0), counts

    def pick(self, hidden: Tensor, drafting: Drafting, index: int) -> Tensor:
        """Draft `index` of each sequence. The noise is keyed by the target's ids, so logits take its order."""
        state, sequences = drafting.step.state, len(hidden)
        logits = self.logits(hidden, state[_LOGITS][:sequences])
        if self.target_ids is not None:
            logits = state[_WIDENED][:sequences].index_copy_(1, self.target_ids, logits)
        return drafting.draw(logits, index)

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """Fill the float32 `out` as the head does: with this shard's logits, or with its whole vocabulary's."""
        return self.head.logits(hidden, out)
