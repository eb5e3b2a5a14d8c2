"""Each family as the target of a block drafter and of n-gram drafts."""

import pytest

from enfilade import LLM
from tests.families.checks import PROMPTS, SMALL, by_default
from tests.families.tiny import FAMILIES, write_family
from tests.oracle import greedy, random_ids
from tests.runtime.drafters.oracles import Oracle
from tests.runtime.drafters.test_proposals import assert_plays
from tests.runtime.drafters.tiny import DRAFTS, Traced, tiny_config
from tests.runtime.helpers import greedy_params


def assert_proposes_as_its_own_code(tmp_path, name, kind, **layout):
    """The oracle calls the target's embedding module, so with Gemma its scale multiplies the drafter's own."""
    untied = {"tie_word_embeddings": False} if kind == "dflash" else {}  # Or it proposes only its mask token.
    target, drafter = write_family(tmp_path / "target", name, **untied), tmp_path / "drafter"
    scales = {"input_embedding_scale": 1.5, "final_logit_softcapping": 2.5} if kind != "dspark" else {}
    oracle = Oracle(tiny_config(kind, scales), target)
    with Traced(target, oracle.save(drafter), tmp_path / "trace", DRAFTS[kind], **layout) as llm:
        plays = [oracle.play(PROMPTS[0], 5)]
        assert len({tuple(drafts) for _, drafts, _ in plays[0][1]}) > 3
        assert_plays(llm, plays)


@pytest.mark.parametrize("name", by_default(FAMILIES, ["gemma4_moe", "gpt_oss"]))
def test_a_block_drafter_reads_whole_layer_outputs(tmp_path, name):
    assert_proposes_as_its_own_code(tmp_path, name, "dflash2")


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "layout"), [("dflash", {"pp": 2, "tp": 2}), ("dflash", {"pp": 4}), ("dspark", {})], ids=str
)
def test_the_other_block_drafters_with_gemma(tmp_path, kind, layout):
    """At PP 4 the drafter reads three stages, and two stages have only sliding layers."""
    assert_proposes_as_its_own_code(tmp_path, "gemma4_moe", kind, **layout)


def test_with_windows_drafting_stops_at_the_end_of_the_drafters_positions(tmp_path):
    target = write_family(tmp_path / "target", "gemma4", tie_word_embeddings=False)
    drafter = Oracle(tiny_config("dflash", max_position_embeddings=64), target).save(tmp_path / "drafter")
    prompts = [random_ids(0, 100), random_ids(1, 55), random_ids(2, 125)]
    with Traced(target, drafter, tmp_path / "trace", 5, max_model_len=128, block_size=4) as llm:
        assert llm.engine.capacity.groups.sliding
        past, crossing, _ = results = llm.generate(prompts, greedy_params(14))
    for prompt, result, count in zip(prompts, results, (14, 14, 3), strict=True):
        assert result.token_ids == greedy(target, prompt, count, eos_token_id=None)
    assert past.draft_tokens == 0 < crossing.draft_tokens
    assert all(len(drafts) == max(0, min(5, 63 - position)) for position, drafts, _ in llm.rounds(crossing))


def test_with_windows_a_float16_drafter_survives_features_and_updates_past_its_range(tmp_path):
    target = write_family(tmp_path / "target", "gemma4")
    oracle = Oracle(tiny_config("dflash"), target)
    for module in (oracle.model.fc, oracle.model.layers[1].mlp.down_proj, oracle.model.layers[1].self_attn.o_proj):
        module.weight.data *= 50_000 / module.weight.data.abs().max()
    assert oracle.model.fc(oracle.taps(PROMPTS[0])).abs().max() > 2 * 65504
    request, wanted = oracle.play(PROMPTS[0], 1)
    with Traced(target, oracle.save(tmp_path / "drafter"), tmp_path / "trace", 5, dtype="float16") as llm:
        assert llm.engine.capacity.groups.sliding
        assert llm.rounds(llm.run([request])[0])[:1] == wanted


@pytest.mark.parametrize("name", by_default(FAMILIES, ["gemma4_moe"]))
def test_ngram_drafts_change_nothing(tmp_path, name):
    """With a tied head, a random Gemma may only repeat its input, and then no draft is rejected."""
    target, prompt = write_family(tmp_path, name, tie_word_embeddings=False), PROMPTS[1] * 3
    ngram = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
    with LLM(target, speculative_config=ngram, **SMALL) as llm:
        (result,) = llm.generate([prompt], greedy_params(40))
    assert result.token_ids == greedy(target, prompt, 40, eos_token_id=None)
    assert result.accepted_tokens < result.draft_tokens
