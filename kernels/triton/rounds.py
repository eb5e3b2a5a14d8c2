"""The bookkeeping of a round: lay out its tokens, verify, commit and draft. Each program takes one sequence."""

import triton.language as tl
from torch import Tensor

from enfilade.kernels import layouts
from enfilade.kernels.layouts import Batch, Plan, Rows, Sampling, commit_width
from enfilade.kernels.triton.launching import await_inputs, kernel, launch, power_of_two

# Triton keys its disk cache on the constants that a kernel reads only if they are constexpr globals.
SPARE_PAGE = tl.constexpr(layouts.SPARE_PAGE)
LIVE = tl.constexpr(layouts.LIVE)
STOPPED = tl.constexpr(layouts.STOPPED)
AT_LIMIT = tl.constexpr(layouts.AT_LIMIT)
NOT_FINITE = tl.constexpr(layouts.NOT_FINITE)
IS_STOP = tl.constexpr(layouts.IS_STOP)
GENERATED = tl.constexpr(layouts.GENERATED)
ROW = tl.constexpr(layouts.ROW)
GENERATION = tl.constexpr(layouts.GENERATION)
LENGTH = tl.constexpr(layouts.LENGTH)
FINISH = tl.constexpr(layouts.FINISH)
COUNT = tl.constexpr(layouts.COUNT)
VERIFIED = tl.constexpr(layouts.VERIFIED)
NUM_DRAFTS = tl.constexpr(layouts.NUM_DRAFTS)
HEADER = tl.constexpr(layouts.HEADER)


