"""Volta's launches of two phases, which meet at a counter."""

import pytest
import torch

from enfilade.kernels.cuda import relay
from tests.kernels.scenes import randint, randn
from tests.kernels.test_experts import make_router
from tests.kernels.test_sparse_attention import REAL, make_scene
from tests.kernels.test_streams import make_hyper, make_streams


def test_the_counter_is_zero_again_after_each_launch(volta):
    x, router = randn(1, 1100, dtype=torch.float16), make_router("bias", 6, 1100, 3, torch.float16)
    first, second = (volta.route(x, router, randint(50, 1)) for _ in range(2))
    assert relay.counter(x.device).item() == 0 and torch.equal(first.weights, second.weights)


@pytest.mark.gpu
def test_a_graph_of_them_gives_the_bits_of_launches_made_one_by_one(volta, poisoned_scratch):
    """Its scratch starts as NaN in each replay, so a second phase that began too soon would show."""
    (streams, update), hyper = make_streams(1, 4096, torch.float16), make_hyper(4096, torch.float16)
    router, ids = make_router("bias", 256, 4096, 6, torch.float16), randint(50, 1)
    scene = make_scene([(4093, 6, 0)], "chosen", REAL, torch.float16, True)

    def step():
        x, gates = volta.hyper_connection(streams.clone(), update, hyper)
        return x, gates, *volta.route(x, router, ids)[:2], volta.attend_sparse(*scene)

    expected = step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = step()
    for _ in range(500):
        graph.replay()
        assert all(map(torch.equal, actual, expected))
    assert relay.counter(streams.device).item() == 0
