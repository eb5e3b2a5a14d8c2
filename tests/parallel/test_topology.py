from hypothesis import given
from hypothesis import strategies as st

from enfilade.parallel.topology import ParallelState


def stage_sizes(layers, pp):
    return [len(ParallelState(pp, 1, rank).layers(layers)) for rank in range(pp)]


def test_spare_layers_avoid_the_last_stage_and_then_the_first():
    assert stage_sizes(30, 4) == [7, 8, 8, 7]
    assert stage_sizes(31, 4) == [8, 8, 8, 7]
    assert stage_sizes(5, 2) == [3, 2]


@given(st.integers(1, 12), st.integers(0, 300))
def test_layers_and_columns_are_covered_once(parts, extra):
    count = parts + extra
    for cuts in (
        [ParallelState(parts, 2, 2 * stage).layers(count) for stage in range(parts)],
        [ParallelState(2, parts, parts + shard).columns(count) for shard in range(parts)],
    ):
        assert all(cuts)
        assert [item for cut in cuts for item in cut] == list(range(count))


@given(st.integers(1, 8), st.integers(1, 8), st.data())
def test_each_query_head_sits_once_beside_its_own_kv_head(kv_heads, group, data):
    tp = data.draw(st.integers(1, kv_heads * group))
    shards = [ParallelState(1, tp, shard).heads(kv_heads * group, kv_heads) for shard in range(tp)]
    assert [head for queries, _ in shards for head in queries] == list(range(kv_heads * group))
    for queries, kvs in shards:
        local_group = len(queries) // len(kvs)
        assert [kvs[i // local_group] for i in range(len(queries))] == [head // group for head in queries]
