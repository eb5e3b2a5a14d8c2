"""On one CPU rank. float32 shows every change of order, most of which bfloat16 would round away."""

import pytest

from tests.invariant.harness import SHORT, Trial, assert_same
from tests.invariant.kinds import KINDS


def every_axis(trial):
    return trial.plainly() | trial.in_graphs() | trial.in_chunks()


@pytest.mark.parametrize("kind", ["dense", "deltanet moe", "gpt-oss"])
def test_no_axis_changes_a_bit_of_short_answers(tmp_path, kind):
    assert_same(every_axis(Trial(kind, tmp_path, SHORT)))


def test_without_the_flag_every_axis_does(tmp_path):
    changes = every_axis(Trial("dense", tmp_path, SHORT, batch_invariant=False))
    assert all(changes.values()), changes


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
def test_no_axis_changes_a_bit(tmp_path, kind, dtype):
    trial = Trial(kind, tmp_path, dtype=dtype)
    assert_same(every_axis(trial) | trial.with_another_drafter())


@pytest.mark.full
@pytest.mark.parametrize("kind", ["dense", "windows", "deltanet", "deepseek unquantised"])
def test_the_longest_context_and_the_page_size_change_no_bit(tmp_path, kind):
    assert_same(Trial(kind, tmp_path, SHORT).with_other_sizes())


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_without_the_flag_every_axis_changes_every_kind(tmp_path, kind):
    changes = every_axis(Trial(kind, tmp_path, SHORT, batch_invariant=False))
    if kind in ("fp8 cache", "deepseek"):  # A prefill's last bits reach the answer through a cache that rounds them.
        del changes["chunks"], changes["prefix hit"]
    assert all(changes.values()), changes


def test_a_full_pool_changes_no_bit(tmp_path):
    """The prompts fit, with a page to spare for each, but their answers do not."""
    trial = Trial("dense", tmp_path, (20, 20, 20), block_size=4, num_gpu_blocks_override=18, max_model_len=40)
    with trial.engine() as llm:
        results = llm.run(trial.requests)
        assert llm.engine.stats().preemptions
    assert trial.change(results) is None


@pytest.mark.full
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs", "processed_logits"])
def test_each_logprobs_mode_keeps_its_bits_and_its_ties(tmp_path, mode):
    """The processed modes have many ties, at -inf. They never apply to a prompt, so rescoring gives other values."""
    trial = Trial("dense", tmp_path, SHORT, top=64, dtype="bfloat16", logprobs_mode=mode)
    changes = trial.plainly() | trial.in_graphs()
    assert bool(changes.pop("rescoring")) == mode.startswith("processed")
    assert_same(changes)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "kind", [kind if kind == "dense" else pytest.param(kind, marks=pytest.mark.full) for kind in KINDS]
)
def test_the_flag_costs_no_accuracy(tmp_path, kind, dtype):
    """The tenth is for chance: the two modes round differently."""
    invariant, ordinary = Trial(kind, tmp_path, SHORT, dtype=dtype).errors()
    print(f"{kind}, {dtype}: {invariant:.2e} with the flag, and {ordinary:.2e} without")
    assert invariant < 1.1 * ordinary
