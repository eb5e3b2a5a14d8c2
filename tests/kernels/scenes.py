"""Seeded inputs and comparisons that the kernel tests share."""

from itertools import accumulate

import pytest
import torch

from enfilade.kernels.layouts import LIVE, SPARE_ROW, STOPPED, Plan, Rows, Sampling

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Triton's interpreter has no bfloat16 arithmetic.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
# Relative error of a whole row. That of float32 is far below what tf32 would give (3e-4).
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(*shape, device=DEVICE) * scale).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def randint(high, *shape):
    return torch.randint(high, shape, dtype=torch.int32, device=DEVICE)


def assert_rows_close(actual, expected, dtype=None):
    """Judge each row alone, so that one wrong row cannot hide among many. A row of zeros must be exact."""
    assert actual.shape == expected.shape
    error, size = (actual.double() - expected.double()).norm(dim=-1), expected.double().norm(dim=-1)
    assert (error <= TOLERANCE[dtype or actual.dtype] * size).all(), (error / size).nan_to_num(0, 9).max()


def assert_fields_equal(actual, expected):
    for name, a, b in zip(actual._fields, actual, expected, strict=True):
        if isinstance(a, torch.Tensor):
            assert torch.equal(a, b), name


def clone(fields):
    return type(fields)(*(None if field is None else field.clone() for field in fields))


def make_rows(lengths, max_drafts=4, page_size=16, vocabulary=50, max_length=None):
    """The spare row, then a live row for each length, with scattered pages and a full set of drafts."""
    count = len(lengths) + 1
    pages = -(-(max_length or max(lengths) + max_drafts + 2) // page_size)
    table = (torch.randperm(count * pages, device=DEVICE) + 1).int().view(count, pages)
    columns = ints([[1, *lengths], *([value] * count for value in (pages * page_size, 0, max_drafts, 0, 7))])
    rows = Rows(randint(vocabulary, count, pages * page_size), table, randint(vocabulary, count, max_drafts), *columns)
    rows.finish[SPARE_ROW] = STOPPED
    return rows


def make_row_ids(values):
    """A misaligned view, as in serving."""
    return ints([-1, *values])[1:]


def make_plan(rounds=(), width=1, chunks=(), sampled_chunks=0):
    """Rounds are rows, and chunks (row, start, size). The tensors are misaligned views of one buffer, as in serving."""
    rows, sizes = [*rounds, *(c[0] for c in chunks)], [width] * len(rounds) + [c[2] for c in chunks]
    starts = [-5] * len(rounds) + [c[1] for c in chunks]
    packed = ints([-1, *rows, 0, *accumulate(sizes), *starts])
    views = packed[1:].split([len(rows), len(rows) + 1, len(rows)])
    max_chunk = max((c[2] for c in chunks), default=0)
    return Plan(*views, sum(sizes), len(rounds), len(rounds) + sampled_chunks, width, max_chunk)


def make_sampling(rows, vocabulary, **settings):
    """Greedy with nothing adjusted, but for `settings`: a value for all rows, or a tensor."""
    count = len(rows.length)
    reals = torch.tensor([0.0, 1.0, 0.0, 1.0, 0.0, 0.0], device=DEVICE)[:, None].repeat(1, count)
    marks = torch.zeros(count, vocabulary, dtype=torch.int32, device=DEVICE)
    seeds = torch.randint(-(2**63), 2**63 - 1, (count,), device=DEVICE)
    sampling = Sampling(marks, marks.float(), seeds, *reals, *marks.new_zeros(5, count))
    for name, value in settings.items():
        getattr(sampling, name)[:] = value
    return sampling


def make_cache(rows, batch, kv_heads, page_size, size, dtype):
    """One layer of a pool of two: random up to the end of each sequence of the batch, and NaN everywhere else."""
    shape = (rows.page_table.numel() + 1, 2, 2, kv_heads, page_size, size)
    cache = torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)[:, 1]
    for row, end in zip(batch.plan.rows.tolist(), (batch.first + batch.counts).tolist(), strict=True):
        at = torch.arange(end, device=DEVICE)
        cache[rows.page_table[row, at // page_size], :, :, at % page_size] = randn(end, 2, kv_heads, size, dtype=dtype)
    return cache


def make_fp8_cache(rows, batch, kv_heads, page_size, size):
    """The same as e4m3 codes, and their scales. The first head's keys and values are mostly subnormal."""
    scales = (torch.rand(2, kv_heads, device=DEVICE) + 0.5) / 32
    scales[:, 0] *= 2048
    plain = make_cache(rows, batch, kv_heads, page_size, size, torch.float32)
    codes = (plain / scales[:, :, None, None]).to(torch.float8_e4m3fn).view(torch.uint8)
    return torch.stack([codes, codes], dim=1)[:, 1], scales


def make_context(rows, kv_heads, size, page_size, window, dtype):
    """Pages, or under a window rings of `page_size`: random where a live row's block can see, and NaN elsewhere."""
    count = len(rows.length) + 2 if window else rows.page_table.numel() + 1
    cache = torch.full((count, 2, 2, kv_heads, page_size, size), torch.nan, dtype=dtype, device=DEVICE)[:, 1]
    for row in (rows.finish == LIVE).nonzero().flatten().tolist():
        anchor = int(rows.length[row]) - 1
        at = torch.arange(max(anchor - window + 1, 0) if window else 0, anchor, device=DEVICE)
        pages = torch.full_like(at, row) if window else rows.page_table[row, at // page_size]
        cache[pages, :, :, at % page_size] = randn(len(at), 2, kv_heads, size, dtype=dtype)
    return cache


def make_rotation(positions, size, base=10000.0):
    frequencies = base ** -(torch.arange(0, size, 2, device=DEVICE) / size)
    angles = torch.arange(positions, device=DEVICE)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)
