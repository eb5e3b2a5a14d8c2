from collections import Counter
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from enfilade.parallel.ray.placement import Node, amount_for, choose_nodes, shortage, slots


def nodes_with(*free):
    return [Node(str(i), f"10.0.0.{i}", 0, amount, amount) for i, amount in enumerate(free)]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(1, 6), st.integers(1, 4))
def test_whole_stages_go_to_as_few_nodes_as_have_room(free, stages, shards):
    nodes = nodes_with(*free)
    chosen, room = choose_nodes(nodes, stages, shards, 1), sorted((amount // shards for amount in free), reverse=True)
    assert (chosen is None) == (sum(room) < stages)
    if chosen:
        used = Counter(chosen)
        assert len(chosen) == stages and all(count * shards <= node.free for node, count in used.items())
        assert sum(room[: len(used) - 1]) < stages
        assert sum(a != b for a, b in pairwise(chosen)) == len(used) - 1


def test_the_drivers_own_node_comes_first():
    nodes = nodes_with(4, 8)
    assert choose_nodes(nodes, 2, 2, 1) == [nodes[0]] * 2


def test_ranks_share_whole_gpus():
    assert [slots(2, 0.333), slots(1.334, 0.333), slots(0.001, 0.333), slots(1, 0.125)] == [6, 4, 0, 8]


def test_a_shortage_says_what_was_wanted_and_found():
    assert shortage(nodes_with(0, 2, 2), 3, 2, 1, "GPUs") == (
        "the ranks need 6 GPUs, and Ray has 4 free of 4 (0 on 10.0.0.0, 2 on 10.0.0.1, 2 on 10.0.0.2)"
    )
    assert shortage(nodes_with(3, 3), 1, 4, 1, "GPUs").endswith("the 4 shards of a stage must be on one node")


@given(st.integers(0, 200), st.integers(1, 16))
def test_an_amount_holds_just_its_ranks(ranks, ranks_per_gpu):
    share = 1000 // ranks_per_gpu / 1000
    assert slots(amount_for(ranks, share), share) == ranks
