"""Block drafters change neither a seeded token nor the distribution of unseeded ones."""

import itertools
import logging
import random
from collections import Counter

import pytest
from scipy.stats import chi2_contingency, false_discovery_control

from enfilade import LLM, SamplingParams
from enfilade.runtime.driver.round_times import RoundTimes
from tests.oracle import random_ids
from tests.runtime.drafters.narrow import SETTINGS, VOCABULARY, write_narrow_drafter, write_narrow_target
from tests.runtime.drafters.tiny import DRAFTS, Traced, save_random, tiny_config
from tests.runtime.helpers import greedy_params, ids_of


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_narrow_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def alone(target):
    with LLM(target, enable_prefix_caching=False, show_progress=False) as llm:
        yield llm


@pytest.mark.parametrize(
    ("kind", "pp"), [*((kind, 1) for kind in DRAFTS), pytest.param("dflash2", 2, marks=pytest.mark.full)]
)
def test_ids_are_the_same_with_drafts_off_on_forced_and_automatic(target, alone, tmp_path, monkeypatch, kind, pp):
    drafter, trace = write_narrow_drafter(target, kind, tmp_path), tmp_path / "trace"
    prompts = [random_ids(seed, 3 + 9 * seed, VOCABULARY) for seed in range(5)]
    params = [SamplingParams(max_tokens=40, seed=7, **settings) for settings in SETTINGS] + [
        SamplingParams(max_tokens=40)
    ]
    wanted = ids_of(alone.generate(prompts, params))[:-1]  # The unseeded row only shares their batches.

    def rounds(drafts, **options):
        with Traced(target, drafter, trace, drafts, pp=pp, **options) as llm:
            results = llm.generate(prompts, params)
        assert ids_of(results)[:-1] == wanted
        return [[(len(drafts), accepted) for _, drafts, accepted in llm.rounds(result)] for result in results]

    assert max(accepted for _, accepted in rounds(DRAFTS[kind])[2]) >= 2, "drafts must share the target's noise"
    assert rounds(None, force_single_token_verify=True)[2][:30] == [(DRAFTS[kind], 0)] * 30
    rounds(None)
    # The engine's own choice depends on the clock. This one goes through every length, and every change of length.
    rng = random.Random(0)
    monkeypatch.setattr(
        RoundTimes, "estimates", lambda self, *_: {n: 1 / 1000 ** rng.random() ** 4 for n in self._lengths}
    )
    monkeypatch.setattr("enfilade.runtime.driver.draft_length._HOLD", 1)
    assert {count for row in rounds(None) for count, _ in row[:20]} >= {0, 1, 3, DRAFTS[kind]}


def samples(llm, first_seed, count):
    """For each prompt, setting and position after the first, how often each token came. Half have no seed."""
    tables, seeds = [], itertools.count(first_seed)
    for prompt, settings in itertools.product(([1], random_ids(0, 15, VOCABULARY)), SETTINGS[2:]):
        params = [SamplingParams(max_tokens=4, seed=next(seeds) if i % 2 else None, **settings) for i in range(count)]
        answers = ids_of(llm.generate([prompt] * count, params))
        tables += [Counter(answer[position] for answer in answers) for position in (1, 2, 3)]
    return tables


def discoveries(ones, others):
    """How many of the comparisons differ, by Benjamini and Hochberg's procedure at 5%."""
    p_values = []
    for one, other in zip(ones, others, strict=True):
        both = one + other
        groups = [[token] for token in both if both[token] >= 10] + [[token for token in both if both[token] < 10]]
        table = [[sum(side[token] for token in group) for group in groups if group] for side in (one, other)]
        p_values.append(chi2_contingency(table).pvalue)
    return int((false_discovery_control(p_values) < 0.05).sum())


@pytest.mark.parametrize(
    "kind", ["dflash2", *(pytest.param(kind, marks=pytest.mark.full) for kind in ("dflash", "dspark"))]
)
def test_sampled_output_has_plains_distribution(target, alone, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
    count, speculative = 200, {"model": write_narrow_drafter(target, kind, tmp_path), "num_speculative_tokens": 2}
    plain = samples(alone, 0, count)
    assert discoveries(plain, samples(alone, 10**6, count)) == 0
    with LLM(target, speculative_config=speculative, show_progress=False) as llm:
        assert discoveries(plain, samples(llm, 2 * 10**6, count)) == 0
        assert llm.engine.stats().accepted_tokens > count
    with LLM(
        target, speculative_config=speculative, worker_cls="tests.probes:LenientVerifier", show_progress=False
    ) as llm:
        assert discoveries(plain, samples(llm, 2 * 10**6, count)) > 0


def test_a_useless_drafter_is_named_once_and_acceptance_is_logged_by_position(tiny_qwen3, tmp_path, caplog):
    drafter = save_random(tmp_path, tiny_config("dflash"), tiny_qwen3)
    with caplog.at_level(logging.INFO, "enfilade"), Traced(tiny_qwen3, drafter, tmp_path / "trace", 3) as llm:
        results = llm.generate([[seed] for seed in range(8)], greedy_params(40, frequency_penalty=2.0))
        stats = llm.engine.stats()
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert f"drafter {drafter} is near zero" in warning
    assert "Drafts accepted, by position: 0.0" in caplog.text
    rounds = [round_ for result in results for round_ in llm.rounds(result)]
    assert stats.drafts_by_position == tuple(sum(len(drafts) > i for _, drafts, _ in rounds) for i in range(3))
    assert stats.accepted_by_position == tuple(sum(accepted > i for *_, accepted in rounds) for i in range(3))
