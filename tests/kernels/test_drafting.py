"""The tuned routes' ops for drafters against the references."""

import random

import pytest
import torch

from enfilade.kernels import ops, reference
from enfilade.kernels import triton as tuned
from enfilade.kernels.layouts import SPARE_ROW, STOPPED
from tests.kernels.scenes import (
    DEVICE,
    DTYPES,
    assert_rows_close,
    make_context,
    make_plan,
    make_rotation,
    make_row_ids,
    make_rows,
    make_sampling,
    on_gpu,
    randint,
    randn,
)
from tests.kernels.test_attention import each_backend

# The interpreter computes with NumPy, which warns of NaN and infinities.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
# For cases that take the interpreter seconds
DTYPES_SLOW = [torch.float32, on_gpu(torch.float16), on_gpu(torch.bfloat16)]


def check_store_context(rows, plan, kv_heads, size, page_size, window, dtype):
    batch, count = reference.prepare(rows, plan, 4), max(rows.page_table.numel(), len(rows.length)) + 1
    pools = randn(count, 1, 2, kv_heads, page_size, size, dtype=dtype).repeat(1, 2, 1, 1, 1, 1)
    kv = randn(plan.num_tokens, 2 * kv_heads * size, dtype=dtype)
    args = (batch, make_rotation(60, size), randn(size, dtype=dtype), 0.1, window)
    tuned.store_context(kv, pools[:, 0], *args)
    reference.store_context(kv, pools[:, 1], *args)
    assert_rows_close(pools[:, 0], pools[:, 1])


@pytest.mark.parametrize("dtype", DTYPES_SLOW)
@pytest.mark.parametrize(("kv_heads", "size"), [(3, 24), on_gpu(8, 128)])
@pytest.mark.parametrize(("window", "page_size"), [(0, 4), (3, 5)])
@pytest.mark.usefixtures("either_build")
def test_store_context(dtype, kv_heads, size, window, page_size):
    """Rounds that are whole, short of drafts and padding; chunks that outrun the ring, are finished, and are first."""
    rows = make_rows([50, 9, 40, 30, 9], 2, page_size=4)
    rows.num_drafts[2], rows.finish[4] = 1, STOPPED
    plan = make_plan([1, 2, 0], 3, [(3, 28, 12), (4, 2, 2), (5, 0, 2)], sampled_chunks=1)
    check_store_context(rows, plan, kv_heads, size, page_size, window, dtype)


@pytest.mark.gpu
def test_store_context_finds_the_rings_of_many_sequences():
    rows = make_rows((randint(50, 600) + 1).tolist(), 2, page_size=4)
    check_store_context(rows, make_plan(range(600, 0, -1), 3), 3, 24, 5, 3, torch.bfloat16)


def check_attend_block(route, lengths, row_ids, shape, block, window, causal, dtype):
    """The last row has finished, at a length for which the rotation has no line."""
    kv_heads, group, size, page_size = shape
    rows = make_rows([*lengths, 1], page_size=16 if window else page_size)
    rows.length[SPARE_ROW], rows.length[-1], rows.finish[-1] = 0, 2**30, STOPPED
    cache = make_context(rows, kv_heads, size, page_size, window, dtype)
    qkv, norms = randn(len(row_ids) * block, (group + 2) * kv_heads * size, dtype=dtype), randn(2, size, dtype=dtype)
    args = (qkv, cache, rows, make_row_ids(row_ids), make_rotation(max(lengths) + block, size), *norms, 0.1)
    actual = route.attend_block(*args, window, causal)
    assert_rows_close(actual, reference.attend_block(*args, window, causal))
    return actual, args


@each_backend(
    [
        ("triton", torch.float32),
        on_gpu("triton", torch.float16),
        on_gpu("triton", torch.bfloat16),
        ("sm70", torch.float16),
    ]
)
@pytest.mark.parametrize(
    # The shape is KV heads, group, head size, and page or ring size.
    ("shape", "block", "window", "causal"),
    [
        ((1, 3, 16, 4), 2, 0, False),
        ((2, 1, 24, 5), 4, 3, False),
        on_gpu((1, 2, 16, 77), 7, 70, True),
        on_gpu((8, 4, 128, 16), 16, 0, True),
        on_gpu((8, 4, 128, 2055), 8, 2048, False),
        on_gpu((2, 7, 96, 131), 32, 20, False),
        on_gpu((1, 8, 256, 1), 9, 0, False),
    ],
)
def test_attend_block(route, dtype, shape, block, window, causal):
    check_attend_block(route, [150, 1, 65], [3, 0, 1, 4, 2], shape, block, window, causal, dtype)


@each_backend([("triton", torch.float16), ("sm70", torch.float16)])
@pytest.mark.parametrize(
    ("length", "window", "page_size", "causal"),
    [(129, 0, 1, False), (300, 130, 133, True), on_gpu(9, 1, 1, False), (9, 50, 51, False)],
)
def test_attend_block_of_one_sequence(route, dtype, length, window, page_size, causal):
    """At 129, the last part holds only the block."""
    check_attend_block(route, [length], [1], (1, 1, 16, page_size), 7, window, causal, dtype)


