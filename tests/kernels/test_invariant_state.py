"""The batch-invariant twins of DeltaNet's and DeepSeek-V4's ops: right by the reference, and equal bit for bit."""

import random
from importlib import import_module

import pytest
import torch
import triton
import triton.language as tl

from enfilade.kernels import backends, reference
from enfilade.kernels.cuda.kernel import Kernel
from enfilade.kernels.formats import ROTARY, index_key_bytes, key_bytes
from enfilade.kernels.invariant.triton import sparse
from enfilade.kernels.layouts import Compressor, DeltaNet, Entries, Tokens, Update
from enfilade.kernels.triton import indexer
from enfilade.kernels.triton.sums import folded_sum
from tests.kernels import emulator, test_delta, test_indexer, test_sparse_attention, test_streams
from tests.kernels.scenes import DEVICE, assert_rows_close, ints, make_plan, make_rotation, make_rows, on_gpu, randn
from tests.kernels.test_windows import assert_keys_close, compress, full, poisoned, same_bits

pytestmark = [pytest.mark.usefixtures("poisoned_scratch"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
WIDEST = 5


@pytest.fixture
def twin(request, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(Kernel, "load", emulator.load)
    with backends.choosing(request.param, invariant=True):
        yield import_module(f"enfilade.kernels.invariant.{request.param}")


def cases(names, *small, real):
    """Small cases name their twin and type. Each `real` one runs on a GPU, with both twins."""
    twins = ("triton", torch.bfloat16), ("sm70", torch.float16)
    every = [*small, *(on_gpu(*pair, *case) for pair in twins for case in real)]
    return pytest.mark.parametrize(("twin", "dtype", *names.split()), every, indirect=["twin"])


def assert_same(actual, expected, what):
    assert actual.shape == expected.shape, what
    same = same_bits(actual, expected).flatten(1).all(1)
    assert same.all(), f"{what} changed rows {(~same).nonzero().flatten().tolist()[:8]} of {len(same)}"


@triton.jit
def _sum_rows(x, out, ROWS: tl.constexpr):
    columns = tl.arange(0, 16)
    tl.store(out + columns, folded_sum(tl.load(x + tl.arange(0, ROWS)[:, None] * 16 + columns[None, :]), 0, True))


@pytest.mark.parametrize(("rows", "warps"), [(1, 1), (128, 1), on_gpu(128, 8)])
def test_a_folded_sum_adds_halves(rows, warps):
    x, out = randn(rows, 16), randn(1, 16)
    _sum_rows[(1,)](x, out, rows, num_warps=warps)
    while len(x) > 1:
        x = torch.add(*x.chunk(2))
    assert torch.equal(out, x)


def steps(length, seed):
    """Chunks and rounds that take row 1 through `length` tokens. A round keeps only its first few tokens.

    Yields the batch, the row's slots, its first position and the tokens kept. Row 2 is there in some of the steps.
    """
    draw, rows = random.Random(seed), make_rows([1, 1], WIDEST - 1, 128, max_length=length + WIDEST + 1)
    first, is_round = 0, seed % 2 == 1
    while first < length:
        others = [2] * draw.randrange(2)
        if is_round:
            count = draw.choice([1, WIDEST])
            rows.length[1], plan = first + 1, make_plan([*others, 1], count)
            kept = min(draw.randint(1, count), length - first)
        else:
            kept = count = min(draw.randint(1, length // 3), length - first)
            plan = make_plan(others, 1, [(1, first, count)])
        yield reference.prepare(rows, plan, 128), slice(plan.num_tokens - count, None), first, kept
        first, is_round = first + kept, not is_round or draw.random() < 0.5


def one_chunk(length):
    rows = make_rows([1, 1], WIDEST - 1, 128, max_length=length + WIDEST + 1)
    return reference.prepare(rows, make_plan(chunks=[(1, 0, length)]), 128)


def among_others(values, batch, slots):
    """A step's inputs: the row's kept tokens, and noise for its rejected drafts and the other row."""
    x = randn(batch.plan.num_tokens, values.shape[1], dtype=values.dtype)
    x[slots][: len(values)] = values
    return x


def last_key_head(x, net, shape):
    """The inputs, weights and shape of a rank that has only the last key head."""
    key_heads, heads, key_size, size, taps = shape
    own = heads // key_heads

    def last(tensor, sizes):
        return torch.cat([part.chunk(key_heads, -1)[-1] for part in tensor.split(sizes, -1)], -1)

    channels = [key_heads * key_size] * 2 + [heads * size]
    shard = DeltaNet(last(net.taps, channels), net.rates[-own:], net.step_bias[-own:], net.norm, net.eps)
    return last(x, [*channels, heads * size, heads, heads]), shard, (1, own, key_size, size, taps)


@cases(
    "shape length",
    ("triton", torch.float32, (1, 1, 6, 12, 4), 7),
    full("triton", torch.float32, test_delta.SMALL, 24),
    real=[(test_delta.REAL, 150)],
)
def test_deltanet(twin, dtype, shape, length):
    net = test_delta.make_net(shape, dtype)
    x, (whole, stepped) = (
        test_delta.make_inputs(length + 1, net, dtype),
        [test_delta.make_state(3, shape, WIDEST, dtype) for _ in "ab"],
    )
    expected = twin.gated_delta(x[:length], net, whole, one_chunk(length))
    empty = test_delta.make_state(3, shape, WIDEST, dtype)
    assert_rows_close(expected, reference.gated_delta(x[:length], net, empty, one_chunk(length)))
    for batch, slots, first, kept in steps(length, seed=1):
        out = twin.gated_delta(among_others(x[first : first + kept], batch, slots), net, stepped, batch)
        assert_same(out[slots][:kept], expected[first : first + kept], f"a step of {batch.plan[3:]} at {first}")

    # One more round replays what is pending, and so shows the float32 state.
    batch = reference.prepare(make_rows([length + 1]), make_plan([1]), 16)
    for state in whole, stepped:
        twin.gated_delta(x[length:], net, state, batch)
    assert_same(stepped.matrix[1], whole.matrix[1], "stepping")
    if shape[0] > 1:
        own_x, own_net, own_shape = last_key_head(x, net, shape)
        state = test_delta.make_state(3, own_shape, WIDEST, dtype)
        out = twin.gated_delta(own_x[:length], own_net, state, one_chunk(length))
        assert_same(out, expected[:, -out.shape[1] :], "TP")
        assert_same(state.matrix[1], whole.matrix[1, -own_shape[1] :], "TP, in the state,")


@cases(
    "hidden counts head",
    ("triton", torch.float32, 80, (2, 1), False),
    full("triton", torch.float32, 4200, (2, 1), True),
    full("triton", torch.float32, 40, (193, 3), False),
    real=[(4096, (700, 7, 1), False)],
)
def test_hyper_connections(twin, dtype, hidden, counts, head):
    """The last tokens alone, and with `spread` run beforehand."""
    hyper = test_streams.make_hyper(hidden, dtype, head, iterations=20 if DEVICE.type == "cuda" else 2)
    before, update = test_streams.make_streams(counts[0], hidden, torch.float32)

    def run(count, fused=True):
        streams, own = before[-count:].clone(), Update(*(field[-count:].clone() for field in update))
        if not fused:
            twin.spread(streams, own)
        return *twin.hyper_connection(streams, own if fused else None, hyper), streams

    expected, exact = run(counts[0]), before.double()
    wanted = *reference.hyper_connection(exact, test_streams.widen(update), test_streams.widen(hyper)), exact
    for found, right in zip(expected, wanted, strict=True):
        assert_rows_close(found, right)
    for count, fused in [*((count, True) for count in counts[1:]), (counts[-1], False)]:
        for name, found, right in zip(("normed", "gates", "streams"), run(count, fused), expected, strict=True):
            assert_same(found, right[-count:], f"{name}: {count} tokens, {fused=},")


@cases("heads size count", ("triton", torch.float32, 2, 128, 2), real=[(64, 512, 300)])
def test_the_windows_keys_and_queries(twin, dtype, heads, size, count):
    q, kv, norm = randn(count, heads * size, dtype=dtype), randn(count, size, dtype=dtype), randn(size, dtype=dtype)
    tokens = reference.locate(one_chunk(count))
    rest = norm, 0.1, poisoned(3, 20, size, dtype=dtype)
    rotation = make_rotation(count, ROTARY)
    queries, keys = twin.store_window(q, kv, *rest, tokens, rotation)
    for found, right in zip((queries, keys), reference.store_window(q, kv, *rest, tokens, rotation), strict=True):
        assert_rows_close(found, right)
    own = max(heads // 8, 1)
    direct = tokens._replace(direct=count)
    own_queries, own_keys = twin.store_window(q[:, -own * size :].clone(), kv, *rest, direct, rotation)
    assert_same(own_queries, queries[:, -own:], "TP")
    assert_same(own_keys, keys, "TP")
    assert_same(rest[2][1, (count - 1) % 20, None], keys[-1:], "the ring")


@cases(
    "ratio size packed length",
    full("triton", torch.float32, 4, 128, False, 17),
    full("triton", torch.float16, 4, 128, True, 17),
    full("triton", torch.float32, 128, 128, False, 130),
    real=[(4, 512, False, 150), (4, 128, True, 150), (128, 512, False, 400)],
)
def test_compressed_entries(twin, dtype, ratio, size, packed, length):
    overlap, indexes = 2 if ratio == 4 else 1, size == 128
    weights = Compressor(randn(ratio, overlap * size), randn(size, dtype=dtype), 0.1, indexes)
    projected, rotation = randn(length, 2 * overlap * size, scale=3), make_rotation(length + WIDEST, ROTARY)
    key = (index_key_bytes if indexes else key_bytes)(size) if packed else size

    def run(ops, schedule):
        tail = poisoned(3, overlap * ratio + WIDEST - 1, projected.shape[1], dtype=torch.float32)
        cache = poisoned(16, 128 // ratio, key, dtype=torch.uint8 if packed else dtype)
        for batch, slots, first, kept in schedule:
            x, entries = (
                among_others(projected[first : first + kept], batch, slots),
                Entries(cache, batch.page_table, ratio),
            )
            compress(ops, x, weights, tail, entries, reference.locate(batch), rotation)
        return cache[batch.page_table[1]].flatten(0, 1)[: length // ratio]

    whole = [(one_chunk(length), slice(None), 0, length)]
    expected = run(twin, whole)
    assert_keys_close(expected, run(reference, whole), size, indexes)
    assert_same(run(twin, steps(length, seed=3)), expected, "stepping")


@cases(
    "shape start count",
    ("sm70", torch.float16, test_indexer.TINY, 60, 3),
    full("triton", torch.float16, test_indexer.TINY, 600, 3),
    real=[(test_indexer.REAL, 9000, 100)],
)
def test_the_indexers_scores(twin, dtype, shape, start, count, monkeypatch):
    """A chunk's last token, and the same token as a round. Scores show a change that would rarely change a choice."""
    scene, scores = test_indexer.Scene(twin, shape, dtype, True, [], chunks=[(start, count)]), []
    seen, top_entries = (start + count) // test_indexer.RATIO, indexer.top_entries

    def record(trees, tree, chosen, positions, slab, ratio):
        scores.append(trees[(len(slab) - 1) * tree.length + tree.base :][None, :seen].clone())
        top_entries(trees, tree, chosen, positions, slab, ratio)

    monkeypatch.setattr(indexer, "top_entries", record)
    expected = scene.check()
    scene.q, scene.weights = scene.q[-1:], scene.weights[-1:]
    scene.batch = scene.batch._replace(plan=make_plan([1]))
    scene.tokens = Tokens(ints([1]), ints([start + count - 1]), ints([0]), ints([0]), 1)
    assert_same(scene.choose(), expected[-1:], "decoding")
    assert_same(scores[1], scores[0], "decoding, in the scores,")


SPLIT = test_sparse_attention.Shape(heads=3, size=128, window=40, ring=44, count=30, page=128)


@cases(
    "kind shape start count",
    ("sm70", torch.float16, "chosen", SPLIT, 200, 3),
    full("triton", torch.float16, "chosen", SPLIT, 200, 3),
    full("triton", torch.float32, "complete", SPLIT, 254, 3),
    real=[(kind, test_sparse_attention.REAL._replace(heads=32), 70000, 100) for kind in ("chosen", "complete")],
)
def test_attention_over_a_window_and_entries(twin, dtype, kind, shape, start, count, monkeypatch):
    scene = test_sparse_attention.make_scene([(start, count, 1)], kind, shape, dtype, True)
    q, keys, ring, window, sinks, tokens, rotation, entries, chosen, block = scene
    expected = test_sparse_attention.check(twin, *scene).view(q.shape)
    own = max(shape.heads // 4, 1)
    shard = twin.attend_sparse(q[:, -own:], keys, ring, window, sinks[-own:], *scene[5:])
    assert_same(shard, expected[:, -own:].flatten(1), "TP")
    monkeypatch.setattr(sparse, "WORKSPACE_BYTES", 2 * sparse.GROWING_SPLITS * q[0].nbytes // (1 + (kind == "chosen")))
    assert_same(twin.attend_sparse(*scene), expected.flatten(1), "slabs of two tokens")

    # The chunk's last token as a round, with the others in the ring, and a page table with more room.
    last = slice(count - 1, count)
    ring[1, tokens.positions[:count] % shape.ring] = keys[:count]
    alone = Tokens(tokens.rows[last], tokens.positions[last], ints([0]), ints([0]), 1)
    seen = entries._replace(page_table=entries.page_table.repeat(1, 40)), None if chosen is None else chosen[last]
    decoded = twin.attend_sparse(q[last], keys[last], ring, window, sinks, alone, rotation, *seen, block)
    assert_same(decoded, expected[last].flatten(1), "decoding")
