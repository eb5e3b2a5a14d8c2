"""Picks tokens from logits that the shards divide among them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import Batch, Rows, Sampling, VocabShard
from enfilade.kernels.reference.sharded_sampling import message_words
from enfilade.parallel.collectives import Mesh

GATHERED_PER_EXCHANGE = 3
"""To gather this many positions' logits is taken to cost as much as one exchange of candidates."""
MOST_GATHERED = 128
"""Positions at a time. It bounds the scratch memory."""


def gather_logits(mesh: Mesh, logits: Tensor, vocab_size: int) -> Tensor:
    """The whole vocabulary's logits, from each shard's in the last dimension. Every shard must call it."""
    if logits.shape[-1] == vocab_size:
        return logits
    return mesh.all_gather(logits).movedim(0, -2).flatten(-2)[..., :vocab_size]


class Sampler(NamedTuple):
    """`ops.sample`, for logits that are whole or this shard's. The tokens are the same either way.

    Shards exchange their candidates, unless the logits are so few that one gather is faster.
    """

    mesh: Mesh
    always_gathers: bool = False
    """For a step with a top-k above `MAX_SHARDED_TOP_K`."""
    gathered_per_exchange: int = GATHERED_PER_EXCHANGE

    def __call__(
        self,
        logits: Tensor,
        rows: Rows,
        sampling: Sampling,
        batch: Batch,
        allowed: Tensor | None = None,
        first_draft: int | None = None,
    ) -> Tensor:
        sequences, width, share = logits.shape
        if share == sampling.marks.shape[1]:
            return ops.sample(logits, rows, sampling, batch, allowed, first_draft, exact=self.mesh.parallel.tp > 1)
        tests_drafts = sampling.drafted is not None and first_draft is None and width > 1
        # The ratio test would have to gather the drafts' scores too.
        is_few = not tests_drafts and self._is_few(sequences * width, sampling, width, first_draft)
        if not (self.always_gathers or is_few):
            shard = VocabShard(share * self.mesh.parallel.shard, self.mesh.all_gather)
            return ops.sample_sharded(logits, shard, rows, sampling, batch, allowed, first_draft)

        picks, size = [], max(MOST_GATHERED // (2 * width), 1)  # The drafts' scores may come too.
        for span in (slice(start, start + size) for start in range(0, sequences, size)):
            part = batch._replace(plan=batch.plan._replace(rows=batch.plan.rows[span]), depth=batch.depth[span])
            if sampling.drafted and tests_drafts:
                whole = self._gather_with_drafts(logits[span], sampling.drafted.scores, part.plan.rows)
            else:
                whole = gather_logits(self.mesh, logits[span], sampling.marks.shape[1])
            masks = None if allowed is None else allowed[span]
            picks.append(ops.sample(whole, rows, sampling, part, masks, first_draft, exact=True))
        return picks[0] if len(picks) == 1 else torch.cat(picks)

    def for_chain(self, logits: Tensor, sampling: Sampling) -> Tensor:
        """The logits of drafts that are drawn one after another, [drafts, sequences, ids]: whole, if they are few."""
        drafts, sequences, _ = logits.shape
        if self._is_few(sequences, sampling, 1, 0) and drafts * sequences <= MOST_GATHERED:
            return gather_logits(self.mesh, logits, sampling.marks.shape[1])
        return logits

    def _is_few(self, positions: int, sampling: Sampling, width: int, first_draft: int | None) -> bool:
        return positions <= self.gathered_per_exchange * len(message_words(sampling, width, first_draft))

    def _gather_with_drafts(self, logits: Tensor, draft_scores: Tensor, row_ids: Tensor) -> Tensor:
        """Also complete the drafts' scores. If an earlier step drew them, a shard may have only its own ids'."""
        sequences, width, share = logits.shape
        row_ids, first_id = row_ids[:sequences], share * self.mesh.parallel.shard
        draft_scores = draft_scores[:, : width - 1]
        own = draft_scores[..., first_id : first_id + share].index_select(0, row_ids)
        if own.shape[2] < share:
            own = F.pad(own, (0, share - own.shape[2]))
        whole = gather_logits(self.mesh, torch.cat([logits, own], 1), draft_scores.shape[2])
        draft_scores[row_ids] = whole[:, width:]
        return whole[:, :width]
