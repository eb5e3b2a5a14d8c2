"""MTP: one layer that reads the target's streams at a position with the next token, and predicts the token after that.

So the key at position t needs token t + 1. It is made when that token arrives, from streams that the row has kept. A
row's state then depends on the tokens so far alone, and a prefix hit may go on with any token. A row that starts
without them makes one key from zeros, just before its first valid position, where nothing reads it.
"""

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import Batch, Tokens
from enfilade.runtime.drafters.autoregressive.base import AutoregressiveDrafter
from enfilade.runtime.drafters.autoregressive.drafting import Drafting
from enfilade.runtime.drafters.deepseek.base import DraftHead
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.linear import Linear
from enfilade.runtime.layers.state import Pass, Spec
from enfilade.runtime.models.base import Model
from enfilade.runtime.models.deepseek.hyper_connection import HyperNorm
from enfilade.runtime.models.deepseek.model import DeepSeekV4Layer

_KEPT = "mtp.streams"


class MtpHead(DraftHead, AutoregressiveDrafter):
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
        self.use_head(self.head)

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
        self.layer.attention.store(x, step, _one_back(batch))

        # Keep the streams of the last position that was accepted.
        assert step.rows is not None
        standing = torch.minimum(batch.counts, step.rows.length[plan.rows] - 1 - batch.first)
        last = normed[starts + (standing - 1).clamp_(min=0)]
        kept[plan.rows] = torch.where(standing[:, None, None] > 0, last, old)

    def first_pass(self, drafting: Drafting) -> tuple[Tensor, Tensor]:
        return self.forward(drafting.pass_for(0, drafting.anchors), drafting.step.state[_KEPT][drafting.row_ids])

    def forward(self, step: Pass, carried: Tensor) -> tuple[Tensor, Tensor]:
        streams = self._join(carried, step.batch.ids)
        update = self.layer(streams, None, step._replace(tokens=_one_back(step.batch)))
        return self.norm(streams, update), self._normed(streams)


def _one_back(batch: Batch) -> Tokens:
    """Each token at the position before its own. The first of a sequence has none, and becomes padding."""
    tokens = ops.locate(batch)
    return tokens._replace(rows=tokens.rows * (tokens.positions > 0), positions=(tokens.positions - 1).clamp_(min=0))
