"""Hopper's attention for decoding and drafts."""

import random

import pytest
import torch

from enfilade.kernels import reference
from enfilade.kernels import triton as tuned
from enfilade.kernels.layouts import STOPPED
from tests.kernels.scenes import assert_rows_close, make_cache, make_plan, make_rotation, make_rows, randn

pytestmark = pytest.mark.gpu
in_16_bits = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


@pytest.fixture(autouse=True)
def no_other_kernel(hopper, poisoned_scratch, monkeypatch):
    monkeypatch.setattr("enfilade.kernels.triton.attention.SplitKV", None)


def scene(lengths, dtype, width=1, kv_heads=8, group=4, size=128, page_size=16, finished=()):
    """Rounds, some of which are short of drafts, and then one of padding."""
    rows = make_rows(lengths, max(width - 1, 1), page_size)
    rows.num_drafts[::3] //= 2
    rows.finish[[1 + i for i in finished]] = STOPPED
    batch = reference.prepare(rows, make_plan([*range(1, len(lengths) + 1), 0], width), page_size)
    q = randn(batch.plan.num_tokens, kv_heads * group, size, dtype=dtype, scale=2)
    return q, make_cache(rows, batch, kv_heads, page_size, size, dtype), batch, size**-0.5


def check(actual, q, *rest):
    assert_rows_close(actual.view(q.shape), reference.paged_attention(q.float(), *rest).view(q.shape))


@in_16_bits
@pytest.mark.parametrize("size", [128, 256])
def test_random_batches(dtype, size):
    draw = random.Random(f"{dtype} {size}")
    for count in [1, 2, 5, 31, 32, 33, 70] * 4:
        longest, group = draw.choice([20, 300, 9000 // count]), draw.choice([1, 2, 3, 4, 6, 7, 8, 16, 32])
        lengths = [draw.choice([1, 16, 17, draw.randint(1, longest), longest]) for _ in range(count)]
        shape = draw.randint(1, 32 // group), draw.choice([1, 2, 8]), group, size, 2 ** draw.randint(4, 8)
        args = scene(lengths, dtype, *shape, finished=draw.sample(range(count), count // 4))
        check(tuned.paged_attention(*args), *args)


@pytest.mark.parametrize("lengths", [[70000], [4096], [1024] * 64, [30000, *[200] * 300]], ids=len)
def test_many_runs_give_the_same_bits(lengths):
    args = scene(lengths, torch.bfloat16, kv_heads=2)
    check(first := tuned.paged_attention(*args), *args)
    assert all(torch.equal(tuned.paged_attention(*args), first) for _ in range(200))


@in_16_bits
@pytest.mark.parametrize("slope", [-0.3, 0.005, 0.3])
def test_scores_that_fall_creep_up_or_leap(dtype, slope):
    """Random scores alone would hardly ever move the running maximum. So many rounds leave each one whole."""
    q, cache, batch, scale = args = scene([1000] * 40, dtype)
    at = torch.arange(1000, device=q.device)
    q[:, ::2, 0] = 1 / scale
    cache[batch.page_table[1:, at // 16], 0, :, at % 16, 0] = (slope * at).to(dtype)[:, None]
    check(tuned.paged_attention(*args), *args)


def test_layers_share_a_schedule_and_each_waits_for_the_keys_of_its_step():
    """One graph serves every length. Until a layer has stored this step's keys, their places hold NaN."""
    rows, plan = make_rows([3000, 700, 40], 3), make_plan([1, 2, 3], 4)
    caches = [make_cache(rows, reference.prepare(rows, plan, 16), 8, 16, 128, torch.bfloat16) for _ in range(4)]
    qkv, rotation = randn(4, 12, 48 * 128, dtype=torch.bfloat16), make_rotation(3100, 128)

    def step():
        batch, results = tuned.prepare(rows, plan, 16), []
        for layer, cache in zip(qkv, caches, strict=True):
            q = tuned.rope_store(layer, cache, batch, rotation, None, None, 0.1)
            results.append((tuned.paged_attention(q, cache, batch, 0.1), q, cache, batch, 0.1))
        assert len(batch.schedules) == 1
        return results

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    for length in 3000, 1025, 1022, 17, 1:
        rows.length[1] = length
        slots = reference.prepare(rows, plan, 16).slots
        for cache in caches:
            cache[slots // 16, :, :, slots % 16] = torch.nan
        graph.replay()
        for result in results:
            check(*result)


def test_nan_stays_in_its_sequence():
    _, cache, batch, _ = args = scene([500, 500, 500], torch.bfloat16)
    cache[batch.page_table[2, 3], 1, :, 5] = torch.nan
    assert tuned.paged_attention(*args).isnan().any(1).tolist() == [False, True, False, False]
