"""Triton's RoPE, KV write and attention against the references."""

import pytest
import torch

from enfilade.kernels import reference
from enfilade.kernels import triton as tuned
from enfilade.kernels.layouts import SPARE_PAGE, STOPPED
from tests.kernels.scenes import (
    DTYPES,
    assert_rows_close,
    make_cache,
    make_plan,
    make_rotation,
    make_rows,
    randint,
    randn,
)

# KV heads, group, head size, page size
SHAPES = [
    (1, 3, 16, 4),
    pytest.param((1, 1, 80, 1), marks=pytest.mark.gpu),
    pytest.param((8, 4, 128, 16), marks=pytest.mark.gpu),
    pytest.param((2, 7, 96, 64), marks=pytest.mark.gpu),
    pytest.param((1, 8, 256, 32), marks=pytest.mark.gpu),
]


def mixed_batch(page_size, width, chunk):
    """Rounds that are long, short of drafts, finished, padding and new; chunks that are late, finished and first."""
    rows = make_rows([150, 64, 20, 1, 140, 30, 9], max(width - 1, 1), page_size)
    rows.num_drafts[2] //= 2
    rows.finish[3] = rows.finish[6] = STOPPED
    plan = make_plan([1, 2, 3, 0, 4], width, [(5, 140 - chunk, chunk), (6, 2, 3), (7, 0, 5)], sampled_chunks=1)
    return rows, reference.prepare(rows, plan, page_size)


def check_attend(rows, batch, shape, dtype):
    kv_heads, group, size, page_size = shape
    cache = make_cache(rows, batch, kv_heads, page_size, size, dtype)
    q = randn(batch.plan.num_tokens, kv_heads * group, size, dtype=dtype, scale=2)
    actual = tuned.attend(q, cache, batch, size**-0.5)
    assert_rows_close(actual, reference.attend(q.float(), cache, batch, size**-0.5))
    return actual, q, cache


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("normed", [True, False])
def test_rope_store(dtype, shape, normed):
    kv_heads, group, size, page_size = shape
    rows, batch = mixed_batch(page_size, 2, 3)
    qkv = randn(batch.plan.num_tokens, (group + 2) * kv_heads * size, dtype=dtype)
    pools = randn(rows.page_table.numel() + 1, 1, 2, kv_heads, page_size, size, dtype=dtype).repeat(1, 2, 1, 1, 1, 1)
    norms = randn(2, size, dtype=dtype) if normed else (None, None)
    args = (batch, make_rotation(160, size), *norms, 0.1)
    assert_rows_close(tuned.rope_store(qkv, pools[:, 0], *args), reference.rope_store(qkv, pools[:, 1], *args))
    assert_rows_close(pools[SPARE_PAGE + 1 :, 0], pools[SPARE_PAGE + 1 :, 1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("width", "chunk"), [(1, 65), (6, 9)])
def test_attend_mixed_batch(dtype, shape, width, chunk):
    check_attend(*mixed_batch(shape[3], width, chunk), shape, dtype)


@pytest.mark.parametrize(("length", "width"), [(1, 1), (63, 4), (200, 17)])
def test_attend_one_sequence(length, width):
    """At 63, the first drafts see none of the keys of the last part."""
    rows = make_rows([length], 16, page_size=1)
    check_attend(rows, reference.prepare(rows, make_plan([1], width), 1), (2, 2, 80, 1), torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("sequences", "longest", "width", "chunk"),
    [(1, 20000, 1, 0), (1, 4096, 17, 0), (8, 4096, 5, 1500), (300, 500, 1, 40)],
)
def test_attend_long_and_skewed(dtype, sequences, longest, width, chunk):
    rows = make_rows([longest, *(randint(longest // 4, sequences - 1) + 1).tolist(), longest], 16)
    chunks = [(sequences + 1, longest - chunk, chunk)] if chunk else []
    batch = reference.prepare(rows, make_plan(range(1, sequences + 1), width, chunks), 16)
    actual, q, cache = check_attend(rows, batch, (8, 4, 128, 16), dtype)
    assert torch.equal(tuned.attend(q, cache, batch, 128**-0.5), actual)


@pytest.mark.gpu
def test_pages_past_two_to_the_31_elements():
    rows = make_rows([100, 100])
    rows.page_table.add_(2**31 // (2 * 8 * 16 * 128))
    cache = randn(1, dtype=torch.bfloat16).new_zeros(int(rows.page_table.max()) + 1, 2, 8, 16, 128)
    batch = reference.prepare(rows, make_plan([1], 1, [(2, 0, 100)]), 16)
    qkv = randn(101, 48 * 128, dtype=torch.bfloat16)
    q = tuned.rope_store(qkv, cache, batch, make_rotation(100, 128), None, None, 0.1)
    assert torch.equal(cache[batch.slots // 16, 1, :, batch.slots % 16].flatten(1), qkv[:, 40 * 128 :])
    assert_rows_close(tuned.attend(q, cache, batch, 0.1), reference.attend(q, cache, batch, 0.1))
