"""The router, and both backends' mixtures of experts, against the references."""

import pytest
import torch

from enfilade.kernels.formats import Layout, Packed
from enfilade.kernels.layouts import Activation, Experts, Router, Routes, Scoring
from enfilade.kernels.reference import experts as reference
from enfilade.kernels.reference.weights import dequantize, pack_codes
from enfilade.kernels.triton import experts as triton_experts
from enfilade.kernels.triton.routing import route
from tests.kernels.scenes import DEVICE, DTYPES, assert_rows_close, ints, on_gpu, randint, randn
from tests.kernels.test_projections import make_weight, slow

# Hidden size, width, scheme, the shared expert's width and scheme, experts here, total, top k.
PACKED = (128, 32, "mxfp4", 128, "fp8-block", 3, 5, 2)
AWKWARD = (56, 25, "plain", 0, None, 6, 6, 3)
PLAIN_SHARED = (128, 160, "mxfp4", 24, "plain", 3, 3, 2)
PACKED_SHARED = (128, 128, "plain", 128, "fp8-block", 2, 4, 2)
WIDE = (64, 2048, "nvfp4", 0, None, 2, 3, 2)
TP4 = (4096, 512, "mxfp4", 512, "fp8-block", 256, 256, 6)
TP8 = (4096, 256, "mxfp4", 256, "fp8-block", 256, 256, 6)
EP4 = (4096, 2048, "mxfp4", 512, "fp8-block", 64, 256, 6)
QWEN = (2048, 768, "plain", 0, None, 128, 128, 8)
SCHEMES = "fp8", "fp8-fine", "int8-zeros", "int4", "int4-zeros", "nvfp4"

VOLTA = ("sm70", torch.float16)
KINDS = [("triton", torch.float32), ("triton", torch.float16), on_gpu("triton", torch.bfloat16), VOLTA]
each_kind = pytest.mark.parametrize(("fused_moe", "dtype"), KINDS, indirect=["fused_moe"])
each_backend = pytest.mark.parametrize("fused_moe", ["triton", "sm70"], indirect=True)
in_16_bits = pytest.mark.parametrize(
    ("fused_moe", "dtype"), [("triton", torch.bfloat16), VOLTA], indirect=["fused_moe"]
)


@pytest.fixture
def fused_moe(request):
    return (request.getfixturevalue("volta") if request.param == "sm70" else triton_experts).fused_moe


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def make_experts(model, dtype):
    hidden, width, scheme, shared_width, shared_scheme, count, total, _ = model
    w13, w2 = (make_weight(scheme, count, *shape, dtype=dtype) for shape in ((2 * width, hidden), (hidden, width)))
    shapes = (2 * shared_width, hidden), (hidden, shared_width)
    shared = tuple(make_weight(shared_scheme, *shape, dtype=dtype) for shape in shapes) if shared_width else None
    return Experts(w13, w2, (total - count) // 2, total, 1.5 if shared else torch.inf, shared)


def make_tokens(model, tokens, dtype):
    """Routes are drawn with replacement, so some tokens name an expert twice."""
    hidden, *_, total, top_k = model
    return randn(tokens, hidden, dtype=dtype), Routes(randint(total, tokens, top_k), randn(tokens, top_k).abs())


def make_router(kind, count, hidden, top_k, dtype):
    router = Router(randn(count, hidden, dtype=dtype, scale=2 * hidden**-0.5), top_k, Scoring.SQRT_SOFTPLUS, True, 1.5)
    return {
        "bias": router._replace(bias=randn(count)),
        "table": router._replace(table=randint(count, 50, top_k).long()),
        "softmax": router._replace(scoring=Scoring.SOFTMAX, normalise=top_k == 8, scale=1.0),
        "gpt-oss": router._replace(scoring=Scoring.SOFTMAX, logit_bias=randn(count)),
        "gemma": router._replace(scoring=Scoring.SOFTMAX, expert_scales=randn(count)),
        "shared": router._replace(scoring=Scoring.SOFTMAX, gates_shared=True),
        "groups": router._replace(scoring=Scoring.SIGMOID, bias=randn(count), groups=4, top_groups=2),
    }[kind]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("kind", "tokens", "count", "hidden", "top_k"),
    [
        ("bias", 3, 6, 56, 3),
        ("table", 2, 8, 128, 2),
        ("softmax", 2, 6, 1100, 3),
        *((kind, 5, 12, 56, 3) for kind in ("gpt-oss", "gemma", "shared", "groups")),
        *(on_gpu("shared", tokens, 257, 2048, 8) for tokens in (1, 300)),
        *(on_gpu(kind, tokens, 256, 4096, 6) for kind in ("bias", "table") for tokens in (1, 8, 50, 2000)),
        *(on_gpu("softmax", tokens, 128, 2048, 8) for tokens in (1, 300)),
    ],
)
def test_route(dtype, kind, tokens, count, hidden, top_k):
    x, router, ids = (
        randn(tokens, hidden, dtype=dtype),
        make_router(kind, count, hidden, top_k, dtype),
        randint(50, tokens),
    )
    actual, expected = route(x, router, ids), reference.route(x, router, ids)
    same = (actual.experts == expected.experts).all(1)
    assert (~same).sum() <= tokens // 250  # Near ties
    torch.testing.assert_close(actual.weights[same], expected.weights[same], rtol=1e-4, atol=0)
    torch.testing.assert_close(actual.shared_weights, expected.shared_weights, rtol=1e-4, atol=0)


