"""MTP: one layer that reads the target's streams at a position with the next token, and predicts the token after that.

So the key at position t needs token t + 1. It is made when that token arrives, from streams that the row has kept. A
row's state then depends on the tokens so far alone, and a prefix hit may go on with any token. A row that starts
without them makes one key from zeros, just before its first valid position, where nothing reads it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import Rows, Sampling
from enfilade.runtime.config.engine import ModelInfo, SpeculativeConfig
from enfilade.runtime.drafters.deepseek.base import DraftHead, Drafting, with_tokens
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.linear import Linear
from enfilade.runtime.layers.state import Pass, Spec
from enfilade.runtime.models.base import Model
from enfilade.runtime.models.deepseek.hyper_connection import HyperNorm
from enfilade.runtime.models.deepseek.model import DeepSeekV4Layer

_KEPT = "mtp.streams"
_LONGEST_AUTOMATIC = 3
"""It was trained to draft one token, and each further one costs another pass."""


class MtpHead(DraftHead):
    @classmethod
    def configure(cls, config: SpeculativeConfig, target: ModelInfo) -> SpeculativeConfig:
        config = super().configure(config, target)
        return replace(config, num_speculative_tokens=_LONGEST_AUTOMATIC) if config.automatic else config

    def _build(self, build: Builder, prefix: str, target: Model) -> None:
        if not build.parallel.is_last:
            return
        config, prefix = self.config, f"{prefix}.0"
        hidden_size = config.hidden_size
        self.token_bytes = 57 * config.hc_mult * hidden_size // 4
        self.e_norm = self._norm(build, f"{prefix}.enorm")
        self.h_norm = self._norm(build, f"{prefix}.hnorm")
        self.e_proj = Linear(build, f"{prefix}.e_proj", hidden_size, hidden_size)
        self.h_proj = Linear(build, f"{prefix}.h_proj", hidden_size, hidden_size)
        self.layer = DeepSeekV4Layer(config, build, prefix, "draft")
        self.norm = HyperNorm(config, build, f"{prefix}.hc_head", f"{prefix}.norm", is_head=True)
        _, window = self.layer.all_state()
        self.row_state = window | {_KEPT: Spec((config.hc_mult, hidden_size), build.dtype)}
        self._declare_logits(1)

    def _normed(self, streams: Tensor) -> Tensor:
        return self.h_norm(streams.flatten(0, 1)).view(streams.shape)

    def _join(self, normed: Tensor, ids: Tensor) -> Tensor:
        """The layer's input: the streams at each position, plus the embedding of the token after it."""
        embedded = self.e_norm(self.embedding.embed(ids))
        streams = self.h_proj(normed.flatten(0, 1), float32=True).view(normed.shape)
        return streams.add_(self.e_proj(embedded, float32=True)[:, None])

    def absorb(self, step: Pass) -> None:
        batch, plan, kept = step.batch, step.batch.plan, step.state[_KEPT]
        normed, old, starts = self._normed(step.intermediates["streams"]), kept[plan.rows], plan.offsets[:-1]
        # Each token is paired with the streams of the position before it. A sequence's first takes the kept ones.
        earlier = normed.roll(1, 0)
        earlier[starts] = old
        x = self.layer.attention_norm(self._join(earlier, batch.ids), None)
        tokens = ops.locate(batch)
        tokens = tokens._replace(
            rows=tokens.rows * (tokens.positions > 0), positions=(tokens.positions - 1).clamp_(min=0)
        )
        self.layer.attention.store(x, step, tokens)

        # Keep the streams of the last position that was accepted.
        assert step.rows is not None
        standing = torch.minimum(batch.counts, step.rows.length[plan.rows] - 1 - batch.first)
        last = normed[starts + (standing - 1).clamp_(min=0)]
        kept[plan.rows] = torch.where(standing[:, None, None] > 0, last, old)

    def propose(self, step: Pass, rows: Rows, sampling: Sampling, row_ids: Tensor) -> tuple[Tensor, Tensor]:
        drafting = Drafting(step, rows, sampling, row_ids, self.max_drafts)
        normed, ids = step.state[_KEPT][row_ids], [drafting.anchors]
        for i in range(self.max_drafts):
            streams = self._join(normed, ids[-1])
            tokens = drafting.tokens(drafting.anchor_positions + (i - 1), 1, direct=True)
            update = self.layer(streams, None, with_tokens(step, ids[-1], tokens))
            hidden = self.norm(streams, update)
            ids.append(drafting.draw(self._logits(hidden, step), i))
            normed = self._normed(streams)
        return torch.stack(ids[1:], dim=1), drafting.live * self.max_drafts
