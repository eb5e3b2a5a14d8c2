"""Shards that exchange candidates pick what one rank picks from the whole vocabulary."""

import math

import pytest
import torch
from scipy.stats import poisson

from enfilade.kernels import reference
from enfilade.kernels import triton as tuned
from enfilade.kernels.layouts import MAX_SHARDED_TOP_K, VocabShard
from enfilade.kernels.reference.sampling import ADJUSTED, UNMASKED, UNSEEDED
from enfilade.kernels.reference.sharded_sampling import FRONT
from tests.kernels.scenes import DEVICE, make_plan, make_rows, make_sampling, on_gpu, randint, randn
from tests.kernels.shards import Sharded
from tests.kernels.test_ratio_test import play, scene

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("either_build")]

full = pytest.mark.full
# The backend, the vocabulary, the shards and the rows. Nine ids leave the last of four shards empty.
CASES = [
    pytest.param(reference, 9, 4, 24, id="reference-9-4"),
    pytest.param(reference, 4501, 3, 24, id="reference-4501-3"),
    pytest.param(tuned, 4501, 2, 3, id="triton-4501-2"),
    pytest.param(tuned, 9, 4, 4, id="triton-9-4", marks=full),
    pytest.param(tuned, 1501, 3, 16, id="triton-1501-3", marks=full),
    pytest.param(tuned, 129280, 4, 192, id="triton-129280-4", marks=pytest.mark.gpu),
    pytest.param(tuned, 151937, 8, 96, id="triton-151937-8", marks=pytest.mark.gpu),
    pytest.param(tuned, 262144, 2, 96, id="triton-262144-2", marks=pytest.mark.gpu),
]
cases = pytest.mark.parametrize(("backend", "vocabulary", "shards", "count"), CASES)


def one_of(count, *values):
    return torch.tensor(values, device=DEVICE)[randint(len(values), count)]


def random_settings(count, vocabulary, flags=0):
    """Each row has its own."""
    return {
        "temperature": one_of(count, 0, 0.3, 0.7, 0.7, 1, 1, 2, 50),
        "top_p": one_of(count, 1, 1, 1e-6, 0.4, 0.9, 0.9, 0.999),
        "top_k": one_of(count, 0, 0, 0, 0, 0, 1, 5, 40, MAX_SHARDED_TOP_K, vocabulary),
        "min_p": one_of(count, 0, 0, 0, 0.02, 0.3),
        "adjusted": one_of(count, UNMASKED, UNMASKED, UNMASKED | ADJUSTED, ADJUSTED, 0) | flags,
        "marks": randint(12, count, vocabulary),
        "bias": randn(count, vocabulary),
        "min_length": 10,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.4,
        "presence_penalty": -0.6,
    }


def random_logits(count, width, vocabulary):
    """Flat or peaked. Some rows are full of ties, and some have their mass in the first ids, as real models do."""
    logits = randn(count, width, vocabulary) * one_of(count, 0.05, 1, 1, 3, 6)[:, None, None]
    logits[1::4] = logits[1::4].round().clamp(max=2)
    logits[2::4] -= torch.linspace(0, 12, vocabulary, device=DEVICE)
    return logits


def random_masks(count, width, vocabulary):
    masks = torch.randint(-(2**31), 2**31, (count, width, -(-vocabulary // 32)), dtype=torch.int32, device=DEVICE)
    masks[::3, :, 1:] = 0  # Later shards have no token left.
    return masks


def rounds(count, width):
    """The last two sequences are padding and a chunk."""
    rows = make_rows((randint(20, count - 1) + 1).tolist(), vocabulary=4)
    plan = make_plan([*range(1, count - 1), 0], width, [(count - 1, 0, 1)], sampled_chunks=1)
    return rows, reference.prepare(rows, plan, 16)


@cases
def test_picks(backend, vocabulary, shards, count):
    count += 2
    (rows, batch), logits = rounds(count, 2), random_logits(count, 2, vocabulary)
    sampling = make_sampling(rows, vocabulary, **random_settings(count, vocabulary))
    args = logits, rows, sampling, batch, random_masks(count, 2, vocabulary)
    assert Sharded(backend, shards).sample(*args).tolist() == backend.sample(*args).tolist()


@full
@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "top_p": 0.5}])
def test_an_aborted_exchange_gives_no_id_outside_the_vocabulary(settings):
    def garbage(message):
        return 2**20 + randint(2**29, 2, *message.shape)  # As scores they are finite, and below the shard's own.

    rows, batch = rounds(4, 2)
    sampling = make_sampling(rows, 101, **settings)
    picks = tuned.sample_sharded(randn(4, 2, 51), VocabShard(0, garbage), rows, sampling, batch, None)
    assert picks.min() == -1 and picks.max() < 101