@pytest.mark.parametrize("scoring", Scoring)
def test_route_with_ties_extreme_logits_and_nan(scoring):
    logits = [[1, 2, 2, 0, 2, 1], [-30, -20, -25, -40, -18, -50], [90, 30, 25, 100, 0, 1], [torch.nan] * 6]
    x, router = torch.tensor(logits, device=DEVICE), Router(torch.eye(6, device=DEVICE), 4, scoring, False)
    actual, expected = route(x, router, ints([0] * 4)), reference.route(x, router, ints([0] * 4))
    assert torch.equal(actual.experts[:3], expected.experts[:3])
    torch.testing.assert_close(actual.weights[:3], expected.weights[:3], rtol=2e-5, atol=0)
    assert len(set(actual.experts[3].tolist()) & set(range(6))) == 4


@each_kind
@pytest.mark.parametrize(
    ("model", "tokens"),
    [
        (PACKED, 2),
        (AWKWARD, 1),
        on_gpu(WIDE, 2),
        *(full(PACKED, tokens) for tokens in (50, 100, 400)),
        *(full(model, tokens) for model in (PACKED, AWKWARD, PLAIN_SHARED, PACKED_SHARED) for tokens in (3, 10)),
    ],
)
def test_mix_experts(fused_moe, dtype, model, tokens):
    experts, (x, routes) = make_experts(model, dtype), make_tokens(model, tokens, dtype)
    assert_rows_close(fused_moe(x, routes, experts), reference.fused_moe(x, routes, experts))


def check_family(fused_moe, dtype, family, model, tokens):
    experts, (x, routes) = make_experts(model, dtype), make_tokens(model, tokens, dtype)
    if family == "gpt-oss":
        biases = randn(*experts.w13.shape[:2]), randn(*experts.w2.shape[:2])
        experts = experts._replace(activation=Activation.SWIGLU_OAI, limit=1.5, w13_bias=biases[0], w2_bias=biases[1])
        routes = routes._replace(weights=routes.weights * 1e5)  # Past float16's range.
    elif family == "gemma":
        experts = experts._replace(activation=Activation.GELU)
    else:
        routes = routes._replace(shared_weights=torch.rand(tokens, device=DEVICE))
    actual = fused_moe(x, routes, experts, float32=family == "gpt-oss")
    assert actual.dtype == (torch.float32 if family == "gpt-oss" else dtype)
    assert_rows_close(actual, reference.fused_moe(x, routes, experts, float32=True), dtype)


@each_backend
@pytest.mark.parametrize("tokens", [2, 10])
@pytest.mark.parametrize(
    ("family", "model"),
    [("gpt-oss", (64, 32, "mxfp4", 0, None, 2, 3, 2)), ("gemma", AWKWARD), full("qwen", PLAIN_SHARED)],
)
def test_experts_with_a_familys_options(fused_moe, family, model, tokens):
    check_family(fused_moe, torch.float16, family, model, tokens)


@pytest.mark.gpu
@in_16_bits
@pytest.mark.parametrize(
    ("family", "model"),
    [
        ("gpt-oss", (2880, 2880, "mxfp4", 0, None, 32, 32, 4)),
        ("gemma", (2816, 704, "plain", 0, None, 128, 128, 8)),
        ("qwen", (2048, 512, "plain", 512, "plain", 256, 256, 8)),
    ],
)
def test_experts_as_real_families_have_them(fused_moe, dtype, family, model):
    for tokens in 1, 8, 2000:
        check_family(fused_moe, dtype, family, model, tokens)


@each_kind
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("tokens", [slow(1), slow(3), slow(40)])
def test_experts_of_every_layout(fused_moe, dtype, scheme, tokens):
    model = (160, 96, scheme, 32, scheme, 2, 3, 2)
    experts, (x, routes) = make_experts(model, dtype), make_tokens(model, tokens, dtype)
    assert_rows_close(fused_moe(x, routes, experts), reference.fused_moe(x, routes, experts))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fused_moe", "dtype", "model"),
    [
        ("triton", torch.float16, TP4),
        ("triton", torch.float32, TP4),
        *((*kind, model) for kind in (("triton", torch.bfloat16), VOLTA) for model in (TP4, TP8, EP4, QWEN)),
        *(
            (*kind, (2048, 768, scheme, 512, "int4", 32, 128, 8))
            for kind in (("triton", torch.bfloat16), VOLTA)
            for scheme in ("fp8-block", "int8", "int4-zeros", "nvfp4")
        ),
    ],
    indirect=["fused_moe"],
)
def test_mix_experts_of_real_models(fused_moe, dtype, model):
    experts = make_experts(model, dtype)
    for tokens in 1, 8, 13, 600, 1536, 8192:
        x, routes = make_tokens(model, tokens, dtype)
        if tokens > 100:
            routes.experts[::2, 0] = experts.first + 1
        actual = fused_moe(x, routes, experts)
        assert_rows_close(actual, reference.fused_moe(x, routes, experts))
        assert torch.equal(actual, fused_moe(x, routes, experts))


