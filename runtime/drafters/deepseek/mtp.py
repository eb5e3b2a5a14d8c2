"""MTP: one layer that reads the target's streams at a position with the next token, and predicts the token after that.

So the key at position t needs token t + 1. It is made when that token arrives, from streams that the row has kept. A
row's state then depends on the tokens so far alone, and a prefix hit may go on with any token. A row that starts
without them makes one key from zeros, which lies just below its floor.
"""

from dataclasses import replace

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import Rows, Sampling
from enfilade.runtime.config.engine import ModelInfo, SpeculativeConfig
from enfilade.runtime.drafters.deepseek.base import DraftHead, Drafting
from enfilade.runtime.models.base import Model, Pass, Spec
from enfilade.runtime.models.deepseek.model import Layer
from enfilade.runtime.models.deepseek.parts import Parts

_KEPT = "mtp.streams"
_LONGEST_AUTOMATIC = 3
"""It was trained to draft one token, and each further one costs another pass."""


class MtpHead(DraftHead):
    @classmethod
    def configure(cls, config: SpeculativeConfig, target: ModelInfo) -> SpeculativeConfig:
        config = super().configure(config, target)
        return replace(config, num_speculative_tokens=_LONGEST_AUTOMATIC) if config.automatic else config

    def _build(self, parts: Parts, target: Model) -> None:
        if not parts.mesh.parallel.is_last:
            return
        g = self.geometry
        self.token_bytes = 57 * g.streams * g.hidden // 4
        self.e_norm, self.h_norm = parts.norm("mtp.0.enorm"), parts.norm("mtp.0.hnorm")
        self.e_proj, self.h_proj = (parts.packed.matrix(f"mtp.0.{x}_proj", (g.hidden, g.hidden)) for x in "eh")
        self.layer = Layer("mtp.0", parts)
        self.before_head = parts.hyper("mtp.0.hc_head", "mtp.0.norm", head=True)
        parts.row_state[_KEPT] = Spec((g.streams, g.hidden), parts.weights.dtype)
        self._declare_logits(1)

    def _normed(self, streams: Tensor) -> Tensor:
        return ops.add_norm(streams.flatten(0, 1), None, self.h_norm, self.geometry.eps).view(streams.shape)

    def _join(self, normed: Tensor, ids: Tensor) -> Tensor:
        embedded = ops.add_norm(self.embedding.embed(ids), None, self.e_norm, self.geometry.eps)
        streams = ops.project(normed.flatten(0, 1), self.h_proj, float32=True).view(normed.shape)
        return streams.add_(ops.project(embedded, self.e_proj, float32=True)[:, None])

    def absorb(self, step: Pass) -> None:
        batch, plan, kept = step.batch, step.batch.plan, step.state[_KEPT]
        normed, old, starts = self._normed(step.intermediates["streams"]), kept[plan.rows], plan.offsets[:-1]
        earlier = normed.roll(1, 0)
        earlier[starts] = old
        x, _ = ops.hyper_connection(self._join(earlier, batch.ids), None, self.layer.before_attention)
        tokens = ops.locate(batch)
        tokens = tokens._replace(
            rows=tokens.rows * (tokens.positions > 0), positions=(tokens.positions - 1).clamp_(min=0)
        )
        self.layer.attention.store(x, step.state[self.layer.attention.name], tokens)

        # The streams of the last position that the commit left standing.
        assert step.rows is not None
        standing = torch.minimum(batch.counts, step.rows.length[plan.rows] - 1 - batch.first)
        last = normed[starts + (standing - 1).clamp_(min=0)]
        kept[plan.rows] = torch.where(standing[:, None, None] > 0, last, old)

    def propose(self, step: Pass, rows: Rows, sampling: Sampling, row_ids: Tensor) -> tuple[Tensor, Tensor]:
        drafting = Drafting(step, rows, sampling, row_ids, self.max_drafts)
        normed, ids = step.state[_KEPT][row_ids], [drafting.anchors]
        for i in range(self.max_drafts):
            streams, tokens = self._join(normed, ids[-1]), drafting.tokens(drafting.anchor_positions + (i - 1), 1, True)
            update = self.layer(streams, None, self._walk(ids[-1], tokens, step))
            hidden, _ = ops.hyper_connection(streams, update, self.before_head)
            ids.append(drafting.draw(self._logits(hidden, step), i))
            normed = self._normed(streams)
        return torch.stack(ids[1:], dim=1), drafting.live * self.max_drafts
