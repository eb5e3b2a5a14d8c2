"""How memory is divided: the result fits every rank, wastes nothing, and honours the options."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enfilade.runtime.cache_groups import CacheGroups
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.driver.capacity import fit
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.steps import Budget

BUDGET = st.builds(
    Budget,
    spare=st.integers(10_000, 20_000),
    row=st.integers(60, 100),
    page=st.integers(50, 400),
    row_state=st.sampled_from([0, 20, 60]),
    sliding_layers=st.just(()),
)
BUDGETS = st.lists(BUDGET, min_size=1, max_size=3)
STATEFUL = [Budget(10_000, 10, 50, 0), Budget(10_000, 100, 100, 60)]


@pytest.fixture(scope="module")
def fitted(tiny_qwen3):
    config = resolve(EngineOptions(tiny_qwen3, device="cpu"))

    def fitted(budgets, **options):
        return fit(replace(config, options=EngineOptions(tiny_qwen3, device="cpu", **options)), budgets)

    return fitted


def left_over(capacity, budget):
    """A rank also holds a row and a page for padding."""
    rows = (capacity.max_num_seqs + 1) * budget.row
    pages = (capacity.num_pages + 1) * budget.page
    return budget.spare - rows - pages - capacity.num_snapshots * budget.row_state


@given(budgets=BUDGETS, rows=st.none() | st.integers(20, 60), snapshot_bytes=st.none() | st.integers(0, 500))
def test_everything_fits_every_rank_and_no_further_page_would(fitted, budgets, rows, snapshot_bytes):
    capacity = fitted(budgets, max_num_seqs=rows, prefix_checkpoint_bytes=snapshot_bytes)
    assert all(left_over(capacity, budget) >= 0 for budget in budgets)
    assert any(left_over(capacity, budget) < budget.page for budget in budgets)
    assert rows in (None, capacity.max_num_seqs)
    assert capacity.max_model_len == min(512, capacity.num_pages * capacity.page_size + 1)


@given(budgets=BUDGETS)
def test_by_default_rows_take_half_of_the_tightest_rank(fitted, budgets):
    rows = fitted(budgets).max_num_seqs
    assert all(rows * budget.row <= budget.spare / 2 for budget in budgets)
    assert any((rows + 1) * budget.row > budget.spare / 2 for budget in budgets)


@given(budgets=BUDGETS, asked=st.none() | st.integers(0, 500))
def test_snapshots_fill_their_bytes_on_the_tightest_rank(fitted, budgets, asked):
    count = fitted(budgets, prefix_checkpoint_bytes=asked).num_snapshots
    limits = [(each.row_state, each.spare / 10 if asked is None else asked) for each in budgets if each.row_state]
    assert all(count * size <= limit for size, limit in limits)
    assert any((count + 1) * size > limit for size, limit in limits) if limits else count == 0


def test_default_rows_leave_room_for_a_context_that_was_asked_for(fitted):
    budgets = [Budget(10_000, 100, 250, 0)]
    assert fitted(budgets).max_model_len < 512
    assert fitted(budgets, max_model_len=512).max_model_len == 512
    with pytest.raises(ConfigError, match="max_model_len is 512, but the KV cache holds"):
        fitted(budgets, max_model_len=512, max_num_seqs=50)


def test_with_no_room_for_a_snapshot_there_is_no_prefix_cache(fitted):
    assert fitted(STATEFUL).prefix_caching
    without = fitted(STATEFUL, prefix_checkpoint_bytes=0)
    assert without == fitted(STATEFUL, enable_prefix_caching=False)
    assert not without.prefix_caching and without.num_snapshots == 0
    assert without.num_pages > fitted(STATEFUL).num_pages


@given(full=st.integers(0, 1), sliding=st.integers(1, 16), span=st.integers(1, 100), context=st.integers(1, 300))
def test_the_longest_context_of_a_pool_is_the_inverse_of_the_pool_for_a_context(full, sliding, span, context):
    groups = CacheGroups(full, sliding, 1, span)
    needed = groups.pool_pages(context)
    assert groups.context_pages(needed - 1) < context <= groups.context_pages(needed)
