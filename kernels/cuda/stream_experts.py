"""Hopper's `fused_moe` for 2 to 32 tokens: two persistent kernels, and no sort."""

from typing import Any

import torch
from torch import Tensor

from enfilade.kernels.cuda.kernel import HOPPER, KINDS, Kernel
from enfilade.kernels.cuda.packed import arguments, scale_type
from enfilade.kernels.cuda.probe import can_build_for_hopper
from enfilade.kernels.formats import Layout, Stack, as_packed
from enfilade.kernels.layouts import Experts, Routes

_JOB_TOKENS, _WARPS, _BOX_BYTES, _UP_OUTPUTS = 8, 8, 128, 16
_MOST_ROUTES = {8: 128, 32: 256}
"""For up to so many tokens."""
_MOST_EXPERTS = 512
_MOST_MEAN_TOKENS = 4
"""Of an expert. With more, many would be read twice."""
_LAYOUTS = Layout.PLAIN, Layout.FP8, Layout.MXFP4


def _has_formats(LAYOUT: Layout, SCALES: int, SHARED_LAYOUT: Layout, SHARED_SCALES: int, **_: int) -> bool:
    return (LAYOUT is Layout.FP8) == bool(SCALES) and (SHARED_LAYOUT is Layout.FP8) == bool(SHARED_SCALES)


_FORMATS: dict[str, Any] = {
    "KIND": KINDS.values(), "LAYOUT": _LAYOUTS, "SCALES": range(4), "SHARED_LAYOUT": _LAYOUTS,
    "SHARED_SCALES": range(4), "TOKENS": _MOST_ROUTES,
}  # fmt: skip
UP = Kernel("cuda/stream_experts_up.cu", target=HOPPER, where=_has_formats, overlaps=True, **_FORMATS)
DOWN = Kernel("cuda/stream_experts_down.cu", target=HOPPER, where=_has_formats, overlaps=True, **_FORMATS, TILES=(1, 2))


def _streams(weight: Stack, least_boxes: int) -> bool:
    """Whether its rows are whole boxes, and a half of a box has its scales in one aligned word."""
    packed, columns = as_packed(weight), weight.shape[-1]
    boxes, rest = divmod(columns * packed.layout.bits // 8, _BOX_BYTES)
    if rest or boxes < least_boxes or packed.codes.data_ptr() % 16 or packed.row_scales is not None:
        return False
    if packed.scales is None:
        return packed.layout is Layout.PLAIN
    fits = packed.scales.data_ptr() % 4 == 0 and packed.scales.shape[-1] * packed.scales.itemsize % 4 == 0
    whole_groups = packed.layout is Layout.MXFP4 or (packed.group >= 64 and columns % packed.group == 0)
    return packed.layout in _LAYOUTS and fits and whole_groups and packed.scales.nbytes < 2**32


def _same_format(w13: Stack, w2: Stack) -> bool:
    first, second = as_packed(w13), as_packed(w2)
    return (first.layout, scale_type(first)) == (second.layout, scale_type(second))


def takes(x: Tensor, routes: Routes, experts: Experts) -> bool:
    tokens, top_k = routes.experts.shape
    most_tokens = 16 if isinstance(experts.w13, Tensor) else 32  # With more, the sorted kernels are as fast.
    if not 1 < tokens <= most_tokens or x.dtype not in KINDS or x.data_ptr() % 16 or not can_build_for_hopper(x.device):
        return False
    most_routes = min(_MOST_ROUTES[8 if tokens <= 8 else 32], _MOST_MEAN_TOKENS * experts.total)
    if tokens * top_k > most_routes or experts.w13.shape[0] > _MOST_EXPERTS:
        return False
    pairs = [(experts.w13, experts.w2), *([experts.shared] if experts.shared else [])]
    suit = all(_same_format(w13, w2) and _streams(w13, _WARPS) and _streams(w2, 1) for w13, w2 in pairs)
    return suit and experts.w13_bias is None and experts.w2_bias is None


def stream_experts(x: Tensor, routes: Routes, experts: Experts, out: Tensor, num_sms: int) -> Tensor:
    """For contiguous tensors."""
    tokens, size = x.shape
    top_k, count = routes.experts.shape[1], experts.w13.shape[0]
    shared_w13, shared_w2 = experts.shared or (None, None)
    width, shared_width = experts.w2.shape[2], 0 if shared_w2 is None else shared_w2.shape[1]
    routed, shared = as_packed(experts.w13), as_packed(experts.w13 if shared_w13 is None else shared_w13)
    macros = {"KIND": KINDS[x.dtype], "TOKENS": 8 if tokens <= 8 else 32}
    macros |= {"LAYOUT": routed.layout, "SCALES": scale_type(routed)}
    macros |= {"SHARED_LAYOUT": shared.layout, "SHARED_SCALES": scale_type(shared)}
    shared_jobs = -(-tokens // _JOB_TOKENS) if shared_width else 0
    routing = routes.experts, tokens, top_k, experts.first, count, shared_jobs
    hidden = x.new_empty((shared_jobs + tokens * top_k) * _JOB_TOKENS, max(width, shared_width))

    # W13's first blocks take the shared expert, and so fewer routed items.
    blocks, shared_items = 2 * num_sms, shared_jobs * shared_width // _UP_OUTPUTS
    sharing = min(shared_items, num_sms)
    head_start = -(-shared_items // sharing) + 1 if sharing else 0  # Their rings also drain in between.
    UP(
        (blocks,), x, hidden, *arguments(experts.w13), *arguments(shared_w13), size, width, shared_width,
        experts.activation, float(experts.limit), sharing, head_start, *routing, **macros,
    )  # fmt: skip
    # W2's blocks take two tiles if that gives nearly every SM one block. Otherwise two blocks fit an SM.
    tiles = 2 if 0.75 * num_sms <= size // 32 <= num_sms else 1
    DOWN(
        (size // (16 * tiles),), hidden, out, *arguments(experts.w2), *arguments(shared_w2), routes.weights,
        routes.shared_weights, size, width, shared_width, out.dtype == torch.float32, *routing, **macros, TILES=tiles,
    )  # fmt: skip
    return out
