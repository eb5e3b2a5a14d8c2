"""What Volta's mixture of experts promises beyond agreeing with the reference."""

import pytest
import torch

from enfilade.kernels.layouts import Activation, Experts, Routes
from enfilade.kernels.reference import experts as reference
from enfilade.kernels.sm70.experts import fused_moe, sorted_moe
from tests.kernels.scenes import DEVICE, assert_rows_close, ints, on_gpu, randint, randn
from tests.kernels.test_experts import (
    AWKWARD,
    EP4,
    PACKED,
    PACKED_SHARED,
    PLAIN_SHARED,
    QWEN,
    TP4,
    TP8,
    full,
    make_experts,
    make_tokens,
)
from tests.kernels.test_projections import make_weight

pytestmark = pytest.mark.usefixtures("volta", "poisoned_scratch")

HALF, BATCHES = torch.float16, (1, 8, 3, 1)
TOP_16 = (72, 40, "plain", 88, "plain", 20, 24, 16)
MANY_EXPERTS = (32, 32, "mxfp4", 0, None, 1100, 1200, 4)
LONG_LINES = (1152, 1056, "mxfp4", 384, "fp8-block", 2, 3, 2)
UNEVEN_STEPS = (2880, 32, "mxfp4", 0, None, 2, 2, 2)
GPT_OSS = (2880, 2880, "mxfp4", 0, None, 32, 32, 4)
GEMMA = (2816, 704, "plain", 0, None, 128, 128, 8)
each_product = pytest.mark.parametrize("tokens", [1, 3, full(40)])
each_plain_product = pytest.mark.parametrize("tokens", [1, full(3), full(40)])


