"""A long prefill's row-parallel matmul on Hopper. It has the bits of `matmul.py`'s, and never stops loading."""

from itertools import pairwise

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from enfilade.kernels.invariant.trees import bound_of
from enfilade.kernels.layouts import Leaves
from enfilade.kernels.triton.gated_tiles import tma_reads
from enfilade.kernels.triton.launching import await_inputs, cdiv, gpu_info, kernel, launch

BLOCK_M, BLOCK_N, BLOCK_K = tl.constexpr(128), tl.constexpr(128), tl.constexpr(64)
STAGES = 5


@kernel("out")
def _tree_tiles(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, tokens: tl.tensor, OUTPUTS: tl.constexpr, BOUNDS: tl.constexpr,
    LEAVES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A persistent kernel, with one loop over its tiles' steps, which `BOUNDS` count.

    Registers hold a leaf and the sums of two and of four. The first four of eight wait in `out`.
    """
    ACROSS: tl.constexpr = (OUTPUTS - 1) // BLOCK_N + 1
    STEPS: tl.constexpr = BOUNDS[LEAVES]
    own_tiles = tl.cdiv(tl.cdiv(tokens, BLOCK_M) * ACROSS - tl.program_id(0), tl.num_programs(0))
    zeros = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    one, two, four, leaf = zeros, zeros, zeros, 0
    await_inputs(PDL)
    for turn in range(own_tiles * STEPS):
        tile, step = tl.program_id(0) + turn // STEPS * tl.num_programs(0), turn % STEPS
        row, output = tile // ACROSS * BLOCK_M, tile % ACROSS * BLOCK_N
        one = tl.dot(x.load([row, step * BLOCK_K]), weight.load([output, step * BLOCK_K]).T, one)
        if step + 1 == bound_of(BOUNDS, LEAVES, leaf + 1):
            two, one, leaf = two + one, zeros, (leaf + 1) % LEAVES
            if leaf % 2 == 0:
                four, two = four + two, zeros
                if leaf % 4 == 0:
                    rows, outputs = row + tl.arange(0, BLOCK_M)[:, None], output + tl.arange(0, BLOCK_N)[None, :]
                    targets, inside = out + rows.to(tl.int64) * OUTPUTS + outputs, (rows < tokens) & (outputs < OUTPUTS)
                    if LEAVES == 8:
                        four += tl.load(targets, inside & (leaf == 0), 0.0)
                    tl.store(targets, four, inside)
                    four = zeros


def suits(x: Tensor, weight: Tensor, leaves: Leaves) -> bool:
    tiles = len(x) // BLOCK_M.value * (len(weight) // BLOCK_N.value)
    whole_steps = leaves[0] == 0 and all(begin < end and end % BLOCK_K.value == 0 for begin, end in pairwise(leaves))
    return 2 * tiles >= gpu_info(x.device).num_sms and whole_steps and tma_reads(x, weight)


def tree_tiles(x: Tensor, weight: Tensor, leaves: Leaves) -> Tensor:
    out = x.new_empty(len(x), len(weight), dtype=torch.float32)
    descriptors = (
        TensorDescriptor.from_tensor(x, [BLOCK_M.value, BLOCK_K.value]),
        TensorDescriptor.from_tensor(weight, [BLOCK_N.value, BLOCK_K.value]),
    )
    tiles = cdiv(len(x), BLOCK_M.value) * cdiv(len(weight), BLOCK_N.value)
    steps = tuple(bound // BLOCK_K.value for bound in leaves)
    launch(
        _tree_tiles, (min(gpu_info(x.device).num_sms, tiles),), out, *descriptors, len(x), len(weight), steps,
        len(leaves) - 1, num_warps=8, num_stages=STAGES,
    )  # fmt: skip
    return out
