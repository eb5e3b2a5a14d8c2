"""The invariant matmuls, attention and experts in Triton: right against the references, and the same in every shape.

The interpreter's dots go through NumPy, whose order follows the shapes. So bits are compared only on a GPU.
"""

from itertools import pairwise

import pytest
import torch
import triton
import triton.language as tl

from enfilade.kernels import backends, reference
from enfilade.kernels.cuda import attend_chunks
from enfilade.kernels.formats import Packed
from enfilade.kernels.invariant import splits
from enfilade.kernels.invariant import triton as invariant
from enfilade.kernels.invariant.splits import is_cut, split_of, start_of
from enfilade.kernels.invariant.triton import matmul, tree_tiles, tree_warps
from enfilade.kernels.invariant.triton.tiles import Tiles
from enfilade.kernels.layouts import Activation, Routes
from enfilade.kernels.random_weights import SCHEMES, random_weight
from enfilade.kernels.triton import gated_tiles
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
from tests.kernels.test_attention import check_window
from tests.kernels.test_experts import PACKED, QWEN, make_experts, make_router, make_tokens
from tests.kernels.test_windows import full

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def policy(poisoned_scratch):
    with backends.choosing(None, invariant=True):
        yield


def make_weight(scheme, outputs, inputs, dtype):
    return random_weight(SCHEMES[scheme], (outputs, inputs), dtype, DEVICE)


def expected_product(x, weight, bias=None):
    return reference.project(x.float(), weight, bias, randn(len(x), weight.shape[0]), 1)


