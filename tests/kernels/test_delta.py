"""Gated DeltaNet and Qwen3.5's small ops: the reference against transformers, and the routes against the reference."""

import random

import pytest
import torch
import torch.nn.functional as F

from enfilade.kernels import reference
from enfilade.kernels.layouts import DELTA_LAG, STOPPED, DeltaNet, DeltaState
from enfilade.kernels.reference.delta import replay
from tests.kernels.scenes import DEVICE, assert_rows_close, clone, make_plan, make_rotation, make_rows, on_gpu, randn
from tests.kernels.test_attention import BACKENDS, each_backend
from tests.kernels.test_windows import full

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, about infinities.
# Key heads, heads, key size, value size, taps
SMALL, REAL = (2, 4, 12, 40, 4), (16, 48, 128, 128, 4)
SHAPES = [SMALL, on_gpu(REAL), on_gpu((3, 3, 72, 40, 2))]


def make_net(shape, dtype):
    key_heads, heads, key_size, size, taps = shape
    weights = randn(taps, 2 * key_heads * key_size + heads * size, dtype=dtype, scale=0.5)
    return DeltaNet(weights, torch.logspace(-2.5, 0, heads, device=DEVICE), randn(heads), 1 + randn(size) / 5, 1e-6)


def make_inputs(tokens, net, dtype):
    return randn(tokens, net.taps.shape[1] + len(net.rates) * (len(net.norm) + 2), dtype=dtype)


def make_state(rows, shape, widest, dtype):
    """One layer of a pool of two, with NaN wherever an empty sequence may have it."""
    key_heads, heads, key_size, size, taps = shape
    ring = torch.full((rows, 2, taps - 1 + widest, 2 * key_heads * key_size + heads * size), torch.nan, dtype=dtype)
    pending = torch.full((rows, 2, heads, widest, key_size + size + 1), torch.nan)
    fields = torch.zeros(rows, 2, heads, key_size, size), torch.zeros(rows, 2, heads, dtype=torch.int32), pending, ring
    return DeltaState(*(field.to(DEVICE)[:, 1] for field in fields))


