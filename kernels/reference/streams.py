"""Hyper-connections: a residual of several streams, mixed by a doubly stochastic matrix around each sublayer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.layouts import HyperConnection, Update
from enfilade.kernels.reference.dense import rms, rms_norm


def spread(streams: Tensor, update: Update) -> None:
    streams.copy_(update.gates.mT @ torch.cat([streams, update.values[:, None]], dim=1))


def hyper_connection(streams: Tensor, update: Update | None, hyper: HyperConnection) -> tuple[Tensor, Tensor]:
    if update:
        spread(streams, update)
    n = streams.shape[1]
    base = hyper.base
    scale = hyper.scale
    eps = hyper.gate_eps
    mixes = F.linear(rms(streams.flatten(1), hyper.eps), hyper.fn)
    pre = (scale[0] * mixes[:, :n] + base[:n]).sigmoid() + eps
    collapsed = (pre[:, :, None] * streams).sum(1)
    normed = rms_norm(collapsed, hyper.norm, hyper.eps).to(hyper.norm.dtype)
    if len(base) == n:
        return normed, collapsed
    post = 2 * (scale[1] * mixes[:, n : 2 * n] + base[n : 2 * n]).sigmoid()
    mix = (scale[2] * mixes[:, 2 * n :] + base[2 * n :]).view(-1, n, n).softmax(2) + eps
    for axis in (1, *(2, 1) * (hyper.iterations - 1)):
        mix /= mix.sum(axis, keepdim=True) + eps
    return normed, torch.cat([mix, post[:, None]], dim=1)
