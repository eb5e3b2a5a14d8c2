"""The sums of squares of a norm across heads, in leaves."""

from itertools import pairwise

import pytest
import torch

from enfilade.kernels import backends
from enfilade.kernels.invariant import reference
from enfilade.kernels.invariant.triton.squares import tree_squares
from tests.kernels.scenes import DEVICE, randn
from tests.trees import tree_sum

UNEVEN = [0, 32, 48, 80, 96, 112, 128, 144, 144], [144, 160, 160, 176, 176, 192, 192, 192, 192]
MINIMAX = list(range(0, 6145, 768)), list(range(6144, 7169, 128))


@pytest.mark.usefixtures("either_build")
@pytest.mark.parametrize("bounds", [UNEVEN, pytest.param(MINIMAX, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("op", [reference.tree_squares, tree_squares])
def test_the_shards_sums_add_up_to_the_same_bits(op, bounds):
    device = DEVICE if op is tree_squares else "cpu"
    qkv, factors, sums = randn(2, bounds[1][-1] + 16, dtype=torch.float16).to(device), (1 / 3, 1 / 7), []
    with backends.choosing(backends.chosen.name, invariant=True):
        for each in 8, 4, 2, 1:
            parts = []
            for first in range(0, 8, each):
                own = [kind[first : first + each + 1] for kind in bounds]
                widest = max(16, *(stop - start for start, stop in pairwise(own[0])))
                parts.append(op(qkv, torch.tensor(own, dtype=torch.int32, device=device), widest, factors))
            sums.append(tree_sum(torch.stack(parts)))
    wanted = torch.stack([qkv[:, kind[0] : kind[-1]].double().square().sum(1) for kind in bounds], dim=1)
    torch.testing.assert_close(sums[0], (wanted * wanted.new_tensor(factors)).float())
    assert [torch.equal(each, sums[0]) for each in sums] == [True] * 4, "at TP 1, 2, 4 and 8"