@each_backend([("triton", torch.float16), on_gpu("triton", torch.bfloat16), ("sm70", torch.float16)])
@pytest.mark.parametrize(
    ("shape", "window", "causal"),
    [
        ((1, 2, 16, 137), 130, False),
        on_gpu((8, 4, 128, 2055), 2048, False),
        *(pytest.param((1, 2, size, 75), 70, True, marks=pytest.mark.full) for size in (18, 90, 128, 130, 256)),
    ],
    ids=lambda value: f"size{value[2]}" if isinstance(value, tuple) else None,
)
def test_attend_block_reads_nothing_below_a_floor(route, dtype, shape, window, causal):
    """Floors inside the window, at the anchor, before the window and near the anchor. The last row has finished."""
    (kv_heads, group, size, ring), anchor, block = shape, 2 * window + 9, 5
    rows, row_ids = make_rows([anchor + 1] * 4 + [1], page_size=16), make_row_ids([4, 0, 1, 5, 3, 2])
    rows.finish[-1], floors = STOPPED, make_row_ids([0, anchor - window + 4, anchor, 7, anchor - 3, 99])
    cache = make_context(rows, kv_heads, size, ring, window, dtype)
    for row, floor in enumerate(floors.tolist()):
        cache[row, :, :, [at % ring for at in range(anchor - window, floor)]] = torch.nan
    qkv, norms = randn(len(row_ids) * block, (group + 2) * kv_heads * size, dtype=dtype), randn(2, size, dtype=dtype)
    args = qkv, cache, rows, row_ids, make_rotation(anchor + block, size), *norms, 0.1, window, causal
    actual = route.attend_block(*args, floors=floors)
    assert actual.isfinite().all()
    assert_rows_close(actual, reference.attend_block(*args, floors=floors))


@pytest.mark.full
@pytest.mark.parametrize("seed", range(12))
def test_sm70_attends_to_random_blocks(volta, poisoned_scratch, seed):
    draw = random.Random(seed)
    window = draw.choice([0, draw.randint(1, 12), draw.randint(13, 90)])
    page_size = window + draw.randint(0, 9) if window else 2 ** draw.randint(0, 8)
    shape = (draw.randint(1, 2), draw.randint(1, 7), draw.choice([16, 90, 128, 256]), page_size)
    lengths = [1, draw.randint(2, 130)]
    check_attend_block(volta, lengths, [2, 3, 1], shape, draw.randint(2, 20), window, seed % 2 == 0, torch.float16)


