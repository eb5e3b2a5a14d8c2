"""Dense matmuls and experts, with the sums that ranks share laid out as a tree."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.formats import Matrix
from enfilade.kernels.invariant.reference.arithmetic import INVARIANT
from enfilade.kernels.invariant.reference.products import product, running_sum
from enfilade.kernels.layouts import Activation, Experts, Leaves, Routes
from enfilade.kernels.reference.dense import activate
from enfilade.kernels.reference.experts import routed_outputs, shared_output
from enfilade.kernels.reference.weights import values_of


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    result = INVARIANT.linear(x, weight, bias)
    return result.to(x.dtype) if out is None else out.copy_(result)


def gated_linear(x: Tensor, weight: Matrix, bias: Tensor | None, activation: Activation = Activation.SILU) -> Tensor:
    gate, up = INVARIANT.linear(x, values_of(weight), bias).tensor_split(2, dim=-1)
    return activate(gate, up, activation, INVARIANT).to(x.dtype)


def _add_pairwise(leaves: Tensor) -> Tensor:
    while len(leaves) > 1:
        leaves = leaves[0::2] + leaves[1::2]
    return leaves[0]


def _by_leaf(matrix: Tensor, leaves: Leaves) -> Tensor:
    """The columns of each leaf, as [leaves, rows, the widest leaf]. Zeros fill the narrower ones."""
    widths = [end - start for start, end in pairwise(leaves)]
    columns = matrix[:, leaves[0] : leaves[-1]]
    if min(widths) == max(widths):
        return columns.unflatten(1, (len(widths), widths[0])).transpose(0, 1)
    return torch.stack([F.pad(leaf, (0, max(widths) - leaf.shape[1])) for leaf in columns.split(widths, dim=1)])


def tree_linear(x: Tensor, weight: Matrix, bias: Tensor | None, leaves: Leaves) -> Tensor:
    sums = product(_by_leaf(x, leaves), _by_leaf(values_of(weight), leaves))
    if bias is not None:
        sums[0] += bias
    return _add_pairwise(sums)


def tree_squares(qkv: Tensor, bounds: Tensor, widest: int, factors: tuple[float, float]) -> Tensor:
    squares = qkv.float().square()
    sums = [
        _add_pairwise(running_sum(_by_leaf(squares, leaves), -1) * factor)
        for leaves, factor in zip(bounds.tolist(), factors, strict=True)
    ]
    return torch.stack(sums, dim=1)


def fused_moe(x: Tensor, routes: Routes, experts: Experts, *, float32: bool = False) -> Tensor:
    outputs = routed_outputs(x, routes, experts, INVARIANT)
    local = routes.experts[:, :, None] - experts.first
    leaves = pairwise(experts.leaves or (0, experts.w2.shape[0]))
    sums = torch.stack([running_sum(outputs.where((local >= start) & (local < end), 0), 1) for start, end in leaves])
    if experts.shared:
        sums[0] += shared_output(x, routes, experts, INVARIANT)
    total = _add_pairwise(sums)
    return total if float32 else total.to(x.dtype)
