"""Each kernel that Gemma 4, gpt-oss and the sigmoid routers add or vary, at their real shapes."""

import torch

from enfilade.kernels import reference
from enfilade.kernels import triton as tuned
from enfilade.kernels.formats import Layout, Packed
from enfilade.kernels.layouts import Activation, Experts, HeadOptions, NormedUpdate, Router, Scoring
from tests.kernels.scenes import DEVICE, make_plan, make_rows, randn


def call_every_op(dtype):
    def empty(*shape, dtype=dtype):
        return torch.empty(*shape, dtype=dtype, device=DEVICE)

    batch = reference.prepare(make_rows([9, 99]), make_plan([1], 1, [(2, 0, 70)]), 16)
    layers = (16, 2, 256, 1024, None), (4, 8, 512, 0, None), (8, 8, 64, 128, randn(64))
    for kv_heads, group, size, window, sinks in layers:
        for cache_dtype, scales in (dtype, None), (torch.uint8, randn(2, kv_heads)):
            cache = empty(1, 2, kv_heads, 16, size, dtype=cache_dtype)
            tuned.paged_attention(
                empty(71, kv_heads * group, size), cache, batch, 1, scales, window=window, sinks=sinks
            )
    rope = empty(1, 2, 4, 16, 512), batch, randn(1, 128)
    tuned.rope_store(empty(71, 36 * 512), *rope, *randn(2, 512), 0.1, None, HeadOptions(True, True, True))
    across_heads = HeadOptions(
        query_scales=randn(1), mean_squares=tuned.sum_squares(empty(71, 8192), 6144, 1024, (1, 1))
    )
    tuned.rope_store(empty(71, 12 * 512), *rope, *randn(2, 2048), 0.1, None, across_heads)

    update = NormedUpdate((empty(1, 2816), randn(1, 2816)), randn(2816), randn(2, 2816), randn(1))
    tuned.sandwich_norm(randn(1, 2816), update, randn(3, 2816), 0.1, dtype)
    tuned.soft_cap(randn(1, 2048), 30)

    def mxfp4(outputs):
        codes, scales = (empty(2, outputs, 2880 // size, dtype=torch.uint8) for size in (2, 32))
        return Packed(Layout.MXFP4, codes, scales, 32)

    extras = {"logit_bias": randn(32), "expert_scales": randn(32), "groups": 4, "top_groups": 2, "gates_shared": True}
    router = Router(empty(33, 2880), 4, Scoring.SIGMOID, True, **extras)
    experts = Experts(mxfp4(5760), mxfp4(2880), 0, 32, 7, None, Activation.SWIGLU_OAI, randn(2, 5760), randn(2, 2880))
    for x in empty(1, 2880), empty(64, 2880):
        tuned.fused_moe(x, tuned.route(x, router, None), experts, float32=True)
