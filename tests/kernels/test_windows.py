"""The tuned routes' packing, rings and compressor against the references."""

from copy import deepcopy

import pytest
import torch
import triton
import triton.language as tl

from enfilade.kernels import reference
from enfilade.kernels.formats import ROTARY, index_key_bytes, key_bytes
from enfilade.kernels.layouts import SPARE_ROW, STOPPED, Compression, Compressor, Entries, Tokens
from enfilade.kernels.reference import packing as formats
from enfilade.kernels.triton import packing
from tests.kernels.scenes import (
    DEVICE,
    assert_fields_equal,
    assert_rows_close,
    ints,
    make_plan,
    make_rotation,
    make_rows,
    on_gpu,
    randn,
)

REAL_TYPES = [("triton", torch.bfloat16), ("sm70", torch.float16)]


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def columns(count, width, dtype=torch.float32, scale=1.0):
    """A slice of a wider tensor, with NaN on both sides."""
    wider = torch.full((count, width + 48), torch.nan, dtype=dtype, device=DEVICE)
    return wider[:, 16:-32].copy_(randn(count, width, scale=scale))


def poisoned(*shape, dtype):
    """One layer of a pool of two, in which every byte is 0xFF. As a real that is NaN."""
    pool = torch.empty(shape[0], 2, *shape[1:], dtype=dtype, device=DEVICE)
    return pool.view(torch.uint8).fill_(0xFF).view(dtype)[:, 1]


def same_bits(a, b):
    return a.contiguous().view(torch.uint8) == b.contiguous().view(torch.uint8)


def assert_keys_close(actual, expected, size, indexes=False):
    """The same lines are untouched. Packed keys agree but for a rare value that rounds the other way."""
    actual, expected = actual.flatten(0, -2), expected.flatten(0, -2)
    written = ~same_bits(expected, poisoned(*expected.shape, dtype=expected.dtype)).all(1)
    assert same_bits(actual[~written], expected[~written]).all()
    actual, expected = actual[written], expected[written]
    if actual.dtype != torch.uint8:
        return assert_rows_close(actual, expected)
    unpack = formats.unpack_index_keys if indexes else formats.unpack_keys
    error = (unpack(actual, size) - unpack(expected, size)).norm(dim=1) / unpack(expected, size).norm(dim=1).clamp(1e-9)
    assert error.max() < (0.3 if indexes else 0.04)
    assert (actual != expected).float().mean() < 0.002


@triton.jit
def _pack(x, out, INDEXES: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    key, line = tl.load(x + tl.program_id(0) * SIZE + tl.arange(0, SIZE)[None, :]), out + tl.program_id(0) * WIDTH
    if INDEXES:
        packing.store_index_key(line, key)
    else:
        packing.store_packed_key(line, packing.pack_key(key))


def around(values):
    return torch.cat([values, values.nextafter(values * 2), values.nextafter(values * 0)])


def hard_groups(levels, group, exponents):
    """Every level and every tie, with their neighbours, at several scales; then maxima around each scale's boundary."""
    values = around(torch.cat([levels, (levels[1:] + levels[:-1]) / 2])).clamp(max=levels[-1])
    values = torch.cat([values, -values, values.new_zeros(-2 * len(values) % (group - 1))]).view(-1, group - 1)
    lines = torch.cat([values, levels[-1].expand(len(values), 1)], dim=1)
    powers = 2.0 ** torch.tensor(exponents)
    tops = around(torch.cat([levels[-1] * powers, torch.tensor([1e-4, 0, 1e-40, 6 * 2.0**-126, 2.0**126])]))
    edges = tops[:, None] * torch.linspace(-1, 0.9, group)
    return torch.cat([(lines * powers[:, None, None]).flatten(0, 1), edges])


@pytest.mark.parametrize("exponents", [(-3,), full((-126, -30, -22, 0, 1, 9, 100)), on_gpu(tuple(range(-126, 118)))])
@pytest.mark.parametrize("indexes", [False, True])
def test_packing_is_exact(indexes, exponents):
    if indexes:
        size, plain, groups = 128, 128, hard_groups(torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), 32, exponents)
    else:
        levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
        size, plain, groups = 512, 448, hard_groups(levels, 64, exponents)
    x = torch.cat([groups.flatten(), torch.randn(-groups.numel() % plain + plain)]).view(-1, plain)
    # Rotary values include ties between two bfloat16.
    rotary = (torch.randn(len(x), size - plain).view(torch.int32) & -0x4000).view(torch.float32)
    x = torch.cat([x, rotary], dim=1)
    x[-1, 3], x[-1, 70] = torch.nan, torch.inf
    expected = formats.pack_index_keys(x) if indexes else formats.pack_keys(x)
    actual = torch.full_like(expected, 0xAA, device=DEVICE)
    _pack[(len(x),)](x.to(DEVICE), actual, indexes, size, actual.shape[1])
    if not indexes:  # NaN has either sign.
        actual[-1, :128] |= 0x80
        expected[-1, :128] |= 0x80
    assert torch.equal(actual.cpu(), expected)


