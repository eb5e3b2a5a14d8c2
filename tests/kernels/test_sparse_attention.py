"""The tuned routes' attention over a window and compressed entries, against the reference."""

import random
from typing import NamedTuple

import pytest
import torch

from enfilade.kernels import reference
from enfilade.kernels.formats import ROTARY, key_bytes
from enfilade.kernels.layouts import SPARE_ROW, Entries, Tokens
from enfilade.kernels.reference.packing import pack_keys, unpack_keys
from enfilade.kernels.triton import sparse_attention
from tests.kernels.scenes import DEVICE, DTYPES, assert_rows_close, make_rotation, make_row_ids, on_gpu, randn

pytestmark = pytest.mark.usefixtures("poisoned_scratch")


class Shape(NamedTuple):
    heads: int
    size: int
    window: int
    ring: int
    count: int
    page: int


TINY, REAL = Shape(3, 128, 16, 19, 8, 128), Shape(16, 512, 128, 133, 512, 256)
# The ratio, and whether the tokens are a block.
KINDS = {"window": (0, False), "chosen": (4, False), "complete": (128, False), "block": (0, True)}

each_backend = pytest.mark.parametrize("route", ["triton", "sm70"], indirect=True)
each_backend_and_type = pytest.mark.parametrize(
    ("route", "dtype"), [("triton", torch.bfloat16), ("sm70", torch.float16)], indirect=["route"]
)


