"""Drafters change neither a seeded token nor the distribution of unseeded ones."""

import itertools
import logging
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare, false_discovery_control

from enfilade import LLM, SamplingParams
from enfilade.runtime.drafters.autoregressive.draft_model import DraftModel
from enfilade.runtime.drafters.block.drafter import BlockDrafter
from enfilade.runtime.driver.round_times import RoundTimes
from tests.hybrid.mtp import write_with_head
from tests.oracle import logprobs, random_ids, reference_model
from tests.runtime.drafters.draft_models import set_lengths
from tests.runtime.drafters.eagle import write_narrow_eagle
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
    ("kind", "pp"),
    [
        ("dflash2", 1),
        *(pytest.param(*case, marks=pytest.mark.full) for case in (("dflash", 1), ("dspark", 1), ("dflash2", 2))),
    ],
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


def write_pair(kind, target, folder):
    """A target, and a speculative config for it. An MTP head needs a target of its own."""
    if kind == "mtp":
        ends = {"bos_token_id": None, "eos_token_id": None}
        return write_with_head(folder, vocab_size=VOCABULARY, tokenizer=False, **ends), {"method": "mtp"}
    if kind == "eagle3":
        return target, {"model": write_narrow_eagle(target, folder, VOCABULARY)}
    if kind == "draft_model":
        return target, {"model": write_narrow_target(folder, seed=1, num_hidden_layers=1)}
    return target, {"model": write_narrow_drafter(target, kind, folder)}


@pytest.mark.parametrize("kind", [*DRAFTS, "draft_model", "eagle3", "mtp"])
@pytest.mark.full
def test_sampled_output_has_plains_distribution(target, tmp_path, monkeypatch, kind):
    """Seeded requests match noise. The others take the ratio test, except with DFlash2."""
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
    count, (target, speculative) = 200, write_pair(kind, target, tmp_path)
    options = {"speculative_config": speculative | {"num_speculative_tokens": 2}, "show_progress": False}
    with LLM(target, enable_prefix_caching=False, show_progress=False) as alone:
        plain = samples(alone, 0, count)
        if kind == "dflash2":
            assert discoveries(plain, samples(alone, 10**6, count)) == 0
    with LLM(target, **options) as llm:
        assert llm.engine.config.uses_ratio_test == (kind != "dflash2")
        assert discoveries(plain, samples(llm, 2 * 10**6, count)) == 0
        assert llm.engine.stats().accepted_tokens > count
    with LLM(target, worker_cls="tests.probes:LenientVerifier", **options) as llm:
        assert discoveries(plain, samples(llm, 2 * 10**6, count)) > 0


@torch.no_grad()
def exact_marginals(target, prompt, temperature):
    """The distributions of an answer's second and third token, by transformers."""
    pairs = torch.cartesian_prod(*[torch.arange(VOCABULARY)] * 2)
    logits = reference_model(target)(torch.cat([torch.tensor(prompt).expand(len(pairs), -1), pairs], 1)).logits
    first, second, third = (logits[:, -3:].double() / temperature).softmax(-1).unbind(1)
    weights = first.gather(1, pairs[:, :1]) * second.gather(1, pairs[:, 1:])
    return weights.view(VOCABULARY, -1).sum(0), (weights * third).sum(0)


@pytest.mark.full
def test_the_ratio_test_is_exact_through_a_recovery(target, tmp_path, monkeypatch):
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
    count, prompt, (_, speculative) = 1000, [1, 5], write_pair("draft_model", target, tmp_path)
    options = {"speculative_config": speculative | {"num_speculative_tokens": 2}, "show_progress": False}
    options |= {"max_num_seqs": count, "max_num_batched_tokens": 4096, "max_model_len": 16}

    def p_value(llm):
        answers = torch.tensor(ids_of(llm.generate([prompt] * count, SamplingParams(temperature=3, max_tokens=4))))
        wanted = exact_marginals(target, prompt, 3)
        seen = [answers[:, position].bincount(minlength=VOCABULARY) for position in (1, 2)]
        return min(chisquare(one, count * other).pvalue for one, other in zip(seen, wanted, strict=True))

    with LLM(target, worker_cls="tests.probes:Stumbles", **options) as llm:
        assert p_value(llm) > 0.01
        assert llm.engine.restarts == 1
    with LLM(target, worker_cls="tests.probes:ForgetsTheRejection", **options) as llm:
        assert p_value(llm) < 1e-3


