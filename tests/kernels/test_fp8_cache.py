"""The FP8 KV cache: the reference against transformers and PyTorch's own FP8 type, and each backend against it."""

import pytest
import torch
import triton
import triton.language as tl
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from enfilade.kernels import reference
from enfilade.kernels import triton as tuned
from enfilade.kernels.triton.fp8_cache import SHORTFALL, unpack_pairs
from tests.kernels.scenes import (
    DEVICE,
    DTYPES,
    assert_rows_close,
    make_fp8_cache,
    make_plan,
    make_rotation,
    make_rows,
    on_gpu,
    randint,
    randn,
)
from tests.kernels.test_attention import BACKENDS, each_backend, mixed_batch
from tests.kernels.test_reference import CONFIG, their_norm
from tests.kernels.test_windows import full

E4M3 = torch.float8_e4m3fn
EVERY_CODE = torch.arange(256, dtype=torch.uint8, device=DEVICE)
# KV heads, group, head size, page size
SHAPES = [
    (2, 3, 16, 4),
    *map(on_gpu, [(3, 3, 64, 16), (1, 1, 80, 1), (8, 4, 128, 16), (2, 8, 128, 8), (2, 7, 96, 64), (4, 6, 256, 32)]),
]


def check_attend(route, rows, batch, shape, dtype, query_size=1.0):
    kv_heads, group, size, page_size = shape
    cache, scales = make_fp8_cache(rows, batch, kv_heads, page_size, size)
    q = randn(batch.plan.num_tokens, kv_heads * group, size, dtype=dtype, scale=2 * query_size)
    rest = cache, batch, size**-0.5 / query_size, scales
    actual = route.paged_attention(q, *rest)
    assert_rows_close(actual, reference.paged_attention(q.float(), *rest))
    return actual, q, rest


