"""Where sampling defaults and EOS ids come from."""

import json

import pytest

from enfilade import LLM, ConfigError, InvalidRequest
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from tests.checkpoints import EOS, edit_json, write_byte_tokenizer
from tests.probes import PROBE
from tests.runtime.helpers import greedy_params


def model_info(folder, **options):
    model = resolve(EngineOptions(folder, device="cpu", **options)).model
    return model.default_sampling, model.max_new_tokens, model.eos_token_ids


def test_defaults_come_from_the_chosen_file_under_the_overrides(copy, tmp_path, caplog):
    edit_json(copy / "generation_config.json", top_k=20, temperature=0.6, max_new_tokens=99, eos_token_id=7)
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_p": 0.5, "max_new_tokens": 5, "eos_token_id": 8}))
    assert model_info(copy) == ({"top_k": 20, "temperature": 0.6, "max_tokens": 99}, None, (EOS, 7))
    assert model_info(copy, generation_config="vllm") == ({}, None, (EOS, 7))
    assert model_info(copy, generation_config=tmp_path) == ({"top_p": 0.5, "max_tokens": 5}, 5, (EOS, 7, 8))
    overrides = '{"temperature": 1.5, "top_k": null, "max_new_tokens": 3, "temprature": 2}'
    assert model_info(copy, override_generation_config=overrides)[:2] == ({"temperature": 1.5, "max_tokens": 3}, 3)
    assert "not applied: temprature" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"generation_config": "nowhere"}, "must be auto, vllm or a folder"),
        ({"override_generation_config": {"top_p": 2}}, "override_generation_config: top_p must be at most 1"),
        ({"override_generation_config": "{"}, "override_generation_config is not JSON"),
        ({"override_generation_config": "[]"}, "must be a JSON object"),
    ],
)
def test_a_bad_choice_names_its_cause(tiny_qwen3, options, cause):
    with pytest.raises(ConfigError, match=cause):
        model_info(tiny_qwen3, **options)


def test_the_eos_of_another_folders_tokenizer_ends_an_answer_and_so_does_the_users_limit(copy, tmp_path):
    (copy / "generation_config.json").unlink()
    edit_json(copy / "config.json", eos_token_id=7)
    edit_json(copy / "tokenizer_config.json", eos_token="<s>")
    write_byte_tokenizer(tmp_path / "tokenizer")
    options = {"tokenizer": tmp_path / "tokenizer", "override_generation_config": {"max_new_tokens": 3}}
    with LLM(copy, device="cpu", **options, **PROBE) as llm:
        assert llm.generate([[1]], greedy_params(9, ignore_eos=False, logit_bias={EOS: 100}))[0].token_ids == [EOS]
        assert len(llm.generate([[1]], greedy_params(9))[0].token_ids) == 3
        with pytest.raises(InvalidRequest, match="max_new_tokens is 3"):
            llm.generate([[1]], greedy_params(9, min_tokens=4))
