"""Ranks that share one GPU give the bits of one rank, through every form of the all-reduce."""

import pytest

from tests.invariant.harness import GPU_BACKENDS, SHORT, Trial, assert_same, on_gpu
from tests.invariant.kinds import KINDS

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("kernels", GPU_BACKENDS)]


@pytest.mark.parametrize("tp", [2, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_tp(tmp_path, kind, tp, kernels):
    """A model with experts also has that EP size."""
    assert_same(Trial(kind, tmp_path, **on_gpu(kernels)).on_ranks(tp=tp, share_gpus=True))


@pytest.mark.parametrize("form", ["OneShot", "TwoShot", "NoShot"])
def test_each_form_forced(tmp_path, form, kernels):
    trial = Trial("dense", tmp_path, SHORT, **on_gpu(kernels))
    with trial.engine(tp=4, share_gpus=True, worker_cls=f"tests.parallel.workers:{form}") as llm:
        results, forms = llm.run(trial.requests), llm.engine.ranks.call("forms_launched")
    assert forms[0] == {"OneShot": ["1 plain"], "TwoShot": ["2 plain"], "NoShot": []}[form]
    assert_same({form: trial.change(results)})


def test_eight_shards(tmp_path, kernels):
    assert_same(Trial("fp8 cache", tmp_path, **on_gpu(kernels)).on_ranks(tp=8, share_gpus=True))


@pytest.mark.parametrize("kind", ["dense", "deltanet", "deepseek"])
def test_two_stages_and_a_killed_rank(tmp_path, kind, kernels):
    assert_same(Trial(kind, tmp_path, **on_gpu(kernels)).on_ranks(pp=2, kill=True, share_gpus=True))