def test_the_reference_matches_transformers_with_rounded_keys_and_values():
    """The last scale is so small that values saturate."""
    qkv, q_norm, k_norm = randn(23, 10 * 16), randn(16), randn(16)
    scales = torch.tensor([[0.03, 1.0], [0.7, 0.002]], device=DEVICE)
    rows, cache = make_rows([19], page_size=4), torch.full((15, 2, 2, 4, 16), 255, dtype=torch.uint8, device=DEVICE)
    pieces = []
    plans = [make_plan(chunks=[(1, 0, 7)]), make_plan(chunks=[(1, 7, 11)]), make_plan([1], 5)]
    for plan, part in zip(plans, qkv.split([7, 11, 5]), strict=True):
        batch = reference.prepare(rows, plan, 4)
        q = reference.rope_store(part, cache, batch, make_rotation(23, 16), q_norm, k_norm, 1e-2, scales)
        pieces.append(reference.paged_attention(q, cache, batch, 0.25, scales))

    q, k, v = qkv.view(1, 23, 10, 16).transpose(1, 2).split([6, 2, 2], dim=1)
    cos, sin = qwen3.Qwen3RotaryEmbedding(CONFIG).to(DEVICE)(q, torch.arange(23, device=DEVICE)[None])
    q, k = qwen3.apply_rotary_pos_emb(their_norm(q_norm)(q), their_norm(k_norm)(k), cos, sin)
    k, v = ((x / s).clamp(-448, 448).to(E4M3).float() * s for x, s in zip((k, v), scales[..., None, None], strict=True))
    mask = torch.full((23, 23), -torch.inf, device=DEVICE).triu(1)
    expected, _ = qwen3.eager_attention_forward(qwen3.Qwen3Attention(CONFIG, 0), q, k, v, mask, 0.25)
    torch.testing.assert_close(torch.cat(pieces), expected[0].flatten(1), atol=2e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.usefixtures("either_build")
def test_ties_limits_and_overflows_get_the_same_codes(dtype):
    """With no rotation, both backends round the same numbers."""
    exact = EVERY_CODE[:127].view(E4M3).float()
    ties = (exact[1:] + exact[:-1]) / 2
    beyond = torch.tensor([449, 464, 480, 6e4, 1e-7, 1e-4, 1e-3], device=DEVICE)
    sizes = torch.cat([exact, ties, ties * (1 + 2**-7), ties * (1 - 2**-7), beyond])
    head = torch.cat([sizes, -sizes]).view(8, 1, 128)
    scales = torch.tensor([[1, 0.3], [0.7, 2**-5]], device=DEVICE)
    qkv = torch.cat([head, head * scales.view(4, 1)], dim=1).to(dtype)
    qkv[0, 4, 1:4] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    batch = reference.prepare(rows := make_rows([8], page_size=8), make_plan(chunks=[(1, 0, 8)]), 8)
    pools = torch.zeros(2, rows.page_table.numel() + 1, 2, 2, 8, 128, dtype=torch.uint8, device=DEVICE)
    for backend, pool in zip((tuned, reference), pools, strict=True):
        backend.rope_store(qkv.flatten(1), pool, batch, make_rotation(1, 128).repeat(8, 1), None, None, 0.1, scales)
    assert torch.equal(*pools)
    stored = pools[0, rows.page_table[1, 0], 1, 1].view(E4M3).float().flatten()
    assert stored.isnan().nonzero().flatten().tolist() == [1, 2, 3]
    assert torch.equal(stored[4:127], exact[4:]) and stored[505:509].tolist() == [448] * 4


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.usefixtures("either_build")
def test_rope_store(dtype, shape):
    """The backends' float32 keys differ in their last bits, so a rare one may round to the neighbouring code."""
    kv_heads, group, size, page_size = shape
    rows, batch = mixed_batch(page_size, 2, 3)
    cache, scales = make_fp8_cache(rows, batch, kv_heads, page_size, size)
    twin, qkv = cache.clone(), randn(batch.plan.num_tokens, (group + 2) * kv_heads * size, dtype=dtype)
    args = batch, make_rotation(160, size), *randn(2, size, dtype=dtype), 0.1, scales
    assert_rows_close(tuned.rope_store(qkv, cache, *args), reference.rope_store(qkv, twin, *args))
    steps = (cache[1:].int() - twin[1:].int()).abs()
    assert steps[:, 0].sum() <= 2 and steps.max() <= 1 and not steps[:, 1].any()


@triton.jit
def _unpack(pairs, out, CONVERT: tl.constexpr):
    at = tl.arange(0, 1024)
    even, odd = unpack_pairs(tl.load(pairs + at), CONVERT, True)
    tl.store(out + 2 * at, even)
    tl.store(out + 2 * at + 1, odd)


@pytest.mark.parametrize("convert", [False, on_gpu(True)])
def test_every_code_unpacks(convert):
    """A later GPU also runs Ampere's instructions here."""
    if convert and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs Ada or later")
    codes = EVERY_CODE.repeat(8)[torch.randperm(2048)]
    out = randn(2048, dtype=torch.float16)
    _unpack[(1,)](codes.view(torch.int16), out, convert)
    actual = out.float() * (1 if convert else SHORTFALL.value)
    torch.testing.assert_close(actual, codes.view(E4M3).float(), rtol=0, atol=0, equal_nan=True)


@each_backend(BACKENDS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("width", "chunk"), [(1, 65), full(6, 9)])
def test_attend_mixed_batch(route, dtype, shape, width, chunk):
    check_attend(route, *mixed_batch(shape[3], width, chunk), shape, dtype)


@pytest.mark.full
@pytest.mark.parametrize("size", [64, 80, 128, 208, 256])
def test_every_sm70_variant(volta, poisoned_scratch, size):
    check_attend(volta, *mixed_batch(16, 2, 65), (2, 2, size, 16), torch.float16)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@each_backend(BACKENDS[1:])
@pytest.mark.parametrize(("size", "chunk"), [(16, 5), on_gpu(128, 65)])
@pytest.mark.parametrize("side", [0, full(1)], ids=["key", "value"])
def test_a_nan_fails_its_request_and_no_other(route, dtype, size, chunk, side):
    rows = make_rows([9, chunk + 1])
    batch = reference.prepare(rows, make_plan([1], 1, [(2, 0, chunk)]), 16)
    clean, q, rest = check_attend(route, rows, batch, (1, 1, size, 16), dtype)
    for row, hit, spared in (1, slice(0, 1), slice(1, None)), (2, slice(4, None), slice(0, 1)):
        cache = rest[0].clone()
        cache[rows.page_table[row, 0], side, 0, 3, 4 + row] = 0x7F
        actual = route.paged_attention(q, cache, *rest[1:])
        assert actual[hit].isnan().any(1).all() and torch.equal(actual[spared], clean[spared])


@pytest.mark.gpu
@pytest.mark.parametrize("query_size", [1e-8, 1e8])
def test_bfloat16_queries_may_lie_outside_float16s_range(query_size):
    check_attend(tuned, *mixed_batch(16, 2, 65), (2, 4, 64, 16), torch.bfloat16, query_size)


@pytest.mark.gpu
@each_backend(BACKENDS)
@pytest.mark.parametrize("shape", [(3, 3, 64, 16), (8, 4, 128, 16), (4, 6, 256, 16)])
@pytest.mark.parametrize(
    ("sequences", "longest", "width", "chunk"), [(1, 20000, 1, 0), (8, 4096, 8, 1500), (300, 500, 1, 40)]
)
def test_attend_long_and_skewed(route, dtype, shape, sequences, longest, width, chunk):
    rows = make_rows([longest, *(randint(longest // 4, sequences - 1) + 1).tolist(), longest], 16)
    chunks = [(sequences + 1, longest - chunk, chunk)] if chunk else []
    batch = reference.prepare(rows, make_plan(range(1, sequences + 1), width, chunks), 16)
    actual, q, rest = check_attend(route, rows, batch, shape, dtype)
    assert torch.equal(route.paged_attention(q, *rest), actual)


@pytest.mark.gpu
@each_backend()
def test_pages_past_two_to_the_32_bytes(route, dtype):
    rows = make_rows([100, 100])
    rows.page_table.add_(2**32 // (2 * 8 * 16 * 128))
    cache = EVERY_CODE.new_zeros(int(rows.page_table.max()) + 1, 2, 8, 16, 128)
    batch = reference.prepare(rows, make_plan([1], 1, [(2, 0, 100)]), 16)
    qkv, scales = randn(101, 48 * 128, dtype=dtype), torch.ones(2, 8, device=DEVICE)
    q = route.rope_store(qkv, cache, batch, make_rotation(100, 128), None, None, 0.1, scales)
    stored = cache[batch.slots // 16, 1, :, batch.slots % 16].flatten(1)
    assert torch.equal(stored, qkv[:, 40 * 128 :].to(E4M3).view(torch.uint8))
    args = cache, batch, 0.1, scales
    assert_rows_close(route.paged_attention(q, *args), reference.paged_attention(q.float(), *args))
