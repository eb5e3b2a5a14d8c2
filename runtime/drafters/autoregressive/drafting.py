"""Lays out the one-token passes of a proposal. It is done on the device, since only the device knows the lengths."""

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import NOT_FINITE, Batch, Plan, Rows, Sampling
from enfilade.runtime.layers.state import Pass


class Drafting:
    """The rows that draft in one step. Pass i reads one token of each, i positions after its anchor, and gives draft i.

    A row is padding once it has finished, and in the passes whose drafts would lie beyond its length limit.
    """

    def __init__(
        self,
        step: Pass,
        rows: Rows,
        sampling: Sampling,
        row_ids: Tensor,
        drafts: int,
        page_size: int,
        first_key: int = 0,
    ) -> None:
        self.step, self.rows, self.sampling, self.row_ids = step, rows, sampling, row_ids
        sequences = len(row_ids)
        numbers = torch.arange(max(sequences + 1, drafts), dtype=torch.int32, device=row_ids.device)
        offsets, passes = numbers[: sequences + 1], numbers[:drafts, None]

        # The passes' tokens lie where those of one full round would.
        round_plan = Plan(row_ids, offsets * drafts, row_ids, sequences * drafts, sequences, sequences, drafts, 0)
        all_drafted = rows._replace(num_drafts=torch.full_like(rows.num_drafts, drafts))
        whole = ops.prepare(all_drafted, round_plan, page_size)
        by_pass = [column.view(sequences, drafts).T for column in (whole.ids, whole.positions, whole.slots)]
        ids, positions, slots = torch.stack(by_pass).contiguous()
        is_real = (whole.counts - passes).clamp_(0, 1)
        plan = round_plan._replace(offsets=offsets, num_tokens=sequences, width=1)

        self.batches = [
            Batch(plan, rows.page_table, at, real, real, ids[0], at, slot, first_key, schedules={})
            for at, real, slot in zip(positions, is_real, slots, strict=True)
        ]
        """Each pass's batch. Until `pass_for` gives it its own ids, it has the anchors."""
        self.anchors = ids[0]
        self.counts = whole.counts
        """How many drafts each row has room for."""
        self._lengths, self._page_size = rows.length + passes, page_size

    def pass_for(self, index: int, ids: Tensor) -> Pass:
        return Pass(self.batches[index]._replace(ids=ids), {}, self.step.state, self.rows)

    def catch_up(self) -> Pass:
        """In place of pass 0: two tokens of each row, the one before its anchor and the anchor.

        A row that finished in this step takes part too, since its pages stay in the prefix cache.
        """
        rows, plan = self.rows, self.batches[0].plan
        was_padding = self.step.batch.counts[: len(self.row_ids)] == 0
        is_padding = was_padding | (rows.finish[self.row_ids] == NOT_FINITE)
        finish = rows.finish.index_put((self.row_ids,), is_padding.to(torch.int32))
        length = (rows.length - 1).clamp_(min=0)
        anchors = rows.tokens.gather(1, length[:, None].long())
        one_back = rows._replace(length=length, finish=finish, drafts=anchors, num_drafts=torch.ones_like(length))
        plan = plan._replace(offsets=plan.offsets * 2, num_tokens=plan.num_tokens * 2, width=2)
        return Pass(ops.prepare(one_back, plan, self._page_size), {}, self.step.state, rows)

    def draw(self, logits: Tensor, index: int) -> Tensor:
        """What the target's sampler would pick for a draft, from float32 `logits`, [sequences, target's vocabulary].

        They may also be just this shard's. Padding gives -1, as do logits that are not finite. An embedding looks that
        up as zeros.
        """
        ahead = self.rows._replace(length=self._lengths[index])
        return self.step.sampler(logits[:, None], ahead, self.sampling, self.batches[index], first_draft=index)[:, 0]