@pytest.mark.parametrize("exponents", [(-22, -3, 7), full(tuple(range(-30, 8)))])
def test_sm70_packing_is_exact(volta, exponents):
    """Ones have the norm 1 and position 0 turns nothing, so the key is the gains. Neighbours are those of halves."""
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    groups = hard_groups(levels, 64, exponents).clamp(-65504, 65504).half()
    groups = torch.cat([groups, *(groups.nextafter(groups * factor) for factor in (0, 2))]).unique(dim=0).flatten()
    x = torch.cat([groups, torch.randn(-len(groups) % 448 + 448).half()]).view(-1, 448)
    x = torch.cat([x, (torch.randn(len(x), ROTARY).half().view(torch.int16) & -4).view(torch.float16)], dim=1)
    x[-1, 3], x[-1, 70] = torch.nan, torch.inf
    tokens, cos_sin_cache = Tokens(ints([1]), *[ints([0])] * 3, 1), make_rotation(1, ROTARY)
    ones = torch.ones(1, 512, dtype=torch.float16, device=DEVICE)
    rings = poisoned(2, len(x), key_bytes(512), dtype=torch.uint8)
    for i, gains in enumerate(x.to(DEVICE)):
        volta.store_window(None, ones, gains, 0.0, rings[:, i : i + 1], tokens, cos_sin_cache)
    actual, expected = rings[1].cpu(), formats.pack_keys(x)
    for keys in actual, expected:  # NaN has either sign.
        keys[:, :448][keys[:, :448] == 0xFF] = 0x7F
    assert torch.equal(actual, expected)


def mixed_batch(width, chunk, page_size=16, end=140):
    """Rounds that are long, short of drafts, finished and new; chunks that are late, finished and first."""
    rows = make_rows([255, 64, 20, 1, end, 30, 9], max(width - 1, 1), page_size, max_length=max(end, 300))
    rows.num_drafts[2] //= 2
    rows.finish[3] = rows.finish[6] = STOPPED
    plan = make_plan([1, 2, 3, 4], width, [(5, end - chunk, chunk), (6, 2, 1), (7, 0, 4)], sampled_chunks=1)
    return reference.prepare(rows, plan, page_size)


@pytest.mark.parametrize("route", ["triton", on_gpu("sm70")], indirect=True)
@pytest.mark.parametrize(("width", "chunk"), [(1, 3), (6, 700)])
def test_locate(route, width, chunk):
    batch = mixed_batch(width, chunk, end=800)
    actual, expected = route.locate(batch), reference.locate(batch)
    assert_fields_equal(actual, expected)
    assert actual.direct == expected.direct


def check_store_window(route, tokens, dtype, packed, heads, size, ring_size):
    count, shape = len(tokens.rows), (8, ring_size, key_bytes(size) if packed else size)
    rings = [poisoned(*shape, dtype=torch.uint8 if packed else dtype) for _ in range(2)]
    q = columns(count, heads * size, dtype, 300) if heads else None
    args, cos_sin_cache = (
        (q, columns(count, size, dtype, 300), randn(size, dtype=dtype), 0.1),
        make_rotation(1000, ROTARY),
    )
    queries, keys = route.store_window(*args, rings[0], tokens, cos_sin_cache)
    expected_queries, expected_keys = reference.store_window(*args, rings[1], tokens, cos_sin_cache)
    assert_keys_close(keys, expected_keys, size)
    assert_keys_close(*rings, size)
    if heads:
        assert_rows_close(queries, expected_queries)
    else:
        assert queries is None
    rings[1].copy_(rings[0])
    route.extend_ring(rings[0], keys, tokens)
    reference.extend_ring(rings[1], keys, tokens)
    assert same_bits(*rings).all()
    assert (rings[0][SPARE_ROW].view(torch.uint8) == 0xFF).all()


