"""Several CPU ranks give the bits of one, also after one of them is killed."""

import pytest

from tests.invariant.harness import Trial, assert_same
from tests.invariant.kinds import KINDS

pytestmark = pytest.mark.full


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tp", "dtype"), [(4, "float32"), (2, "bfloat16")])
def test_tp(tmp_path, kind, tp, dtype):
    """A model with experts also has that EP size."""
    assert_same(Trial(kind, tmp_path, dtype=dtype).on_ranks(tp=tp))


@pytest.mark.parametrize("kind", KINDS)
def test_pp_2_and_a_killed_rank(tmp_path, kind):
    assert_same(Trial(kind, tmp_path).on_ranks(pp=2, kill=True))


def test_tp_8(tmp_path):
    assert_same(Trial("fp8 cache", tmp_path).on_ranks(tp=8))


def test_pp_2_tp_2_and_a_killed_rank_in_16_bits(tmp_path):
    """The EP size that is asked for changes nothing."""
    assert_same(Trial("deltanet moe", tmp_path, dtype="bfloat16").on_ranks(pp=2, tp=2, ep=1, kill=True))


def test_without_the_flag_tp_changes_the_bits(tmp_path):
    """One request, so that no batch is to blame."""
    assert Trial("dense", tmp_path, (131,), batch_invariant=False).on_ranks(tp=2)["layout"]
