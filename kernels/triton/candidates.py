"""DFlash2's selector: the best few tokens of each row, and a path through them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels import layouts
from enfilade.kernels.layouts import Rows, Sampling
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, on_volta, power_of_two
from enfilade.kernels.triton.scores import INF, flip, gumbel_noise

LIVE = tl.constexpr(layouts.LIVE)
GROUP = tl.constexpr(128)
SWEEP = tl.constexpr(16)
"""Groups for each program of the first pass."""
LAST_OFFSET = tl.constexpr(2**31 - 1)


@triton.jit
def _ordered(scores: tl.tensor) -> tl.tensor:
    """Map NaN to -inf and -0.0 to 0.0, so that scores compare as integers."""
    return tl.where(scores == 0, 0.0, tl.where(scores > -INF, scores, -INF))


@triton.jit
def _best(scores: tl.tensor, offs: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The highest scores and their offsets. Score and offset are packed into one integer, so there are no ties."""
    keys = flip(scores.to(tl.int32, bitcast=True)).to(tl.int64) << 32 | (offs ^ LAST_OFFSET).to(tl.int64)
    best = tl.max(keys)
    chosen = tl.zeros((COUNT,), tl.int64) + best
    for i in range(1, COUNT):
        best = tl.max(tl.where(keys < best, keys, -(2**63)))
        chosen = tl.where(tl.arange(0, COUNT) == i, best, chosen)
    return flip((chosen >> 32).to(tl.int32)).to(tl.float32, bitcast=True), chosen.to(tl.int32) ^ LAST_OFFSET


