"""Triton's bookkeeping against the references, which it must equal exactly."""

import pytest
import torch

from enfilade.kernels import layouts, reference
from enfilade.kernels import triton as tuned
from tests.kernels.scenes import assert_fields_equal, clone, ints, make_plan, make_rows, make_sampling, randint

pytestmark = pytest.mark.usefixtures("either_build")


def random_step(width, page_size):
    """Rows of every kind, with so few token ids that drafts are often accepted, and repeat."""
    rows = make_rows([*(randint(40, 38) + 1).tolist(), 600, 9], max(width - 1, 3), page_size, vocabulary=3)
    rows.num_drafts.sub_(randint(3, 41))
    rows.limit[:] = torch.minimum(rows.limit, rows.length + 1 + randint(width + 3, 41))
    rows.script_end[:] = rows.length + randint(4, 41)
    rows.finish[[5, 40]] = layouts.AT_LIMIT
    chunks = [(39, 30, 570), (40, 0, 9), (38, 0, 1)]
    return rows, make_plan([*range(37, 0, -1), 0, 0], width, chunks, sampled_chunks=2)


@pytest.mark.parametrize(("width", "page_size"), [(1, 1), (5, 16), (17, 64)])
def test_prepare(width, page_size):
    rows, plan = random_step(width, page_size)
    plan = plan._replace(num_tokens=plan.num_tokens + 3)
    assert_fields_equal(tuned.prepare(rows, plan, page_size), reference.prepare(rows, plan, page_size))


def test_prepare_finds_the_slots_in_each_of_several_page_tables():
    rows, plan = random_step(5, 4)
    tables = torch.stack([rows.page_table, rows.page_table.flip(0), rows.page_table.flip(1)])
    alone = [reference.prepare(rows._replace(page_table=table), plan, 4) for table in tables]
    wanted = alone[0]._replace(page_table=tables, slots=torch.stack([batch.slots for batch in alone]))
    for backend in reference, tuned:
        assert_fields_equal(backend.prepare(rows._replace(page_table=tables), plan, 4), wanted)


@pytest.mark.parametrize("width", [1, 5, 17])
def test_verify_and_commit(width):
    rows, plan = random_step(width, 16)
    batch, (sampled, max_drafts) = reference.prepare(rows, plan, 16), (plan.num_sampled, rows.drafts.shape[1])
    sampling = make_sampling(rows, 3, forced=randint(4, 41) == 0, single=randint(8, 41) == 0)
    sampling.marks[:] = (randint(8, 41, 3) == 0) * layouts.IS_STOP + randint(2, 41, 3) * layouts.GENERATED
    picks = torch.cat([rows.drafts[plan.rows[:sampled]], randint(3, sampled, 1)], 1)[:, :width]
    picks = torch.where(randint(5, sampled, width) == 0, randint(4, sampled, width) - 1, picks)
    picks[3, 0] = -1
    expected_sampling, expected_rows = clone(sampling), clone(rows)
    commit = reference.verify(picks, rows, expected_sampling, batch)
    assert set(commit[:, layouts.FINISH].tolist()) == {0, 1, 2, 3}
    assert torch.equal(tuned.verify(picks, rows, sampling, batch), commit)
    assert_fields_equal(sampling, expected_sampling)

    commit[:30, -max_drafts:], commit[:30, layouts.NUM_DRAFTS] = randint(3, 30, max_drafts), randint(max_drafts, 30)
    commit[::7, layouts.GENERATION] -= 1
    tuned.apply_commit(rows, commit)
    reference.apply_commit(expected_rows, commit)
    assert_fields_equal(rows, expected_rows)

    # What an aborted receive may leave.
    for field in (layouts.ROW, layouts.LENGTH, layouts.COUNT, layouts.NUM_DRAFTS):
        for wild in (-(2**30), 2**30):
            garbage = commit[:4].clone()
            garbage[:, field] = wild
            tuned.apply_commit(rows, garbage)
    assert_fields_equal(rows, expected_rows)


@pytest.mark.parametrize(("shortest", "longest", "vocabulary"), [(1, 1, 9), (2, 5, 3), (3, 4, 12)])
def test_ngram_draft(shortest, longest, vocabulary):
    rows = make_rows([1, 2, 3, 5, 9, 30, 30, 70, 200, 4097, 9000], max_drafts=5, vocabulary=vocabulary)
    rows.tokens[4], rows.finish[7] = 1, layouts.STOPPED
    args = (rows, ints(range(11, -1, -1)), shortest, longest)
    for actual, expected in zip(tuned.ngram_draft(*args), reference.ngram_draft(*args), strict=True):
        assert torch.equal(actual, expected)
