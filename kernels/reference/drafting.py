"""The ops of drafters: their context, a block's attention, and DFlash2's convolution and selector."""

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.layouts import LIVE, Batch, Rows, Sampling
from enfilade.kernels.reference.attention import rotate
from enfilade.kernels.reference.sampling import gumbel_noise


def shift_hidden(hidden: Tensor | None, kept: Tensor, batch: Batch, lengths: Tensor, page_size: int) -> Tensor:
    earlier = kept.new_zeros(batch.plan.num_tokens, kept.shape[1])
    columns = (batch.plan.rows, batch.plan.offsets[:-1], batch.first, batch.counts)
    for row, offset, first, count in zip(*(column.tolist() for column in columns), strict=True):
        pages = batch.page_table[row]
        if count and first:
            earlier[offset] = kept[pages[(first - 1) // page_size]]
        if count and hidden is not None:
            own = hidden[offset : offset + count]
            earlier[offset + 1 : offset + count] = own[:-1]
            accepted = range(first, min(first + count, int(lengths[row]) - 1))
            for position in accepted:
                if position == accepted[-1] or position % page_size == page_size - 1:
                    kept[pages[position // page_size]] = own[position - first]
    return earlier


def _cache_indices(
    cache: Tensor, page_table: Tensor, row: int, positions: Tensor, window: int
) -> tuple[Tensor, Tensor]:
    size = cache.shape[3]
    return torch.full_like(positions, row) if window else page_table[row, positions // size].long(), positions % size


def store_context(
    kv: Tensor, cache: Tensor, batch: Batch, cos_sin_cache: Tensor, k_norm: Tensor, eps: float, window: int
) -> None:
    k, v = kv.view(len(kv), 2, cache.shape[2], -1).unbind(1)
    entries = torch.stack([rotate(k, cos_sin_cache[batch.positions], k_norm, eps), v], dim=1)
    columns = (batch.plan.rows, batch.plan.offsets[:-1], batch.first, batch.counts)
    for row, offset, first, count in zip(*(column.tolist() for column in columns), strict=True):
        kept = torch.arange(max(count - cache.shape[3], 0) if window else 0, count, device=kv.device)
        pages, indices = _cache_indices(cache, batch.page_table, row, first + kept, window)
        cache[pages, :, :, indices] = entries[offset + kept]


def attend_block(
    qkv: Tensor,
    cache: Tensor,
    rows: Rows,
    row_ids: Tensor,
    cos_sin_cache: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    eps: float,
    window: int,
    causal: bool,
    *,
    floors: Tensor | None = None,
) -> Tensor:
    _, _, kv_heads, _, head_size = cache.shape
    blocks = qkv.view(len(row_ids), len(qkv) // len(row_ids), -1, head_size)
    size = blocks.shape[1]
    heads = blocks.shape[2] - 2 * kv_heads
    out = qkv.new_zeros(len(row_ids), size, heads, head_size)
    for i, row in enumerate(row_ids.tolist()):
        if rows.finish[row] != LIVE:
            continue
        anchor = int(rows.length[row]) - 1
        first_valid = 0 if floors is None else int(floors[row])
        positions = torch.arange(
            max(anchor - window + 1, first_valid) if window else first_valid, anchor + size, device=qkv.device
        )
        past = positions[:-size]
        own = positions[-size:]
        pages, indices = _cache_indices(cache, rows.page_table, row, past, window)
        q, k, v = blocks[i].split([heads, kv_heads, kv_heads], dim=1)
        fresh = torch.stack([rotate(k, cos_sin_cache[own], k_norm, eps), v], dim=1)
        keys, values = torch.cat([cache[pages, :, :, indices], fresh]).permute(1, 2, 0, 3)[:, None].float()
        back = own[:, None] - positions
        visible = (back.abs() < (window or 2**31)) & (back >= (0 if causal else -size))
        queries = rotate(q, cos_sin_cache[own], q_norm, eps).transpose(0, 1)[None].float()
        out[i] = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)[0].transpose(0, 1)
    return out.view(len(qkv), -1)


def convolve_block(x: Tensor, base: Tensor, deltas: Tensor, size: int) -> Tensor:
    taps, channels = base.shape
    kernels = base.float() + deltas.float().repeat_interleave(channels // deltas.shape[2], dim=2)
    blocks = F.pad(x.float().view(-1, size, channels), (0, 0, taps - 1, 0))
    earlier = torch.stack([blocks[:, taps - 1 - tap :][:, :size] for tap in range(taps)], dim=2)
    return (kernels * earlier.flatten(0, 1)).sum(1).to(x.dtype)


def top_candidates(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    scores = logits.nan_to_num(-torch.inf, torch.inf, -torch.inf)
    scores = F.pad(scores, (0, max(count - logits.shape[1], 0)), value=-torch.inf)
    values, indices = (column[:, :count].contiguous() for column in scores.sort(descending=True, stable=True))
    return values, indices.int().masked_fill(values == -torch.inf, 0)


def walk_candidates(
    values: Tensor,
    ids: Tensor,
    gates: Tensor,
    predecessors: Tensor,
    successors: Tensor,
    rows: Rows,
    sampling: Sampling,
    row_ids: Tensor,
) -> Tensor:
    drafts = ids.new_zeros(ids.shape[:2])
    for i, row in enumerate(row_ids.tolist()):
        if rows.finish[row] != LIVE:
            continue
        length = int(rows.length[row])
        token = rows.tokens[row, length - 1]
        for j, candidates in enumerate(ids[i].long()):
            scores = values[i, j] + successors[candidates].float() @ (predecessors[token].float() * gates[i, j].float())
            if sampling.temperature[row] > 0:
                scores = scores / sampling.temperature[row] + gumbel_noise(sampling.seed[row], length + j, candidates)
            drafts[i, j] = token = candidates[scores.nan_to_num(-torch.inf, torch.inf, -torch.inf).argmax()]
    return drafts
