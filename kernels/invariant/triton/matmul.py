"""Matmuls for every format, in which a leaf of K is one chain of tensor-core instructions from zero.

Such a chain has the same bits in tiles of any shape. A column-parallel matmul is one leaf. A row-parallel one has
several, which few rows compute side by side, and many rows in turn.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from enfilade.kernels.formats import Matrix, layout_of
from enfilade.kernels.invariant.trees import add_leaves, bound_of
from enfilade.kernels.invariant.triton import tree_tiles, tree_warps
from enfilade.kernels.invariant.triton.tiles import Tiles, choose_tiles
from enfilade.kernels.layouts import Activation, Leaves
from enfilade.kernels.triton import gated_tiles
from enfilade.kernels.triton.launching import cdiv, gpu_info, kernel, launch, prefetch
from enfilade.kernels.triton.projections import norm_rows, store_tile, tile_channels
from enfilade.kernels.triton.tiling import finished
from enfilade.kernels.triton.unpacking import PLAIN, Weight, load_tile, operand, row_factors, word_pointers


@triton.jit
def _multiply_leaf(
    w: Weight, channels: tl.tensor, rows: tl.tensor, used: tl.tensor, begin: tl.tensor, end: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Float32 [channels, rows], over the columns in [begin, end). `rows` are pointers.

    A packed weight is decoded in whole steps, so its columns outside the leaf meet zeros, which change no bit.
    """
    dtype: tl.constexpr = rows.dtype.element_ty
    acc = tl.zeros((channels.shape[0], rows.shape[0]), tl.float32)
    for start in range(begin if w.LAYOUT == PLAIN else begin // BLOCK_K * BLOCK_K, end, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        if w.LAYOUT == PLAIN:
            inside = k < end
            tile = tl.load(w.codes + channels.to(tl.int64)[:, None] * w.COLUMNS + k, inside, 0.0)
        else:
            inside = (k >= begin) & (k < end)
            tile = load_tile(w, channels, start // BLOCK_K, BLOCK_K, dtype)
        inputs = tl.load(rows[:, None] + k, used[:, None] & inside, 0.0)
        acc = tl.dot(tile, tl.trans(inputs), acc, input_precision="ieee")
        if w.LAYOUT != PLAIN:
            acc = finished(acc)
    # After a loop of one step, the compiler would otherwise move the caller's next addition into the dot.
    return finished(acc) * row_factors(w, channels[:, None], dtype)


@kernel("x", "w", "out", "stride", "out_stride")
def _multiply_leaves(
    x: tl.tensor, w: Weight, bias: tl.tensor, out: tl.tensor, tokens: tl.tensor, stride: tl.tensor,
    out_stride: tl.tensor, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, BOUNDS: tl.constexpr, UNIT: tl.constexpr,
    LEAVES: tl.constexpr, IN_TURN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program adds up a subtree of `IN_TURN` leaves. With several subtrees, `out` is [subtrees, tokens, channels].

    `OUTPUTS` is one group's. `BOUNDS` count `UNIT` columns, which tells the compiler how the loads are aligned.
    """
    SUBTREES: tl.constexpr = LEAVES // IN_TURN
    group, subtree, tile = tl.program_id(2) // SUBTREES, tl.program_id(2) % SUBTREES, tl.program_id(1)
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = group * OUTPUTS + tile_channels(tile, OUTPUTS, BLOCK_N, ACTIVATION)
    starts, leaf = x + rows * stride + group * w.COLUMNS, subtree * IN_TURN
    if PDL:
        words = bound_of(BOUNDS, LEAVES, leaf) * UNIT * w.BITS // 16 + tl.arange(0, 4)[None, :] * 64
        prefetch(word_pointers(w, channels[:, None]) + tl.minimum(words, w.COLUMNS * w.BITS // 16 - 1))
        gdc_wait()
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for _ in range(2 if IN_TURN >= 8 else 1):
        four = tl.zeros_like(total)
        for _ in range(2 if IN_TURN >= 4 else 1):
            two = tl.zeros_like(total)
            for _ in range(2 if IN_TURN >= 2 else 1):
                begin, end = bound_of(BOUNDS, LEAVES, leaf) * UNIT, bound_of(BOUNDS, LEAVES, leaf + 1) * UNIT
                one = _multiply_leaf(w, channels, starts, rows < tokens, begin, end, BLOCK_K)
                if bias is not None:
                    one += tl.load(bias + channels[:, None], leaf == 0, 0.0)
                two += one
                leaf += 1
            four += two
        total += four
    if PDL:
        gdc_launch_dependents()
    targets = out + (subtree * tokens + rows) * out_stride + group * OUTPUTS
    store_tile(total, targets, rows < tokens, tile, OUTPUTS, ACTIVATION)


def _multiply(
    x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor, leaves: Leaves, tiles: Tiles, groups: int = 1,
    activation: Activation = Activation.NONE,
) -> None:  # fmt: skip
    x = x if x.stride(1) == 1 else x.contiguous()
    count = len(leaves) - 1
    unit = math.gcd(16, *leaves)
    grid = cdiv(len(x), tiles.rows), cdiv(weight.shape[0] // groups, tiles.channels), groups * count // tiles.in_turn
    launch(
        _multiply_leaves, grid, x, operand(weight), bias, out, len(x), x.stride(0), out.stride(-2),
        out.shape[-1] // groups, activation.value, tuple(bound // unit for bound in leaves), unit, count,
        tiles.in_turn, tiles.channels, tiles.rows, tiles.step, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


def _suits_persistent_tiles(x: Tensor, weight: Tensor, out: Tensor, activation: Activation) -> bool:
    tile_channels = 2 * gated_tiles.BLOCK_N.value
    tiles = len(x) // gated_tiles.BLOCK_M.value * (len(weight) // tile_channels)
    if (
        len(x) < 256
        or 3 * tiles < 2 * gpu_info(x.device).num_sms
        or not (activation or len(weight) % tile_channels == 0)
    ):
        return False
    takes_out = out.dtype == x.dtype and out.stride(0) % 8 == out.data_ptr() % 16 == 0
    return takes_out and gated_tiles.tma_reads(x, weight)


def _one_leaf(
    x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor, groups: int, activation: Activation
) -> Tensor:
    if not out.numel():
        return out
    if (
        isinstance(weight, Tensor)
        and bias is None
        and groups == 1
        and _suits_persistent_tiles(x, weight, out, activation)
    ):
        return gated_tiles.gated_tiles(x, weight, out, activation)
    tiles = choose_tiles(x, layout_of(weight), weight.shape[0], 1)
    _multiply(x, weight, bias, out, (0, weight.shape[1]), tiles, groups, activation)
    return out


def project(x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor, groups: int) -> Tensor:
    return _one_leaf(x, weight, bias, out, groups, Activation.NONE)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    return project(x, weight, bias, x.new_empty(len(x), len(weight)) if out is None else out, 1)


def gated_linear(x: Tensor, weight: Matrix, bias: Tensor | None, activation: Activation = Activation.SILU) -> Tensor:
    return _one_leaf(x, weight, bias, x.new_empty(len(x), weight.shape[0] // 2), 1, activation)


def norm_project(x: Tensor, norm: Tensor, eps: float, weight: Matrix) -> Tensor:
    normed = norm_rows(x if x.stride(1) == 1 else x.contiguous(), norm, eps)
    return project(normed, weight, None, x.new_empty(len(x), weight.shape[0]), 1)


def tree_linear(x: Tensor, weight: Matrix, bias: Tensor | None, leaves: Leaves) -> Tensor:
    channels, count = weight.shape[0], len(leaves) - 1
    if not len(x):
        return x.new_empty(0, channels, dtype=torch.float32)
    if isinstance(weight, Tensor) and bias is None and tree_tiles.suits(x, weight, leaves):
        return tree_tiles.tree_tiles(x, weight, leaves)
    if isinstance(weight, Tensor) and tree_warps.suits(x, leaves):
        return tree_warps.tree_warps(x, weight, bias, leaves)
    tiles = choose_tiles(x, layout_of(weight), channels, count)
    subtrees = x.new_empty(count // tiles.in_turn, len(x), channels, dtype=torch.float32)
    _multiply(x, weight, bias, subtrees, leaves, tiles)
    return add_leaves(subtrees)
