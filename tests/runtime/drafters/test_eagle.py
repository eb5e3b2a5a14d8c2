"""EAGLE-3's proposals against SpecForge's, and the answers that go with them."""

import random

import pytest
import torch

from enfilade import LLM, SamplingParams
from enfilade.kernels.reference.sampling import gumbel_noise
from enfilade.runtime.drafters.eagle.drafter import Eagle3
from enfilade.runtime.driver.round_times import RoundTimes
from tests.checkpoints import VOCAB_SIZE, write_tiny
from tests.families.tiny import write_family
from tests.oracle import random_ids
from tests.runtime.drafters.eagle import (
    DRAFTS,
    SpecForgeOracle,
    SpeculatorsOracle,
    specforge_config,
    speculators_config,
    traced,
    write_narrow_eagle,
)
from tests.runtime.drafters.narrow import SETTINGS, VOCABULARY, write_narrow_target
from tests.runtime.drafters.test_proposals import PROMPT, assert_plays, full
from tests.runtime.drafters.tiny import save
from tests.runtime.helpers import greedy_params, ids_of

CHUNK = 40
"""Prompts are cut inside a page."""


@pytest.fixture(scope="module", params=[(1, 1), full(2, 2), full(4, 1), full(1, 3)], ids=str)
def pair(request, tiny_qwen3, tmp_path_factory):
    (pp, tp), folder = request.param, tmp_path_factory.mktemp("eagle")
    oracle = SpecForgeOracle(specforge_config(), tiny_qwen3)
    with traced(tiny_qwen3, oracle.save(folder), folder, pp=pp, tp=tp, max_num_batched_tokens=CHUNK) as llm:
        yield oracle, llm


def test_proposals_equal_specforges_round_after_round(pair):
    oracle, llm = pair
    plays = [oracle.play(prompt, 7) for prompt in (PROMPT, [7], random_ids(1, 2 * CHUNK + 1))]
    assert len({tuple(drafts) for _, drafts, _ in plays[0][1]}) > 5
    assert {accepted for *_, accepted in plays[0][1]} == {0, 1, 2, 3, DRAFTS}
    assert_plays(llm, plays)
    for length in (CHUNK, CHUNK + 1):  # Alone, so that the chunk ends with the prompt, and a token before it.
        assert_plays(llm, [oracle.play(random_ids(length, length), 2)])


def test_a_hit_keeps_every_page_and_may_go_on_with_any_token(pair):
    oracle, llm = pair
    prompt = random_ids(2, 70)
    (cold,) = assert_plays(llm, [oracle.play(prompt, 5)])
    llm.generate([random_ids(3, 20)], greedy_params(2))
    history = prompt + cold.token_ids
    whole_pages = (len(history) - 1) // 16 * 16
    assert whole_pages > len(prompt), "a page must have been filled by rounds"
    for shared in (16, 64, whole_pages):
        (hit,) = assert_plays(llm, [oracle.play([*history[:shared], (history[shared] + 1) % 256], 2)])
        assert hit.cached_tokens == shared
    assert assert_plays(llm, [oracle.play(prompt, 2)])[0].cached_tokens == 64


def test_sampled_proposals_are_the_oracles_scores_plus_the_targets_noise(pair):
    oracle, llm = pair
    (result,) = llm.generate([PROMPT], greedy_params(12, temperature=1.5, seed=9))

    def pick(scores, position):
        return (scores / 1.5 + gumbel_noise(torch.tensor(9), position, torch.arange(VOCAB_SIZE))).argmax()

    for position, drafts, _ in llm.rounds(result)[:4]:
        assert drafts == oracle.propose((PROMPT + result.token_ids)[: position + 1], pick)


def check(oracle, target, folder, **options):
    with traced(target, oracle.save(folder / "drafter"), folder, **options) as llm:
        assert_plays(llm, [oracle.play(PROMPT, 3)])


