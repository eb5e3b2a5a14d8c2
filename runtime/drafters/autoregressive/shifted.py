"""Heads that read the target's hidden state at position t together with token t + 1, as MTP and EAGLE do.

The key of that pair goes to position t + 1, so that a page depends on its own tokens alone, and a prefix hit may go on
with any token. RoPE sees only distances, so the shift changes nothing. Position 0 has no key.

The next pair needs the hidden state of the last position that was computed. Each page keeps that of its own last one,
so a chunk, a round and a prefix hit all go on from the page in which they left off.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from torch import Tensor

from enfilade.kernels import ops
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
        earlier = self._shifted(self.hidden_states(step), step)
        self.store(step._replace(batch=step.batch._replace(first_key=self.first_key)), earlier)

    def first_pass(self, drafting: Drafting) -> tuple[Tensor, Tensor]:
        step = drafting.pass_for(0, drafting.anchors)
        return self.forward(step, self._shifted(None, step))

    def _shifted(self, hidden: Tensor | None, step: Pass) -> Tensor:
        assert step.rows is not None
        return ops.shift_hidden(hidden, step.state[_KEPT], step.batch, step.rows.length, self.page_size)

    def cache_bytes(self, context: float, page_size: int) -> float:
        """Of the kept hidden states, a step reads only the last."""
        unread = self.paged_state[_KEPT].bytes * context / page_size if self.paged_state else 0
        return super().cache_bytes(context, page_size) - unread
