"""Volta's batch-invariant kernels: right by the reference, and the same bits along every axis."""

from importlib import import_module
from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F

from enfilade.kernels import backends, reference
from enfilade.kernels.formats import Layout, layout_of
from enfilade.kernels.invariant.sm70 import attention, matmul
from enfilade.kernels.layouts import Activation, Routes
from enfilade.kernels.random_weights import SCHEMES
from enfilade.kernels.triton.launching import GpuInfo
from tests.kernels import test_experts as moe
from tests.kernels.scenes import (
    DEVICE,
    assert_rows_close,
    make_cache,
    make_fp8_cache,
    make_plan,
    make_rows,
    on_gpu,
    randn,
)
from tests.kernels.test_attention import check_window, mixed_batch
from tests.kernels.test_projections import make_weight, project, slow

pytestmark = pytest.mark.usefixtures("poisoned_scratch")
HALF = torch.float16
LAYOUTS = "plain", "fp8-fine", "int8-zeros", "int4-zeros", "mxfp4", "nvfp4"


@pytest.fixture
def ops(volta, monkeypatch):
    if DEVICE.type == "cpu":  # So that small shapes take the tiles of large ones.
        for module in matmul, attention:
            monkeypatch.setattr(module, "gpu_info", lambda _: GpuInfo(num_sms=1, shared_bytes=96 * 1024, pdl=False))
    with backends.choosing(backends.VOLTA, invariant=True):
        yield import_module("enfilade.kernels.invariant.sm70")


def assert_same(actual, expected, axis):
    assert actual.shape == expected.shape and expected.isfinite().all()
    assert torch.equal(actual, expected), f"{axis} changed {(actual != expected).float().mean():.2%} of the values"


def assert_rows_are_alone(run, x, counts):
    """The last rows of x, taken `counts` at a time, give what they give among all. Returns that."""
    whole = run(x)
    for count in counts:
        assert_same(run(x[-count:]), whole[-count:], f"{count} rows in place of {len(x)}")
    return whole


