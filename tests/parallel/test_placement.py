import threading
from collections import Counter
from itertools import pairwise
from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from enfilade.parallel.executor import handles as module
from enfilade.parallel.ray.placement import Node, choose_nodes, shortage, slots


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


def test_a_stage_that_must_move_does_not_take_the_slots_of_one_that_stays(monkeypatch):
    slots_of, started = {"head": 0, "a": 1, "b": 1, "spare": 1}, {}

    def nodes(*_):
        used = Counter(handle.node.id for handle in started.values())
        return [Node(name, name, 0, total, total - used[name]) for name, total in slots_of.items()]

    monkeypatch.setattr(module, "list_nodes", nodes)
    monkeypatch.setattr(module, "reachable", list)
    handles = module.WorkerHandles(Mock(), 2, 1, 0, threading.Event())
    handles.handles, handles._start = (
        started,
        lambda ranks: started.update({r: module.WorkerHandle(Mock(), handles._nodes[r]) for r in ranks}),
    )
    handles.fill(0, may_grow=False)
    del slots_of["b"]
    handles.clear(0, avoid_node=False)
    handles.fill(0, may_grow=True)
    assert [started[rank].node.id for rank in (0, 1)] == ["a", "spare"]
