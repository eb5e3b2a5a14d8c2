"""Heads that read the target's hidden state at position t together with token t + 1, as MTP and EAGLE do.

The key of that pair goes to position t + 1, so that a page depends on its own tokens alone, and a prefix hit may go on
with any token. RoPE sees only distances, so the shift changes nothing. Position 0 has no key.

The next pair needs the hidden state of the last position that was computed. Each page keeps that of its own last one,
so a chunk, a round and a prefix hit all go on from the page in which they left off.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import SPARE_PAGE, Batch
from enfilade.runtime.drafters.autoregressive.base import AutoregressiveDrafter
from enfilade.runtime.drafters.autoregressive.drafting import Drafting
from enfilade.runtime.layers.state import Pass, Spec

_KEPT = "drafter.last_hidden"


class ShiftedHead(AutoregressiveDrafter, ABC):
    """A subclass calls `use_caches`. The `carried` of its `forward` is the hidden state of the position before."""

    first_key = 1

    def use_caches(self, caches: Mapping[str, Spec], hidden_state: Spec) -> None:
        """On the last stage: declare its layers' paged state, and one token's `hidden_states`."""
        self.paged_state = {**caches, _KEPT: hidden_state}

    @abstractmethod
    def hidden_states(self, step: Pass) -> Tensor:
        """What it reads of the target, [tokens, width], the same on every shard."""

    def store(self, step: Pass, earlier: Tensor) -> None:
        """Write the keys of the step's tokens, given the hidden state before each. One layer needs no attention."""
        self.forward(step, earlier)

    def absorb(self, step: Pass) -> None:
        batch, kept = step.batch, step.state[_KEPT]
        hidden = self.hidden_states(step)
        earlier = hidden.roll(1, 0)
        earlier[batch.plan.offsets[:-1]] = self._kept_before(kept, batch)
        self.store(step._replace(batch=batch._replace(first_key=self.first_key)), earlier)

        assert step.rows is not None
        tokens = ops.locate(batch)
        last_accepted = step.rows.length[tokens.rows] - 2
        ends_page = (batch.slots % self.page_size == self.page_size - 1) | (tokens.after == 0)
        is_kept = (batch.positions == last_accepted) | (ends_page & (batch.positions < last_accepted))
        kept[torch.where(is_kept, batch.slots // self.page_size, SPARE_PAGE)] = hidden

    def first_pass(self, drafting: Drafting) -> tuple[Tensor, Tensor]:
        step = drafting.pass_for(0, drafting.anchors)
        return self.forward(step, self._kept_before(step.state[_KEPT], step.batch))

    def _kept_before(self, kept: Tensor, batch: Batch) -> Tensor:
        """The hidden state before each sequence's first token. There is none before position 0, so that gets zeros."""
        pages = batch.page_table[batch.plan.rows, (batch.first - 1).clamp_(min=0) // self.page_size]
        return torch.where(batch.first[:, None] > 0, kept[pages], 0)

    def cache_bytes(self, context: float, page_size: int) -> float:
        """Of the kept hidden states, a step reads only the last."""
        unread = self.paged_state[_KEPT].bytes * context / page_size if self.paged_state else 0
        return super().cache_bytes(context, page_size) - unread