def make_scene(sequences, kind, shape, dtype, packed):
    """Arguments for sequences of (first position, tokens, padding). What no token sees is NaN, or 0xFF bytes."""
    (ratio, block), (heads, size, window, ring_size, count, page) = KINDS[kind], shape

    def make_keys(number):
        keys = randn(number, size) * 2 ** randn(number, size // 64, scale=0.7).repeat_interleave(64, 1)
        return pack_keys(keys.to(dtype)) if packed else keys.to(dtype)

    def make_pool(*lines):
        width, fill, stored = (key_bytes(size), 255, torch.uint8) if packed else (size, torch.nan, dtype)
        return torch.full((lines[0], 2, *lines[1:], width), fill, dtype=stored, device=DEVICE)[:, 1]

    fields = []
    for row, (first, real, padding) in enumerate(sequences, 1):
        fields += [(row, first + i, i, real - 1 - i) for i in range(real)] + [(SPARE_ROW, 0, 0, 0)] * padding
    tokens = Tokens(*map(make_row_ids, zip(*fields, strict=True)), 0)
    live, end = tokens.rows != SPARE_ROW, max(first + real for first, real, _ in sequences) + 1
    q, keys = randn(len(fields), heads, size, dtype=dtype), make_pool(len(fields)).contiguous()
    q[~live], keys[live] = torch.nan, make_keys(int(live.sum()))
    ring, entries, chosen = make_pool(len(sequences) + 1, ring_size), None, None
    for row, (first, _, _) in enumerate(sequences, 1):
        at = torch.arange(max(first - window + (not block), 0), first, device=DEVICE)
        if len(at):
            ring[row, at % ring_size] = make_keys(len(at))
    if ratio:
        per_page, seen = page // ratio, (tokens.positions + 1) // ratio
        table = torch.randperm(len(ring) * (end // page + 1), device=DEVICE).int().view(len(ring), -1) + 1
        entries = Entries(make_pool(table.numel() + 1, per_page), table, ratio)
        if kind == "chosen":
            numbers = torch.arange(max(end // ratio, count), device=DEVICE)
            scores = torch.rand(len(q), len(numbers), device=DEVICE) - (numbers >= seen[:, None]) * (1 + numbers)
            chosen = scores.topk(count).indices.sort().values.int()
            chosen[chosen >= seen[:, None]] = -1
        for row, (first, real, _) in enumerate(sequences, 1):
            at = torch.arange((first + real) // ratio, device=DEVICE)
            at = at if chosen is None else at[torch.isin(at, chosen[tokens.rows == row])]
            if len(at):
                entries.cache[table[row, at // per_page], at % per_page] = make_keys(len(at))
    return q, keys, ring, window, randn(heads, scale=3), tokens, make_rotation(end, ROTARY), entries, chosen, block


def check(route, q, *args, **floors):
    actual = route.attend_sparse(q, *args, **floors)
    assert actual.dtype == q.dtype
    assert_rows_close(actual.view(q.shape), reference.attend_sparse(q.float(), *args, **floors).view(q.shape))
    return actual


@pytest.mark.parametrize(
    ("route", "kind", "dtype", "packed"),
    [
        ("triton", "window", torch.float16, False),
        ("triton", "chosen", torch.float32, True),
        ("triton", "complete", torch.float32, False),
        ("triton", "block", torch.float16, True),
        *(("sm70", kind, torch.float16, kind != "complete") for kind in KINDS),
    ],
    indirect=["route"],
)
def test_rounds(route, kind, dtype, packed):
    check(route, *make_scene([(382, 2, 1), (2, 2, 0)], kind, TINY, dtype, packed))


@pytest.mark.parametrize(
    ("route", "dtype"), [("triton", torch.float16), on_gpu("triton", torch.bfloat16), ("sm70", torch.float16)],
    indirect=["route"],
)  # fmt: skip
@pytest.mark.parametrize(("kind", "packed"), [("window", False), ("block", True)])
@pytest.mark.parametrize("shape", [TINY, on_gpu(REAL)], ids=["tiny", "real"])
def test_nothing_below_a_floor_is_read(route, dtype, kind, packed, shape):
    """Floors inside the window, at the first token, and before the window."""
    count, floors = 3 if kind == "block" else 1, make_row_ids([0, 295, 300, 100])
    q, keys, ring, *rest = make_scene([(300, count, 1), (300, count, 0), (300, count, 0)], kind, shape, dtype, packed)
    for row, floor in enumerate(floors.tolist()):
        ring[row, [at % shape.ring for at in range(300 - shape.window, floor)]] = 255 if packed else torch.nan
    assert check(route, q, keys, ring, *rest, floors=floors).isfinite().all()


@each_backend
def test_chunks_in_pairs(route):
    """The second token of one pair completes an entry, and two chunks end in a token that has no partner."""
    check(route, *make_scene([(126, 5, 1), (0, 3, 0)], "complete", TINY, torch.float16, True))


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("route", "dtype", "packed"),
    [
        ("triton", torch.float32, False),
        ("triton", torch.float16, True),
        ("sm70", torch.float16, False),
        ("sm70", torch.float16, True),
    ],
    indirect=["route"],
)
@pytest.mark.parametrize("sequences", [[(9000, 1, 0)], [(127, 3, 1), (0, 0, 2), (0, 21, 0), (250, 22, 0)]])
def test_long_and_mixed(route, kind, dtype, packed, sequences):
    check(route, *make_scene(sequences, kind, TINY._replace(heads=18), dtype, packed))


def test_sm70_looks_a_long_list_up_in_pieces(volta):
    """Few of these tokens are real, but they are too many to split their lists, and a block looks up 256 keys."""
    check(volta, *make_scene([(2300, 2, 300)], "chosen", TINY._replace(count=530), torch.float16, True))


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(3, 40))])
def test_sm70_at_random_shapes(volta, seed):
    draw = random.Random(seed)
    window, size = draw.randint(1, 40), (128, 256, 512)[seed % 3]
    shape = Shape(draw.randint(1, 20), size, window, window + draw.randrange(6), draw.randint(1, 40), 128)
    sequences = [(draw.choice([0, 7, 126, 700]), draw.randint(1, 3), draw.randrange(2)) for _ in range(seed % 2 + 1)]
    check(volta, *make_scene(sequences, draw.choice(list(KINDS)), shape, torch.float16, draw.random() < 0.5))


@pytest.mark.parametrize(("key_scale", "sink"), [(8000.0, 0.0), (1000.0, 14.0)], ids=["scores", "sink"])
def test_sm70_keeps_in_float32_what_a_half_cannot_hold(volta, key_scale, sink):
    """Scores far past 65,504; and a sink so large that the keys' shares are below a half's normal range."""
    q, keys, ring, window, sinks, *rest = make_scene([(0, 3, 0)], "window", TINY, torch.float16, False)
    keys.copy_(randn(*keys.shape, scale=key_scale))
    check(volta, q * (1e-4 if sink else 100), keys, ring, window, sinks.fill_(sink), *rest)


@pytest.mark.gpu
@each_backend_and_type
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "sequences",
    [
        [(131071, 1, 0)],
        [(4093, 6, 0), (0, 1, 1)],
        [(300 * i, 1 + i % 6, 5 - i % 6) for i in range(12)],
        [(5000, 4, 2), (0, 0, 6), (0, 301, 0), (1901, 700, 0)],
    ],
    ids=["token", "rounds", "batch", "mixed"],
)
def test_real_shapes(route, dtype, kind, sequences):
    scene = make_scene(sequences, kind, REAL, dtype, True)
    assert torch.equal(check(route, *scene), route.attend_sparse(*scene))


@pytest.mark.gpu
@each_backend_and_type
@pytest.mark.parametrize("kind", ["window", "complete"])
def test_many_rounds(route, dtype, kind):
    *first, tokens, cos_sin_cache, entries, chosen, block = make_scene(
        [(127 * i, 1 + i % 6, 5 - i % 6) for i in range(50)], kind, REAL, dtype, True
    )
    check(route, *first, tokens._replace(direct=300), cos_sin_cache, entries, chosen, block)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("route", "kind", "heads", "dtype", "packed", "sequence"),
    [
        *(
            (route, *case)
            for route, dtype in (("triton", torch.bfloat16), ("sm70", torch.float16))
            for case in (
                ("complete", 16, dtype, True, (2**20 - 2, 2, 0)),
                ("chosen", 8, dtype, False, (3000, 300, 1)),
                ("chosen", 64, torch.float16, True, (3000, 3, 1)),
                ("complete", 32, dtype, False, (3000, 3, 1)),
                ("complete", 8, torch.float16, True, (3000, 301, 1)),
            )
        ),
        ("triton", "chosen", 16, torch.float32, True, (3000, 3, 1)),
    ],
    indirect=["route"],
)
def test_other_shapes(route, kind, heads, dtype, packed, sequence):
    check(route, *make_scene([sequence], kind, REAL._replace(heads=heads, ring=128, page=128), dtype, packed))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_is_decoded(dtype):
    """A lone key with no sink comes back as it is. The codes of NaN are only ever stored with a scale of NaN."""
    q, keys, ring, window, sinks, *rest = make_scene([(0, 1, 0)] * 2, "window", TINY._replace(size=512), dtype, True)
    codes = torch.arange(448, device=DEVICE) % 256
    keys[:, :448] = codes.masked_fill(codes % 128 == 127, 0)
    keys[:, 576:583] = torch.tensor([[127] * 7, [105, 134, 120, 126, 130, 119, 112]], device=DEVICE)
    actual = sparse_attention.attend_sparse(q * 0, keys, ring, window, sinks.fill_(-torch.inf), *rest)
    assert torch.equal(actual[:, :512], unpack_keys(keys, 512).to(dtype))


def test_sm70_decodes_every_code_under_every_scale(volta):
    """Packing halves gives the scale bytes from 105 to 135. Codes that pass 65,504 are left out, and 255 is NaN."""
    scales = torch.tensor([*range(105, 136), 255], device=DEVICE).repeat_interleave(4)
    scales = torch.cat([scales[:-4], scales.new_full((5,), 127), scales[-4:]]).view(-1, 7)
    scene = make_scene([(0, 1, 0)] * len(scales), "window", TINY._replace(size=512), torch.float16, True)
    q, keys, ring, window, sinks, *rest = scene
    codes = (torch.arange(scales.numel() * 64, device=DEVICE) % 256).view(-1, 448)
    beyond = codes % 128 >= torch.where(scales == 135, 120, 127).repeat_interleave(64, 1)
    keys[:, :448], keys[:, 576:583] = codes.masked_fill(beyond, 0), scales
    actual = volta.attend_sparse(q * 0, keys, ring, window, sinks.fill_(-torch.inf), *rest)[:, :512]
    assert torch.equal(actual[:-1], unpack_keys(keys[:-1], 512).half())
    assert actual[-1].isnan().all()


@pytest.mark.parametrize("packed", [True, pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("route", "dtype"),
    [("triton", torch.float16), on_gpu("triton", torch.bfloat16), ("sm70", torch.float16)],
    indirect=["route"],
)
def test_nan_stays_in_its_sequence(route, dtype, packed):
    q, keys, *rest = make_scene([(40, 1, 1), (40, 1, 0)], "chosen", TINY, dtype, packed)
    key = torch.ones(1, TINY.size, dtype=dtype, device=DEVICE)
    key[0, 3] = torch.nan
    keys[:1] = pack_keys(key) if packed else key
    actual = route.attend_sparse(q, keys, *rest)
    assert actual[0].isnan().all()
    assert actual[1:].isfinite().all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_sm70_keeps_a_bad_key_from_the_tokens_before_it(volta, value):
    q, keys, *rest = make_scene([(20, 3, 0)], "window", TINY, torch.float16, False)
    keys[2, 70] = value
    actual = volta.attend_sparse(q, keys, *rest).view(q.shape)
    assert actual[:2].isfinite().all()
    assert actual[2].isnan().any(1).all()


def test_sm70_refuses_other_types(volta):
    with pytest.raises(ValueError, match=r"take float16, not torch\.float32"):
        volta.attend_sparse(*make_scene([(0, 1, 0)], "window", TINY, torch.float32, False))


@each_backend
def test_other_sizes_are_refused(route):
    with pytest.raises(ValueError, match="not 192"):
        route.attend_sparse(*make_scene([(0, 1, 0)], "window", TINY._replace(size=192), torch.float32, False))


@pytest.mark.gpu
@each_backend_and_type
def test_rings_and_pages_past_two_to_the_31_bytes(route, dtype):
    q, keys, ring, window, sinks, tokens, cos_sin_cache, entries, *rest = make_scene(
        [(3000, 2, 0)], "chosen", REAL, dtype, True
    )

    def move(pool):
        skipped = 2**31 // pool[0].numel() + 1
        far = torch.empty(skipped + len(pool), *pool.shape[1:], dtype=pool.dtype, device=DEVICE)
        far[skipped:] = pool
        return far, skipped

    (ring, rows), (cache, pages) = move(ring), move(entries.cache)
    entries = Entries(cache, entries.page_table[1:].repeat(len(ring), 1) + pages, entries.ratio)
    check(route, q, keys, ring, window, sinks, tokens._replace(rows=tokens.rows + rows), cos_sin_cache, entries, *rest)
