"""Volta's router against the reference."""

import pytest
import torch

from enfilade.kernels.layouts import Router, Scoring
from enfilade.kernels.reference import experts as reference
from tests.kernels.scenes import DEVICE, ints, on_gpu, randint, randn
from tests.kernels.test_experts import make_router


@pytest.mark.parametrize(
    ("kind", "tokens", "count", "hidden", "top_k"),
    [
        ("bias", 1, 6, 56, 3),
        ("table", 3, 5, 128, 2),
        ("softmax", 70, 8, 25, 2),
        ("bias", 0, 6, 56, 3),
        *(on_gpu(kind, tokens, 256, 4096, 6) for kind in ("bias", "table") for tokens in (1, 8, 64, 1000)),
        *(on_gpu("softmax", tokens, 128, 2048, 8) for tokens in (1, 300)),
    ],
)
def test_route(volta, poisoned_scratch, kind, tokens, count, hidden, top_k):
    x, ids = randn(tokens, hidden, dtype=torch.float16), randint(50, tokens)
    router = make_router(kind, count, hidden, top_k, x.dtype)
    actual, expected = volta.route(x, router, ids), reference.route(x, router, ids)
    same = (actual.experts == expected.experts).all(1)
    assert actual.experts.shape == (tokens, top_k) and (~same).sum() <= tokens // 250  # Near ties
    torch.testing.assert_close(actual.weights[same], expected.weights[same], rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("tokens", "count", "hidden"), [(1, 6, 56), (3, 6, 56), *(on_gpu(n, 256, 2048) for n in (1, 8, 100))]
)
def test_the_shared_experts_gate_is_an_odd_last_row(volta, poisoned_scratch, tokens, count, hidden):
    x, weight = randn(tokens, hidden, dtype=torch.float16), randn(count + 1, hidden, dtype=torch.float16, scale=0.05)
    router = Router(weight, 3, Scoring.SOFTMAX, True, gates_shared=True)
    torch.testing.assert_close(volta.route(x, router, None), reference.route(x, router, None), rtol=1e-4, atol=0)


def test_logits_past_the_range_of_float16_and_a_token_of_nan(volta):
    x = torch.tensor([[900, 300, 250, 1000, 0, 1], [torch.nan] * 6], dtype=torch.float16, device=DEVICE)
    router = Router(1000 * torch.eye(6, dtype=x.dtype, device=DEVICE), 4, Scoring.SQRT_SOFTPLUS, True)
    actual, expected = volta.route(x, router, ints([0, 0])), reference.route(x, router, ints([0, 0]))
    assert actual.experts[0].tolist() == [3, 0, 1, 2]
    torch.testing.assert_close(actual.weights[0], expected.weights[0], rtol=2e-5, atol=0)
    assert len(set(actual.experts[1].tolist()) & set(range(6))) == 4 and actual.weights[1].isnan().all()
