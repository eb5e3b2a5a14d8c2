"""The tuned routes' RoPE, KV write and attention against the references."""

import random
from importlib import import_module

import pytest
import torch

from enfilade.kernels import reference
from enfilade.kernels import triton as tuned
from enfilade.kernels.layouts import SPARE_PAGE, STOPPED, HeadOptions
from tests.kernels.scenes import (
    DTYPES,
    assert_rows_close,
    make_cache,
    make_fp8_cache,
    make_plan,
    make_rotation,
    make_rows,
    on_gpu,
    randint,
    randn,
)
from tests.kernels.test_windows import full

# KV heads, group, head size, page size
SHAPES = [
    (1, 3, 16, 4),
    pytest.param((1, 1, 80, 1), marks=pytest.mark.gpu),
    pytest.param((8, 4, 128, 16), marks=pytest.mark.gpu),
    pytest.param((2, 7, 96, 64), marks=pytest.mark.gpu),
    pytest.param((1, 8, 256, 32), marks=pytest.mark.gpu),
]
BACKENDS = [
    ("triton", torch.float32),
    ("triton", torch.float16),
    on_gpu("triton", torch.bfloat16),
    ("sm70", torch.float16),
]


def each_backend(cases=(("triton", torch.bfloat16), ("sm70", torch.float16))):
    return pytest.mark.parametrize(("route", "dtype"), cases, indirect=["route"])


def mixed_batch(page_size, width, chunk):
    """Rounds that are long, short of drafts, finished, padding and new; chunks that are late, finished and first."""
    rows = make_rows([150, 64, 20, 1, 140, 30, 9], max(width - 1, 1), page_size)
    rows.num_drafts[2] //= 2
    rows.finish[3] = rows.finish[6] = STOPPED
    plan = make_plan([1, 2, 3, 0, 4], width, [(5, 140 - chunk, chunk), (6, 2, 3), (7, 0, 5)], sampled_chunks=1)
    return rows, reference.prepare(rows, plan, page_size)


def check_attend(route, rows, batch, shape, dtype):
    kv_heads, group, size, page_size = shape
    cache = make_cache(rows, batch, kv_heads, page_size, size, dtype)
    q = randn(batch.plan.num_tokens, kv_heads * group, size, dtype=dtype, scale=2)
    actual = route.paged_attention(q, cache, batch, size**-0.5)
    assert_rows_close(actual, reference.paged_attention(q.float(), cache, batch, size**-0.5))
    return actual, q, cache


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("normed", [True, False])
@pytest.mark.usefixtures("either_build")
def test_rope_store(dtype, shape, normed):
    kv_heads, group, size, page_size = shape
    rows, batch = mixed_batch(page_size, 2, 3)
    qkv = randn(batch.plan.num_tokens, (group + 2) * kv_heads * size, dtype=dtype)
    pools = randn(rows.page_table.numel() + 1, 1, 2, kv_heads, page_size, size, dtype=dtype).repeat(1, 2, 1, 1, 1, 1)
    norms = randn(2, size, dtype=dtype) if normed else (None, None)
    args = (batch, make_rotation(160, size), *norms, 0.1)
    assert_rows_close(tuned.rope_store(qkv, pools[:, 0], *args), reference.rope_store(qkv, pools[:, 1], *args))
    assert_rows_close(pools[SPARE_PAGE + 1 :, 0], pools[SPARE_PAGE + 1 :, 1])


