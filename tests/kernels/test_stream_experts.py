"""Hopper's mixture of experts for 2 to 32 tokens."""

import random

import pytest
import torch

from enfilade.kernels.cuda import stream_experts
from enfilade.kernels.layouts import Activation
from enfilade.kernels.reference import experts as reference
from enfilade.kernels.triton import fused_moe
from tests.kernels.scenes import DEVICE, assert_rows_close
from tests.kernels.test_experts import make_experts, make_tokens

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper", "poisoned_scratch")]


@pytest.mark.parametrize(
    ("dtype", "model"),
    [
        (torch.bfloat16, (4096, 512, "mxfp4", 512, "fp8-block", 64, 64, 6)),
        (torch.float16, (2048, 256, "mxfp4", 256, "fp8-block", 12, 48, 6)),
        (torch.bfloat16, (2048, 768, "plain", 0, None, 40, 40, 8)),
        (torch.float16, (576, 64, "plain", 192, "plain", 512, 512, 8)),
        (torch.bfloat16, (1280, 512, "fp8-block", 256, "fp8-block", 8, 16, 2)),
    ],
)
def test_random_routes_and_options(dtype, model):
    draw, experts = random.Random(0), make_experts(model, dtype)
    for tokens in [2, 3, 8, 9, 16, *([] if model[2] == "plain" else [17, 32])] * 4:
        x, routes = make_tokens(model, tokens, dtype)
        crowded = draw.choice([None, experts.first, (experts.first - 1) % experts.total])
        if crowded is not None:  # All tokens take one expert, which may be another rank's.
            routes.experts[:, draw.choice([0, slice(None)])] = crowded
        if experts.shared and draw.random() < 0.5:
            routes = routes._replace(shared_weights=torch.rand(tokens, device=DEVICE))
        experts = experts._replace(activation=draw.choice([Activation.SILU, Activation.GELU, Activation.SWIGLU_OAI]))
        float32 = draw.random() < 0.5
        assert stream_experts.takes(x, routes, experts)
        actual = fused_moe(x, routes, experts, float32=float32)
        assert_rows_close(actual, reference.fused_moe(x, routes, experts, float32=True), dtype)
        assert all(torch.equal(fused_moe(x, routes, experts, float32=float32), actual) for _ in range(10))


def test_a_rank_whose_experts_nobody_takes_gives_zeros():
    model = (2048, 768, "plain", 0, None, 4, 16, 2)
    experts, (x, routes) = make_experts(model, torch.bfloat16), make_tokens(model, 5, torch.bfloat16)
    routes.experts.fill_(0)
    assert stream_experts.takes(x, routes, experts) and not fused_moe(x, routes, experts).any()