def sliced(weight, outputs=None, columns=None):
    """A shard of a weight. Its bounds are whole blocks of scales."""
    (top, bottom), (left, right) = outputs or (0, weight.shape[0]), columns or (0, weight.shape[1])
    if isinstance(weight, torch.Tensor):
        return weight[top:bottom, left:right].contiguous()
    bits, block, group = weight.layout.bits, weight.block_rows, weight.group or 1
    part = slice(top // block, bottom // block), slice(left // group, -(-right // group))
    fields = {"codes": (slice(top, bottom), slice(left * bits // 8, right * bits // 8)), "scales": part, "zeros": part}
    fields["row_scales"] = slice(top, bottom)
    present = {name: at for name, at in fields.items() if getattr(weight, name) is not None}
    return weight._replace(**{name: getattr(weight, name)[at].clone().contiguous() for name, at in present.items()})


def pairwise_sum(parts):
    while len(parts) > 1:
        parts = [left + right for left, right in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


@pytest.mark.parametrize(
    ("scheme", "tokens", "outputs", "columns"),
    [
        ("int4-zeros", 17, 40, 288),
        slow("plain", 70, 75, 1093),
        *(slow(scheme, 66, 256 if "block" in scheme else 44, 2336 if "4" in scheme else 1184) for scheme in SCHEMES),
        *(on_gpu(scheme, 1100, 6144, 2560) for scheme in LAYOUTS),
    ],
)
def test_a_matmul_is_the_same_for_any_rows_and_outputs(ops, scheme, tokens, outputs, columns):
    x, weight = randn(tokens, columns, dtype=HALF), make_weight(scheme, outputs, columns)
    bias = randn(outputs, dtype=HALF)
    counts = (1, 3) if tokens < 64 else (1, 3, 13, 19, 40)
    whole = assert_rows_are_alone(lambda rows: project(ops, rows, weight, 1, True, bias), x, counts)
    assert_rows_close(whole, project(reference, x, weight, 1, True, bias), HALF)
    first = 128 if outputs > 128 else 12
    shard = project(ops, x[:2], sliced(weight, (first, outputs)), 1, True, bias[first:])
    assert_same(shard, whole[:2, first:], "a shard of the outputs")


@pytest.mark.parametrize(
    ("scheme", "tokens", "outputs", "columns"),
    [slow("plain", 35, 24, 200), slow("fp8-fine", 35, 24, 288), on_gpu("fp8-block", 700, 8192, 1024)],
)
def test_gates_groups_and_norms(ops, scheme, tokens, outputs, columns):
    x, weight = randn(tokens, 2 * columns, dtype=HALF), make_weight(scheme, outputs, columns)
    left, bias, norm = x[:, :columns], randn(outputs, dtype=HALF), randn(columns, dtype=HALF)
    for activation in Activation.SILU, Activation.GELU:
        rest = weight, bias, activation
        gated = assert_rows_are_alone(lambda rows, rest=rest: ops.gated_linear(rows, *rest), left, (1, 5, 12))
        assert_rows_close(gated, reference.gated_linear(left, *rest))
    normed = assert_rows_are_alone(lambda rows: ops.norm_project(rows, norm, 0.1, weight), left, (1, 5))
    assert_rows_close(normed, reference.norm_project(left, norm, 0.1, weight))
    grouped = assert_rows_are_alone(lambda rows: project(ops, rows, weight, 2, True), x, (1, 5))
    assert_rows_close(grouped, project(reference, x, weight, 2, True), HALF)
    alone = project(ops, x[:, columns:], sliced(weight, (outputs // 2, outputs)), 1, True)
    assert_same(alone, grouped[:, outputs // 2 :], "a shard of the groups")


@pytest.mark.parametrize(
    ("scheme", "tokens", "outputs", "sizes"),
    [
        ("int4-zeros", 17, 8, (32, 0, 300, 20, 5, 27, 0, 0)),
        slow("plain", 35, 21, (3, 70, 0, 0, 129, 8, 1, 30)),
        slow("plain", 70, 131, (64, 128, 0, 192, 64, 64, 0, 64)),
        slow("int8", 35, 12, (40, 0, 300, 20, 5, 27, 0, 136)),
        *(slow(scheme, 35, 12, (64, 576, 0, 0, 320, 64, 128, 64)) for scheme in LAYOUTS),
        *(on_gpu(scheme, 1100, 2560, (1280, 1152) * 4) for scheme in LAYOUTS),
    ],
)
def test_shards_of_a_tree_add_up_to_the_whole(ops, scheme, tokens, outputs, sizes, monkeypatch):
    if tokens == 70:
        monkeypatch.setattr(matmul, "SLAB", 64)
    leaves = (0, *accumulate(sizes))
    x, weight = randn(tokens, leaves[-1], dtype=HALF), make_weight(scheme, outputs, leaves[-1])
    bias = randn(outputs, dtype=HALF)
    whole = assert_rows_are_alone(lambda rows: ops.tree_linear(rows, weight, bias, leaves), x, (1, 3))
    assert_rows_close(whole, project(reference, x, weight, 1, True, bias), HALF)
    unit = 1 if layout_of(weight) is Layout.PLAIN else max(weight.group, weight.layout.run)

    def of_shard(rows, own, own_bias):
        left, right = own[0] // unit * unit, -(-own[-1] // unit) * unit
        padded = F.pad(rows[:, own[0] : own[-1]], (own[0] - left, right - own[-1]))
        return ops.tree_linear(padded, sliced(weight, None, (left, right)), own_bias, tuple(at - left for at in own))

    for ranks, rows in (2, x), (4, x[:1]), (8, x[:3]):
        firsts = range(0, 9, 8 // ranks)
        parts = [of_shard(rows, leaves[i : j + 1], None if i else bias) for i, j in pairwise(firsts)]
        assert_same(pairwise_sum(parts), whole[: len(rows)], f"TP {ranks}")


@pytest.mark.parametrize("leaves", [(0, 8, 16, 24), (0, 16, 8), (0, 40), (-8, 24)])
def test_bad_leaves_are_refused(ops, leaves):
    with pytest.raises(ValueError, match="leaves"):
        ops.tree_linear(randn(1, 24, dtype=HALF), randn(4, 24, dtype=HALF), None, leaves)


@pytest.mark.parametrize(("tokens", "count", "hidden"), [slow(35, 12, 200), on_gpu(2000, 256, 4096)])
def test_routes_are_the_same_for_any_rows(ops, tokens, count, hidden):
    x, router = randn(tokens, hidden, dtype=HALF), moe.make_router("softmax", count, hidden, 3, HALF)

    def routes(backend, rows):
        chosen, weights, _ = backend.route(rows, router, None)
        return weights.new_zeros(len(rows), count).scatter_(1, chosen.long(), weights)

    whole = assert_rows_are_alone(lambda rows: routes(ops, rows), x, (1, 5, 12))
    assert_rows_close(whole.sort().values, routes(reference, x).sort().values, HALF)  # Near ties may go either way.


def experts_of_rank(experts, leaves):
    def own(stack):
        if stack is None or isinstance(stack, torch.Tensor):
            return stack if stack is None else stack[leaves[0] : leaves[-1]].clone()
        return stack._make(own(field) if isinstance(field, torch.Tensor) else field for field in stack)

    stacks = {name: own(getattr(experts, name)) for name in ("w13", "w2", "w13_bias", "w2_bias")}
    return experts._replace(**stacks, first=experts.first + leaves[0], leaves=tuple(at - leaves[0] for at in leaves))


@pytest.mark.parametrize(
    ("model", "tokens"),
    [
        ((96, 32, "plain", 24, "plain", 5, 6, 4), 2),
        slow(moe.AWKWARD, 40),
        slow((384, 288, "mxfp4", 128, "fp8-block", 3, 3, 3), 20),
        slow(moe.PLAIN_SHARED, 30),
        *(slow((320, 320, scheme, 64, scheme, 3, 4, 3), 24) for scheme in LAYOUTS[1:4] + LAYOUTS[5:]),
        on_gpu((4096, 2048, "mxfp4", 2048, "fp8-block", 32, 32, 6), 300),
        on_gpu(moe.QWEN, 600),
    ],
)
def test_experts_are_the_same_for_any_rows_and_ranks(ops, model, tokens):
    hidden, width, *_, count, _, _ = model
    leaves = tuple(-(-count * i // 8) for i in range(9))
    biases = {"w13_bias": randn(count, 2 * width), "w2_bias": randn(count, hidden)}
    experts = moe.make_experts(model, HALF)._replace(leaves=leaves, **biases)
    x, routes = moe.make_tokens(model, tokens, HALF)
    routes = routes._replace(shared_weights=randn(tokens))

    def run(rows, own=experts):
        return ops.fused_moe(rows, Routes(*(field[-len(rows) :] for field in routes)), own, float32=True)

    whole = assert_rows_are_alone(run, x, (1, 5) if tokens > 5 else (1,))
    assert_rows_close(whole, reference.fused_moe(x, routes, experts, float32=True), HALF)
    assert_same(ops.fused_moe(x, routes, experts), whole.half(), "the result's type")
    for ranks, rows in (2, x[-2:]), (8, x[-1:]):
        shards = [experts_of_rank(experts, leaves[i : j + 1]) for i, j in pairwise(range(0, 9, 8 // ranks))]
        parts = [run(rows, shard._replace(shared=None) if rank else shard) for rank, shard in enumerate(shards)]
        assert_same(pairwise_sum(parts), whole[-len(rows) :], f"EP {ranks}")


@pytest.mark.parametrize(
    ("size", "window", "fp8"),
    [slow(64, 0, False), slow(128, 21, True), slow(20, 70, False), slow(144, 0, True), slow(512, 21, False)],
)
def test_attention_of_a_mixed_batch(ops, size, window, fp8):
    check_window(ops, *mixed_batch(8, 2, 65), (1, 2, size, 8), HALF, window, True, fp8)


@pytest.mark.parametrize(
    ("length", "chunk", "kv_heads", "group", "size", "window", "fp8"),
    [
        (135, 65, 1, 1, 16, 0, False),
        slow(200, 70, 2, 3, 128, 0, True),
        slow(200, 70, 1, 2, 64, 77, False),
        slow(150, 66, 1, 2, 22, 9, False),
        slow(150, 66, 1, 2, 256, 0, False),
        slow(150, 66, 1, 2, 512, 40, True),
        slow(4200, 66, 1, 1, 16, 0, False),
        slow(4140, 66, 1, 1, 16, 150, False),
        on_gpu(9000, 2000, 8, 4, 128, 0, False),
        on_gpu(9000, 2000, 2, 8, 128, 0, True),
        on_gpu(4200, 700, 8, 8, 64, 128, False),
        on_gpu(4500, 700, 4, 2, 256, 1024, False),
        on_gpu(4500, 700, 2, 8, 512, 0, False),
    ],
)
def test_prefill_decode_and_verify_agree(ops, length, chunk, kv_heads, group, size, window, fp8, monkeypatch):
    """The last `chunk` positions of row 1 are attended in several ways. Row 2 is a neighbour."""
    rows, first = make_rows([length, 40]), length - chunk
    everything = reference.prepare(rows, make_plan(chunks=[(1, 0, length), (2, 0, 45)]), 16)
    shape = rows, everything, kv_heads, 16, size
    cache, scales = make_fp8_cache(*shape) if fp8 else (make_cache(*shape, HALF), None)
    q, sinks = randn(length, kv_heads, group, size, dtype=HALF, scale=2), randn(kv_heads, group, scale=3)

    def attend(start, count, as_round=False, beside=False, heads=slice(None), backend=ops):
        rows.length[1] = start + 1
        chunks = [(2, 3, count)] * beside + [(1, start, count)]
        plan = make_plan([row for row, *_ in chunks], count) if as_round else make_plan(chunks=chunks)
        own = q[start : start + count, :, heads].flatten(1, 2).repeat(len(chunks), 1, 1)
        rest = cache, reference.prepare(rows, plan, 16), size**-0.5, scales
        own = own if backend is ops else own.float()
        return backend.paged_attention(own, *rest, window=window, sinks=sinks[:, heads].flatten())[-count:]

    whole = attend(first, chunk)
    assert_rows_close(whole, attend(first, chunk, backend=reference))
    assert_same(attend(first + 1, chunk - 1), whole[1:], "a later chunk")
    assert_same(attend(first + 3, 37), whole[3:40], "a short chunk")
    assert_same(attend(length - 1, 1, True), whole[-1:], "decoding")
    assert_same(attend(first + 56, 5, True, True), whole[56:61], "verifying beside another row")
    last_heads = whole.view(chunk, kv_heads, group, size)[:1, :, -1].flatten(1)
    assert_same(attend(first, 1, True, heads=slice(-1, None)), last_heads, "a shard of the query heads")
    one_sequence = kv_heads * attention.SPLITS * group * (size + 2) * 4
    for scratch in one_sequence, 0:
        monkeypatch.setattr(attention, "SCRATCH_BYTES", scratch)
        assert_same(attend(first + 9, 1, True, True), whole[9:10], f"{scratch} bytes of scratch")