@kernel("logits", "maxima", "stride")
def _group_maxima(
    logits: tl.tensor, maxima: tl.tensor, stride: tl.tensor, VOCABULARY: tl.constexpr, GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    logits_row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * SWEEP + tl.arange(0, SWEEP)
    offs = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    await_inputs(PDL)
    scores = _ordered(tl.load(logits + logits_row * stride + offs, offs < VOCABULARY, -INF))
    tl.store(maxima + logits_row * GROUPS + groups, tl.max(scores, 1))


@kernel("logits", "maxima", "stride")
def _top_candidates(
    logits: tl.tensor, maxima: tl.tensor, values: tl.tensor, ids: tl.tensor, stride: tl.tensor, count: tl.tensor,
    VOCABULARY: tl.constexpr, GROUPS: tl.constexpr, COUNT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The best COUNT logits all lie in the COUNT groups with the best maxima, so only those are read again."""
    logits_row, groups, i = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS), tl.arange(0, COUNT)
    await_inputs(PDL)
    _, chosen = _best(tl.load(maxima + logits_row * GROUPS + groups, groups * GROUP < VOCABULARY, -INF), groups, COUNT)
    offs = (chosen[:, None] * GROUP + tl.arange(0, GROUP)[None, :]).reshape(COUNT * GROUP)
    scores, found = _best(_ordered(tl.load(logits + logits_row * stride + offs, offs < VOCABULARY, -INF)), offs, COUNT)
    tl.store(values + logits_row * count + i, scores, i < count)
    tl.store(ids + logits_row * count + i, tl.where(scores > -INF, found, 0), i < count)


def top_candidates(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    num_rows, vocabulary = logits.shape
    stride = logits.stride(0)
    sweeps = cdiv(vocabulary, SWEEP.value * GROUP.value)
    groups = power_of_two(max(sweeps * SWEEP.value, count))
    maxima = logits.new_empty(num_rows, groups)
    values = logits.new_empty(num_rows, count)
    ids = torch.empty_like(values, dtype=torch.int32)
    launch(_group_maxima, (num_rows, sweeps), logits, maxima, stride, vocabulary, groups)
    launch(
        _top_candidates,
        (num_rows,),
        logits,
        maxima,
        values,
        ids,
        stride,
        count,
        vocabulary,
        groups,
        power_of_two(count),
    )
    return values, ids


@kernel("gates", "predecessors", "successors")
def _choose_successors(
    values: tl.tensor, ids: tl.tensor, gates: tl.tensor, predecessors: tl.tensor, successors: tl.tensor,
    choices: tl.tensor, row_ids: tl.tensor, tokens: tl.tensor, lengths: tl.tensor, finish: tl.tensor, seeds: tl.tensor,
    temperatures: tl.tensor, max_length: tl.tensor, count: tl.tensor, RANK: tl.constexpr, COUNT: tl.constexpr,
    STEP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """For one position, the best successor of each candidate of the position before. The anchor precedes the first."""
    sequence, j, i = tl.program_id(0), tl.program_id(1), tl.arange(0, COUNT)
    logits_row, inside = sequence.to(tl.int64) * tl.num_programs(1) + j, i < count
    await_inputs(PDL)
    row = tl.load(row_ids + sequence).to(tl.int64)
    after = tl.load(ids + logits_row * count + i, inside, 0)
    before = tl.load(ids + (logits_row - 1) * count + i, inside & (j > 0), 0)
    length, seed, temperature = tl.load(lengths + row), tl.load(seeds + row), tl.load(temperatures + row)
    if tl.load(finish + row) == LIVE:
        before += tl.load(tokens + row * max_length + length - 1, j == 0, 0)
        scores = tl.zeros((COUNT, COUNT), tl.float32)
        for start in range(0, RANK, STEP):
            r = start + tl.arange(0, STEP)[None, :]
            left = tl.load(predecessors + before.to(tl.int64)[:, None] * RANK + r, r < RANK, 0.0).to(tl.float32)
            left *= tl.load(gates + logits_row * RANK + r, r < RANK, 0.0).to(tl.float32)
            right = tl.load(successors + after.to(tl.int64)[:, None] * RANK + r, r < RANK, 0.0).to(tl.float32)
            scores = tl.dot(left, tl.trans(right), scores, input_precision="ieee")
        scores += tl.load(values + logits_row * count + i, inside, -INF)[None, :]
        if temperature > 0:
            scores = tl.div_rn(scores, temperature) + gumbel_noise(seed, length + j, after)[None, :]
        tl.store(choices + logits_row * COUNT + i, tl.argmax(_ordered(scores), 1, tie_break_left=True))


@kernel("choices")
def _walk(
    choices: tl.tensor, ids: tl.tensor, drafts: tl.tensor, row_ids: tl.tensor, finish: tl.tensor, depth: tl.tensor,
    count: tl.tensor, DEPTH: tl.constexpr, COUNT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    first, j, cells = tl.program_id(0).to(tl.int64) * depth, tl.arange(0, DEPTH), tl.arange(0, DEPTH * COUNT)
    await_inputs(PDL)
    table = tl.load(choices + first * COUNT + cells, cells < depth * COUNT, 0)
    live = tl.load(finish + tl.load(row_ids + tl.program_id(0))) == LIVE
    path, choice = tl.zeros((DEPTH,), tl.int32), 0
    for step in range(depth):
        choice = tl.sum(tl.where(cells == step * COUNT + choice, table, 0))
        path = tl.where(j == step, choice, path)
    tl.store(drafts + first + j, tl.load(ids + (first + j) * count + path, live & (j < depth), 0), j < depth)


def walk_candidates(
    values: Tensor,
    ids: Tensor,
    gates: Tensor,
    predecessors: Tensor,
    successors: Tensor,
    rows: Rows,
    sampling: Sampling,
    row_ids: Tensor,
) -> Tensor:
    sequences, depth, count = ids.shape
    ids = ids.contiguous()
    padded = max(power_of_two(count), 16)
    choices = ids.new_empty(sequences, depth, padded)
    drafts = ids.new_empty(sequences, depth)
    launch(
        _choose_successors, (sequences, depth), values.contiguous(), ids, gates.contiguous(), predecessors, successors,
        choices, row_ids, rows.tokens, rows.length, rows.finish, sampling.seed, sampling.temperature,
        rows.tokens.stride(0), count, gates.shape[2], padded, 1024 // padded,
        maxnreg=128 if on_volta(ids.device) else None,
    )  # fmt: skip
    args = (choices, ids, drafts, row_ids, rows.finish, depth, count, power_of_two(depth), padded)
    launch(_walk, (sequences,), *args, num_warps=1)
    return drafts
