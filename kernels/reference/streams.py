"""Hyper-connections: a residual of several streams, mixed by a doubly stochastic matrix around each sublayer."""

import torch
from torch import Tensor

from enfilade.kernels.layouts import HyperConnection, Update
from enfilade.kernels.reference.arithmetic import PYTORCH, Arithmetic
from enfilade.kernels.reference.dense import rms, rms_norm


def spread(streams: Tensor, update: Update, math: Arithmetic = PYTORCH) -> None:
    streams.copy_(math.mix(update.gates.mT, torch.cat([streams, update.values[:, None]], dim=1)))


def hyper_connection(
    streams: Tensor, update: Update | None, hyper: HyperConnection, math: Arithmetic = PYTORCH
) -> tuple[Tensor, Tensor]:
    if update:
        spread(streams, update, math)
    n = streams.shape[1]
    base = hyper.base
    scale = hyper.scale
    eps = hyper.gate_eps
    mixes = math.linear(rms(streams.flatten(1), hyper.eps, math), hyper.fn)
    pre = math.sigmoid(scale[0] * mixes[:, :n] + base[:n]) + eps
    collapsed = math.sum(pre[:, :, None] * streams, 1)
    normed = rms_norm(collapsed, hyper.norm, hyper.eps, math).to(hyper.norm.dtype)
    if len(base) == n:
        return normed, collapsed
    post = 2 * math.sigmoid(scale[1] * mixes[:, n : 2 * n] + base[n : 2 * n])
    mix = math.softmax((scale[2] * mixes[:, 2 * n :] + base[2 * n :]).view(-1, n, n), 2) + eps
    for axis in (1, *(2, 1) * (hyper.iterations - 1)):
        mix /= math.sum(mix, axis, keepdim=True) + eps
    return normed, torch.cat([mix, post[:, None]], dim=1)