@cases
def test_drafts_and_the_ratio_test(backend, vocabulary, shards, count):
    drafts = 1 if count < 20 else 2
    targets = random_logits(count, drafts + 1, vocabulary)
    drafters = targets[:, :drafts] + randn(count, drafts, vocabulary) * (targets.std(2, keepdim=True)[:, :1] / 2)
    flags = one_of(count + 1, UNSEEDED, UNSEEDED, UNSEEDED, 0)
    rows, sampling = scene(count, drafts, vocabulary, **random_settings(count + 1, vocabulary, flags))
    sharded, allowed = Sharded(backend, shards), random_masks(count, drafts + 1, vocabulary)
    found = play(sharded, rows, sampling, drafters, targets, allowed)
    wanted = play(backend, rows, sampling, drafters, targets, allowed)
    assert [each.tolist() for each in found] == [each.tolist() for each in wanted]
    for drafted in sharded.drafted:
        torch.testing.assert_close(drafted.log_mass, sampling.drafted.log_mass, rtol=0, atol=1e-3, equal_nan=True)
    accepted = wanted[0] == wanted[1][:, :drafts]
    assert not accepted.all() and (accepted.any() or count < 10)


@pytest.mark.parametrize("backend", [reference, pytest.param(tuned, marks=full)])
@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "top_p": 0.5}, {"temperature": 1.0, "top_k": 3}])
def test_logits_that_are_not_finite(backend, settings):
    (rows, batch), logits = rounds(4, 3), randn(4, 3, 101)
    allowed = torch.full((4, 3, 4), -1, dtype=torch.int32, device=DEVICE)
    logits[0, 0, 100], logits[0, 1, 3], logits[0, 2] = torch.nan, torch.inf, -torch.inf
    allowed[1, 0], allowed[1, 1, 0], logits[1, 1, 9] = 0, 0, torch.nan
    logits[1, 2, :100] = -torch.inf
    picks = Sharded(backend, 2).sample(logits, rows, make_sampling(rows, 101, **settings), batch, allowed)
    assert picks[:3].flatten().tolist() == [-1] * 5 + [100] + [-1] * 3


@pytest.mark.parametrize(
    ("backend", "vocabulary", "count"),
    [(reference, 600, 12), pytest.param(tuned, 600, 8, marks=full), on_gpu(tuned, 129280, 192)],
)
def test_a_top_p_within_rounding_of_a_pick_gives_one_token_at_every_shard_count(backend, vocabulary, count):
    (rows, batch), logits = rounds(count, 1), randn(count, 1, vocabulary)
    sampling = make_sampling(rows, vocabulary, temperature=1.0)
    unfiltered = backend.sample(logits, rows, sampling, batch, None)
    scores = logits[:, 0].double()
    above = (scores.softmax(1) * (scores > scores.gather(1, unfiltered.clamp(min=0).long()))).sum(1)
    sampling.top_p[batch.plan.rows] = above.float().clamp(min=1e-6)
    picks = backend.sample(logits, rows, sampling, batch, None, exact=True)
    assert 0 < (picks != unfiltered).sum() < count - 1
    for shards in 2, 4, 8:
        assert torch.equal(Sharded(backend, shards).sample(logits, rows, sampling, batch, None), picks)


@pytest.mark.parametrize("backend", [reference, pytest.param(tuned, marks=full)])
def test_a_crowd_at_the_cut_has_the_ratio_test_only_if_it_is_tied(backend):
    logits = torch.zeros(2, 2, 600, device=DEVICE)
    logits[1] += randn(2, 600, scale=1e-6)
    logits[..., 0] = 5
    rows, sampling = scene(2, 1, 600, temperature=1.0, top_p=0.6)
    sharded = Sharded(backend, 2)
    found = play(sharded, rows, sampling, logits[:, :1], logits)
    assert sharded.drafted[0].log_mass[1:, 0].tolist() == pytest.approx([math.log(math.e**5 + 599), math.inf])
    plain = play(backend, rows, sampling._replace(drafted=None), logits[:, :1], logits)
    assert [each[1].tolist() for each in found] == [each[1].tolist() for each in plain]


def test_the_largest_vocabulary_has_room_for_a_flat_distributions_crowd():
    """Each of two shards has about 140 scores in the bin of top-p's cut."""
    logits = randn(1, 2, 262144)
    logits[..., :2] = torch.tensor([5.5, -5.5])
    rows, sampling = scene(1, 1, 262144, temperature=1.0, top_p=0.84)
    sharded = Sharded(reference, 2)
    play(sharded, rows, sampling, logits[:, :1], logits)
    assert sharded.drafted[0].log_mass[1, 0].isfinite()


def test_a_front_has_room():
    """Its length is a sum of independent trials, whose tail is below that of a Poisson variable of the same mean."""
    mean = sum(1 / i for i in range(2, 2**20 + 1))  # The top score is always a member.
    assert poisson.sf(FRONT - 1, mean) < 1e-12


def test_a_round_of_five_drafts_takes_25_exchanges_of_under_two_percent_of_deepseeks_logits():
    rows, sampling = scene(2, 5, 40, temperature=0.7, top_p=0.9)
    sharded = Sharded(reference, 4)
    play(sharded, rows, sampling, randn(2, 5, 40), randn(2, 6, 40))
    assert len(sharded.exchanged) == 25 and sum(sharded.exchanged) <= 0.02 * 2 * 11 * 129280 * 4