QWEN3_LAYERS = {"model_type": "qwen3", "num_hidden_layers": 2, "attention_bias": True, "use_sliding_window": True}
QWEN3_LAYERS |= {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 300.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "speculators 3.1": speculators_config(QWEN3_LAYERS, fc_norm=True, norm_output=True),
    "speculators with a norm before fc": speculators_config(norm_before_fc=True, norm_before_residual=True),
    "speculators with a whole vocabulary": speculators_config(draft_vocab_size=VOCAB_SIZE, norm_output=True),
    "SpecForge with a norm on each tap": specforge_config(fc_norm=True, norm_output=True),
    "SpecForge with no norm before the head": specforge_config(norm_output=False, rope_parameters=LLAMA3_ROPE),
    "SpecForge with its own width": specforge_config(hidden_size=40, target_hidden_size=56),
}
SPREAD = list(VARIANTS)[:2]
"""Their norms on the taps are spread over the stages."""


@pytest.mark.parametrize(
    "case",
    [
        *((name, {}) for name in SPREAD),
        *(full(name, {}) for name in VARIANTS if name not in SPREAD),
        *(full(name, {"pp": 2, "tp": 2}) for name in SPREAD),
        full(SPREAD[0], {"tp": 2, "batch_invariant": True}),
        full(SPREAD[1], {"batch_invariant": True, "block_size": 4}),
    ],
    ids=str,
)
def test_variants(tiny_qwen3, tmp_path, case):
    name, layout = case
    oracle = SpeculatorsOracle if name.startswith("speculators") else SpecForgeOracle
    check(oracle(VARIANTS[name], tiny_qwen3, own_embedding=True), tiny_qwen3, tmp_path, **layout)


@pytest.mark.full
def test_the_authors_layout_has_default_taps_and_pickled_weights(tmp_path):
    target = write_tiny(tmp_path / "llama", "llama", num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=9)
    oracle = SpecForgeOracle(specforge_config((), architectures=["LlamaForCausalLM"]), target, layers=(1, 3, 5))
    torch.save(oracle.tensors(), save(tmp_path / "drafter", oracle.config) / "pytorch_model.bin")
    with traced(target, tmp_path / "drafter", tmp_path, max_num_seqs=1) as llm:
        # With one row, the second request finds whatever the first has left.
        assert_plays(llm, [oracle.play(prompt, 3) for prompt in (random_ids(0, 200), [5, 6])])


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((name, {}) for name in ("gemma4_moe", "gpt_oss", "mistral", "qwen3_5_moe")),
        ("gemma4_moe", {"pp": 2, "tp": 2}),
        ("qwen3_5_moe", {"pp": 2, "tp": 2, "ep": 2}),
    ],
    ids=str,
)
def test_targets_with_windows_experts_and_deltanet(tmp_path, family, layout):
    """A hit is as long as it is with no drafter."""
    target = write_family(tmp_path / "target", family)
    oracle, prompt = SpecForgeOracle(specforge_config(), target), random_ids(2, 70)

    def hits(llm, run):
        first = run(llm, prompt, 5)
        history = prompt + first.token_ids
        later = [*prompt[:64], (prompt[64] + 1) % 256], [*history[:-1], (history[-1] + 1) % 256, 9]
        return [run(llm, each, 2).cached_tokens for each in later]

    with LLM(target, dtype="float32", show_progress=False, max_num_batched_tokens=CHUNK) as plain:
        wanted = hits(plain, lambda llm, ids, rounds: llm.run([oracle.play(ids, rounds)[0]])[0])
    with traced(target, oracle.save(tmp_path / "drafter"), tmp_path, max_num_batched_tokens=CHUNK, **layout) as llm:
        assert hits(llm, lambda llm, ids, rounds: assert_plays(llm, [oracle.play(ids, rounds)])[0]) == wanted
    assert wanted[0] == (48 if family == "qwen3_5_moe" else 64)  # A hybrid goes back to its last snapshot.
    assert wanted[1] > len(prompt)


