"""How much memory a rank has for rows and pages."""

from collections.abc import Callable, Mapping

import psutil
import torch

from enfilade.kernels.cuda.all_reduce import INBOX_BYTES
from enfilade.parallel.pipeline import ring_bytes
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.layers.sampler import MOST_GATHERED
from enfilade.runtime.models.base import Spec
from enfilade.runtime.rank.kv_cache import layer_bytes
from enfilade.runtime.rank.padding import MOST_SAMPLED_CHUNKS, graph_tokens
from enfilade.runtime.rank.rows import RowTable
from enfilade.runtime.rank.stage import Stage
from enfilade.runtime.sampling import logprobs
from enfilade.runtime.sampling.token_masks import mask_words
from enfilade.runtime.steps import Budget

_UNTRACKED = 2**30
"""Kept free on a GPU for what PyTorch does not count: the context, NCCL's buffers, kernels and graphs."""
_ATTENTION_SPLITS = 2**27
"""The most scratch of batch-invariant attention. It needs many long rows, which the trial steps do not have."""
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
        one_replica = psutil.virtual_memory().available // 2 // config.options.data_parallel_size
        return min(_CPU_POOL, one_replica) // config.num_ranks
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    share = int(total * config.options.gpu_memory_utilization) // config.ranks_per_gpu
    allowed = share - torch.cuda.memory_reserved()
    return min(allowed, free // config.ranks_per_gpu) - kept_free(config)


def kept_free(config: EngineConfig) -> int:
    logits = 3 * logprobs.SLICE * config.model.vocab_size * 4  # Three copies of a slice's.
    options = config.options
    if options.tensor_parallel_size > 1:  # The same for what the sampler gathers, in the graphs' pool.
        logits += 3 * MOST_GATHERED * config.model.vocab_size * 4
    inbox = INBOX_BYTES if options.tensor_parallel_size > 1 and not options.disable_custom_all_reduce else 0
    splits = 2 * _ATTENTION_SPLITS if config.invariant else 0  # Graphs have their own pool.
    return _UNTRACKED + inbox + logits + splits


def pipeline_bytes(config: EngineConfig, parallel: ParallelState, stage: Stage) -> int:
    """The buffers for tensors on their way between stages."""
    return ring_bytes(parallel, stage.message_layout(parallel.tp), config.max_num_batched_tokens)


def budget(config: EngineConfig, parallel: ParallelState, stage: Stage, spare: int, row_activations: int) -> Budget:
    """What a row, a page and a snapshot cost on this rank."""
    page = _bytes(stage.paged_state)
    scratch = _bytes(stage.scratch)
    snapshot = _bytes(stage.snapshot_state(config.options.saves_features))
    features = snapshot - _bytes(stage.snapshot_state(False))
    # A position has this shard's logits and its mask, of which two more copies exist while it is uploaded.
    position = 4 * (parallel.vocab_share(config.model.vocab_size) + 3 * mask_words(config.model.vocab_size))
    logits = (config.max_drafts + 1) * position if parallel.is_last else 0
    table = RowTable.bytes_per_row(config, parallel.is_last)
    return Budget(
        spare=spare - MOST_SAMPLED_CHUNKS * (scratch + logits),  # A padded step also samples its padding.
        row=table + _bytes(stage.row_state) + scratch + logits + row_activations,
        page=page,
        row_state=snapshot,
        features=features,
        feature_span=max(stage.drafter.feature_span, 1) if stage.drafter and stage.features else 0,
        lookahead=stage.drafter.lookahead if stage.drafter else 0,
        drafter_falls_behind=bool(stage.drafter and stage.drafter.may_fall_behind),
        graph_tokens=graph_tokens(config),
        window=max((spec.window for spec in stage.paged_state.values()), default=0),
        sliding_layers=list(layer_bytes(stage.paged_state, sliding=True).values()),
        full_layers=sum(layer_bytes(stage.paged_state, sliding=False).values()),
        page_table=RowTable(config, 0, False, torch.device("meta")).page_tables.nbytes,
    )


def _bytes(specs: Mapping[str, Spec]) -> int:
    return sum(spec.bytes for spec in specs.values())
