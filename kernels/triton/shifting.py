"""Pairs each token with the hidden state before it, for MTP and EAGLE heads. A program takes a part of one token."""

import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Batch
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch

BLOCK = tl.constexpr(1024)


@kernel("out", "hidden", "kept")
def _shift_hidden(
    out: tl.tensor, hidden: tl.tensor, kept: tl.tensor, page_table: tl.tensor, rows: tl.tensor, offsets: tl.tensor,
    firsts: tl.tensor, counts: tl.tensor, lengths: tl.tensor, sequences: tl.tensor, max_pages: tl.tensor,
    WIDTH: tl.constexpr, KEPT_STRIDE: tl.constexpr, PAGE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A page is written by the step's first token in it, which is the only one that may also read it."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_inputs(PDL)
    sequence = -1
    for start in range(0, sequences, 256):
        i = start + tl.arange(0, 256)
        sequence += tl.sum((tl.load(offsets + i, i < sequences, 2**31 - 1) <= token).to(tl.int32))
    row, first, count = tl.load(rows + sequence).to(tl.int64), tl.load(firsts + sequence), tl.load(counts + sequence)
    index = (token - tl.load(offsets + sequence)).to(tl.int32)
    pages, position, is_real = page_table + row * max_pages, first + index, index < count

    resumes = is_real & (index == 0) & (first > 0)
    page_before = tl.load(pages + tl.maximum(first - 1, 0) // PAGE, resumes, 0).to(tl.int64)
    earlier = tl.load(kept + page_before * KEPT_STRIDE + columns, inside & resumes, 0.0)
    if hidden is not None:
        follows = is_real & (index > 0)
        earlier = tl.where(follows, tl.load(hidden + (token - 1) * WIDTH + columns, inside & follows, 0.0), earlier)
    tl.store(out + token * WIDTH + columns, earlier, inside)

    if hidden is not None:
        accepted_end = tl.minimum(first + count, tl.load(lengths + row) - 1)
        if (position < accepted_end) & ((index == 0) | (position % PAGE == 0)):
            tl.debug_barrier()
            last = tl.minimum(accepted_end, (position // PAGE + 1) * PAGE) - 1
            page = tl.load(pages + position // PAGE).to(tl.int64)
            latest = tl.load(hidden + (token + last - position) * WIDTH + columns, inside)
            tl.store(kept + page * KEPT_STRIDE + columns, latest, inside)


def shift_hidden(hidden: Tensor | None, kept: Tensor, batch: Batch, lengths: Tensor, page_size: int) -> Tensor:
    plan, width = batch.plan, kept.shape[1]
    out = kept.new_empty(plan.num_tokens, width)
    hidden = None if hidden is None else hidden.contiguous()
    launch(
        _shift_hidden, (plan.num_tokens, cdiv(width, BLOCK.value)), out, hidden, kept, batch.page_table, plan.rows,
        plan.offsets, batch.first, batch.counts, lengths, len(plan.rows), batch.page_table.stride(0), width,
        kept.stride(0), page_size, num_warps=4,
    )  # fmt: skip
    return out