@pytest.mark.parametrize("options", [{"seed": 3}, pytest.param({"batch_invariant": True}, marks=pytest.mark.full), {}])
def test_the_ratio_test_is_only_for_answers_that_nobody_can_repeat(target, tmp_path, monkeypatch, options):
    """Here the random seeds are the same in both engines, so only the ratio test can make their answers differ."""
    answers = []
    for speculative in None, write_pair("draft_model", target, tmp_path)[1] | {"num_speculative_tokens": 2}:
        monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
        with LLM(target, speculative_config=speculative, show_progress=False, **options) as llm:
            params = [SamplingParams(temperature=3, max_tokens=16, seed=seed) for seed in (None, 7)]
            answers.append(ids_of(llm.generate([[1], [2]], params)))
    (unseeded, seeded), (unseeded_with_drafts, seeded_with_drafts) = answers
    assert seeded == seeded_with_drafts and (unseeded == unseeded_with_drafts) == bool(options)


class PicksTheLikeliest(DraftModel):
    """It claims distributions, but keeps none."""

    @classmethod
    def configure(cls, config, target):
        return replace(super().configure(config, target), has_distributions=True)

    def pick(self, hidden, drafting, index):
        return self.logits(hidden, hidden.new_empty(len(hidden), VOCABULARY)).argmax(1).int()


class HalvesItsDrafts:
    def propose(self, step, rows, sampling, row_ids):
        drafts, counts = super().propose(step, rows, sampling, row_ids)
        return drafts // 2, counts


class HalvingModel(HalvesItsDrafts, DraftModel):
    pass


class HalvingBlock(HalvesItsDrafts, BlockDrafter):
    pass


@pytest.mark.parametrize(
    ("kind", "name"),
    [("draft_model", "PicksTheLikeliest"), ("draft_model", "HalvingModel"), ("dflash", "HalvingBlock")],
)
def test_a_subclass_that_picks_its_own_drafts_changes_no_answer(target, alone, tmp_path, monkeypatch, kind, name):
    """The ratio test would weigh these drafts by a distribution that they did not come from."""
    speculative = write_pair(kind, target, tmp_path)[1] | {"method": f"{__name__}:{name}"}
    answers = []
    with LLM(target, speculative_config=speculative | {"num_speculative_tokens": 2}, show_progress=False) as llm:
        for each in alone, llm:
            monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
            answers.append(ids_of(each.generate([[1], [2]], SamplingParams(temperature=3, max_tokens=16))))
    assert answers[0] == answers[1]


@pytest.mark.full
def test_shards_agree_on_the_ratio_test_through_preemption_and_changes_of_length(target, tmp_path, monkeypatch):
    """A shard that kept another token would spoil the log probabilities of all that follow."""
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
    set_lengths(monkeypatch, lambda step_id: (3, 0, 1, 5)[step_id // 7 % 4])
    prompts = [random_ids(seed, 1 + 3 * seed, VOCABULARY) for seed in range(6)]
    params = [SamplingParams(max_tokens=48 - len(prompts[i]), logprobs=0, **SETTINGS[2 + i % 2]) for i in range(6)]
    options = {"max_model_len": 48, "max_num_seqs": 4, "block_size": 4, "num_gpu_blocks_override": 24}
    speculative = write_pair("draft_model", target, tmp_path)[1]
    with LLM(target, pp=2, tp=2, speculative_config=speculative, show_progress=False, **options) as llm:
        results, stats = llm.generate(prompts, params), llm.engine.stats()
    assert stats.preemptions and 0 < stats.accepted_tokens < stats.draft_tokens
    for prompt, result in zip(prompts, results, strict=True):
        wanted = logprobs(target, prompt + result.token_ids)[len(prompt) - 1 : -1]
        for token, scores, line in zip(result.token_ids, result.logprobs, wanted, strict=True):
            assert scores.logprob == pytest.approx(float(line[token]), abs=1e-4)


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
