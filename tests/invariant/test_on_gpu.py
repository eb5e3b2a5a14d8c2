"""On one GPU, with both backends and no Ray. A test's few engines share their compiled kernels."""

import pytest

from tests.invariant.harness import GPU_BACKENDS, Trial, assert_same, on_gpu
from tests.invariant.kinds import KINDS

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("kernels", GPU_BACKENDS)]


@pytest.mark.parametrize("kind", KINDS)
def test_no_axis_changes_a_bit(tmp_path, kind, kernels):
    trial = Trial(kind, tmp_path, **on_gpu(kernels))
    changes = trial.plainly() | trial.in_graphs() | trial.in_chunks()
    assert_same(changes | trial.with_another_drafter() if kind in ("dense", "deepseek") else changes)


@pytest.mark.parametrize("kind", KINDS)
def test_the_flag_costs_no_accuracy(tmp_path, kind, kernels):
    """The tenth is for chance: the two modes round differently."""
    invariant, ordinary = Trial(kind, tmp_path, **on_gpu(kernels)).errors()
    print(f"{kind}, {kernels}: {invariant:.2e} with the flag, and {ordinary:.2e} without")
    assert invariant < 1.1 * ordinary


def test_without_the_flag_bits_change(tmp_path, kernels):
    changes = Trial("dense", tmp_path, batch_invariant=False, **on_gpu(kernels)).plainly()
    assert changes["rescoring"] and changes["preemption"]
