"""Triton's sampler against the reference, pick for pick."""

import pytest
import torch
import triton
import triton.language as tl

from enfilade.kernels import reference
from enfilade.kernels import triton as tuned
from enfilade.kernels.reference import sampling as reference_sampling
from enfilade.kernels.triton.scores import gumbel_noise, noise_bits
from tests.kernels.scenes import DEVICE, make_plan, make_rows, make_sampling, randint, randn

# The interpreter computes with NumPy, which warns of the infinities that the sampler relies on.
pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("either_build")]

# Vocabulary, and rounds of 3 positions
SIZES = [(4501, 1), pytest.param((151936, 24), marks=pytest.mark.gpu)]
SETTINGS = {
    "greedy": {"top_k": 5},
    "temperature": {"temperature": 0.7},
    "min-p": {"temperature": 1.5, "min_p": 0.3},
    "top-k": {"temperature": 1.5, "top_k": 7},
    "wide top-k": {"temperature": 3.0, "top_k": 100},
    "top-p": {"temperature": 1.0, "top_p": 0.4},
    "tiny top-p": {"temperature": 1.0, "top_p": 1e-6},
    "all filters": {"temperature": 2.0, "min_p": 0.02, "top_k": 40, "top_p": 0.5},
}


def check(logits, allowed=None, **settings):
    """The last two sequences are padding and a chunk."""
    sampled, width, vocabulary = logits.shape
    rows = make_rows((randint(50, sampled - 1) + 1).tolist(), vocabulary=4)
    plan = make_plan([*range(1, sampled - 1), 0], width, [(sampled - 1, 0, 1)], sampled_chunks=1)
    args = (rows, make_sampling(rows, vocabulary, **settings), reference.prepare(rows, plan, 16), allowed)
    before = logits.clone()
    picks = tuned.sample(logits, *args)
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)
    assert picks.tolist() == reference.sample(logits, *args).tolist()
    return picks


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", SETTINGS)
def test_filters(size, name):
    check(randn(size[1] + 2, 3, size[0], scale=2), **SETTINGS[name])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["greedy", "top-k", "top-p"])
def test_ties(size, name):
    check(randn(size[1] + 2, 3, size[0]).round().clamp(max=2) - 2, **SETTINGS[name])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["greedy", "all filters"])
def test_adjustments_and_masks(size, name):
    vocabulary, sampled = size[0], size[1] + 2
    allowed = torch.randint(-(2**31), 2**31, (sampled, 3, -(-vocabulary // 32)), dtype=torch.int32, device=DEVICE)
    tables = {"marks": randint(12, sampled, vocabulary), "bias": randn(sampled, vocabulary), "min_length": 25}
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.6}
    check(randn(sampled, 3, vocabulary), allowed, adjusted=1, **tables, **penalties, **SETTINGS[name])


@pytest.mark.parametrize("size", SIZES)
def test_a_row_may_ignore_the_masks(size):
    vocabulary, sampled = size[0], size[1] + 2
    logits, bias = randn(sampled, 3, vocabulary), torch.zeros(sampled, vocabulary, device=DEVICE)
    logits[..., 40], bias[:, 50] = 20, 99
    only_zero = torch.zeros(sampled, 3, -(-vocabulary // 32), dtype=torch.int32, device=DEVICE)
    only_zero[..., 0] = 1
    for flags, token in ((0, 0), (1, 0), (reference_sampling.UNMASKED, 40), (reference_sampling.UNMASKED | 1, 50)):
        assert set(check(logits, only_zero, adjusted=flags, bias=bias).flatten().tolist()) == {-1, token}


def test_penalties_count_the_drafts_before_a_position():
    logits = randn(12, 4, 5, scale=0.3) - 1
    check(logits, adjusted=1, repetition_penalty=1.2, frequency_penalty=0.2, presence_penalty=0.1)


def test_a_drafter_samples_as_many_positions_as_a_row_has_drafts():
    rows, logits = make_rows([9, 20, 5], max_drafts=4, vocabulary=5), randn(3, 4, 5, scale=0.3)
    sampling = make_sampling(rows, 5, temperature=0.2, adjusted=1, frequency_penalty=0.4)
    batch = reference.prepare(rows, make_plan([3, 1, 2], 5), 16)
    args = (logits, rows, sampling, batch._replace(depth=torch.full_like(batch.depth, 4)), None)
    assert tuned.sample(*args).tolist() == reference.sample(*args).tolist()


@pytest.mark.parametrize("name", ["greedy", "all filters"])
def test_logits_that_are_not_finite(name):
    logits = randn(4, 3, 2501)
    allowed = torch.full((4, 3, 79), -1, dtype=torch.int32, device=DEVICE)
    logits[0, 0, 2500], logits[0, 1, 3], logits[0, 2] = torch.nan, torch.inf, -torch.inf
    allowed[1, 0], allowed[1, 1, 0], logits[1, 1, 9] = 0, 0, torch.nan
    logits[1, 2, :2499] = -torch.inf
    picks = check(logits, allowed, **SETTINGS[name]).flatten().tolist()
    assert picks[:5] == [-1] * 5
    assert picks[5] >= 2499


@triton.jit
def _noise(seed, position, bits, noise, COUNT: tl.constexpr):
    ids = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    tl.store(bits + ids, noise_bits(tl.load(seed), position, ids).to(tl.int64))
    tl.store(noise + ids, gumbel_noise(tl.load(seed), position, ids))


@pytest.mark.parametrize("seed", [0, -(2**63), 2**63 - 1])
def test_noise(seed):
    seed, ids = torch.tensor(seed, device=DEVICE), torch.arange(2**16, device=DEVICE)
    bits, noise = torch.empty_like(ids), ids.float()
    _noise[(32,)](seed, 77, bits, noise, 2048)
    mix, gamma = reference_sampling._mix, reference_sampling.GAMMA
    key = mix(mix(seed) + torch.full_like(seed, 78) * gamma)
    assert torch.equal(bits, mix(key + (ids + 1) * gamma) >> 16 & 2**48 - 1)
    torch.testing.assert_close(noise, reference_sampling.gumbel_noise(seed, 77, ids), rtol=1e-6, atol=1e-6)