@pytest.mark.parametrize(
    ("route", "dtype", "packed", "heads", "size", "window", "width", "chunk"),
    [
        ("triton", torch.float16, True, 2, 128, 2, 2, 4),
        full("triton", torch.float32, False, 6, 128, 16, 3, 25),
        full("triton", torch.float32, True, 16, 128, 16, 1, 25),
        on_gpu("triton", torch.bfloat16, True, 16, 512, 128, 6, 700),
        on_gpu("triton", torch.bfloat16, False, 64, 512, 128, 17, 200),
        on_gpu("triton", torch.float16, True, 8, 512, 128, 1, 200),
        ("sm70", torch.float16, True, 2, 128, 2, 2, 4),
        ("sm70", torch.float16, True, 4, 256, 16, 1, 5),
        ("sm70", torch.float16, False, 7, 512, 3, 3, 9),
        on_gpu("sm70", torch.float16, True, 16, 512, 128, 6, 700),
        on_gpu("sm70", torch.float16, False, 64, 512, 128, 17, 200),
    ],
    indirect=["route"],
)
def test_store_window(route, dtype, packed, heads, size, window, width, chunk):
    tokens = reference.locate(mixed_batch(width, chunk, end=800))
    check_store_window(route, tokens, dtype, packed, heads, size, window + width - 1)


@pytest.mark.parametrize(
    ("route", "dtype", "packed", "size", "ring_size", "chunk"),
    [
        ("triton", torch.float32, False, 128, 3, 5),
        on_gpu("triton", torch.bfloat16, True, 512, 133, 700),
        ("sm70", torch.float16, False, 128, 3, 5),
        on_gpu("sm70", torch.float16, True, 512, 133, 700),
    ],
    indirect=["route"],
)
def test_store_window_for_a_drafter(route, dtype, packed, size, ring_size, chunk):
    """Every token is direct, positions are one less, and a sequence's first token may be padding."""
    tokens = reference.locate(mixed_batch(1, chunk, end=800))
    real = tokens.positions > 0
    shifted = tokens.rows * real, (tokens.positions - 1) * real, None, tokens.after * real, len(real)
    check_store_window(route, type(tokens)(*shifted), dtype, packed, 0, size, ring_size)


@pytest.mark.parametrize("packed", [False, True])
def test_sm70_stores_misaligned_lines_and_keeps_an_infinity_to_its_token(volta, packed):
    tokens, cos_sin_cache = Tokens(ints([1, 2, 3]), ints([5, 6, 7]), *[ints([0] * 3)] * 2, 3), make_rotation(8, ROTARY)
    q, kv, norm = randn(3, 1 + 256 + 128 + 128, dtype=torch.float16)[:, 1:].split([256, 128, 128], dim=1)
    q[1, 130] = kv[1, 9] = torch.inf
    ring = poisoned(4, 2, key_bytes(128) if packed else 128, dtype=torch.uint8 if packed else torch.float16)
    queries, keys = volta.store_window(q, kv, norm[0], 0.1, ring, tokens, cos_sin_cache)
    expected_queries, expected_keys = reference.store_window(q, kv, norm[0], 0.1, ring, tokens, cos_sin_cache)
    assert_rows_close(queries[::2], expected_queries[::2])
    assert_keys_close(keys[::2], expected_keys[::2], 128)
    assert queries[1].isnan().any(1).tolist() == [False, True]
    assert formats.unpack_keys(keys, 128)[1].isnan().any()


def compress(route, projected, weights, tail, entries, tokens, cos_sin_cache):
    """A compression, beside keys that nobody reads."""
    kv, ring = weights.norm.new_ones(len(projected), 128), weights.norm.new_empty(len(tail), 1, 128)
    compression = Compression(projected, weights, tail, entries)
    route.store_window(None, kv, kv[0], 0.1, ring, tokens, cos_sin_cache, [compression])


