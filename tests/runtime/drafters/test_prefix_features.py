"""A sliding drafter after prefix hits, on the hybrid model above all."""

from contextlib import contextmanager

import pytest

from enfilade import LLM
from enfilade.launch.server.metrics.collector import Metrics
from enfilade.runtime.errors import ConfigError
from tests.launch.clients import attached
from tests.oracle import random_ids
from tests.runtime.drafters.oracles import Oracle
from tests.runtime.drafters.prefix_checks import CLUMSY, Hits, assert_graphs_read_floors
from tests.runtime.drafters.tiny import DRAFTS, WINDOW, Traced, save_random, tiny_config
from tests.runtime.helpers import greedy_params


@contextmanager
def hits_of(target, folder, kind="dflash2", **options):
    oracle = Oracle(tiny_config(kind), target)
    with Traced(target, oracle.save(folder), folder / "trace", DRAFTS[kind], **CLUMSY, **options) as llm:
        yield Hits(llm, oracle.propose, 48)


@pytest.fixture(
    scope="module",
    params=[(2, 1), *(pytest.param(layout, marks=pytest.mark.full) for layout in [(1, 1), (2, 2)])],
    ids=lambda layout: "pp{}-tp{}".format(*layout),
)
def hits(request, hybrid, tmp_path_factory):
    with hits_of(hybrid, tmp_path_factory.mktemp("drafter"), pp=request.param[0], tp=request.param[1]) as hits:
        yield hits


def test_after_a_hit_the_proposals_are_the_cold_runs(hits):
    hits.assert_as_cold()


def test_checkpoints_carry_features_again_once_the_floor_has_expired(hits):
    hits.assert_features_return()


def test_a_copy_that_fails_on_one_rank_changes_no_answer(hits):
    hits.assert_failed_copies_harm_nobody()


@pytest.mark.parametrize("pp", [1, pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.parametrize("target", ["hybrid", "tiny_qwen3"])
def test_with_features_off_the_drafters_context_starts_at_the_floor(request, tmp_path, target, pp):
    with hits_of(request.getfixturevalue(target), tmp_path, prefix_features="off", pp=pp) as hits:
        hits.assert_floored()
        capacity = hits.llm.engine.capacity
    assert (capacity.num_snapshots > 0, capacity.feature_bytes) == (target == "hybrid", 0)


def test_the_metrics_count_hits_bytes_evictions_and_failures(tiny_qwen3, tmp_path):
    def scrape():
        samples = (sample for family in Metrics(server.frontend).collect() for sample in family.samples)
        return {(s.name.removeprefix("enfilade:"), *list(s.labels.values())[2:]): s.value for s in samples}

    ring = 2 * 2 * 2 * (WINDOW + 7) * 32 * 4
    with hits_of(tiny_qwen3, tmp_path, prefix_checkpoint_bytes=2 * ring) as hits, attached(hits.llm.engine) as server:
        prompt = hits.stems[0] + random_ids(4, 8)
        hits.play([prompt] * 3, 1)
        assert scrape()["checkpoint_bytes",] == 2 * ring
        hits.llm.engine.ranks.call("spoil", 0, "restore of features")
        hits.play([prompt], 2)  # The end of its answer evicts the one before, and has no features either.
        found = scrape()
    wanted = {
        ("drafter_prefix_hits_total", "restored"): 2,
        ("drafter_prefix_hits_total", "missing"): 1,
        ("checkpoints",): 2,
        ("checkpoint_bytes",): 0,
        ("checkpoint_capacity_bytes",): 2 * ring,
        ("checkpoint_evictions_total",): 1,
        ("checkpoint_failures_total", "capture"): 0,
        ("checkpoint_failures_total", "restore"): 1,
    }
    assert {key: found[key] for key in wanted} == wanted


@pytest.mark.gpu
def test_graphs_read_floors(hybrid, tmp_path):
    speculative = {"model": save_random(tmp_path, tiny_config("dflash2"), hybrid), "num_speculative_tokens": 7}
    assert_graphs_read_floors(hybrid, speculative, 48, tmp_path / "trace")


def test_a_floor_leaves_a_drafters_full_attention_whole(tiny_qwen3, tmp_path):
    """Of its two layers one slides. Once that has left the floor behind, nothing is missing."""
    with hits_of(tiny_qwen3, tmp_path, "dflash", prefix_features=False) as hits:
        hits.prime()
        hits.assert_starts_at(hits.play([hits.stems[0] + random_ids(6, WINDOW)])[0], hits.length, 0)


def test_a_drafter_that_knows_no_floor_keeps_its_state_in_checkpoints(tiny_qwen3):
    speculative, prompt = {"method": "tests.probes:LedgerDrafter", "num_speculative_tokens": 1}, random_ids(0, 60)
    with LLM(tiny_qwen3, speculative_config=speculative, prefix_features="off", show_progress=False, **CLUMSY) as llm:
        assert [llm.generate([prompt], greedy_params(1))[0].cached_tokens for _ in range(2)] == [0, 48]
        assert llm.engine.ranks.call("ledger") == [[sum(prompt)] * 4]


def test_the_option_is_on_or_off(tiny_qwen3):
    with pytest.raises(ConfigError, match="prefix_features must be 'on' or 'off'"):
        LLM(tiny_qwen3, prefix_features="auto")
