"""The sums of squares behind a norm that spans the heads of several shards."""

import torch
import triton.language as tl
from torch import Tensor

from enfilade.kernels.triton.launching import await_inputs, kernel, launch, power_of_two
from enfilade.kernels.triton.sums import pairwise_sum


@kernel()
def _tree_squares(
    qkv: tl.tensor, bounds: tl.tensor, out: tl.tensor, stride: tl.tensor, q_factor: tl.tensor, k_factor: tl.tensor,
    LEAVES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A wider `BLOCK` only adds zeros to a leaf's sum, so shards may differ in it."""
    token, kind = tl.program_id(0).to(tl.int64), tl.program_id(1)
    own_bounds = bounds + kind * (LEAVES + 1) + tl.arange(0, LEAVES)[:, None]
    await_inputs(PDL)
    columns = tl.load(own_bounds) + tl.arange(0, BLOCK)[None, :]
    x = tl.load(qkv + token * stride + columns, columns < tl.load(own_bounds + 1), 0.0).to(tl.float32)
    leaves = pairwise_sum(x * x) * tl.where(kind == 0, q_factor, k_factor)
    tl.store(out + 2 * token + kind, pairwise_sum(leaves))


def tree_squares(qkv: Tensor, bounds: Tensor, widest: int, factors: tuple[float, float]) -> Tensor:
    out = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
    args = qkv, bounds, out, qkv.stride(0), *map(float, factors), bounds.shape[1] - 1, power_of_two(widest)
    launch(_tree_squares, (len(qkv), 2), *args, num_warps=4)
    return out