def cut(weight, outputs=slice(None), inputs=slice(0, 2**30)):
    """A shard. Its inputs start and end with a group of scales."""
    if not isinstance(weight, Packed):
        return weight[outputs, inputs].contiguous()

    def part(tensor, inputs_each, rows_each=1):
        rows = slice(*(end and end // rows_each for end in (outputs.start, outputs.stop)))
        columns = slice(int(inputs.start / inputs_each), int(inputs.stop / inputs_each))
        return None if tensor is None else tensor[rows, columns].contiguous()

    return weight._replace(
        codes=part(weight.codes, 8 / weight.layout.bits),
        scales=part(weight.scales, weight.group or 1, weight.block_rows),
        zeros=part(weight.zeros, weight.group or 1, weight.block_rows),
        row_scales=None if weight.row_scales is None else weight.row_scales[outputs].contiguous(),
    )


def add_pairwise(parts):
    while len(parts) > 1:
        parts = [left + right for left, right in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def assert_same_bits(results, expected):
    """`results` are by name, and each is the first rows and columns of `expected`."""
    changed = {name: (x != expected[: len(x), : x.shape[1]]).float().mean().item() for name, x in results.items()}
    assert not any(changed.values()), f"the share of values that changed: {changed}"


@pytest.mark.parametrize(("scheme", "dtype"), [("plain", F32), ("plain", F16), ("int4-zeros", F16), full("fp8", F32)])
def test_one_leaf(scheme, dtype):
    x, weight, bias = randn(3, 192, dtype=dtype), make_weight(scheme, 48, 96, dtype), randn(48, dtype=dtype)
    out = x.new_empty(3, 48)
    assert_rows_close(
        invariant.project(x, weight, bias, out, 2), reference.project(x.float(), weight, bias, out.float(), 2)
    )
    x, norm = x[:, :96], randn(96, dtype=dtype)
    assert_rows_close(
        invariant.gated_linear(x, weight, bias, Activation.GELU),
        reference.gated_linear(x, weight, bias, Activation.GELU),
    )
    assert_rows_close(invariant.norm_project(x, norm, 0.1, weight), reference.norm_project(x, norm, 0.1, weight))


@pytest.mark.parametrize(
    ("scheme", "in_turn"), [("plain", None), ("plain", 8), ("int4-zeros", 1), full("plain", 1), full("int4-zeros", 2)]
)
def test_uneven_leaves(scheme, in_turn, monkeypatch):
    monkeypatch.setattr(tree_warps, "suits", lambda *_: not in_turn)
    monkeypatch.setattr(matmul, "choose_tiles", lambda *_: Tiles(32, 16, 128, 4, 2, in_turn))
    x, weight, bias = randn(3, 288, dtype=F16), make_weight(scheme, 24, 288, F16), randn(24, dtype=F16)
    x[:, :8] = x[:, 280:] = 0
    actual = invariant.tree_linear(x, weight, bias, (8, 24, 24, 72, 136, 200, 208, 280, 280))
    assert_rows_close(actual, expected_product(x, weight, bias), F16)


def test_leaves_are_added_pairwise():
    """Each leaf's own sum is exact, so only the order of the leaves decides the bits."""
    values = randn(5, 8) * 10 ** randn(5, 8)
    x = torch.zeros(5, 8, 16, device=DEVICE)
    x[:, :, 3] = values
    actual = invariant.tree_linear(x.flatten(1), torch.ones(4, 128, device=DEVICE), None, tuple(range(0, 129, 16)))
    assert torch.equal(actual[:, 0], add_pairwise(values.unbind(1)))
    assert not torch.equal(actual[:, 0], sum(values.unbind(1)))


@pytest.mark.parametrize("leaves", [(0, 64, 192), full((0, 64, 128, 192, 256, 320, 384, 448, 576))])
def test_hoppers_tiles(leaves):
    if DEVICE.type == "cuda" and not gated_tiles.on_hopper(DEVICE):
        pytest.skip("needs Hopper")
    x, weight = randn(130, leaves[-1], dtype=F16), make_weight("plain", 256, leaves[-1], F16)
    assert_rows_close(tree_tiles.tree_tiles(x, weight[:144], leaves), expected_product(x, weight[:144]), F16)
    plain = gated_tiles.gated_tiles(x, weight, x.new_empty(130, 256), Activation.NONE)
    assert_rows_close(plain, expected_product(x, weight))


_REAL_WEIGHTS = [("plain", BF16), ("plain", F16), ("plain", F32)]
_REAL_WEIGHTS += [(scheme, BF16) for scheme in ("fp8", "fp8-block", "int8-zeros", "int4", "mxfp4", "nvfp4")]


@pytest.mark.gpu
@pytest.mark.parametrize(("scheme", "dtype"), _REAL_WEIGHTS)
def test_rows_and_outputs_change_no_bit(scheme, dtype):
    x, weight = randn(1100, 2560, dtype=dtype), make_weight(scheme, 6144, 2560, dtype)

    def project(rows, weight, dtype=F32):
        return invariant.project(x[:rows], weight, None, x.new_empty(rows, weight.shape[0], dtype=dtype), 1)

    whole = project(1100, weight)
    assert_rows_close(whole, expected_product(x, weight), dtype)
    results = {rows: project(rows, weight) for rows in (1, 50, 300)}
    assert_same_bits(results | {"shard": project(1, cut(weight, slice(0, 768)))}, whole)
    assert torch.equal(project(1100, weight, dtype), whole.to(dtype))
    assert_same_bits({1: invariant.gated_linear(x[:1], weight, None)}, invariant.gated_linear(x, weight, None))


@pytest.mark.gpu
@pytest.mark.parametrize(("scheme", "dtype"), _REAL_WEIGHTS)
def test_rows_and_shards_change_no_bit_of_a_tree(scheme, dtype):
    leaves = 0, 640, 1280, 1920, 2432, 3072, 3584, 4224, 4736
    x, weight = randn(2100, leaves[-1], dtype=dtype), make_weight(scheme, 2560, leaves[-1], dtype)

    def shard(rows, own):
        inputs = slice(own[0], own[-1])
        local = tuple(bound - own[0] for bound in own)
        return invariant.tree_linear(x[:rows, inputs].contiguous(), cut(weight, inputs=inputs), None, local)

    whole = shard(2100, leaves)
    assert_rows_close(whole, expected_product(x, weight), dtype)
    results = {rows: shard(rows, leaves) for rows in (1, 12, 50, 200, 300)}
    results["TP 2"] = add_pairwise([shard(2100, leaves[:5]), shard(2100, leaves[4:])])
    results["TP 2, few rows"] = add_pairwise([shard(5, leaves[:5]), shard(5, leaves[4:])])
    results["TP 8"] = add_pairwise([shard(1, own) for own in pairwise(leaves)])
    assert_same_bits(results, whole)


@triton.jit
def _describe_cuts(positions, out):
    i = tl.arange(0, 4096)
    position = tl.load(positions + i)
    tl.store(out + i, split_of(position))
    tl.store(out + 4096 + i, start_of(split_of(position)))
    tl.store(out + 8192 + i, is_cut(position).to(tl.int32))


def test_the_cuts_are_as_documented():
    cuts = [
        *range(0, 8192, 256),
        *(cut for top in range(14, 27) for cut in range(2 ** (top - 1), 2**top, 2 ** (top - 5))),
    ]
    cuts = torch.tensor(cuts)
    near = torch.cat([cuts, cuts[1:] - 1, cuts + 256, cuts + 64])
    positions = torch.cat([near, torch.randint(2**26, (4096 - len(near),))]).int()
    out = torch.empty(3, 4096, dtype=torch.int32, device=DEVICE)
    _describe_cuts[(1,)](positions.to(DEVICE), out)
    expected = torch.bucketize(positions, cuts, right=True) - 1
    is_later_cut = (cuts[expected] == positions) & (positions > 0)
    assert out.tolist() == [expected.tolist(), cuts[expected].tolist(), is_later_cut.int().tolist()]
    assert [splits.most_splits(position + 1, 0, 1) for position in positions.tolist()] == (expected + 1).tolist()


@pytest.mark.parametrize(
    ("dtype", "window", "has_sinks", "fp8"),
    [(F16, 0, False, False), (F16, 300, True, True), full(F32, 0, True, False), full(F16, 11, True, False)],
)
def test_attention(dtype, window, has_sinks, fp8):
    """Rounds that are long, finished and new, and a chunk that crosses a cut."""
    rows = make_rows([512, 40, 1, 560])
    rows.finish[2] = 1
    batch = reference.prepare(rows, make_plan([1, 2, 3], 2, [(4, 470, 66)]), 16)
    check_window(invariant, rows, batch, (1, 2, 16, 16), dtype, window, has_sinks, fp8)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "group", "size", "window", "fp8"),
    [
        (BF16, 4, 128, 0, False),
        (F16, 4, 128, 0, False),
        (F16, 3, 64, 0, False),
        (F32, 2, 64, 0, False),
        (BF16, 4, 128, 0, True),
        (BF16, 8, 64, 128, False),
        (BF16, 2, 256, 1024, False),
        (BF16, 8, 512, 0, False),
    ],
)
def test_prefill_decode_and_verify_have_the_same_bits(dtype, group, size, window, fp8, monkeypatch):
    length = 9300
    rows = make_rows([length + 1] * 6, max_drafts=7)
    rows.page_table[2:] = rows.page_table[1]
    whole = reference.prepare(rows, make_plan(chunks=[(1, 0, length)]), 16)
    cache, scales = (
        make_fp8_cache(rows, whole, 2, 16, size) if fp8 else (make_cache(rows, whole, 2, 16, size, dtype), None)
    )
    q, sinks = randn(length, 2 * group, size, dtype=dtype, scale=2), randn(2 * group) if window else None

    def attend(backend, batch, q=q):
        return backend.paged_attention(q[batch.positions], cache, batch, size**-0.5, scales, window=window, sinks=sinks)

    def changed(plan):
        batch = reference.prepare(rows, plan, 16)
        return (attend(invariant, batch) != expected[batch.positions]).float().mean().item()

    expected = attend(invariant, whole)
    end = reference.prepare(rows, make_plan(chunks=[(1, length - 70, 70)]), 16)
    assert_rows_close(expected[-70:], attend(reference, end, q.float()))
    rows.length[1:] = torch.tensor([9001, 256, 1, 1279, 8700, 4097])
    results = {
        "decode": changed(make_plan([1])),
        "batch": changed(make_plan(range(1, 7))),
        "verify": changed(make_plan([2, 4, 5], 8)),
        "chunks": changed(make_plan(chunks=[(1, 8111, 700), (2, 3, 300)])),
    }
    monkeypatch.setattr(splits, "MAX_SCRATCH_BYTES", 0)
    results["in turn"] = changed(make_plan(range(1, 7)))
    monkeypatch.setattr(attend_chunks, "takes", lambda *_: False)
    results["without NVRTC"] = changed(make_plan(chunks=[(1, 8111, 700)]))
    assert not any(results.values()), f"the share of values that changed: {results}"


@pytest.mark.parametrize("tokens", [1, full(9)])
def test_experts(tokens):
    experts = make_experts(PACKED, F16)._replace(leaves=(0, 1, 2, 3, 3))
    x, routes = make_tokens(PACKED, tokens, F16)
    routes = routes._replace(shared_weights=randn(tokens))
    assert_rows_close(invariant.fused_moe(x, routes, experts), reference.fused_moe(x, routes, experts))


def test_route():
    x, router = randn(3, 200, dtype=F16), make_router("shared", 9, 200, 2, F16)
    actual, expected = invariant.route(x, router, None), reference.route(x, router, None)
    assert torch.equal(actual.experts, expected.experts)
    assert_rows_close(actual.weights, expected.weights, F16)


@pytest.mark.parametrize("model", [on_gpu(QWEN), on_gpu((2048, 512, "mxfp4", 512, "fp8-block", 32, 32, 6))])
def test_tokens_and_shards_change_no_bit_of_the_experts(model):
    hidden, *_, count, top_k = model
    experts = make_experts(model, BF16)._replace(leaves=tuple(range(0, count + 1, count // 8)))
    x, router = randn(1100, hidden, dtype=BF16), make_router("softmax", count, hidden, top_k, BF16)

    def mix(tokens, experts):
        return invariant.fused_moe(x[:tokens], invariant.route(x[:tokens], router, None), experts, float32=True)

    def half(first):
        def own(stack):
            if not isinstance(stack, Packed):
                return stack[first : first + count // 2]
            return stack._replace(codes=own(stack.codes), scales=own(stack.scales))

        shared = None if first else experts.shared
        return experts._replace(
            w13=own(experts.w13), w2=own(experts.w2), first=first, shared=shared, leaves=experts.leaves[:5]
        )

    whole = mix(1100, experts)
    routes = Routes(*(field[:64] for field in invariant.route(x, router, None)[:2]))
    assert_rows_close(whole[:64], reference.fused_moe(x[:64].float(), routes, experts), BF16)
    results = {tokens: mix(tokens, experts) for tokens in (1, 40)}
    assert_same_bits(results | {"EP 2": mix(1, half(0)) + mix(1, half(count // 2))}, whole)
