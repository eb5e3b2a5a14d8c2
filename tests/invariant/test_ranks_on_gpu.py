"""Ranks that share one GPU give the bits of one rank, through both all-reduces."""

import pytest

from tests.invariant.harness import GPU_BACKENDS, Trial, assert_same, on_gpu
from tests.invariant.kinds import KINDS

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("kernels", GPU_BACKENDS)]


@pytest.mark.parametrize("tp", [2, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_tp(tmp_path, kind, tp, kernels):
    """A model with experts also has that EP size."""
    assert_same(Trial(kind, tmp_path, **on_gpu(kernels)).on_ranks(tp=tp, share_gpus=True))


def test_eight_shards(tmp_path, kernels):
    assert_same(Trial("fp8 cache", tmp_path, **on_gpu(kernels)).on_ranks(tp=8, share_gpus=True))


@pytest.mark.parametrize("kind", ["dense", "deltanet", "deepseek"])
def test_two_stages_and_a_killed_rank(tmp_path, kind, kernels):
    assert_same(Trial(kind, tmp_path, **on_gpu(kernels)).on_ranks(pp=2, kill=True, share_gpus=True))
