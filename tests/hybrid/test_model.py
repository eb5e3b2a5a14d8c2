"""Qwen3.5 in the engine, against transformers."""

import json
import shutil
from string import ascii_lowercase

import pytest

from enfilade import LLM, Request
from enfilade.runtime.errors import ConfigError
from tests.checkpoints import EOS
from tests.hybrid import checks
from tests.hybrid.checks import PROMPTS
from tests.hybrid.tiny import FULL, LINEAR, write_hybrid
from tests.probes import ORACLE, PROBE
from tests.runtime.drafters.oracles import Oracle
from tests.runtime.drafters.tiny import DRAFTS, Traced, tiny_config
from tests.runtime.helpers import greedy_params, ids_of

SMALL = {"dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 56, "prefix_checkpoint_bytes": 2**21}


@pytest.fixture(scope="module")
def answers(hybrid):
    """Plain's."""
    with LLM(hybrid, enable_prefix_caching=False, enforce_eager=True, **SMALL, **PROBE) as llm:
        return checks.assert_logprobs(llm, hybrid)


# At PP 5 a stage has only one kind of layer. At TP 4 two shards share a key head.
@pytest.fixture(
    scope="module",
    params=[(1, 1), *(pytest.param(layout, marks=pytest.mark.full) for layout in ((2, 2), (5, 1), (1, 4)))],
    ids=lambda layout: "pp{}-tp{}".format(*layout),
)
def llm(request, hybrid):
    with LLM(hybrid, pp=request.param[0], tp=request.param[1], **SMALL, **ORACLE, **PROBE) as llm:
        yield llm


def test_logprobs_are_those_of_transformers(llm, hybrid, answers):
    assert checks.assert_logprobs(llm, hybrid) == answers


def test_none_some_and_all_drafts_accepted_in_one_batch(llm, answers):
    checks.assert_drafts_change_nothing(llm, answers)


def test_a_stop_inside_a_round_leaves_nothing_past_the_cut(llm, hybrid, answers):
    checks.assert_a_cut_round_leaves_a_clean_checkpoint(llm, hybrid, answers[3])


@pytest.mark.parametrize(
    ("count", "stop", "cached"), [(13, (), 52), (26, ["m"], 32)], ids=["the length limit", "a stop string"]
)
def test_several_answers_resume_after_a_round_that_was_cut_by(llm, hybrid, count, stop, cached):
    prompt, script = PROMPTS[4], llm.engine.tokenizer.encode(ascii_lowercase)
    llm.engine.reset_prefix_cache()
    llm.engine.ranks.call("wrong_from", 2)
    (cut,) = llm.run([Request(prompt, greedy_params(count, stop=stop), script=script, forced=True)])
    assert cut.token_ids == script[:13] and 0 < cut.accepted_tokens < cut.draft_tokens
    checks.assert_resumes(llm, hybrid, [*prompt, *cut.token_ids, 5], cached, n=3, temperature=1, seed=0)


def test_a_constrained_answer_starts_at_a_checkpoint_and_leaves_one(llm, hybrid):
    llm.engine.reset_prefix_cache()
    turn = PROMPTS[4] + llm.generate([PROMPTS[4]], greedy_params(4))[0].token_ids
    for _ in range(2):
        ids = checks.assert_resumes(llm, hybrid, turn, len(turn) - 1, structured_outputs={"regex": "[0-9]{9}"})
        assert llm.engine.tokenizer.decode(ids).isdigit()
        turn += ids


def test_preempted_rows_and_ngram_drafts(hybrid, answers):
    drafter = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with LLM(hybrid, speculative_config=drafter, num_gpu_blocks_override=9, max_model_len=96, **SMALL, **PROBE) as llm:
        assert ids_of(llm.generate(PROMPTS[::-1], greedy_params(20))) == answers[::-1]
        stats = llm.engine.stats()
    assert stats.preemptions > 0 and stats.draft_tokens > 0


@pytest.mark.parametrize(
    ("kind", "pp"), [*((kind, 1) for kind in DRAFTS), pytest.param("dflash2", 3, marks=pytest.mark.full)]
)
def test_block_drafters_propose_what_their_own_code_does(hybrid, tmp_path, kind, pp):
    oracle = Oracle(tiny_config(kind), hybrid)
    request, wanted = oracle.play(PROMPTS[4], 4)
    with Traced(hybrid, oracle.save(tmp_path), tmp_path / "trace", DRAFTS[kind], pp=pp) as llm:
        assert llm.rounds(*llm.run([request]))[: len(wanted)] == wanted


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 100.0}
VARIANTS = {
    "the text-only class, tied": {"multimodal": False, "tie_word_embeddings": True},
    "tied, with biases and a short convolution": {
        "tie_word_embeddings": True,
        "attention_bias": True,
        "linear_conv_kernel_dim": 2,
        "linear_num_value_heads": 3,
    },
    "yarn": {"rope_parameters": YARN | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(tmp_path, variant):
    folder = write_hybrid(tmp_path, num_hidden_layers=2, layer_types=[LINEAR, FULL], **VARIANTS[variant])
    with LLM(folder, **SMALL, **PROBE) as llm:
        checks.assert_logprobs(llm, folder)


def test_the_text_configs_eos_ends_an_answer_and_so_does_the_tokenizers(tmp_path):
    with LLM(write_hybrid(tmp_path, eos_token_id=7), **SMALL, **PROBE) as llm:
        for eos in (7, EOS):
            (result,) = llm.generate([[1]], greedy_params(5, ignore_eos=False, logit_bias={eos: 100}))
            assert (result.token_ids, result.finish_reason) == ([eos], "stop")


@pytest.mark.parametrize(
    ("top", "text", "message"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "quantization_config"),
        ({}, {"layer_types": [LINEAR]}, "layer_types"),
        ({}, {"layer_types": ["sliding_attention"] * 5}, "sliding_attention"),
        ({}, {"attn_output_gate": False}, "attn_output_gate"),
        ({}, {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({}, {"linear_num_key_heads": 4}, "do not divide"),
        ({}, {"linear_key_head_dim": 256}, "linear_key_head_dim"),
        ({}, {"rope_parameters": {"partial_rotary_factor": 0.2}}, "partial_rotary_factor"),
        ({}, {"num_hidden_layers": 4, "layer_types": [LINEAR, FULL, LINEAR, LINEAR]}, "language_model.layers.4"),
    ],
)
def test_refusals_name_their_cause(hybrid, tmp_path, top, text, message):
    folder = shutil.copytree(hybrid, tmp_path / "model")
    raw = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(raw | top | {"text_config": raw["text_config"] | text}))
    with pytest.raises(ConfigError, match=message):
        LLM(folder, **SMALL, **PROBE)