@pytest.mark.parametrize("normed", [False, True])
def test_float16_survives_features_and_updates_past_its_range(tiny_qwen3, tmp_path, normed):
    oracle = SpeculatorsOracle(speculators_config(norm_before_fc=normed, norm_before_residual=normed), tiny_qwen3)
    layer = oracle.model.layers[0]
    for module in (oracle.model.fc, layer.mlp.down_proj, layer.self_attn.o_proj):
        module.weight.data *= 50_000 / module.weight.data.abs().max()
    assert oracle.features(oracle.taps(PROMPT)).abs().max() > 2 * 65504
    request, wanted = oracle.play(PROMPT, 1)
    with traced(tiny_qwen3, oracle.save(tmp_path), tmp_path, dtype="float16") as llm:
        assert llm.rounds(llm.run([request])[0])[:1] == wanted


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    target = write_narrow_target(tmp_path_factory.mktemp("target"))
    return target, write_narrow_eagle(target, tmp_path_factory.mktemp("eagle"), VOCABULARY)


def test_ids_are_the_same_at_any_length_and_a_shorter_one_runs_fewer_passes(narrow, tmp_path, monkeypatch):
    prompts = [random_ids(seed, 3 + 9 * seed, VOCABULARY) for seed in range(len(SETTINGS))]
    params = [SamplingParams(max_tokens=30, seed=7, **settings) for settings in SETTINGS]
    with LLM(narrow[0], show_progress=False) as llm:
        wanted = ids_of(llm.generate(prompts, params))
    passes, propose, forward = [], Eagle3.propose, Eagle3.forward

    def counted_propose(self, step, *arguments):
        passes.append([step.batch.plan.width if step.batch.plan.num_rounds else "prompt", 0])
        return propose(self, step, *arguments)

    def counted_forward(self, *arguments):
        passes[-1][1] += 1
        return forward(self, *arguments)

    def rounds(drafts, **options):
        with traced(*narrow, tmp_path, drafts, **options) as llm:
            passes.clear()
            results = llm.generate(prompts, params)
        assert ids_of(results) == wanted
        return [(len(drafts), accepted) for _, drafts, accepted in llm.rounds(results[2])]

    monkeypatch.setattr(Eagle3, "propose", counted_propose)
    monkeypatch.setattr(Eagle3, "forward", counted_forward)
    assert max(accepted for _, accepted in rounds(DRAFTS)) >= 2, "drafts must share the target's noise"
    assert rounds(None, force_single_token_verify=True)[:20] == [(3, 0)] * 20
    rng = random.Random(0)
    monkeypatch.setattr(RoundTimes, "estimates", lambda self, *_: {n: 1000 ** rng.random() for n in self._lengths})
    monkeypatch.setattr("enfilade.runtime.driver.draft_length._HOLD", 2)
    rounds(None)
    assert set(map(tuple, passes)) == {("prompt", 3), (1, 1), (2, 1), (4, 3)}


@pytest.mark.full
@pytest.mark.parametrize("layout", [{}, {"pp": 2, "tp": 2}], ids=str)
def test_grammars_limits_and_a_tight_budget_change_no_id(plain, tiny_qwen3, tmp_path, layout):
    """The drafter has 64 positions, and steps with no drafts mix with rounds."""
    drafter = SpecForgeOracle(specforge_config(max_position_embeddings=64), tiny_qwen3).save(tmp_path)
    prompts = [random_ids(0, 100), random_ids(1, 55), random_ids(2, 125), [3], random_ids(4, 9)]
    params = [greedy_params(count, logprobs=2) for count in (14, 14, 3, 1)]
    params.append(SamplingParams(max_tokens=30, seed=1, structured_outputs={"regex": "[a-f]{20}"}))
    with traced(tiny_qwen3, drafter, tmp_path, max_model_len=128, max_num_batched_tokens=32, **layout) as llm:
        past, crossing, *_, constrained = results = llm.generate(prompts, params)
    assert ids_of(results) == ids_of(plain.generate(prompts, params))
    assert past.draft_tokens == 0 < constrained.draft_tokens
    assert all(len(drafts) == max(0, min(DRAFTS, 63 - position)) for position, drafts, _ in llm.rounds(crossing))
