"""Dense matmuls, in the order of `chains.cuh`. Any but `tree_linear` has one leaf."""

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.cuda.kernel import Kernel
from enfilade.kernels.formats import Layout, Matrix, layout_of
from enfilade.kernels.invariant.sm70.leaves import leaf_arguments
from enfilade.kernels.layouts import Activation, Leaves, Router, Routes
from enfilade.kernels.sm70.matmul import aligned, matmul_arguments
from enfilade.kernels.triton.launching import cdiv, gpu_info
from enfilade.kernels.triton.norms import add_norm
from enfilade.kernels.triton.routing import choose_experts

SLAB = 1024
"""Tokens whose unfinished subtrees are in memory at a time."""
_FEW_CHANNELS, _MANY_TOKENS, _MANY_CHANNELS = 32, 64, 128


def _widest_few(layout: Layout) -> int:
    """A chain of four-bit weights is so long that shared memory holds the inputs of only 8 tokens."""
    return 8 if layout.bits == 4 else 16


def _norms_itself(layout: Layout, tokens: int) -> bool:
    """Whether the matmul's kernel can norm its input. DeepSeek-V4 asks for that as it decodes."""
    return layout is Layout.FP8 and tokens == 1


def _has_few(LAYOUT: Layout, BATCH: int, NORM: int) -> bool:
    return _norms_itself(LAYOUT, BATCH) if NORM else _widest_few(LAYOUT) >= BATCH


FEW = Kernel("invariant/sm70/tree_few.cu", where=_has_few, LAYOUT=Layout, BATCH=(1, 8, 16), NORM=(0, 1))
MANY = Kernel("invariant/sm70/tree_many.cu", LAYOUT=Layout)
NORM_ROWS = Kernel("invariant/sm70/norm_rows.cu")


def _multiply(
    x: Tensor, weight: Matrix, out: Tensor, *, groups: int = 1, bias: Tensor | None = None,
    activation: Activation = Activation.NONE, norm: Tensor | None = None, eps: float = 0.0, leaves: Leaves = (),
    leaf_shift: int = 0,
) -> Tensor:  # fmt: skip
    """Run the kernel that suits the number of tokens. `tree_few.cu` says what `leaf_shift` is."""
    tokens, layout = len(x), layout_of(weight)
    channels, columns = weight.shape[0] // groups, weight.shape[1]
    tree = *leaf_arguments(leaves or (0, columns), columns), leaf_shift
    options = groups, bias, activation, norm, eps
    many_tiles = groups * cdiv(channels, _MANY_CHANNELS) * cdiv(tokens, _MANY_TOKENS)
    if tokens <= 2 * _widest_few(layout) or 2 * many_tiles < gpu_info(x.device).num_sms:
        batch = 1 if tokens == 1 else 8 if tokens <= 8 else _widest_few(layout)
        grid = cdiv(tokens, batch), cdiv(channels, _FEW_CHANNELS), groups
        FEW(grid, *matmul_arguments(x, weight, out, *options), *tree, LAYOUT=layout, BATCH=batch, NORM=norm is not None)
        return out
    levels = tree[0].bit_length() - 1
    slab = min(tokens, SLAB) if levels else tokens
    sizes = cdiv(slab, _MANY_TOKENS) * _MANY_TOKENS, cdiv(channels, _MANY_CHANNELS) * _MANY_CHANNELS
    waiting = x.new_empty(levels, *sizes, dtype=torch.float32)
    for rows, target in zip(x.split(slab), out.split(slab), strict=True):
        grid = cdiv(len(rows), _MANY_TOKENS), cdiv(channels, _MANY_CHANNELS), groups
        MANY(grid, *matmul_arguments(rows, weight, target, *options), *tree, waiting, LAYOUT=layout)
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    return project(x, weight, bias, x.new_empty(len(x), len(weight)) if out is None else out, 1)


def project(x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor, groups: int) -> Tensor:
    return _multiply(x, weight, out, groups=groups, bias=bias)


def gated_linear(x: Tensor, weight: Matrix, bias: Tensor | None, activation: Activation = Activation.SILU) -> Tensor:
    return _multiply(x, weight, x.new_empty(len(x), weight.shape[0] // 2), bias=bias, activation=activation)


def norm_project(x: Tensor, norm: Tensor, eps: float, weight: Matrix) -> Tensor:
    tokens, columns = x.shape
    out = x.new_empty(tokens, weight.shape[0])
    if columns % 8 or {x.dtype, norm.dtype} != {torch.float16}:
        return _multiply(add_norm(x.float().contiguous(), None, norm, eps), weight, out)
    x, norm = aligned(x), aligned(norm[None])
    if _norms_itself(layout_of(weight), tokens):
        return _multiply(x, weight, out, norm=norm, eps=eps)
    NORM_ROWS((tokens,), x, norm, normed := x.new_empty(tokens, columns), x.stride(0), columns, eps)
    return _multiply(normed, weight, out)


def _in_whole_runs(matrix: Tensor, leaves: Leaves) -> tuple[Tensor, Leaves]:
    """A copy in which zeros fill each leaf up to whole runs of a plain weight, and its leaves."""
    parts = [F.pad(matrix[:, begin:end], (0, (begin - end) % Layout.PLAIN.run)) for begin, end in pairwise(leaves)]
    return torch.cat(parts, dim=1), (0, *accumulate(part.shape[1] for part in parts))


def tree_linear(x: Tensor, weight: Matrix, bias: Tensor | None, leaves: Leaves) -> Tensor:
    columns = x.shape[1]
    leaf_arguments(leaves, columns)  # Slicing would hide bad bounds.
    out = x.new_empty(len(x), weight.shape[0], dtype=torch.float32)
    if leaves[0] == leaves[-1]:  # There may be no columns at all for a kernel to read.
        out.zero_()
        return out if bias is None else out.add_(bias)
    if not any(bound % layout_of(weight).run for bound in leaves):
        return _multiply(x, weight, out, bias=bias, leaves=leaves)
    if isinstance(weight, Tensor):
        (x, _), (weight, leaves) = _in_whole_runs(x, leaves), _in_whole_runs(weight, leaves)
        return _multiply(x, weight, out, bias=bias, leaves=leaves)
    # Two leaves share a run of the packed weight. So each gets a copy of x, with zeros for the others' columns.
    copies = [F.pad(x[:, begin:end], (begin, columns - end)) for begin, end in pairwise(leaves)]
    return _multiply(torch.cat(copies, dim=1), weight, out, bias=bias, leaves=leaves, leaf_shift=columns)


def route(x: Tensor, router: Router, ids: Tensor | None) -> Routes:
    logits = x.new_empty(len(x), len(router.weight), dtype=torch.float32)
    return choose_experts(linear(x, router.weight, None, logits)[:, None], router, ids)
