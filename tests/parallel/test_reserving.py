"""A start that is interrupted holds no GPU afterwards, although its program goes on, as a notebook does."""

import threading
from unittest import mock

import pytest

from enfilade.parallel.ray import pools
from enfilade.parallel.ray.placement import Node
from enfilade.parallel.ray.reserving import claim_all

GRANTED = {"state": "CREATED"}
REFUSED = {"state": "PENDING", "stats": {"scheduling_state": "NO_RESOURCES"}}
NODES = [Node(name, "127.0.0.1", 0, 2, 2) for name in ("first", "second")]


@pytest.mark.parametrize(("second_answer", "removed"), [(GRANTED, ""), (REFUSED, "ab"), (KeyboardInterrupt, "ab")])
def test_every_placement_group_is_kept_or_none_is(second_answer, removed, monkeypatch):
    monkeypatch.setattr(pools, "is_autoscaled", lambda ray: False)
    monkeypatch.setattr(pools.compat, "is_driver", lambda ray: True)
    ray = mock.Mock()
    ray.util.placement_group.side_effect = "ab"
    ray.util.placement_group_table.side_effect = [GRANTED, second_answer]
    pool = pools.Cluster(ray, 2, 1, threading.Event(), multi_node=True)
    if second_answer is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            claim_all(pool, NODES)
    else:
        assert (claim_all(pool, NODES) is None) == bool(removed)
    assert sorted(call.args[0] for call in ray.util.remove_placement_group.call_args_list) == list(removed)