@pytest.mark.gpu
@in_16_bits
@pytest.mark.parametrize("packed", [True, False])
def test_stacks_past_two_gibibytes(fused_moe, dtype, packed):
    model = (4096, 2048, "mxfp4" if packed else "plain", 0, None, *[300 if packed else 140] * 2, 2)
    experts = make_experts(model, dtype)
    for tokens in 1, 2, 100, 1000:
        x, routes = make_tokens(model, tokens, dtype)
        routes = routes._replace(experts=experts.total - 1 - routes.experts % 3)
        assert_rows_close(fused_moe(x, routes, experts), reference.fused_moe(x, routes, experts))


@each_kind
@pytest.mark.parametrize("tokens", [full(1), 4, on_gpu(128)])
def test_every_fp4_code_is_exact(fused_moe, dtype, tokens):
    """Token t has the one hidden value 1, in column t. W2's lines take every code through every scale."""
    bytes_ = torch.arange(*((113, 141) if dtype == torch.float16 else (34, 161)), device=DEVICE)
    bytes_ = bytes_ if DEVICE.type == "cuda" else bytes_[[0, 14, -1]]
    hidden, width = 16 * len(bytes_), 128
    i, k = torch.arange(hidden, device=DEVICE)[:, None], torch.arange(width, device=DEVICE)
    codes, scales = (i + k) % 16, bytes_[(i // 16 + k[:4]) % len(bytes_)]
    w2 = Packed(Layout.MXFP4, pack_codes(codes.byte(), Layout.MXFP4)[None], scales.byte()[None], 32)
    x = torch.eye(width, hidden, dtype=dtype, device=DEVICE)
    w13 = torch.cat([x * 32, x / 32])[None]  # silu(32) is 32 in float32.
    routes = Routes(ints([[0]] * tokens), torch.ones(tokens, 1, device=DEVICE))
    actual = fused_moe(x[:tokens], routes, Experts(w13, w2, 0, 1, torch.inf))
    assert torch.equal(actual, dequantize(w2)[0].T[:tokens].to(dtype))


@each_backend
@pytest.mark.parametrize(("model", "tokens"), [full(AWKWARD, 3), full(AWKWARD, 40), on_gpu(TP4, 8), on_gpu(TP4, 100)])
def test_nan_stays_in_its_token(fused_moe, model, tokens):
    experts, (x, routes) = make_experts(model, torch.float16), make_tokens(model, tokens, torch.float16)
    routes.experts[1] = routes.experts[0]
    clean = fused_moe(x, routes, experts)
    x[1] = routes.weights[1] = torch.nan
    dirty = fused_moe(x, routes, experts)
    assert dirty[1].isnan().all()
    assert torch.equal(dirty[0], clean[0]) and torch.equal(dirty[2:], clean[2:])


@pytest.mark.gpu
@in_16_bits
@pytest.mark.parametrize("model", [TP4, EP4])
def test_replayed_graphs_follow_new_routes_whatever_scratch_held(fused_moe, dtype, model):
    pool, graphs = torch.cuda.graph_pool_handle(), {}
    experts, router = make_experts(model, dtype), make_router("bias", 256, 4096, 6, dtype)
    for tokens in 100, 8, 3, 1:
        x, ids, graph = randn(tokens, 4096, dtype=dtype), randint(50, tokens), torch.cuda.CUDAGraph()
        out = fused_moe(x, route(x, router, ids), experts)
        with torch.cuda.graph(graph, pool=pool):
            poison = [x.new_full((size,), torch.nan) for size in [2**23] + [2**18] * 16]
            del poison
            out.copy_(fused_moe(x, route(x, router, ids), experts))
        graphs[tokens] = graph, x, ids, out
    for tokens in 1, 8, 3, 1, 100, 1, 100:
        graph, x, ids, out = graphs[tokens]
        x.normal_()
        graph.replay()
        assert_rows_close(out, reference.fused_moe(x, route(x, router, ids), experts))


@each_backend
def test_no_tokens(fused_moe):
    x, routes = make_tokens(AWKWARD, 0, torch.float16)
    assert route(x, make_router("bias", 6, 56, 3, x.dtype), ints([])).experts.shape == (0, 3)
    assert fused_moe(x, routes, make_experts(AWKWARD, x.dtype)).shape == (0, 56)