def make_compression(batch, dtype, packed, ratio, size, indexes):
    """The tail holds only what the tokens may read."""
    slots = 8 if ratio == 4 else ratio
    channels = slots // ratio * size
    tail = poisoned(8, slots + batch.plan.width - 1, 2 * channels, dtype=torch.float32)
    for row, first, count in zip(batch.plan.rows.tolist(), batch.first.tolist(), batch.counts.tolist(), strict=True):
        at = torch.arange(max((first // ratio + 1) * ratio - slots, 0), first if count else 0, device=DEVICE)
        tail[row, at % tail.shape[1]] = randn(len(at), 2 * channels, scale=3)
    key = (index_key_bytes if indexes else key_bytes)(size) if packed else size
    cache = poisoned(batch.page_table.numel() + 1, 128 // ratio, key, dtype=torch.uint8 if packed else dtype)
    weights = Compressor(randn(ratio, channels), randn(size, dtype=dtype), 0.1, indexes)
    projected = columns(batch.plan.num_tokens, 2 * channels, scale=3)
    return Compression(projected, weights, tail, Entries(cache, batch.page_table, ratio))


def check_compressions(route, dtype, packed, width, chunk, kinds):
    batch = mixed_batch(width, chunk, 128, end=769)
    tokens, cos_sin_cache = reference.locate(batch), make_rotation(800, ROTARY)
    actual = [make_compression(batch, dtype, packed, *kind) for kind in kinds]
    expected = deepcopy(actual)
    kv, ring = randn(len(tokens.rows), 128, dtype=dtype), poisoned(8, 1, 128, dtype=dtype)
    for ops, compressions in (route, actual), (reference, expected):
        ops.store_window(None, kv, kv[0], 0.1, ring, tokens, cos_sin_cache, compressions)
    for found, right, (_, size, indexes) in zip(actual, expected, kinds, strict=True):
        assert same_bits(found.tail, right.tail).all()
        assert_keys_close(found.entries[0], right.entries[0], size, indexes)


@pytest.mark.parametrize(
    ("route", "dtype", "packed", "ratio", "size", "indexes", "width", "chunk"),
    [
        ("triton", torch.float16, True, 4, 128, True, 2, 6),
        ("triton", torch.float32, False, 128, 128, False, 2, 2),
        full("triton", torch.float32, False, 4, 128, True, 6, 30),
        full("triton", torch.float32, True, 4, 128, False, 1, 30),
        full("triton", torch.float16, True, 128, 128, False, 3, 150),
        *(
            on_gpu(route, dtype, packed, ratio, size, size == 128, width, 700)
            for route, dtype in REAL_TYPES
            for packed, width in ((True, 6), (False, 17))
            for ratio, size in ((4, 512), (4, 128), (128, 512))
        ),
    ],
    indirect=["route"],
)
def test_compress(route, dtype, packed, ratio, size, indexes, width, chunk):
    check_compressions(route, dtype, packed, width, chunk, [(ratio, size, indexes)])


@pytest.mark.parametrize(
    ("route", "dtype", "size", "chunk"),
    [
        full("triton", torch.float16, 128, 6),
        *(on_gpu(route, dtype, 512, chunk) for route, dtype in REAL_TYPES for chunk in (6, 100)),
    ],
    indirect=["route"],
)
def test_keys_and_index_keys_are_compressed_in_one_call(route, dtype, size, chunk):
    """With a short chunk they share the launch that stores the window."""
    check_compressions(route, dtype, True, 6, chunk, [(4, size, False), (4, 128, True)])


@pytest.mark.gpu
@pytest.mark.parametrize(("route", "dtype"), REAL_TYPES, indirect=["route"])
def test_rings_and_pages_past_two_to_the_31_elements(route, dtype):
    rows = make_rows([4], page_size=128)
    batch = reference.prepare(rows, make_plan([1], 1), 128)
    tokens, cos_sin_cache, norm = reference.locate(batch), make_rotation(8, ROTARY), randn(512, dtype=dtype)
    pool = torch.zeros(2, 2**31 + 2**16, dtype=torch.uint8, device=DEVICE)
    ring, cache = pool[:, : 133 * 592].view(2, 133, 592), pool[:, -32 * 592 :].view(2, 32, 592)
    _, keys = route.store_window(None, randn(1, 512, dtype=dtype), norm, 0.1, ring, tokens, cos_sin_cache)
    assert torch.equal(ring[1, 3], keys[0])
    entries = Entries(cache, torch.ones_like(rows.page_table), 4)
    weights = Compressor(randn(4, 1024), norm, 0.1, False)
    compress(route, randn(1, 2048), weights, randn(2, 13, 2048), entries, tokens, cos_sin_cache)
    assert cache[1, 0].any()
