"""RoPE, the KV write and paged attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.layouts import PLAIN_HEADS, Batch, HeadOptions
from enfilade.kernels.reference.arithmetic import PYTORCH, Arithmetic
from enfilade.kernels.reference.dense import rms, rms_norm


def rotate(heads: Tensor, angles: Tensor, norm: Tensor | None, eps: float, math: Arithmetic = PYTORCH) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    normed = heads.float() if norm is None else rms_norm(heads.float(), norm, eps, math)
    a, b, unrotated = normed.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, unrotated], dim=-1).to(heads.dtype)


def to_fp8(x: Tensor, scales: Tensor) -> Tensor:
    """The codes of an FP8 cache."""
    codes = (x / scales).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes.masked_fill(~x.isfinite(), 0x7F)


def sum_squares(qkv: Tensor, q_size: int, k_size: int, factors: tuple[float, float]) -> Tensor:
    parts = qkv[:, : q_size + k_size].float().split([q_size, k_size], dim=1)
    return torch.stack([part.square().sum(1) * factor for part, factor in zip(parts, factors, strict=True)], dim=1)


def _widened(angles: Tensor, head_size: int) -> Tensor:
    """Angles for every pair of the head. The added pairs do not turn."""
    cos, sin = angles.chunk(2, dim=1)
    added = (0, head_size // 2 - cos.shape[1])
    return torch.cat([F.pad(cos, added, value=1), F.pad(sin, added)], dim=1)


def rope_store(
    qkv: Tensor,
    cache: Tensor,
    batch: Batch,
    cos_sin_cache: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    cache_scales: Tensor | None = None,
    options: HeadOptions = PLAIN_HEADS,
    math: Arithmetic = PYTORCH,
) -> Tensor:
    _, _, kv_heads, page_size, head_size = cache.shape
    heads = qkv.view(len(qkv), -1, head_size).float()
    if options.keys_are_values:
        heads = torch.cat([heads, heads[:, -kv_heads:]], dim=1)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if options.mean_squares is not None:
        assert q_norm is not None and k_norm is not None
        q_scale, k_scale = torch.rsqrt(options.mean_squares + eps).T[:, :, None, None]
        q, k = q * q_scale * q_norm.view(-1, head_size), k * k_scale * k_norm.view(-1, head_size)
        q_norm = k_norm = None
    if options.norm_values:
        v = rms(v, eps, math)
    angles = cos_sin_cache[batch.positions]
    if options.half_head_pairs:
        angles = _widened(angles, head_size)
    entries = torch.stack([rotate(k, angles, k_norm, eps, math), v], dim=1)
    entries = entries.to(cache.dtype) if cache_scales is None else to_fp8(entries, cache_scales[:, :, None])
    cache[batch.slots // page_size, :, :, batch.slots % page_size] = entries
    q = rotate(q, angles, q_norm, eps, math)
    if options.query_scales is not None:
        q = q * options.query_scales[batch.positions, None, None]
    return q.to(qkv.dtype)


def paged_attention(
    q: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    cache_scales: Tensor | None = None,
    *,
    window: int = 0,
    sinks: Tensor | None = None,
    math: Arithmetic = PYTORCH,
) -> Tensor:
    page_size = cache.shape[3]
    out = torch.zeros_like(q)
    columns = (batch.plan.rows, batch.plan.offsets[:-1], batch.first, batch.counts)
    for row, offset, first, count in zip(*(column.tolist() for column in columns), strict=True):
        keyless = max(batch.first_key - first, 0)
        offset, first, count = offset + keyless, first + keyless, count - keyless
        if count <= 0:
            continue
        begin, end = max(first - window + 1 if window else 0, batch.first_key), first + count
        pages = cache.index_select(0, batch.page_table[row, begin // page_size : -(-end // page_size)])
        if cache_scales is not None:
            pages = pages.view(torch.float8_e4m3fn).float() * cache_scales[:, :, None, None]
        k, v = pages.permute(1, 2, 0, 3, 4).flatten(2, 3).narrow(2, begin % page_size, end - begin).float()
        visible = None
        if count > 1:
            visible = torch.ones(count, end - begin, dtype=torch.bool, device=q.device).tril(first - begin)
            visible = visible.triu(first - begin - window + 1) if window else visible
        queries = q[offset : offset + count].transpose(0, 1).float()
        out[offset : offset + count] = math.attend(queries, k, v, visible, scale, sinks).transpose(0, 1)
    return out.flatten(1)