@kernel()
def _prepare(
    tokens: tl.tensor, page_table: tl.tensor, drafts: tl.tensor, lengths: tl.tensor, limits: tl.tensor,
    num_drafts: tl.tensor, finishes: tl.tensor, rows: tl.tensor, offsets: tl.tensor, starts: tl.tensor,
    firsts: tl.tensor, counts: tl.tensor, depths: tl.tensor, ids: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    max_length: tl.tensor, max_pages: tl.tensor, max_drafts: tl.tensor, num_tokens: tl.tensor, num_rounds: tl.tensor,
    num_sampled: tl.tensor, width: tl.tensor, num_rows: tl.tensor, PAGE: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The grid's second axis is the page table. Its programs store the same values everywhere but in `slots`."""
    i, table = tl.program_id(0), tl.program_id(1).to(tl.int64)
    await_inputs(PDL)
    row, offset, end = tl.load(rows + i).to(tl.int64), tl.load(offsets + i), tl.load(offsets + i + 1)
    live, is_round, length = tl.load(finishes + row) == LIVE, i < num_rounds, tl.load(lengths + row)
    drafted = tl.minimum(tl.minimum(tl.load(num_drafts + row), width - 1), tl.load(limits + row) - length - 1)
    first = tl.where(live, tl.where(is_round, length - 1, tl.load(starts + i, ~is_round, 0)), 0)
    count = tl.where(live, tl.where(is_round, 1 + drafted, end - offset), 0)
    tl.store(firsts + i, first)
    tl.store(counts + i, count)
    tl.store(depths + i, tl.where(is_round, count, (live & (i < num_sampled)).to(tl.int32)))

    span = tl.where(i == tl.num_programs(0) - 1, num_tokens, end) - offset
    for start in range(0, span, BLOCK):
        j = start + tl.arange(0, BLOCK)
        real, is_draft, position = j < count, is_round & (j > 0), first + j
        token = tl.load(tokens + row * max_length + position, real & ~is_draft, 0)
        token += tl.load(drafts + row * max_drafts + j - 1, real & is_draft, 0)
        page = tl.load(page_table + (table * num_rows + row) * max_pages + position // PAGE, real, SPARE_PAGE)
        position = tl.where(real, position, 0)
        tl.store(ids + offset + j, token, j < span)
        tl.store(positions + offset + j, position, j < span)
        tl.store(slots + table * num_tokens + offset + j, page * PAGE + position % PAGE, j < span)


def prepare(rows: Rows, plan: Plan, page_size: int) -> Batch:
    sequences = len(plan.rows)
    *tables, num_rows, max_pages = rows.page_table.shape
    slots = plan.rows.new_empty(*tables, plan.num_tokens)
    first, counts, depth = plan.rows.new_empty(3, sequences)
    ids, positions = plan.rows.new_empty(2, plan.num_tokens)
    outputs = first, counts, depth, ids, positions, slots
    launch(
        _prepare, (sequences, *tables), rows.tokens, rows.page_table, rows.drafts, rows.length, rows.limit,
        rows.num_drafts, rows.finish, plan.rows, plan.offsets, plan.starts, *outputs, rows.tokens.shape[1], max_pages,
        rows.drafts.shape[1], plan.num_tokens, plan.num_rounds, plan.num_sampled, plan.width, num_rows, page_size, 512,
    )  # fmt: skip
    return Batch(plan, rows.page_table, *outputs, schedules={})


@kernel()
def _verify(
    picks: tl.tensor, commit: tl.tensor, rows: tl.tensor, depths: tl.tensor, tokens: tl.tensor, drafts: tl.tensor,
    lengths: tl.tensor, limits: tl.tensor, script_ends: tl.tensor, finishes: tl.tensor, generations: tl.tensor,
    marks: tl.tensor, forced: tl.tensor, single: tl.tensor, width: tl.tensor, max_length: tl.tensor,
    max_drafts: tl.tensor, vocabulary: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Judge every position as if it were reached, then cut at the first one that ends the round."""
    i, columns = tl.program_id(0), tl.arange(0, BLOCK)
    j = columns - HEADER
    await_inputs(PDL)
    row, depth = tl.load(rows + i).to(tl.int64), tl.load(depths + i)
    length, sampled = tl.load(lengths + row), (j >= 0) & (j < depth)
    pick = tl.load(picks + i * width + j, sampled, -1)
    scripted = (pick >= 0) & (tl.load(forced + row) != 0) & (length + j < tl.load(script_ends + row))
    token = tl.where(scripted, tl.load(tokens + row * max_length + length + j, scripted, 0), pick)
    mark = marks + row * vocabulary + token
    finish = tl.where(length + j + 1 >= tl.load(limits + row), AT_LIMIT, LIVE)
    finish = tl.where(tl.load(mark, pick >= 0, 0) & IS_STOP != 0, STOPPED, finish)
    finish = tl.where(pick < 0, NOT_FINITE, finish)
    draft = tl.load(drafts + row * max_drafts + j, sampled & (j < depth - 1), -1)
    ends = (finish != LIVE) | (token != draft) | (tl.load(single + row) != 0)
    last = tl.min(tl.where(sampled & ends, j, BLOCK))
    taken = (pick >= 0) & (j <= last)
    count = tl.sum(taken.to(tl.int32))
    tl.atomic_add(mark, GENERATED, taken, sem="relaxed")  # A token may come twice in one round.

    outcome = tl.where(depth > 0, tl.sum(tl.where(j == last, finish, 0)), tl.load(finishes + row))
    record = tl.where(taken, token, 0)
    record = tl.where(columns == ROW, row.to(tl.int32), record)
    record = tl.where(columns == GENERATION, tl.load(generations + row), record)
    record = tl.where(columns == LENGTH, length + count, record)
    record = tl.where(columns == FINISH, outcome, record)
    record = tl.where(columns == COUNT, count, record)
    record = tl.where(columns == VERIFIED, tl.maximum(depth - 1, 0), record)
    tl.store(commit + i * COLUMNS + columns, record, columns < COLUMNS)


def verify(picks: Tensor, rows: Rows, sampling: Sampling, batch: Batch) -> Tensor:
    sampled, width = picks.shape
    max_drafts = rows.drafts.shape[1]
    columns = commit_width(max_drafts)
    commit = picks.new_empty(sampled, columns)
    launch(
        _verify, (sampled,), picks.contiguous(), commit, batch.plan.rows, batch.depth, rows.tokens, rows.drafts,
        rows.length, rows.limit, rows.script_end, rows.finish, rows.generation, sampling.marks, sampling.forced,
        sampling.single, width, rows.tokens.shape[1], max_drafts, sampling.marks.shape[1], columns,
        power_of_two(columns), num_warps=1,
    )  # fmt: skip
    return commit


@kernel()
def _apply_commit(
    commit: tl.tensor, tokens: tl.tensor, drafts: tl.tensor, lengths: tl.tensor, num_drafts: tl.tensor,
    finishes: tl.tensor, generations: tl.tensor, columns: tl.tensor, max_length: tl.tensor, max_drafts: tl.tensor,
    num_rows: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    record, j = commit + tl.program_id(0) * columns, tl.arange(0, BLOCK)
    await_inputs(PDL)
    row = tl.load(record + ROW).to(tl.int64)
    length, count, drafted = tl.load(record + LENGTH), tl.load(record + COUNT), tl.load(record + NUM_DRAFTS)
    # A receive that was aborted leaves any bits at all, and one bad address would cost the rank its CUDA context.
    sound = (row >= 0) & (row < num_rows) & (drafted >= 0) & (drafted <= max_drafts)
    sound = sound & (count >= 0) & (count <= max_drafts + 1) & (length >= tl.maximum(count, 1)) & (length <= max_length)
    if sound & (tl.load(record + GENERATION) == tl.load(generations + row, sound)):
        new_tokens = tl.load(record + HEADER + j, j < count)
        new_drafts = tl.load(record + columns - max_drafts + j, j < max_drafts)
        finish = tl.load(record + FINISH)
        tl.store(tokens + row * max_length + length - count + j, new_tokens, j < count)
        tl.store(drafts + row * max_drafts + j, new_drafts, j < max_drafts)
        tl.store(lengths + row, length)
        tl.store(finishes + row, finish)
        tl.store(num_drafts + row, drafted)


def apply_commit(rows: Rows, commit: Tensor) -> None:
    num_records, columns = commit.shape
    max_drafts = rows.drafts.shape[1]
    launch(
        _apply_commit, (num_records,), commit.contiguous(), rows.tokens, rows.drafts, rows.length, rows.num_drafts,
        rows.finish, rows.generation, columns, rows.tokens.shape[1], max_drafts, len(rows.tokens),
        power_of_two(max_drafts + 1), num_warps=1,
    )  # fmt: skip


@kernel()
def _ngram_draft(
    rows: tl.tensor, tokens: tl.tensor, lengths: tl.tensor, finishes: tl.tensor, drafts: tl.tensor, counts: tl.tensor,
    max_length: tl.tensor, max_drafts: tl.tensor, shortest: tl.tensor, LONGEST: tl.constexpr, DRAFTS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0)
    await_inputs(PDL)
    row = tl.load(rows + i).to(tl.int64)
    text = tokens + row * max_length
    length = tl.where(tl.load(finishes + row) == LIVE, tl.load(lengths + row), 0)
    # A match is ranked by its size in the high word, then by where it ends in the low one.
    ranks = tl.zeros((BLOCK,), tl.int64)
    for start in range(0, length, BLOCK):
        ends = start + tl.arange(0, BLOCK)
        matching, size = ends < length, tl.zeros((BLOCK,), tl.int32)
        for back in tl.static_range(1, LONGEST + 1):
            wanted = tl.load(text + length - back, back <= length, -2)
            matching &= tl.load(text + ends - back, (ends >= back) & (ends < length), -1) == wanted
            size += matching.to(tl.int32)
        ranks = tl.maximum(ranks, size.to(tl.int64) << 32 | ends)
    best = tl.max(ranks)
    found, end, j = best >> 32 >= shortest, best.to(tl.int32), tl.arange(0, DRAFTS)
    following = tl.load(text + end + j % tl.maximum(length - end, 1), found & (j < max_drafts), 0)
    tl.store(drafts + i * max_drafts + j, following, j < max_drafts)
    tl.store(counts + i, tl.where(found, max_drafts, 0))


def ngram_draft(rows: Rows, row_ids: Tensor, shortest: int, longest: int) -> tuple[Tensor, Tensor]:
    sequences = len(row_ids)
    max_drafts = rows.drafts.shape[1]
    drafts = row_ids.new_empty(sequences, max_drafts)
    counts = row_ids.new_empty(sequences)
    launch(
        _ngram_draft, (sequences,), row_ids.contiguous(), rows.tokens, rows.length, rows.finish, drafts, counts,
        rows.tokens.shape[1], max_drafts, shortest, longest, power_of_two(max_drafts), 4096, num_warps=16,
    )  # fmt: skip
    return drafts, counts