def by_transformers(x, net, shape):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as theirs

    (key_heads, heads, key_size, size, taps), x = shape, x.float()
    qkv, z, b, a = x.split([net.taps.shape[1], heads * size, heads, heads], dim=1)
    qkv = F.silu(F.conv1d(F.pad(qkv.T, (taps - 1, 0)), net.taps.T[:, None].float(), groups=qkv.shape[1])).T
    q, k, v = qkv[None].split([key_heads * key_size] * 2 + [heads * size], dim=2)
    q, k = (part.unflatten(2, (key_heads, -1)).repeat_interleave(heads // key_heads, 2) for part in (q, k))
    gates = {"g": -net.rates * F.softplus(a[None] + net.step_bias), "beta": b[None].sigmoid()}
    settings = {"initial_state": None, "output_final_state": False, "use_qk_l2norm_in_kernel": True}
    read = theirs.torch_recurrent_gated_delta_rule(q, k, v.unflatten(2, (heads, -1)), **gates, **settings)[0][0]
    return (F.rms_norm(read, (size,), net.norm, net.eps) * F.silu(z.view_as(read))).flatten(1)


@pytest.mark.parametrize("seed", range(6))
def test_the_reference_forgets_rejected_drafts(seed):
    """Chunks and rounds in any order. Each keeps only its first few tokens, and what follows them is NaN."""
    draw, shape = random.Random(seed), (2, 4, 8, 6, seed % 4 + 1)
    net, rows = make_net(shape, torch.float32), make_rows([1], 4, max_length=128)
    x, state, found = make_inputs(100, net, torch.float32), make_state(2, shape, 5, torch.float32), []
    while (first := sum(map(len, found))) < 80:
        if draw.random() < 0.3:
            kept = count = draw.randint(1, 12)
            plan = make_plan(chunks=[(1, first, count)])
        else:
            kept = draw.randint(0, count := draw.randint(1, 5))
            rows.length[1], plan = first + 1, make_plan([1], count)
        inputs = x[first : first + count].clone()
        inputs[kept:] = torch.nan
        found.append(reference.gated_delta(inputs, net, state, reference.prepare(rows, plan, 16))[:kept])
    assert_rows_close(torch.cat(found), by_transformers(x[:first], net, shape))


def check_step(route, x, net, state, batch):
    """Run a step on both from the same state, and leave the route's."""
    wanted = clone(state)
    out = route.gated_delta(x, net, state, batch)
    assert_rows_close(out, reference.gated_delta(x, net, wanted, batch))
    # A backend may store S later than the reference does, so compare where the next step may start.
    for row, first, count in zip(batch.plan.rows.tolist(), batch.first.tolist(), batch.counts.tolist(), strict=True):
        if count == 0:
            for found, kept in zip(state, wanted, strict=True):
                assert torch.equal(found[row].nan_to_num(9), kept[row].nan_to_num(9))
            continue
        for start in range(int(wanted.position[row, 0]), first + count + 1):
            assert (state.position[row] <= start).all()
            assert_rows_close(*(replay(s, row, start).flatten()[None] for s in (state, wanted)), x.dtype)
    assert torch.equal(state.ring.nan_to_num(9), wanted.ring.nan_to_num(9))


@each_backend([BACKENDS[0], full(*BACKENDS[1]), BACKENDS[2], full(*BACKENDS[3])])
@pytest.mark.parametrize("shape", SHAPES)
def test_steps_of_every_kind(route, dtype, shape):
    net, state, rows = make_net(shape, dtype), make_state(6, shape, 10, dtype), make_rows([1] * 5, 9, max_length=192)

    def step(firsts, width, chunks=()):
        for row, first in firsts.items():
            rows.length[row] = first + 1
        batch = reference.prepare(rows, make_plan(list(firsts), width, chunks), 16)
        check_step(route, make_inputs(batch.plan.num_tokens, net, dtype), net, state, batch)

    long = 131 if DEVICE.type == "cuda" else 17
    step({1: 0}, 1, [(2, 0, long), (3, 0, 2), (4, 0, 5)])
    rows.num_drafts[3] = 4
    step({1: 1, 2: long, 0: 0, 3: 2, 4: 5}, 10)
    state.pending[1, :, 1:] = state.pending[3, :, 3:] = torch.nan
    rows.finish[4] = rows.finish[5] = STOPPED
    # One of a round's tokens is kept, or all. A chunk follows a round that was cut. Finished rows stay as they are.
    step({1: 2, 4: 8, 2: long + 10}, 3, [(5, 0, 2), (3, 5, 3)])
    step({3: 8, 1: 4}, 1)


@each_backend([BACKENDS[0], BACKENDS[2], on_gpu(*BACKENDS[3])])
@pytest.mark.parametrize("shape", SHAPES)
def test_steps_of_one_token_store_a_share_of_the_heads(route, dtype, shape):
    """Then a round and a chunk go on from heads that lag, each by its own number of tokens."""
    net, state, rows = (
        make_net(shape, dtype),
        make_state(3, shape, DELTA_LAG, dtype),
        make_rows([1, 1], 3, max_length=32),
    )

    def step(plan):
        check_step(route, make_inputs(plan.num_tokens, net, dtype), net, state, reference.prepare(rows, plan, 16))

    step(make_plan(chunks=[(1, 0, 3), (2, 0, 3)]))
    stores = torch.zeros_like(state.position)
    for first in range(3, 3 + 2 * DELTA_LAG):
        rows.length[1:], before = first + 1, state.matrix.clone()
        step(make_plan([1, 2], 1))
        stored = (state.matrix != before).flatten(2).any(2)
        assert stored[1].sum() <= -(-shape[1] // DELTA_LAG)
        stores += stored
    assert stores[1:].min() >= 1 and stores.max() == 2
    rows.length[1] = first + 2
    step(make_plan([1], 4, [(2, first + 1, 2)]))


@each_backend([("triton", torch.float16), on_gpu("triton", torch.bfloat16), ("sm70", torch.float16)])
@pytest.mark.parametrize("kind", ["repeats", "forgets"])
def test_a_prefill_at_the_gates_extremes(route, dtype, kind):
    """One token again and again with no decay makes the hardest triangular system. Huge decays must give no NaN."""
    shape = REAL if DEVICE.type == "cuda" else (1, 2, 32, 64, 4)
    count, net = 1000 if DEVICE.type == "cuda" else 70, make_net(shape, dtype)
    x = make_inputs(count, net, dtype)
    b, a = x[:, -2 * shape[1] :].chunk(2, dim=1)
    if kind == "repeats":
        x[5:] = x[4].clone()
        b[:], a[:] = torch.linspace(2, 4, shape[1]), -30
    else:
        a[::7] = 3000
    batch = reference.prepare(make_rows([count]), make_plan(chunks=[(1, 0, count)]), 16)
    check_step(route, x, net, make_state(2, shape, 1, dtype), batch)


@each_backend([("triton", torch.float16), ("sm70", torch.float16)])
def test_infinity_reaches_its_own_token_and_no_other_sequence(route, dtype):
    net, rows = make_net(SMALL, dtype), make_rows([1] * 4, 3, max_length=16)
    batch, x = reference.prepare(rows, make_plan([1, 2], 4, [(3, 0, 4), (4, 0, 4)]), 16), make_inputs(16, net, dtype)
    x[[2, 10], net.taps.shape[1] - 1] = torch.inf
    finite = route.gated_delta(x, net, make_state(5, SMALL, 4, dtype), batch).isfinite().all(1)
    assert finite[[0, 1, 4, 5, 6, 7, 12, 13, 14, 15]].all() and not finite[[2, 10]].any()


@each_backend(BACKENDS)
@pytest.mark.parametrize(("size", "turned"), [(20, 6), on_gpu(256, 64)])
def test_a_rotation_of_part_of_each_head(route, dtype, size, turned):
    batch = reference.prepare(rows := make_rows([9, 9]), make_plan([1], 2, [(2, 3, 3)]), 16)
    qkv = randn(5, 11 * size, dtype=dtype)[:, : 7 * size]
    pools = randn(rows.page_table.numel() + 1, 1, 2, 2, 16, size, dtype=dtype).repeat(1, 2, 1, 1, 1, 1)
    args = (batch, make_rotation(16, turned), *randn(2, size), 0.1)
    assert_rows_close(route.rope_store(qkv, pools[:, 0], *args), reference.rope_store(qkv, pools[:, 1], *args))
    assert_rows_close(pools[:, 0], pools[:, 1])


@each_backend(BACKENDS)
def test_the_gate_of_attention(route, dtype):
    x, gates = randn(3, 1100, dtype=dtype), randn(3, 2000, dtype=dtype, scale=9)[:, 900:]
    assert_rows_close(route.sigmoid_gate(x, gates), x.double() / (1 + torch.exp(-gates.double())))


@each_backend(BACKENDS[1:])
def test_a_gain_of_one_plus_the_weight_is_not_rounded(route, dtype):
    """Rounded, 1 + w would be 1, and these values, which are just under a tie, would round down."""
    step = torch.finfo(dtype).eps
    residual = torch.tensor([[1 + 0.4 * step, (2 - (1 + 0.4 * step) ** 2) ** 0.5] * 8], device=DEVICE)
    weight = torch.full((16,), 0.3 * step, dtype=dtype, device=DEVICE)
    for kernels in (route, reference):
        assert kernels.add_norm(residual, None, weight, 0.0, plus_one=True)[0, 0] == 1 + step
