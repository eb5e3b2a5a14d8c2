"""DeepSeek-V4's indexer: Triton rounds the queries and chooses, and a CUDA kernel scores the entries in between."""

import torch
from torch import Tensor

from enfilade.kernels.cuda.kernel import Kernel
from enfilade.kernels.layouts import Batch, Entries, Tokens
from enfilade.kernels.triton.indexer import Slab, indexer_topk_with
from enfilade.kernels.triton.launching import gpu_info

SCORE_ENTRIES = Kernel("sm70/score_entries.cu", PACKED=(0, 1), TENSOR_CORES=(0, 1))


def score_entries(slab: Slab, entries: Entries, count: int, tokens: Tokens, *, tensor_cores: bool) -> None:
    cache, table, ratio = entries
    SCORE_ENTRIES(
        ((3 if tensor_cores else 2) * gpu_info(cache.device).num_sms,), slab.queries, slab.gates, cache, slab.trees,
        table, tokens.rows, tokens.positions, cache.stride(0) * cache.itemsize, cache.shape[2] * cache.itemsize,
        cache.shape[1], table.stride(0), slab.slots.start, len(slab.slots), *slab.tree, count, ratio,
        *slab.queries.shape[1:], PACKED=cache.dtype == torch.uint8, TENSOR_CORES=tensor_cores,
    )  # fmt: skip


def _score(slab: Slab, entries: Entries, count: int, tokens: Tokens) -> None:
    score_entries(slab, entries, count, tokens, tensor_cores=len(slab.slots) > 1)


def indexer_topk(
    q: Tensor, weights: Tensor, entries: Entries, count: int, batch: Batch, tokens: Tokens, cos_sin_cache: Tensor
) -> Tensor:
    return indexer_topk_with(_score, torch.float16, q, weights, entries, count, batch, tokens, cos_sin_cache)
