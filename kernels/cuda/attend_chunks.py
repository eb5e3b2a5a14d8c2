"""Hopper's attention for prefill chunks. Triton cannot run a softmax beside the tensor cores, and this kernel does."""

from torch import Tensor

from enfilade.kernels import backends
from enfilade.kernels.cuda.kernel import HOPPER, KINDS, Kernel
from enfilade.kernels.cuda.paged_boxes import describe_pages, fits
from enfilade.kernels.cuda.probe import can_build_for_hopper
from enfilade.kernels.layouts import Batch

SIZE = 128
ATTEND_CHUNKS = Kernel(
    "cuda/attend_chunks.cu", target=HOPPER, where=lambda KIND, FP8, INVARIANT: not (FP8 and INVARIANT),
    KIND=KINDS.values(), FP8=(0, 1), INVARIANT=(0, 1),
)  # fmt: skip


def takes(q: Tensor, pages: Tensor) -> bool:
    return q.shape[2] == SIZE and q.dtype in KINDS and fits(q, pages) and can_build_for_hopper(q.device)


def attend_chunks(
    q: Tensor, pages: Tensor, cache_scales: Tensor | None, out: Tensor, batch: Batch, scale: float, sequences: range,
    num_sms: int,
) -> None:  # fmt: skip
    """`scale` includes log2(e), since scores are in base 2."""
    _, _, kv_heads, page_size, _ = pages.shape
    plan = batch.plan
    table = batch.page_table
    fp8 = cache_scales is not None  # Then the kernel does not use the TMA.
    boxes = b"" if fp8 else describe_pages(pages)
    ATTEND_CHUNKS(
        (num_sms,), q, pages, out, table, plan.rows, plan.offsets, batch.first, batch.counts, boxes, pages.stride(0),
        page_size.bit_length() - 1, table.stride(0), sequences.start, len(sequences), kv_heads, q.shape[1] // kv_heads,
        scale, cache_scales, KIND=KINDS[q.dtype], FP8=fp8, INVARIANT=backends.chosen.invariant,
    )  # fmt: skip