def assert_same_bits(actual, expected):
    assert torch.equal(actual.view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize(
    "model",
    [
        PACKED,
        *map(full, (AWKWARD, PLAIN_SHARED, PACKED_SHARED, TOP_16, MANY_EXPERTS, LONG_LINES)),
        *map(on_gpu, (TP4, TP8, EP4, QWEN)),
    ],
)
def test_router_order_equals_the_sorted_path(model):
    experts = make_experts(model, HALF)
    for tokens in BATCHES:
        x, routes = make_tokens(model, tokens, HALF)
        routes.experts[::2, 0] = experts.first
        actual = fused_moe(x, routes, experts)
        assert_same_bits(actual, sorted_moe(x, routes, experts))
        assert_rows_close(actual, reference.fused_moe(x, routes, experts))


@pytest.mark.parametrize(
    ("model", "activation", "float32", "batches"),
    [
        (PACKED, Activation.SWIGLU_OAI, True, (1,)),
        (UNEVEN_STEPS, Activation.SWIGLU_OAI, False, (1,)),
        full(AWKWARD, Activation.GELU, False, (1, 3, 40, 150)),
        full(PLAIN_SHARED, Activation.GELU, True, (1, 3, 40)),
        on_gpu(GPT_OSS, Activation.SWIGLU_OAI, True, (1, 8, 1000)),
        on_gpu(GEMMA, Activation.GELU, True, (1, 8, 1000)),
    ],
)
def test_both_paths_take_biases_activations_and_shared_weights(model, activation, float32, batches):
    hidden, width, *_, count, _, _ = model
    biases = {"w13_bias": randn(count, 2 * width), "w2_bias": randn(count, hidden, scale=0.3)}
    experts = make_experts(model, HALF)._replace(activation=activation, **biases)
    for tokens in batches:
        x, routes = make_tokens(model, tokens, HALF)
        routes.experts[::2, 0] = experts.first + 1
        routes = routes._replace(shared_weights=randn(tokens).sigmoid())
        actual = fused_moe(x, routes, experts, float32=float32)
        assert actual.dtype == (torch.float32 if float32 else HALF)
        assert_same_bits(actual, sorted_moe(x, routes, experts, float32=float32))
        assert_rows_close(actual, reference.fused_moe(x, routes, experts, float32=float32), HALF)


@pytest.mark.gpu
@pytest.mark.parametrize("model", [TP4, EP4, QWEN])
def test_router_order_equals_the_sorted_path_in_a_replayed_graph(model):
    """The graphs share a pool, and each replay starts by filling its workspace with NaN."""
    experts, pool, graphs = make_experts(model, HALF), torch.cuda.graph_pool_handle(), {}
    for tokens in set(BATCHES):
        x, routes = make_tokens(model, tokens, HALF)
        outputs, graph = [mix(x, routes, experts) for mix in (fused_moe, sorted_moe)], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            for out, mix in zip(outputs, (fused_moe, sorted_moe), strict=True):
                out.copy_(mix(x, routes, experts))
        graphs[tokens] = graph, x, routes, outputs
    for tokens in BATCHES * 3:
        graph, x, routes, outputs = graphs[tokens]
        x.normal_()
        routes.experts.copy_(randint(experts.total, *routes.experts.shape))
        routes.experts[1:, -1] = routes.experts[0, 0]
        graph.replay()
        assert_same_bits(*outputs)
        assert_same_bits(outputs[0], sorted_moe(x, routes, experts))
        assert_rows_close(outputs[0], reference.fused_moe(x, routes, experts))


@pytest.mark.parametrize("model", [PACKED, full(AWKWARD), full(TOP_16)])
@pytest.mark.parametrize("tokens", [9, full(40), full(150)])
def test_the_sorted_path_reads_no_scratch_that_it_did_not_write(model, tokens):
    experts, (x, routes) = make_experts(model, HALF), make_tokens(model, tokens, HALF)
    assert_rows_close(fused_moe(x, routes, experts), reference.fused_moe(x, routes, experts))


@each_product
def test_experts_that_are_not_here_add_nothing(tokens):
    experts, (x, routes) = make_experts(PACKED, HALF)._replace(shared=None), make_tokens(PACKED, tokens, HALF)
    routes.experts.copy_(ints([0, 4, -1, -(2**31), 2**31 - 1])[routes.experts])
    routes.weights.fill_(torch.nan)
    assert not fused_moe(x, routes, experts).any()


@each_product
def test_zero_codes_give_zero_at_any_smaller_scale(tokens):
    experts, (x, routes) = make_experts(PACKED, HALF), make_tokens(PACKED, tokens, HALF)
    scales = torch.arange(3 * 128, device=DEVICE).remainder(113).view(3, 128, 1).to(torch.uint8)
    w2 = experts.w2._replace(codes=torch.zeros_like(experts.w2.codes), scales=scales)
    experts = experts._replace(w2=w2, first=0, shared=None)
    assert not fused_moe(x, routes, experts).any()


@each_product
def test_nan_survives_the_clamps(tokens):
    experts, (x, routes) = make_experts(PACKED, HALF), make_tokens(PACKED, tokens, HALF)
    x[0, 5] = torch.nan
    out = fused_moe(x, routes, experts)
    assert out[0].isnan().all() and out[1:].isfinite().all()


@each_plain_product
@pytest.mark.parametrize("side", [0, 1])
def test_nan_survives_each_clamp_alone(tokens, side):
    w13, w2 = torch.ones(1, 2, 32, 32, dtype=HALF, device=DEVICE), torch.ones(1, 32, 32, dtype=HALF, device=DEVICE)
    w13[0, side, 3, 4] = torch.nan
    routes = Routes(ints([[0]] * tokens), torch.ones(tokens, 1, device=DEVICE))
    assert fused_moe(w2.new_ones(tokens, 32), routes, Experts(w13.flatten(1, 2), w2, 0, 1, 10.0)).isnan().all()


@each_plain_product
@pytest.mark.parametrize(("value", "gain", "expected"), [(32, 32, 2**13), (32, -64, -torch.inf), (256, 0.5, torch.inf)])
def test_an_output_or_hidden_value_past_the_range_is_infinite(tokens, value, gain, expected):
    """The hidden value is `value` squared. A quarter of a saturated output would look like a sound one."""
    w13, w2 = torch.zeros(1, 64, 32, dtype=HALF, device=DEVICE), torch.zeros(1, 32, 32, dtype=HALF, device=DEVICE)
    w13[0, ::32, 0], w2[0, :, 0] = 1, gain
    routes = Routes(ints([[0]] * tokens), torch.full((tokens, 1), 0.25, device=DEVICE))
    assert (fused_moe(w2.new_full((tokens, 32), value), routes, Experts(w13, w2, 0, 1, torch.inf)) == expected).all()


@each_plain_product
@pytest.mark.parametrize("shared_scheme", ["plain", full("mxfp4")])
def test_float32_outputs_may_pass_the_range_of_float16(tokens, shared_scheme):
    """The routed experts' outputs do, and so do the shared one's, in the same kernel or apart."""
    model = (32, 32, "plain", 32, shared_scheme, 2, 2, 2)
    experts, (x, routes) = make_experts(model, HALF), make_tokens(model, tokens, HALF)
    large = experts._replace(w2=experts.w2 * 3e4, limit=100.0)
    routes = routes._replace(shared_weights=randn(tokens).fill_(1e4))
    expected = reference.fused_moe(x * 30, routes, large, float32=True)
    assert expected.abs().median() > 65504
    assert_rows_close(fused_moe(x * 30, routes, large, float32=True), expected, HALF)


def test_what_the_kernels_cannot_do_is_refused():
    experts, (x, routes) = make_experts(AWKWARD, HALF), make_tokens(AWKWARD, 1, HALF)
    with pytest.raises(ValueError, match="at most 16"):
        fused_moe(*make_tokens((*AWKWARD[:-1], 17), 1, HALF), experts)
    with pytest.raises(ValueError, match=r"float16, not torch\.float32"):
        fused_moe(x.float(), routes, experts)
    with pytest.raises(ValueError, match="multiples of 8"):
        fused_moe(x, routes, experts._replace(w2=make_weight("mxfp4", 6, 56, 32)))


def test_views_serve_as_inputs():
    experts, (x, routes) = make_experts(PACKED, HALF), make_tokens(PACKED, 3, HALF)
    shifted = torch.cat([x[0, :1], x.flatten()])[1:].view_as(x)
    strided = Routes(*(part.T.contiguous().T for part in routes[:2]))
    assert_same_bits(fused_moe(shifted, strided, experts), fused_moe(x, routes, experts))
