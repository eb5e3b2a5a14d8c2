"""The arithmetic of the invariant reference, and of logprobs: its accuracy, and all that must not change its bits."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from enfilade.kernels.invariant import logprobs
from enfilade.kernels.invariant import reference as twin
from enfilade.kernels.invariant.reference.arithmetic import INVARIANT
from enfilade.kernels.layouts import Experts, Routes
from enfilade.kernels.reference import fused_moe
from enfilade.kernels.reference.arithmetic import PYTORCH
from tests.kernels.scenes import DEVICE, assert_rows_close

ROWWISE = {
    "sum": lambda own, x: own.sum(x, 1, keepdim=True),
    "mean": lambda own, x: own.mean(x),
    "softmax": lambda own, x: own.softmax(x, 1),
    "sigmoid": lambda own, x: own.sigmoid(x),
    "silu": lambda own, x: own.silu(x),
    "gelu": lambda own, x: own.gelu(x),
    "softplus": lambda own, x: own.softplus(x),
    "rsqrt": lambda own, x: x.abs().rsqrt(),
    "sqrt": lambda own, x: x.abs().sqrt(),
}


def wide_ranging(*shape):
    return torch.randn(shape) * torch.randn(shape).mul(2).exp()


def unaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def with_threads(count, function, *arguments):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return function(*arguments)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("name", ROWWISE)
def test_a_row_has_the_same_bits_anywhere(name):
    function, x = ROWWISE[name], torch.randn(70, 1003) * 5 + 1
    whole = with_threads(1, function, INVARIANT, x)
    assert_rows_close(whole, function(PYTORCH, x.double()))
    assert torch.equal(whole, torch.cat([function(INVARIANT, row[None]) for row in x]))
    assert torch.equal(whole, with_threads(3, function, INVARIANT, unaligned(x)))
    assert torch.equal(whole, function(INVARIANT, x.T.contiguous().T))


@pytest.mark.parametrize("name", ["sigmoid", "silu", "gelu", "softplus"])
def test_activations_do_not_overflow(name):
    x = torch.tensor([[-1e30, -200, -90, 0, 90, 200, 1e30]])
    torch.testing.assert_close(ROWWISE[name](INVARIANT, x), ROWWISE[name](PYTORCH, x.double()).float())


def test_a_sum_runs_from_first_to_last_in_float64():
    x = torch.tensor([[2.0**60, 1, -(2.0**60), 2.0**30, 3, -(2.0**30)]]).repeat(1, 100)
    assert INVARIANT.sum(x, 1).item() == INVARIANT.sum(x.T.contiguous(), 0).item() == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("inputs", [1, 77, 4099])
def test_a_product_is_exact_in_any_order_and_as_accurate_as_pytorch(dtype, inputs):
    x, weight = wide_ranging(33, inputs).clamp(-6e4, 6e4).to(dtype), torch.randn(130, inputs).to(dtype)
    x[0], weight[0] = x[0].abs(), 1.99  # The largest sum that there can be.
    whole, exact = INVARIANT.linear(x, weight), x.double() @ weight.double().T
    assert (whole - exact).norm() <= 2 * (F.linear(x.float(), weight.float()) - exact).norm()
    assert torch.equal(whole[5:6, 3:100], INVARIANT.linear(x[5:6], weight[3:100]))
    assert torch.equal(whole, with_threads(3, INVARIANT.linear, unaligned(x), unaligned(weight)))
    assert torch.equal(whole, INVARIANT.linear(F.pad(x, (5, 9)), F.pad(weight, (5, 9))))
    order = torch.randperm(inputs)
    assert torch.equal(whole, INVARIANT.linear(x[:, order], weight[:, order]))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(bad):
    x, weight = torch.randn(3, 40), torch.randn(7, 40)
    wanted = INVARIANT.linear(x, weight)
    x[1, 4] = bad
    found = INVARIANT.linear(x, weight)
    assert torch.equal(found[::2], wanted[::2]) and not found[1].isfinite().any()


def test_values_without_a_share_change_no_weighted_sum():
    shares, values = torch.rand(4, 300), torch.randn(300, 24) * torch.randn(300, 1).exp()
    values[7] = 0
    wanted = INVARIANT.mix(shares, values)
    assert_rows_close(wanted, shares.double() @ values.double())
    assert torch.equal(wanted, INVARIANT.mix(F.pad(shares, (3, 50)), F.pad(values, (0, 0, 3, 50), value=1e20)))


def add_as_a_tree(parts):
    half = len(parts) // 2
    return parts[0] if len(parts) == 1 else np.add(add_as_a_tree(parts[:half]), add_as_a_tree(parts[half:]))


def subtrees(leaves, shards):
    step = 8 // shards
    return [leaves[start : start + step + 1] for start in range(0, 8, step)]


@pytest.mark.parametrize("seed", range(4))
def test_shards_of_tree_linear_add_up_to_the_same_bits(seed):
    """The first seed's leaves are even. A shard has columns of zeros on both sides."""
    cuts = sorted(random.Random(seed).choices(range(0, 200, 9), k=7)) if seed else range(25, 200, 25)
    leaves, x, weight, bias = (0, *cuts, 200), torch.randn(5, 200), torch.randn(31, 200), torch.randn(31)
    whole = twin.tree_linear(x, weight, bias, leaves)
    assert_rows_close(whole, F.linear(x.double(), weight.double(), bias.double()))
    for shards in (2, 4, 8):
        parts = []
        for shard, own in enumerate(subtrees(leaves, shards)):
            columns = slice(own[0], own[-1])
            padded = F.pad(x[:, columns], (3, 2)), F.pad(weight[:, columns], (3, 2), value=50)
            parts.append(twin.tree_linear(*padded, None if shard else bias, tuple(b - own[0] + 3 for b in own)).numpy())
        assert np.array_equal(add_as_a_tree(parts), whole.numpy())


