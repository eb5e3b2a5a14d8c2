"""`hf_overrides`, against transformers with the same change to its config."""

import json
import logging

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from enfilade import LLM, ConfigError
from enfilade.launch.tools.transformers_model import load_transformers
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.loader.model_info import read_model_info
from enfilade.runtime.loader.overrides import with_overrides
from tests import oracle
from tests.checkpoints import edit_json
from tests.families.checks import assert_matches, by_default
from tests.families.tiny import FAMILIES, build_model, save_model, write_family
from tests.quantized.helpers import configure
from tests.runtime.helpers import greedy_params

PROMPT = oracle.random_ids(1, 60)
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 32}
LINEAR = {"type": "linear", "factor": 2.0}


@torch.no_grad()
def scores(model):
    return model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]].tolist()


def scores_with_yarn(folder):
    config = AutoConfig.from_pretrained(folder).get_text_config()
    config.rope_parameters |= YARN
    wanted = scores(AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32))
    assert wanted != pytest.approx(scores(oracle.reference_model(folder)), abs=0.05)
    return wanted


def assert_has_yarn(folder, overrides, **layout):
    wanted = scores_with_yarn(folder)
    with LLM(folder, hf_overrides=overrides, device="cpu", max_num_seqs=1, show_progress=False, **layout) as llm:
        (result,) = llm.generate([PROMPT], greedy_params(1, prompt_logprobs=0))
        config = llm.engine.config
    assert [entry.logprob for entry in result.prompt_logprobs[1:]] == pytest.approx(wanted, abs=1e-4)
    assert config.max_model_len == 1024
    assert scores(load_transformers(config, "float32", "cpu")) == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "stored",
    [{"rope_parameters": {"rope_theta": 500.0, "rope_type": "default"}}, {"rope_theta": 500.0, "rope_scaling": LINEAR}],
    ids=["newer config", "older config"],
)
def test_yarn_in_either_spelling_keeps_the_checkpoints_base(copy, stored, spelling):
    edit_json(copy / "config.json", ["rope_parameters"], **stored)
    assert_has_yarn(copy, {spelling: YARN})


@pytest.mark.parametrize(
    ("overrides", "layout"),
    [
        ({"text_config": {"rope_parameters": YARN}}, {}),
        ({"rope_parameters": YARN}, {}),
        pytest.param({"text_config": {"rope_scaling": YARN}}, {"pp": 2, "tp": 2}, marks=pytest.mark.full),
    ],
    ids=["nested", "outside", "pp2 tp2"],
)
def test_yarn_reaches_the_text_model_of_a_wrapper(hybrid, overrides, layout):
    assert_has_yarn(hybrid, json.dumps(overrides), **layout)


@pytest.mark.parametrize("name", by_default([name for name in FAMILIES if "gemma4" not in name], ["gemma3"]))
def test_yarn_lengthens_each_familys_context(tmp_path, name):
    stored = build_model(name, multimodal=bool(FAMILIES[name].wrapper), max_position_embeddings=64)
    config = AutoConfig.from_pretrained(save_model(stored, tmp_path))
    rope = config.get_text_config().rope_parameters
    rope.pop("truncate", None)
    rope.get("full_attention", rope).update(YARN)
    model = type(stored).from_pretrained(tmp_path, config=config, attn_implementation="eager")
    assert_matches(tmp_path, model, hf_overrides={"rope_scaling": YARN})
    assert configure(tmp_path, hf_overrides={"rope_scaling": YARN}).max_model_len == 1024


def test_gemmas_own_scaling_is_in_its_context_and_gemma_4_takes_no_yarn(tmp_path):
    assert configure(write_family(tmp_path / "3", "gemma3", max_position_embeddings=64)).max_model_len == 64
    with pytest.raises(ConfigError, match="partial_rotary_factor is not supported"):
        configure(write_family(tmp_path / "4", "gemma4"), hf_overrides={"rope_scaling": YARN})


BY_TYPE = {"full_attention": {"rope_theta": 9, **LINEAR}, "sliding_attention": {"rope_theta": 5}}


@pytest.mark.parametrize(
    ("config", "overrides", "wanted"),
    [
        ({"a": {"b": 1, "c": 2}}, {"a": {"b": 3}}, {"a": {"b": 3}}),
        (
            {"text_config": {"a": {"b": 1, "c": 2}}},
            {"text_config": {"a": {"b": 3}}},
            {"text_config": {"a": {"b": 3, "c": 2}}},
        ),
        ({"a": 1}, {"text_config": {"a": 2}}, {"a": 2}),
        (
            {"tie": True, "text_config": {}},
            {"text_config": {"tie": False}},
            {"tie": False, "text_config": {"tie": False}},
        ),
        ({"rope_scaling": LINEAR}, {"rope_parameters": None}, {"rope_scaling": None}),
        (
            {"rope_parameters": {"rope_theta": 5}},
            {"rope_theta": 7},
            {"rope_theta": 7, "rope_parameters": {"rope_theta": 7}},
        ),
        (
            {"rope_scaling": YARN},
            {"text_config": {"rope_parameters": {"factor": 2}}},
            {"rope_scaling": YARN | {"factor": 2}},
        ),
        (
            {"rope_parameters": BY_TYPE},
            {"rope_scaling": YARN},
            {"rope_parameters": BY_TYPE | {"full_attention": {"rope_theta": 9, **YARN}}},
        ),
    ],
)
def test_what_replaces_and_what_merges(config, overrides, wanted):
    before = json.dumps([config, overrides])
    assert with_overrides(config, overrides) == wanted and json.dumps([config, overrides]) == before


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("{", "hf_overrides is not JSON"),
        (lambda config: config, "hf_overrides must be a JSON object"),
        ({"dtype": torch.float16}, "hf_overrides is not JSON"),
        ({"text_config": 1}, "text_config must be a JSON object"),
        ({"rope_scaling": "yarn"}, "RoPE settings must be a JSON object"),
        ({"rope_scaling": YARN, "rope_parameters": LINEAR}, "one setting, and they differ"),
        ({"rope_parameters": BY_TYPE}, "one object for all layers"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type"),
        ({"hidden_size": 64}, "has the shape"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "Qwen3ForSequenceClassification"),
    ],
)
def test_a_bad_override_names_its_cause(tiny_qwen3, overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        configure(tiny_qwen3, hf_overrides=overrides)


def test_a_misspelt_key_gets_a_warning_and_no_keys_are_no_overrides(tiny_qwen3, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("enfilade"), "propagate", True)
    configure(tiny_qwen3, hf_overrides={"rope_scalling": YARN, "rope_theta": 7, "rms_norm_eps": 0.1})
    assert "may have no effect: ['rope_scalling']" in caplog.text
    assert EngineOptions("m", hf_overrides={}) == EngineOptions.from_keywords("m", hf_overrides=None)


def test_a_wrapper_keeps_its_own_keys_and_the_nulls_of_its_text_model(tmp_path):
    text = {"vocab_size": 9, "eos_token_id": 1, "dtype": None, "sliding_window": None}
    outside = {"eos_token_id": [1, 6], "dtype": "float16", "quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text, **outside}))
    model = read_model_info(str(tmp_path))
    assert (model.eos_token_ids, model.raw["dtype"], model.raw["sliding_window"]) == ((1, 6), "float16", None)
    assert model.raw["quantization_config"] and "tie_word_embeddings" not in model.raw  # The family's default holds.
    assert not read_model_info(str(tmp_path), hf_overrides={"quantization_config": None}).raw["quantization_config"]