@pytest.mark.gpu
@each_backend()
@pytest.mark.parametrize(("sequences", "longest"), [(1, 20000), (64, 4097)])
@pytest.mark.parametrize(("block", "window", "page_size"), [(16, 0, 16), (8, 2048, 2055)])
def test_attend_block_long_and_skewed(route, dtype, sequences, longest, block, window, page_size):
    lengths, shape = [longest, *(randint(longest // 4, sequences - 1) + 1).tolist()], (8, 4, 128, page_size)
    actual, args = check_attend_block(route, lengths, range(1, sequences + 1), shape, block, window, False, dtype)
    assert torch.equal(route.attend_block(*args, window, False), actual)


@pytest.mark.parametrize(("page_size", "width"), [(1, 8), (4, 1100), on_gpu(16, 5120)])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.usefixtures("either_build")
def test_shift_hidden(page_size, width, seed):
    """Rounds of which any part is accepted, padding, and chunks that start a prompt, go on with one, and end one."""
    draw = random.Random(seed)
    lengths = [*(draw.randint(2, 40) for _ in range(5)), 30, 30, 19]
    rows = make_rows(lengths, 4, page_size)
    rows.num_drafts[2], rows.finish[5] = 1, STOPPED
    plan = make_plan([1, 2, 3, 0, 4, 5], 5, [(8, 14, 5), (6, 0, 9), (7, draw.randint(1, 20), 6)], sampled_chunks=1)
    batch = reference.prepare(rows, plan, page_size)
    for row, accepted in (1, 5), (2, 1), (3, draw.randint(1, 4)), (4, 0), (8, 1):
        rows.length[row] += accepted
    hidden = randn(plan.num_tokens, width, dtype=torch.float16)
    pools = randn(rows.page_table.numel() + 1, 1, width, dtype=torch.float16).repeat(1, 2, 1)
    anchors = reference.prepare(rows, make_plan([1, 2, 3, 0, 8]), page_size)
    for given, tokens in (hidden, batch), (None, anchors):
        actual = tuned.shift_hidden(given, pools[:, 0], tokens, rows.length, page_size)
        assert torch.equal(actual, reference.shift_hidden(given, pools[:, 1], tokens, rows.length, page_size))
        assert torch.equal(pools[:, 0], pools[:, 1])
    assert torch.equal(actual[[0, 1, 4]], hidden[[4, 5, 34]])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widened", [False, True])
@pytest.mark.parametrize(("size", "taps", "channels", "groups"), [(2, 3, 600, 50), on_gpu(8, 2, 2560, 160)])
@pytest.mark.usefixtures("either_build")
def test_convolve_block(dtype, widened, size, taps, channels, groups):
    """The first block's NaN must stay there."""
    x = randn(3 * size, channels, scale=1e6) if widened else randn(3 * size, channels, dtype=dtype)
    x[:size] = torch.nan
    args = (x, randn(2, taps, channels, dtype=dtype)[1], randn(3 * size, 2, taps, groups, dtype=dtype)[:, 1], size)
    actual = tuned.convolve_block(*args)
    assert actual.dtype == x.dtype
    assert_rows_close(actual[size:], reference.convolve_block(*args)[size:])


@pytest.mark.parametrize(
    ("vocabulary", "count"),
    [(0, 3), (5, 16), (300, 1), (4501, 7), on_gpu(151936, 16), on_gpu(248320, 64)],
)
@pytest.mark.usefixtures("either_build")
def test_top_candidates(vocabulary, count):
    logits = randn(7, vocabulary + 16)[:, :vocabulary]
    logits[1] = logits[1].round()
    logits[2] *= 0  # Zeros of both signs
    logits[3] = torch.arange(vocabulary, device=DEVICE) - vocabulary
    logits[4, ::3], logits[4, 1::2000] = torch.nan, torch.inf
    logits[5, :-2], logits[6] = -torch.inf, torch.nan
    for actual, expected in zip(*(each.top_candidates(logits, count) for each in (tuned, reference)), strict=True):
        assert actual.dtype == expected.dtype
        assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("sequences", "depth", "count", "rank", "vocabulary"),
    [(4, 5, 5, 70, 50), on_gpu(24, 7, 16, 256, 151936), on_gpu(4, 31, 64, 40, 1000)],
)
@pytest.mark.usefixtures("either_build")
def test_walk_candidates(dtype, sequences, depth, count, rank, vocabulary):
    """Small integers make every sum exact, and ties common. Every other row has a temperature."""
    rows = make_rows((randint(50, sequences) + 1).tolist(), vocabulary=vocabulary)
    rows.length[SPARE_ROW], sampling = 0, make_sampling(rows, 1)
    sampling.temperature[::2] = 3.3
    shape = (sequences + 1, depth)
    values, ids = randn(*shape, count).round(), randint(vocabulary, *shape, count)
    values[:2, 1, ::2], values[:2, 2], values[2:4, 1, 2:] = torch.nan, -torch.inf, torch.inf
    gates, books = randn(*shape, rank, scale=0.5).round().to(dtype), randn(2, vocabulary, rank, scale=0.6).round()
    args = (values, ids, gates, *books.to(dtype), rows, sampling, make_row_ids(range(sequences, -1, -1)))
    assert tuned.walk_candidates(*args).tolist() == reference.walk_candidates(*args).tolist()


@pytest.mark.gpu
@each_backend()
@pytest.mark.parametrize("sequences", [1, 8])
@pytest.mark.parametrize(("block", "window", "page_size"), [(16, 0, 16), (8, 2048, 2055)])
def test_one_graph_drafts_at_every_length(route, dtype, sequences, block, window, page_size, monkeypatch):
    """Replays overlap their kernels. They must give the very bits of launches that each wait for the device."""

    def half(*shape, scale=1.0):
        return randn(*shape, dtype=dtype, scale=scale)

    rows, plan = make_rows([1] * sequences, max_length=4200), make_plan(range(1, sequences + 1), 3)
    sampling, tokens, cos_sin_cache = (
        make_sampling(rows, 1, temperature=1.0),
        sequences * block,
        make_rotation(4200, 128),
    )
    cache = half(sequences + 1 if window else rows.page_table.numel() + 1, 2, 8, page_size, 128)
    kv, qkv, norm, base = half(plan.num_tokens, 2048), half(tokens, 6144), half(128), half(2, 4096)
    deltas, gates, books = half(tokens, 2, 256), half(sequences, block, 256, scale=0.1), half(2, 4096, 256)

    def draft(cache):
        ops.store_context(kv, cache, ops.prepare(rows, plan, 16), cos_sin_cache, norm, 1e-6, window)
        x = ops.attend_block(qkv, cache, ahead, plan.rows, cos_sin_cache, norm, norm, 1e-6, window, False)
        x = ops.convolve_block(x, base, deltas, block)
        values, ids = (y.view(sequences, block, 16) for y in ops.top_candidates(x.float(), 16))
        return x, ids, ops.walk_candidates(values, ids, gates, *books, ahead, sampling, plan.rows)

    ahead = rows._replace(length=rows.length + 2)
    draft(cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = draft(cache)
    monkeypatch.setattr(ops, "_backend", lambda _: torch.cuda.synchronize() or route)
    for length in [4096, 1, 63, 700] * 3:
        rows.length[1:] = length // torch.arange(1, sequences + 1) + 1
        ahead.length[:], rows.finish[-1] = rows.length + 2, length == 63
        expected = draft(cache.clone())
        graph.replay()
        assert all(map(torch.equal, results, expected))
        kv.normal_()
