"""Gated DeltaNet, one token after another."""

import torch
from torch import Tensor

from enfilade.kernels.layouts import Batch, DeltaNet, DeltaState
from enfilade.kernels.reference.arithmetic import PYTORCH, Arithmetic
from enfilade.kernels.reference.dense import rms_norm

L2_EPS = 1e-6


def _convolve(x: Tensor, taps: Tensor, ring: Tensor, first: int, math: Arithmetic) -> Tensor:
    """The causal convolution and SiLU of a sequence's tokens, whose end then enters the ring."""
    positions = torch.arange(first - len(taps) + 1, first + len(x), device=x.device)
    earlier = positions[: len(taps) - 1]
    window = torch.cat([torch.where(earlier[:, None] >= 0, ring[earlier % len(ring)], 0), x]).float()
    kept = min(len(x), len(ring))
    ring[positions[-kept:] % len(ring)] = x[-kept:]
    return math.silu(math.sum(window.unfold(0, len(taps), 1) * taps.T, -1))


def _advance(matrix: Tensor, record: Tensor) -> Tensor:
    """Apply one token's key, delta and decay."""
    key, delta, decay = record.split([*matrix.shape[1:], 1], dim=1)
    return matrix * decay[:, None] + key[:, :, None] * delta[:, None]


def replay(state: DeltaState, row: int, first: int) -> Tensor:
    """A row's S after the tokens before `first`."""
    matrix, behind = state.matrix[row], first - state.position[row]
    for t, record in enumerate(state.pending[row, :, : int(behind.max())].unbind(1)):
        matrix = torch.where((t < behind)[:, None, None], _advance(matrix, record), matrix)
    return matrix


def gated_delta(x: Tensor, net: DeltaNet, state: DeltaState, batch: Batch, math: Arithmetic = PYTORCH) -> Tensor:
    _, heads, key_size, size = state.matrix.shape
    channels = net.taps.shape[1]
    plan = batch.plan
    keys = (channels - heads * size) // 2
    out = x.new_zeros(len(x), heads * size)
    columns = (plan.rows, plan.offsets[:-1], batch.first, batch.counts)
    for i, (row, offset, first, count) in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
        if count == 0:
            continue
        qkv, z, b, a = x[offset : offset + count].split([channels, heads * size, heads, heads], dim=1)
        q, k, v = _convolve(qkv, net.taps, state.ring[row], first, math).split([keys, keys, heads * size], dim=1)
        q, k = (part.view(count, -1, key_size).repeat_interleave(heads * key_size // keys, 1) for part in (q, k))
        q, k = (part * torch.rsqrt(math.sum(part.square(), -1, keepdim=True) + L2_EPS) for part in (q, k))
        q, k, v = (part.to(x.dtype).float() for part in (q, k, v.view(count, heads, size)))
        beta = math.sigmoid(b.float())[..., None]
        decay = torch.exp(-net.rates * math.softplus(a.float() + net.step_bias))[..., None]

        replayed = matrix = replay(state, row, first)
        records = []
        mixed = []
        for t in range(count):
            delta = beta[t] * (v[t] - decay[t] * math.sum(k[t, :, :, None] * matrix, 1))
            records.append(torch.cat([k[t], delta, decay[t]], dim=1))
            matrix = _advance(matrix, records[-1])
            mixed.append(math.sum(q[t, :, :, None] * matrix, 1) * key_size**-0.5)
        if i < plan.num_rounds:
            state.matrix[row], state.position[row] = replayed, first
            state.pending[row, :, :count] = torch.stack(records, dim=1)
        else:
            state.matrix[row] = matrix
            state.position[row] = first + count
        normed = rms_norm(torch.stack(mixed), net.norm, net.eps, math)
        out[offset : offset + count] = normed.flatten(1) * math.silu(z.float())
    return out
