"""Propose the continuation that came with the request. The gate uses this to verify known drafts."""

import torch
from torch import Tensor

from enfilade.kernels.layouts import Rows, Sampling
from enfilade.runtime.drafters.base import Drafter
from enfilade.runtime.layers.state import Pass


class ScriptDrafter(Drafter):
    def propose(self, step: Pass, rows: Rows, sampling: Sampling, row_ids: Tensor) -> tuple[Tensor, Tensor]:
        length = rows.length[row_ids]
        positions = length[:, None] + torch.arange(self.max_drafts, device=length.device)
        drafts = rows.tokens[row_ids[:, None], positions.clamp(max=rows.tokens.shape[1] - 1)]
        return drafts, (rows.script_end[row_ids] - length).clamp(0, self.max_drafts)