@pytest.mark.parametrize("family", ["gemma", "ministral", "minimax"])
@pytest.mark.parametrize("shape", [(2, 3, 16, 4), on_gpu((2, 8, 512, 16))])
@pytest.mark.usefixtures("either_build")
def test_rope_store_with_a_familys_options(family, shape):
    kv_heads, group, size, page_size = shape
    rows, batch = mixed_batch(page_size, 2, 3)
    qkv = randn(batch.plan.num_tokens, (group + (1 if family == "gemma" else 2)) * kv_heads * size, dtype=torch.float16)
    pools = qkv.new_zeros(rows.page_table.numel() + 1, 2, 2, kv_heads, page_size, size)
    q_size, k_size = group * kv_heads * size, kv_heads * size
    norms = randn(2, size)
    if family == "gemma":
        options = HeadOptions(keys_are_values=True, norm_values=True, half_head_pairs=True)
    elif family == "ministral":
        options = HeadOptions(query_scales=randn(160))
    else:
        squares = tuned.sum_squares(qkv, q_size, k_size, (0.5, 0.25))
        assert_rows_close(squares, reference.sum_squares(qkv, q_size, k_size, (0.5, 0.25)))
        options, norms = HeadOptions(mean_squares=squares), (randn(q_size), randn(k_size))
    args = (batch, make_rotation(160, size // 4), *norms, 0.1, None, options)
    assert_rows_close(tuned.rope_store(qkv, pools[:, 0], *args), reference.rope_store(qkv, pools[:, 1], *args))
    assert_rows_close(pools[SPARE_PAGE + 1 :, 0], pools[SPARE_PAGE + 1 :, 1])


def check_window(route, rows, batch, shape, dtype, window, has_sinks, fp8=False):
    """What lies before each sequence's window is NaN, as a page that has been given away may be."""
    kv_heads, group, size, page_size = shape
    if fp8:
        cache, scales = make_fp8_cache(rows, batch, kv_heads, page_size, size)
    else:
        cache, scales = make_cache(rows, batch, kv_heads, page_size, size, dtype), None
    for row, first in zip(batch.plan.rows.tolist(), batch.first.tolist(), strict=True):
        at = torch.arange(max(first - window + 1 if window else 0, batch.first_key), device=cache.device)
        cache[rows.page_table[row, at // page_size], :, :, at % page_size] = 0x7F if fp8 else torch.nan
    q = randn(batch.plan.num_tokens, kv_heads * group, size, dtype=dtype, scale=2)
    options = {"window": window, "sinks": randn(kv_heads * group, scale=3) if has_sinks else None}
    actual = route.paged_attention(q, cache, batch, size**-0.5, scales, **options)
    assert_rows_close(actual, reference.paged_attention(q.float(), cache, batch, size**-0.5, scales, **options))


@each_backend([("triton", torch.float16), ("sm70", torch.float16)])
@pytest.mark.parametrize(("window", "has_sinks"), [(0, True), (1, False), (11, True), full(70, False)])
def test_attend_with_a_window_and_sinks(route, dtype, window, has_sinks):
    check_window(route, *mixed_batch(4, 3, 65), (1, 3, 16, 4), dtype, window, has_sinks)


@each_backend([("triton", torch.float16), ("sm70", torch.float16)])
@pytest.mark.parametrize("invariant", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize(("chunk", "window", "fp8"), [(66, 0, False), full(3, 0, True), full(66, 11, False)])
def test_attend_where_position_0_has_no_key(route, dtype, invariant, chunk, window, fp8):
    route = import_module(route.__name__.replace("kernels.", "kernels.invariant.")) if invariant else route
    rows = make_rows([70, 1, 1, 2, 80])
    rows.num_drafts[2] = 0
    batch = reference.prepare(rows, make_plan([1, 2, 3, 0], 2, [(4, 0, 1), (5, 0, chunk)]), 16)
    check_window(route, rows, batch._replace(first_key=1), (1, 2, 16, 16), dtype, window, False, fp8)


@pytest.mark.gpu
@each_backend()
@pytest.mark.parametrize("invariant", [False, True])
def test_attend_with_no_first_key_at_a_draft_heads_shape(route, dtype, invariant):
    route = import_module(route.__name__.replace("kernels.", "kernels.invariant.")) if invariant else route
    rows = make_rows([3000, 2, 700])
    batch = reference.prepare(rows, make_plan([1, 2, 0], 1, [(3, 0, 700)]), 16)
    check_window(route, rows, batch._replace(first_key=1), (4, 6, 256, 16), dtype, 0, False)


@pytest.mark.parametrize("fp8", [False, True])
def test_rope_store_with_no_queries(fp8):
    rows, batch = mixed_batch(4, 2, 3)
    kv = randn(batch.plan.num_tokens, 4 * 16, dtype=torch.float16)
    pools = kv.new_zeros(2, rows.page_table.numel() + 1, 2, 2, 4, 16, dtype=torch.uint8 if fp8 else kv.dtype)
    args = (batch, make_rotation(160, 8), None, randn(16), 0.1, randn(2, 2).abs() + 1 if fp8 else None)
    tuned.rope_store(kv, pools[0], *args)
    reference.rope_store(torch.cat([kv[:, :32], kv], 1), pools[1], *args)
    assert_rows_close(*(pools.view(torch.float8_e4m3fn).half() if fp8 else pools)[:, SPARE_PAGE + 1 :])


@each_backend([("triton", torch.float16), full("sm70", torch.float16)])
@pytest.mark.parametrize(("size", "fp8"), [(16, False), (272, False), full(272, True)])
def test_attend_with_a_long_window(route, dtype, size, fp8, monkeypatch):
    """Rounds split the window, and a chunk has unmasked keys between its edge and the diagonal."""
    monkeypatch.setattr("enfilade.kernels.triton.attention.WIDE_TILE_BYTES", 0)
    rows = make_rows([400, 100, 450])
    batch = reference.prepare(rows, make_plan([1, 2], 2, [(3, 380, 66)]), 16)
    check_window(route, rows, batch, (1, 2, size, 16), dtype, 300, True, fp8)


@pytest.mark.gpu
@each_backend()
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("shape", "window", "has_sinks"),
    [
        ((16, 2, 256, 16), 1024, False),
        ((4, 8, 512, 16), 0, False),
        ((8, 8, 64, 16), 128, True),
        ((8, 8, 64, 16), 0, True),
    ],
    ids=["gemma-sliding", "gemma-full", "gpt-oss-sliding", "gpt-oss-full"],
)
def test_attend_as_real_models_do(route, dtype, shape, window, has_sinks, fp8):
    rows = make_rows([4096, 1030, 5, 3000, 700], 8)
    for rounds, width, chunks in ([1], 1, [(4, 1100, 1900), (5, 0, 700)]), ([1, 2, 3, 0], 9, [(4, 2990, 10)]):
        batch = reference.prepare(rows, make_plan(rounds, width, chunks), 16)
        check_window(route, rows, batch, shape, dtype, window, has_sinks, fp8)


@each_backend(BACKENDS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("width", "chunk"), [(1, 65), (6, 9)])
def test_attend_mixed_batch(route, dtype, shape, width, chunk):
    check_attend(route, *mixed_batch(shape[3], width, chunk), shape, dtype)


@each_backend([("triton", torch.float16), full("sm70", torch.float16)])
@pytest.mark.parametrize(("length", "width"), [(1, 1), (63, 4), (200, 17)])
def test_attend_one_sequence(route, dtype, length, width):
    """At 63, the first drafts see none of the keys of the last part."""
    rows = make_rows([length], 16, page_size=1)
    check_attend(route, rows, reference.prepare(rows, make_plan([1], width), 1), (2, 2, 80, 1), dtype)


@pytest.mark.parametrize("size", [8, *map(full, (2, 64, 44, 128, 90, 256, 200, 130))])
def test_sm70_attends_to_random_batches(volta, poisoned_scratch, size):
    """Between them, the sizes start every variant."""
    draw = random.Random(size)
    kv_heads, group, page_size = draw.randint(1, 2), draw.randint(1, 7), 2 ** draw.randint(0, 8)
    for sequences, width, chunk in (35, 1, draw.randint(65, 80)), (2, draw.randint(2, 17), draw.randint(1, 40)):
        start = draw.randint(0, 70)
        lengths = [draw.randint(1, draw.choice([5, 5, 5, 100])) for _ in range(sequences)]
        rows = make_rows([*lengths, start + chunk], 16, page_size)
        plan = make_plan(range(1, sequences + 1), width, [(sequences + 1, start, chunk)])
        check_attend(
            volta, rows, reference.prepare(rows, plan, page_size), (kv_heads, group, size, page_size), torch.float16
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("chunk", [5, 65])
@pytest.mark.parametrize("culprit", ["query", "key", "value"])
def test_sm70_keeps_an_overflow_to_the_tokens_that_see_it(volta, culprit, chunk):
    """A draft that is about to be rejected must not fail the tokens before it. A score of -inf must not hide."""
    rows = make_rows([9, chunk + 1, chunk + 1], page_size=128)
    batch = reference.prepare(rows, make_plan([1], 1, [(2, 0, chunk), (3, 0, 2)]), 128)
    cache, q = make_cache(rows, batch, 1, 128, 16, torch.float16), randn(chunk + 3, 1, 16, dtype=torch.float16).abs()
    clean, page = volta.paged_attention(q, cache, batch, 0.25), cache[rows.page_table[2, 0].item()]
    {"query": q[4, 0], "key": page[0, 0, 3], "value": page[1, 0, 3]}[culprit][5] = -torch.inf
    actual, hit = volta.paged_attention(q, cache, batch, 0.25), torch.zeros(len(q), dtype=torch.bool)
    hit[4 : 5 if culprit == "query" else chunk + 1] = True
    assert not actual[hit].isfinite().all(1).any()
    assert torch.equal(actual[~hit], clean[~hit])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_sm70_scores_and_sums_may_pass_float16s_range(volta):
    rows = make_rows([90])
    batch = reference.prepare(rows, make_plan([1], 2), 16)
    cache, q = make_cache(rows, batch, 1, 16, 16, torch.float16), randn(2, 2, 16, dtype=torch.float16, scale=1e4)
    cache[:, 0], cache[:, 1], q[1] = cache[:, 0] * 1e4, cache[:, 1] * 500 + 6e4, 0
    assert_rows_close(
        volta.paged_attention(q, cache, batch, 0.25), reference.paged_attention(q.float(), cache, batch, 0.25)
    )


@pytest.mark.gpu
@each_backend(BACKENDS)
@pytest.mark.parametrize(
    ("sequences", "longest", "width", "chunk"),
    [(1, 20000, 1, 0), (1, 4096, 17, 0), (8, 4096, 5, 1500), (300, 500, 1, 40)],
)
def test_attend_long_and_skewed(route, dtype, sequences, longest, width, chunk):
    rows = make_rows([longest, *(randint(longest // 4, sequences - 1) + 1).tolist(), longest], 16)
    chunks = [(sequences + 1, longest - chunk, chunk)] if chunk else []
    batch = reference.prepare(rows, make_plan(range(1, sequences + 1), width, chunks), 16)
    actual, q, cache = check_attend(route, rows, batch, (8, 4, 128, 16), dtype)
    assert torch.equal(route.paged_attention(q, cache, batch, 128**-0.5), actual)


@pytest.mark.gpu
@each_backend()
def test_pages_past_two_to_the_31_elements(route, dtype):
    rows = make_rows([100, 100])
    rows.page_table.add_(2**31 // (2 * 8 * 16 * 128))
    cache = randn(1, dtype=dtype).new_zeros(int(rows.page_table.max()) + 1, 2, 8, 16, 128)
    batch = reference.prepare(rows, make_plan([1], 1, [(2, 0, 100)]), 16)
    qkv = randn(101, 48 * 128, dtype=dtype)
    q = route.rope_store(qkv, cache, batch, make_rotation(100, 128), None, None, 0.1)
    assert torch.equal(cache[batch.slots // 16, 1, :, batch.slots % 16].flatten(1), qkv[:, 40 * 128 :])
    assert_rows_close(route.paged_attention(q, cache, batch, 0.1), reference.paged_attention(q, cache, batch, 0.1))


@pytest.mark.gpu
def test_one_sm70_graph_attends_at_every_length(volta):
    rows, plan = make_rows([3000, 3000]), make_plan([1, 2], 3)
    batch = reference.prepare(rows, plan, 16)
    _, q, cache = check_attend(volta, rows, batch, (2, 4, 128, 16), torch.float16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = volta.paged_attention(q, cache, batch, 0.1)
    for first in 2999, 0, 700:
        batch.first[0] = first
        graph.replay()
        assert_rows_close(actual, reference.paged_attention(q.float(), cache, batch, 0.1))
