"""The cuts of a batch-invariant layout."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enfilade.parallel.errors import ConfigError
from enfilade.parallel.leaves import halve, halve_columns, halve_heads
from enfilade.parallel.topology import ParallelState

SIZES = 1, 2, 4, 8


def shards(tp):
    """Those of a second stage, whose ranks are not their shards' numbers."""
    return [ParallelState(2, tp, tp + shard, tp, invariant=True) for shard in range(tp)]


def assert_shards_are_subtrees(whole, count, part):
    assert len(whole) == 9 and (whole[0], whole[-1]) == (0, count) and list(whole) == sorted(whole)
    for tp in SIZES:
        leaves = [leaf for shard in shards(tp) for leaf in pairwise(shard.own_leaves(whole))]
        assert leaves == list(pairwise(whole))
        for shard in shards(tp) if part(tp) else ():
            own, (start, *_, stop) = part(tp)(shard), shard.own_leaves(whole)
            assert own == range(start, stop) if start < stop else own and own.stop == stop


@given(st.integers(1, 600))
def test_experts_are_halved_evenly_and_the_first_shard_has_the_most(count):
    assert_shards_are_subtrees(halve(count), count, lambda tp: lambda shard: shard.experts(count))
    for tp in SIZES:
        sizes = [len(shard.experts(count)) for shard in shards(tp)]
        assert sizes[0] == max(sizes) == -(-count // tp) and min(sizes) == max(count // tp, 1)


@given(st.integers(1, 12), st.integers(1, 16))
def test_a_shard_has_whole_kv_heads_or_a_part_of_one(kv_heads, group):
    heads = kv_heads * group

    def queries(tp):
        return tp <= heads and (lambda shard: shard.heads(heads, kv_heads)[0])

    assert_shards_are_subtrees(halve_heads(heads, kv_heads), heads, queries)
    for shard in (shard for tp in SIZES if tp <= heads for shard in shards(tp)):
        own, kvs = shard.heads(heads, kv_heads)
        local_group = len(own) // len(kvs)
        assert [kvs[i // local_group] for i in range(len(own))] == [head // group for head in own]


def test_smollm2s_nine_heads_leave_the_last_of_eight_shards_a_head_that_it_does_not_count():
    assert halve_heads(9, 3) == (0, 2, 3, 5, 6, 7, 8, 9, 9)
    assert [shard.heads(9, 3) for shard in shards(2)] == [(range(6), range(2)), (range(6, 9), range(2, 3))]
    assert shards(8)[7].heads(9, 3) == shards(8)[6].heads(9, 3)


@given(st.integers(8, 40000), st.sampled_from([1, 16, 32]), st.sampled_from([1, 32, 96, 128, 256]))
def test_columns_are_cut_where_the_format_allows_and_between_groups_if_there_are_enough(count, alignment, group):
    assert_shards_are_subtrees(halve_columns(count), count, lambda tp: lambda shard: shard.columns(count))
    assert len(set(halve_columns(count))) == 9
    cuts = set(halve_columns(count, alignment, group)) - {count}
    assert all(cut % alignment == 0 for cut in cuts)
    if count >= 8 * 256:
        assert len(cuts) == 8 and all(cut % 64 == 0 and cut % (group & -group) == 0 for cut in cuts)


@pytest.mark.parametrize("tp", [3, 6, 16])
def test_other_numbers_of_shards_are_refused(tp):
    with pytest.raises(ConfigError, match=f"tensor_parallel_size of 1, 2, 4 or 8: {tp} shards"):
        ParallelState(1, tp, invariant=True)
