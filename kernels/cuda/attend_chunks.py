"""Hopper's attention for prefill chunks. Triton cannot run a softmax beside the tensor cores, and this kernel does."""

import logging
from functools import cache, lru_cache

import torch
from torch import Tensor

from enfilade.kernels import backends
from enfilade.kernels.cuda import driver
from enfilade.kernels.cuda.kernel import HOPPER, Kernel
from enfilade.kernels.cuda.nvrtc import find_nvrtc
from enfilade.kernels.errors import KernelError
from enfilade.kernels.layouts import Batch

SIZE, BOX = 128, 16
_KINDS = {torch.float16: 1, torch.bfloat16: 2}
ATTEND_CHUNKS = Kernel(
    "cuda/attend_chunks.cu", target=HOPPER, where=lambda KIND, FP8, INVARIANT: not (FP8 and INVARIANT),
    KIND=_KINDS.values(), FP8=(0, 1), INVARIANT=(0, 1),
)  # fmt: skip


def takes(q: Tensor, pages: Tensor) -> bool:
    fits = q.shape[2] == SIZE and q.dtype in _KINDS and pages.shape[3] % BOX == 0
    aligned = (q.data_ptr() | pages.data_ptr() | pages.itemsize * pages.stride(0)) % 16 == 0
    return fits and aligned and _serves(q.device, q.dtype, pages.dtype == torch.uint8, backends.chosen.invariant)


@cache
def _serves(device: torch.device, dtype: torch.dtype, fp8: bool, invariant: bool) -> bool:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0) or not find_nvrtc(HOPPER):
        return False
    try:
        # An empty grid only loads it.
        ATTEND_CHUNKS((0,), torch.empty(0, device=device), KIND=_KINDS[dtype], FP8=fp8, INVARIANT=invariant)
    except KernelError as error:
        logging.getLogger("enfilade").warning("Prefills will use Triton's slower attention: %s", error)
        return False
    return True


@lru_cache(1024)
def _boxes(device: torch.device, address: int, pages: int, rows: int, stride: int) -> bytes:
    """The TMA descriptor of the cache, whose boxes land in the layout of `tile_ring.cuh`.

    That is the first halves of eight rows, their second halves, and then the next eight rows.
    """
    driver.use_device(device.index)
    sizes = (SIZE // 2, 8, 2, rows // 8, pages)
    strides = (2 * SIZE, SIZE, 16 * SIZE, 2 * stride)
    return driver.describe_tensor(address, sizes, strides, (*sizes[:3], BOX // 8, 1))


def attend_chunks(
    q: Tensor, pages: Tensor, cache_scales: Tensor | None, out: Tensor, batch: Batch, scale: float, sequences: range,
    num_sms: int,
) -> None:  # fmt: skip
    """`scale` includes log2(e), since scores are in base 2."""
    count, _, kv_heads, page_size, _ = pages.shape
    plan = batch.plan
    table = batch.page_table
    fp8 = cache_scales is not None  # Then the kernel does not use the TMA.
    boxes = b"" if fp8 else _boxes(q.device, pages.data_ptr(), count, 2 * kv_heads * page_size, pages.stride(0))
    ATTEND_CHUNKS(
        (num_sms,), q, pages, out, table, plan.rows, plan.offsets, batch.first, batch.counts, boxes, pages.stride(0),
        page_size.bit_length() - 1, table.stride(0), sequences.start, len(sequences), kv_heads, q.shape[1] // kv_heads,
        scale, cache_scales, KIND=_KINDS[q.dtype], FP8=fp8, INVARIANT=backends.chosen.invariant,
    )  # fmt: skip
