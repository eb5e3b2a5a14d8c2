"""The ratio test: the reference against its definition, and Triton's against the reference."""

import pytest
import torch
from scipy.stats import binomtest, chisquare
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from enfilade.kernels import reference
from enfilade.kernels import triton as tuned
from enfilade.kernels.layouts import Distributions
from enfilade.kernels.reference.sampling import ADJUSTED, UNMASKED, UNSEEDED
from tests.kernels.scenes import DEVICE, clone, make_plan, make_rows, make_sampling, randint, randn
from tests.kernels.test_sampling import SETTINGS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy meets infinities.
# Vocabulary, and rows
SIZES = [(4501, 2), pytest.param((151936, 24), marks=pytest.mark.gpu)]


def scene(count, drafts, vocabulary, **settings):
    rows = make_rows([9] * count, max_drafts=drafts, vocabulary=4)
    rows.num_drafts[:] = drafts
    scores = torch.full((len(rows.length), drafts, vocabulary), torch.nan, device=DEVICE)
    drafted = Distributions(scores, scores[..., 0].clone(), scores[..., 0].clone())
    return rows, make_sampling(rows, vocabulary, **{"adjusted": UNSEEDED} | settings)._replace(drafted=drafted)


def play(backend, rows, sampling, drafters, targets, allowed=None):
    """Draft one position at a time, and verify. Returns the drafts and the picks."""
    count, drafts, _ = drafters.shape
    plan = make_plan(range(1, count + 1), drafts + 1)
    batch = reference.prepare(rows, plan, 16)
    for j in range(drafts):
        ahead, one = rows._replace(length=rows.length + j), batch._replace(depth=torch.ones_like(batch.depth))
        drawn = backend.sample(drafters[:, j : j + 1], ahead, sampling, one, None, j)
        rows.drafts[plan.rows, j] = drawn[:, 0].clamp(min=0)
    return rows.drafts[plan.rows], backend.sample(targets, rows, sampling, batch, allowed)


def test_picks_have_the_targets_distribution_and_accept_as_often_as_any_rule_can():
    count, settings = 1500, {"temperature": 0.8, "min_p": 0.03, "top_k": 7, "top_p": 0.9}
    target = torch.tensor([1.0, 0.9, 0.6, 0.5, 0.3, 0.0, -0.5, -0.6, -3.0], device=DEVICE)
    drafter = torch.tensor([0.1, 1.0, -0.2, 0.9, -2.0, 0.3, 0.7, -0.6, 0.0], device=DEVICE)
    scores = torch.stack([target, drafter]).cpu().double() / 0.8
    for warper in MinPLogitsWarper(0.03), TopKLogitsWarper(7), TopPLogitsWarper(0.9):
        scores = warper(None, scores)
    p, q = scores.softmax(1)

    rows, sampling = scene(count, 1, 9, **settings)
    drafts, picks = play(reference, rows, sampling, drafter.expand(count, 1, 9), target.expand(count, 2, 9))
    seen = picks[:, 0].cpu().bincount(minlength=9)
    assert not seen[p == 0].any() and chisquare(seen[p > 0], count * p[p > 0]).pvalue > 0.01
    accepted = int((drafts[:, 0] == picks[:, 0]).sum())
    assert binomtest(accepted, count, float(torch.minimum(p, q).sum())).pvalue > 0.01


def check(drafters, targets, allowed=None, **settings):
    rows, sampling = scene(*drafters.shape, **settings)
    own = sampling._replace(drafted=clone(sampling.drafted))
    wanted = play(reference, rows, sampling, drafters, targets, allowed)
    found = play(tuned, rows, own, drafters, targets, allowed)
    assert [each.tolist() for each in found] == [each.tolist() for each in wanted]
    torch.testing.assert_close(own.drafted.log_mass, sampling.drafted.log_mass, rtol=0, atol=1e-3, equal_nan=True)
    return found


def related(size, scale=2):
    """A drafter's logits for two drafts, and the target's for their round."""
    targets = randn(size[1], 3, size[0], scale=scale)
    return targets[:, :2] + randn(size[1], 2, size[0], scale=scale / 2), targets


@pytest.mark.usefixtures("either_build")
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "name",
    [name if name == "top-p" else pytest.param(name, marks=pytest.mark.full) for name in SETTINGS],
)
def test_filters(size, name):
    drafts, picks = check(*related(size), **SETTINGS[name])
    assert (drafts != picks[:, :2]).any()


@pytest.mark.full
@pytest.mark.usefixtures("either_build")
@pytest.mark.parametrize("size", SIZES)
def test_adjustments_masks_and_ties(size):
    vocabulary, count = size
    allowed = torch.randint(-(2**31), 2**31, (count, 3, -(-vocabulary // 32)), dtype=torch.int32, device=DEVICE)
    tables = {"marks": randint(12, count + 1, vocabulary), "frequency_penalty": 0.5}
    drafters, targets = (logits.round() for logits in related(size))
    check(drafters, targets, allowed, adjusted=UNSEEDED | ADJUSTED, **tables, **SETTINGS["all filters"])


@pytest.mark.full
@pytest.mark.usefixtures("either_build")
@pytest.mark.parametrize("size", SIZES)
def test_what_is_left_over_may_be_one_unlikely_token_or_the_drafter_may_overflow(size):
    """The target's favourite groups hold nothing of what is left, so the kernel must look beyond them."""
    vocabulary, count = size
    targets = randn(count, 3, vocabulary, scale=0.1)
    targets[..., 1], targets[..., -1] = -torch.inf, -4
    drafters = targets[:, :2].clone()
    drafters[..., -1] = -torch.inf
    rows, sampling = scene(count, 2, vocabulary, temperature=1.0)
    play(tuned, rows, sampling, drafters, targets)
    sampling.drafted.log_mass.sub_(1e-3)  # More than rounding could give back.
    sampling.drafted.scores[..., 1] = 0
    rows.drafts[:] = 1
    batch = reference.prepare(rows, make_plan(range(1, count + 1), 3), 16)
    assert (tuned.sample(targets, rows, sampling, batch, None)[:, :2] == vocabulary - 1).all()

    drafters[0, 0, 5] = torch.nan
    drafts, picks = check(drafters, targets, temperature=1.0)
    assert drafts[0, 0] == 0 != picks[0, 0] and torch.equal(drafts[1:], picks[1:, :2])


@pytest.mark.usefixtures("either_build")
def test_a_seeded_row_picks_as_if_there_were_no_drafts():
    drafters, targets = related((300, 3))
    rows, sampling = scene(3, 2, 300, temperature=1.0, top_p=0.9, adjusted=UNMASKED)
    batch = reference.prepare(rows, make_plan([1, 2, 3], 3), 16)
    wanted = reference.sample(targets, rows, sampling._replace(drafted=None), batch, None)
    for backend in reference, tuned:
        assert torch.equal(play(backend, rows, sampling, drafters, targets)[1], wanted)
