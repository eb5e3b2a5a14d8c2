"""Ops that treat each token alone: the lookup, the residual norm, and RoPE with the KV write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Batch
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two


@kernel("weight", "out")
def _embed(
    ids: tl.tensor, weight: tl.tensor, out: tl.tensor, first_id: tl.tensor, num_ids: tl.tensor,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    local = tl.load(ids + token).to(tl.int64) - first_id
    values = tl.load(weight + local * HIDDEN + columns, (columns < HIDDEN) & (local >= 0) & (local < num_ids), 0.0)
    tl.store(out + token * HIDDEN + columns, values.to(tl.float32), columns < HIDDEN)


def embed(ids: Tensor, weight: Tensor, first_id: int) -> Tensor:
    num_ids, hidden = weight.shape
    out = weight.new_empty(len(ids), hidden, dtype=torch.float32)
    grid = (len(ids), cdiv(hidden, 1024))
    launch(_embed, grid, ids.contiguous(), weight.contiguous(), out, first_id, num_ids, hidden, 1024)
    return out


@kernel("residual", "update", "weight", "out", "stride")
def _add_norm(
    residual: tl.tensor, update: tl.tensor, weight: tl.tensor, out: tl.tensor, stride: tl.tensor, eps: tl.tensor,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    gain = tl.load(weight + columns, inside)
    await_inputs(PDL)
    x = tl.load(residual + token * stride + columns, inside, 0.0)
    if update is not None:
        x += tl.load(update + token * HIDDEN + columns, inside, 0.0).to(tl.float32)
        tl.store(residual + token * stride + columns, x, inside)
    tl.store(out + token * HIDDEN + columns, x * tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * gain.to(tl.float32), inside)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    tokens, hidden = residual.shape
    out = weight.new_empty(tokens, hidden)
    update = None if update is None else update.contiguous()
    block = power_of_two(hidden)
    args = (residual, update, weight, out, residual.stride(0), eps, hidden, block)
    launch(_add_norm, (tokens,), *args, num_warps=min(max(block // 512, 1), 16))
    return out


@triton.jit
def _gains(norm: tl.tensor, dims: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    if norm is None:
        return 1.0, 1.0
    else:
        return tl.load(norm + dims, dims < HALF), tl.load(norm + HALF + dims, dims < HALF)


@kernel("qkv", "cache", "q", "rotation", "q_norm", "k_norm")
def _rope_store(
    qkv: tl.tensor, cache: tl.tensor, q: tl.tensor, positions: tl.tensor, slots: tl.tensor, rotation: tl.tensor,
    q_norm: tl.tensor, k_norm: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a few of one token's heads, be they queries, keys or values."""
    HALF: tl.constexpr = SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    # Loads of one shape share one layout, which saves trips through shared memory.
    dims = tl.broadcast_to(tl.arange(0, BLOCK_HALF)[None, :], (BLOCK_HEADS, BLOCK_HALF))
    in_half = dims < HALF
    inside = (heads < HEADS + 2 * KV_HEADS) & in_half
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    is_key = ~(is_query | is_value)
    q_gains, k_gains = _gains(q_norm, dims, HALF), _gains(k_norm, dims, HALF)
    await_inputs(PDL)

    position, slot = tl.load(positions + token).to(tl.int64), tl.load(slots + token).to(tl.int64)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * SIZE + dims
    a = tl.load(source, inside, 0.0).to(tl.float32)
    b = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    cos = tl.load(rotation + position * SIZE + dims, in_half)
    sin = tl.load(rotation + position * SIZE + HALF + dims, in_half)
    scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / SIZE + eps)
    if q_norm is not None:
        a, b = tl.where(is_query, a * scale * q_gains[0], a), tl.where(is_query, b * scale * q_gains[1], b)
    if k_norm is not None:
        a, b = tl.where(is_key, a * scale * k_gains[0], a), tl.where(is_key, b * scale * k_gains[1], b)
    a, b = tl.where(is_value, a, a * cos - b * sin), tl.where(is_value, b, b * cos + a * sin)

    to_q = q + (token * HEADS + heads) * SIZE + dims
    tl.store(to_q, a, inside & is_query)
    tl.store(to_q + HALF, b, inside & is_query)
    # A page holds its key heads and then its value heads, in the same order as `qkv`.
    to_cache = cache + slot // PAGE * PAGE_STRIDE + ((heads - HEADS) * PAGE + slot % PAGE) * SIZE + dims
    tl.store(to_cache, a, inside & ~is_query)
    tl.store(to_cache + HALF, b, inside & ~is_query)


def rope_store(
    qkv: Tensor, cache: Tensor, batch: Batch, rotation: Tensor, q_norm: Tensor | None, k_norm: Tensor | None, eps: float
) -> Tensor:
    _, _, kv_heads, page_size, size = cache.shape
    tokens, all_heads = qkv.shape[0], qkv.shape[1] // size
    heads = all_heads - 2 * kv_heads
    q = qkv.new_empty(tokens, heads, size)
    launch(
        _rope_store, (tokens, cdiv(all_heads, 8)),
        qkv.contiguous(), cache, q, batch.positions, batch.slots, rotation.contiguous(), q_norm, k_norm, eps,
        heads, kv_heads, size, page_size, cache.stride(0), 8, power_of_two(size // 2), num_warps=2,
    )  # fmt: skip
    return q
