"""The tuned routes' indexers against the reference."""

import pytest
import torch

from enfilade.kernels import reference
from enfilade.kernels import triton as tuned
from enfilade.kernels.formats import ROTARY, index_key_bytes
from enfilade.kernels.layouts import STOPPED, Entries
from enfilade.kernels.reference.packing import pack_index_keys
from enfilade.kernels.reference.sparse import index_scores
from enfilade.kernels.triton import indexer
from tests.kernels.scenes import DEVICE, make_plan, make_rotation, make_rows, on_gpu, randint, randn
from tests.kernels.test_attention import each_backend
from tests.kernels.test_windows import columns, full, poisoned

SIZE, RATIO, PAGE = 128, 4, 128
TINY, REAL = (16, 8), (64, 512)
"""Heads, and how many entries are chosen."""


@pytest.fixture(autouse=True)
def dirty_scratch(monkeypatch):
    """Fresh integers hold the highest value, and fresh reals NaN."""
    new_empty = torch.Tensor.new_empty

    def dirty(*args, **options):
        tensor = new_empty(*args, **options)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)

    monkeypatch.setattr(torch.Tensor, "new_empty", dirty)


class Scene:
    """Rounds at `lengths`, of which a zero is finished, then chunks (start, size). Unseen entries are 0xFF bytes.

    With `kinds`, a sequence has only that many different keys, and scores are exact, so that they tie.
    """

    def __init__(
        self,
        route,
        shape,
        dtype,
        packed,
        lengths,
        width=1,
        chunks=(),
        kinds=None,
        scale=1.0,
        max_length=None,
        size=SIZE,
    ):
        self.route = route
        (heads, self.count), ends = shape, [sum(chunk) for chunk in chunks]
        rows = make_rows([*lengths, *ends], max(width - 1, 1), PAGE, max_length=max_length)
        rows.finish[rows.length == 0] = STOPPED
        rows.num_drafts[2::2] //= 2
        chunks = [(len(lengths) + 1 + i, *chunk) for i, chunk in enumerate(chunks)]
        plan = make_plan(range(1, len(lengths) + 1), width, chunks)._replace(max_end=max(ends, default=0))
        self.batch = reference.prepare(rows, plan, PAGE)
        self.tokens, table = reference.locate(self.batch), rows.page_table
        key, kind = (index_key_bytes(size), torch.uint8) if packed else (size, dtype)
        self.entries = Entries(poisoned(table.numel() + 1, PAGE // RATIO, key, dtype=kind), table, RATIO)
        for row, end in enumerate((self.batch.first + self.batch.counts).tolist(), 1):
            if seen := end // RATIO:
                keys = randn(seen, size, scale=scale) * 2.0 ** -randint(3, seen, size // 32).repeat_interleave(32, 1)
                keys = (4 * keys[randint(kinds, seen)]).round() if kinds else keys
                self.entries.cache[self.places(row, seen)] = pack_index_keys(keys) if packed else keys.to(dtype)
        self.q, self.weights = columns(plan.num_tokens, heads * size, dtype, scale), columns(plan.num_tokens, heads)
        self.cos_sin_cache = make_rotation(table.shape[1] * PAGE, ROTARY)
        if kinds:
            self.q.round_()
            self.weights.round_()
            self.cos_sin_cache[1:] = self.cos_sin_cache[0]

    def places(self, row, seen):
        at = torch.arange(seen, device=DEVICE)
        return self.entries.page_table[row, at // (PAGE // RATIO)], at % (PAGE // RATIO)

    def choose(self, route=None):
        args = (self.entries, self.count, self.batch, self.tokens, self.cos_sin_cache)
        return (route or self.route).indexer_topk(self.q, self.weights, *args)

    def check(self):
        """A choice may differ from the reference's only among scores that are equal but for rounding."""
        actual, expected = self.choose(), self.choose(reference)
        self.assert_valid(actual)
        differing = (actual != expected).any(1).nonzero()[:, 0].tolist()
        assert len(differing) <= len(actual) // 100
        for i in differing:
            row, position = int(self.tokens.rows[i]), int(self.tokens.positions[i])
            keys = self.entries.cache[self.places(row, (position + 1) // RATIO)]
            scores = index_scores(self.q[i, None], self.weights[i, None], keys, self.cos_sin_cache[position, None])[0]
            gaps = scores[actual[i]].sort().values - scores[expected[i]].sort().values
            assert gaps.abs().max() <= 1e-5 * scores.abs().max()
        return actual

    def assert_valid(self, chosen):
        seen = (self.tokens.positions[:, None] + 1) // RATIO
        real = torch.arange(self.count, device=DEVICE) < seen
        assert torch.where(real, (chosen >= 0) & (chosen < seen), chosen == -1).all()
        assert (chosen.diff() > 0)[real[:, 1:]].all()


@pytest.mark.parametrize(
    ("route", "dtype", "packed", "scale"),
    [(name, torch.float16, True, 300) for name in ("triton", "sm70")]
    + [full(name, torch.float16, *case) for name in ("triton", "sm70") for case in ((True, 1e-3), (False, 1))]
    + [full("triton", torch.float32, packed, 1) for packed in (True, False)],
    indirect=["route"],
)
def test_mixed_batch(route, dtype, packed, scale):
    Scene(route, TINY, dtype, packed, [515, 3, 0], 2, [(33, 4)], scale=scale).check()


@each_backend([("triton", torch.float32), ("sm70", torch.float16)])
@pytest.mark.parametrize("length", [200, full(4200)])
def test_ties_go_to_the_earlier_entry(route, dtype, length):
    Scene(route, TINY, dtype, False, [length], kinds=9).check()


@pytest.mark.full
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize(("heads", "size"), [(64, 128), (3, 512), (100, 256)])
def test_sm70_takes_every_shape(volta, heads, size, width, packed):
    Scene(volta, (heads, 11), torch.float16, packed, [600], width, size=size).check()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("width", [full(1), 2])
def test_sm70_queries_and_keys_may_pass_float16s_range(volta, width):
    """Powers of two change no choice. Here they take the keys, and the queries' Hadamard transform, past 65,504."""
    scene = Scene(volta, TINY, torch.float16, True, [300], width, kinds=70)
    scene.q.add_(2).clamp_(-3, 3)
    expected = scene.choose(reference)
    scene.q *= 2**14
    scene.entries.cache[..., SIZE // 2 :] += 20
    assert torch.equal(scene.choose(), expected)


@pytest.mark.full
@each_backend([("triton", torch.float32), ("sm70", torch.float16)])
@pytest.mark.parametrize("shape", [TINY, (2, 1), (20, 11)])
def test_slabs_and_runs(route, dtype, shape, monkeypatch):
    monkeypatch.setattr(indexer, "WORKSPACE_BYTES", 2**17)
    Scene(route, shape, dtype, True, [4500, 36, 0], 3, [(480, 68), (30, 8)]).check()


@pytest.mark.parametrize(
    ("route", "shape", "dtype", "lengths"),
    [
        full("triton", TINY, torch.float32, [700] * 4),
        full("sm70", TINY, torch.float16, [700] * 4),
        on_gpu("triton", REAL, torch.bfloat16, [70000] * 4),
        on_gpu("sm70", REAL, torch.float16, [70000] * 4),
    ],
    indirect=["route"],
)
def test_nan_stays_in_its_sequence(route, shape, dtype, lengths):
    scene = Scene(route, shape, dtype, True, lengths)
    clean = scene.check()
    scene.q[0], scene.weights[1, 3] = torch.nan, torch.nan
    scene.entries.cache[scene.entries.page_table[3, ::2]] = 0xFF
    chosen = scene.choose()
    scene.assert_valid(chosen)
    assert torch.equal(chosen[3], clean[3])


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["triton", "sm70"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "packed", "lengths", "width", "chunks", "kinds"),
    [
        (torch.bfloat16, True, [4096], 1, [], None),
        (torch.bfloat16, True, [131070, 2049, 0, 32768], 8, [], None),
        (torch.bfloat16, True, [2**20 - 20, 262144], 6, [], None),
        (torch.bfloat16, True, [300000, 9000], 2, [], 50),
        (torch.bfloat16, True, range(0, 25600, 100), 6, [], None),
        (torch.bfloat16, True, [5000, 131072], 6, [(0, 2500), (128000, 2001)], None),
        (torch.float16, True, [40000], 6, [(9000, 300)], None),
        (torch.bfloat16, False, [40000], 6, [(9000, 300)], None),
        (torch.float32, False, [40000], 6, [], None),
    ],
)
def test_real_shapes(route, dtype, packed, lengths, width, chunks, kinds):
    """The backend for Volta has only float16."""
    scene = Scene(route, REAL, dtype if route is tuned else torch.float16, packed, lengths, width, chunks, kinds)
    assert torch.equal(scene.check(), scene.choose())


@pytest.mark.gpu
@each_backend()
def test_one_graph_serves_every_length(route, dtype):
    scene = Scene(route, REAL, dtype, True, [131072], 6)
    scene.choose()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chosen = scene.choose()
    for shorter in 0, 100000, 29022, 2000:
        scene.tokens.positions.sub_(shorter)
        graph.replay()
        assert torch.equal(chosen, scene.choose(reference))


@pytest.mark.gpu
def test_memory_does_not_depend_on_the_context():
    peaks = set()
    for start in 0, 200000:
        scene = Scene(tuned, REAL, torch.bfloat16, True, [], chunks=[(start, 4096)], max_length=2**20)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        scene.choose()
        peaks.add(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
    assert len(peaks) == 1
    assert peaks.pop() < 300 * 2**20