def test_shards_of_the_experts_add_up_to_the_same_bits():
    leaves, x, shared = (0, 2, 3, 3, 5, 6, 8, 10, 11), torch.randn(9, 24), (torch.randn(20, 24), torch.randn(24, 10))
    experts = Experts(torch.randn(11, 14, 24), torch.randn(11, 24, 7), 0, 11, 5.0, shared, leaves=leaves)
    routes = Routes(torch.rand(9, 11).argsort(1)[:, :6].int(), torch.rand(9, 6), torch.rand(9))
    whole = twin.fused_moe(x, routes, experts, float32=True)
    assert_rows_close(whole, fused_moe(x, routes, experts))
    for shards in (2, 4, 8):
        parts = []
        for shard, own in enumerate(subtrees(leaves, shards)):
            first, end = own[0], own[-1]
            part = experts._replace(w13=experts.w13[first:end], w2=experts.w2[first:end], first=first)
            part = part._replace(shared=None if shard else shared, leaves=tuple(bound - first for bound in own))
            parts.append(twin.fused_moe(x, routes, part, float32=True).numpy())
        assert np.array_equal(add_as_a_tree(parts), whole.numpy())


@pytest.mark.parametrize("vocabulary", [301, 49153])
def test_log_softmax_has_the_same_bits_anywhere(vocabulary):
    logits = (torch.randn(9, vocabulary) * 4).to(DEVICE)
    logits[1], logits[2, 5:] = 3.0, -math.inf
    whole = logprobs.log_softmax(logits)
    torch.testing.assert_close(whole, logits.double().log_softmax(1).float(), rtol=2e-7, atol=3e-7)
    assert torch.equal(whole, torch.cat([logprobs.log_softmax(unaligned(row[None])) for row in logits]))
    logits[3, 0], logits[4, 0] = math.nan, math.inf
    assert logprobs.log_softmax(logits)[3:5].isnan().all()


@pytest.mark.parametrize("count", [0, 1, 20, 1000])
def test_top_ids_break_ties_by_the_lower_id(count):
    logits = torch.randn(6, 1000).round()  # With zeros of both signs.
    logits[1, 3:] = -math.inf
    wanted = [sorted(range(1000), key=lambda i: -row[i])[:count] for row in logits.tolist()]
    assert logprobs.top_ids(logits.to(DEVICE), count).tolist() == wanted
