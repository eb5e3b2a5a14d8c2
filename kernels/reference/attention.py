"""RoPE, the KV write and paged attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.layouts import Batch
from enfilade.kernels.reference.dense import rms_norm


def rotate(heads: Tensor, angles: Tensor, norm: Tensor | None, eps: float) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    normed = heads.float() if norm is None else rms_norm(heads.float(), norm, eps)
    a, b, unrotated = normed.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, unrotated], dim=-1).to(heads.dtype)


def to_fp8(x: Tensor, scales: Tensor) -> Tensor:
    """The codes of an FP8 cache."""
    codes = (x / scales).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes.masked_fill(~x.isfinite(), 0x7F)


def rope_store(
    qkv: Tensor,
    cache: Tensor,
    batch: Batch,
    cos_sin_cache: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    cache_scales: Tensor | None = None,
) -> Tensor:
    _, _, kv_heads, page_size, head_size = cache.shape
    heads = qkv.view(len(qkv), -1, head_size)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    angles = cos_sin_cache[batch.positions]
    entries = torch.stack([rotate(k.float(), angles, k_norm, eps), v.float()], dim=1)
    entries = entries.to(cache.dtype) if cache_scales is None else to_fp8(entries, cache_scales[:, :, None])
    cache[batch.slots // page_size, :, :, batch.slots % page_size] = entries
    return rotate(q, angles, q_norm, eps)


def paged_attention(q: Tensor, cache: Tensor, batch: Batch, scale: float, cache_scales: Tensor | None = None) -> Tensor:
    page_size = cache.shape[3]
    out = torch.zeros_like(q)
    columns = (batch.plan.rows, batch.plan.offsets[:-1], batch.first, batch.counts)
    for row, offset, first, count in zip(*(column.tolist() for column in columns), strict=True):
        if count == 0:
            continue
        end = first + count
        pages = cache.index_select(0, batch.page_table[row, : -(-end // page_size)])
        if cache_scales is not None:
            pages = pages.view(torch.float8_e4m3fn).float() * cache_scales[:, :, None, None]
        k, v = pages.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, :end].float()
        visible = torch.ones(count, end, dtype=torch.bool, device=q.device).tril(first) if count > 1 else None
        queries = q[offset : offset + count].transpose(0, 1)[None].float()
        attended = F.scaled_dot_product_attention(queries, k, v, visible, scale=scale, enable_gqa=True)
        out[offset : offset + count] = attended[0].transpose(0, 1)
    return out.flatten(1)
