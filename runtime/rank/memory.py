"""How much memory a rank has for rows and pages."""

from collections.abc import Callable

import psutil
import torch

from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.rank.masks import mask_words
from enfilade.runtime.rank.padding import MOST_SAMPLED_CHUNKS, graph_tokens
from enfilade.runtime.rank.rows import RowTable
from enfilade.runtime.rank.stage import Stage
from enfilade.runtime.sampling import logprobs
from enfilade.runtime.steps import Budget

_UNTRACKED = 2**30
"""Kept free on a card for what PyTorch does not count: the context, NCCL's buffers, kernels and graphs."""
_CPU_POOL = 4 * 2**30


def working_bytes(device: torch.device, step: Callable[[], None]) -> int:
    """The room that a step needs while it runs: twice its peak, since graphs have a pool of their own."""
    if device.type == "cpu":
        return 0
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    step()
    torch.cuda.synchronize()
    return 2 * (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())


def spare_bytes(config: EngineConfig, device: torch.device) -> int:
    """The bytes that the engine may still take."""
    if device.type == "cpu":
        return min(_CPU_POOL, psutil.virtual_memory().available // 2) // config.num_ranks
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    allowed = int(total * config.options.gpu_memory_utilization) // config.ranks_per_gpu - torch.cuda.memory_reserved()
    return min(allowed, free // config.ranks_per_gpu) - kept_free(config)


def kept_free(config: EngineConfig) -> int:
    return _UNTRACKED + 3 * logprobs.SLICE * config.model.vocab_size * 4  # Three copies of a slice's logits.


def budget(config: EngineConfig, place: ParallelState, stage: Stage, spare: int, row_activations: int) -> Budget:
    saved = stage.checkpointed(config.options.saves_features)
    declared = stage.paged_state, stage.row_state, stage.scratch, saved, stage.checkpointed(False)
    page, state, scratch, checkpoint, required = (sum(spec.bytes for spec in specs.values()) for specs in declared)
    # A position has its logits and its mask, of which two more copies exist while it is uploaded.
    position = 4 * (config.model.vocab_size + 3 * mask_words(config.model.vocab_size))
    logits = (config.max_drafts + 1) * position if place.is_last else 0
    row = RowTable.bytes_per_row(config, place.is_last) + state + scratch + logits + row_activations
    span = max(stage.drafter.feature_span, 1) if stage.drafter and stage.features else 0
    spare -= MOST_SAMPLED_CHUNKS * (scratch + logits)
    return Budget(spare, row, page, checkpoint, checkpoint - required, span, graph_tokens(config))
