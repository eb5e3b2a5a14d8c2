"""The batch-invariant matmuls, experts and attention at real shapes, in each of their tiles."""

import torch

from enfilade.kernels import backends, reference
from enfilade.kernels.formats import Layout, Packed
from enfilade.kernels.invariant import triton as invariant
from enfilade.kernels.layouts import Experts, Routes
from tests.kernels.scenes import DEVICE, make_plan, make_rows, randn


def empty(*shape, dtype):
    return torch.empty(*shape, dtype=dtype, device=DEVICE)


def call_matmuls(dtype, layout):
    group = 16 if layout is Layout.NVFP4 else 32

    def weight(*shape):
        if layout is Layout.PLAIN:
            return empty(*shape, dtype=dtype)
        codes, scales = (empty(*shape[:-1], shape[-1] // size, dtype=torch.uint8) for size in (2, group))
        return Packed(layout, codes, scales, group)

    backends.choose(None, invariant=True)
    for rows in 1, 64, 300, 2048:
        x = empty(rows, 2560, dtype=dtype)
        invariant.gated_linear(x, weight(1536, 2560), None)
        invariant.tree_linear(x, weight(2560, 2560), None, tuple(range(0, 2561, 320)))
    experts = Experts(weight(8, 1536, 2560), weight(8, 2560, 768), 0, 8, torch.inf, None, leaves=tuple(range(9)))
    for rows in 1, 300:
        routes = Routes(empty(rows, 2, dtype=torch.int32), randn(rows, 2))
        invariant.fused_moe(empty(rows, 2560, dtype=dtype), routes, experts, float32=True)


def call_attention(dtype):
    backends.choose(None, invariant=True)
    layers = (4, 128, 0, False), (4, 128, 0, True), (2, 256, 1024, False), (8, 512, 0, False)
    for plan in make_plan([1], 1, [(2, 0, 70)]), make_plan([1], 16):
        batch = reference.prepare(make_rows([9, 99], max_drafts=15), plan, 16)
        for group, size, window, fp8 in layers:
            q = empty(plan.num_tokens, 2 * group, size, dtype=dtype)
            cache = empty(1, 2, 2, 16, size, dtype=torch.uint8 if fp8 else dtype)
            invariant.paged_attention(q, cache, batch, 1, randn(2, 2) if fp8 else None, window=window)
