"""Options and requests that must be refused."""

import dataclasses
import json

import numpy as np
import pytest
import torch

from enfilade import LLM, ConfigError, InvalidRequest, Request, SamplingParams
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve

NAN = float("nan")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pp": 6}, "6 pipeline stages .* has 5"),
        ({"tp": 7}, "7 tensor-parallel shards .* has 6"),
        ({"pp": 0}, "pipeline_parallel_size must be at least 1, not 0"),
        ({"pp": 2, "pipeline_parallel_size": 3}, "one option"),
        ({"max_num_seq": 4}, "did you mean max_num_seqs"),
        ({"dtype": "int4"}, "dtype must be 'auto', .*, not 'int4'"),
        ({"block_size": 12}, "power of two"),
        ({"gpu_memory_utilization": 90}, "at most 1"),
        ({"enforce_eager": "no"}, "true or false"),
        ({"max_model_len": 513}, "has 512 positions"),
        ({"max_model_len": 100, "num_gpu_blocks_override": 2}, "holds 32 tokens"),
        ({"kv_cache_memory_bytes": 10}, "no memory is left"),
        ({"worker_cls": "nowhere:Worker"}, "cannot be imported"),
        ({"speculative_config": "{method: ngram}"}, "not JSON"),
        ({"speculative_config": "[" * 100_000}, "not JSON"),
        ({"speculative_config": {"method": "medusa"}}, "medusa"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 0}}, "from 1 to"),
        ({"speculative_config": {"method": "ngram", "prompt_lookup": 3}}, "unknown speculative_config key"),
        ({"speculative_config": {"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 3}}, "more than"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 4}, "max_num_batched_tokens": 4}, "few"),
    ],
)
def test_bad_options_name_their_cause(tiny_qwen3, options, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(tiny_qwen3, device="cpu", show_progress=False, **options)


def test_vllms_spellings_are_understood(tiny_qwen3):
    sizes = {"max_model_len": -1, "max_num_batched_tokens": "2K", "kv_cache_memory_bytes": "1.5m"}
    habits = {"trust_remote_code": True, "kv_cache_dtype": "auto", "speculative_config": {"model": "[ngram]"}}
    config = resolve(EngineOptions.from_keywords(tiny_qwen3, **sizes, **habits))
    assert (config.max_model_len, config.max_num_batched_tokens, config.speculative.method) == (512, 2048, "ngram")
    assert config.options.kv_cache_memory_bytes == 1_500_000
    with pytest.raises(ConfigError, match="kv_cache_dtype must be auto or fp8"):
        LLM(tiny_qwen3, kv_cache_dtype="fp8_ds_mla")


@pytest.mark.parametrize(
    "option",
    [
        {"model": ""},
        {"revision": 1},
        {"seed": 2**64},
        {"max_model_len": "8 tokens"},
        {"max_num_batched_tokens": "2M"},
        {"tensor_parallel_size": True},
        {"tensor_parallel_size": "2"},
        {"pp_layer_partition": [3, 0]},
        {"speculative_config": "[]"},
        {"gpu_memory_utilization": NAN},
        {"step_timeout": float("inf")},
        {"rank_timeout": True},
    ],
    ids=str,
)
def test_a_replaced_option_is_checked_too(option):
    with pytest.raises(ConfigError, match=f"^{next(iter(option))} must be .*, not "):
        dataclasses.replace(EngineOptions("model"), **option)


def test_paths_and_numpy_and_torch_values_become_plain_ones(tmp_path):
    options = EngineOptions(tmp_path, max_model_len=np.int64(64), step_timeout=np.float32(2), dtype=torch.float16)
    assert (options.model, options.max_model_len, options.dtype) == (str(tmp_path), 64, "float16")
    assert EngineOptions(**json.loads(json.dumps(vars(options)))) == options


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(ConfigError, match="there is no folder"):
        LLM(tmp_path / "absent")


def test_more_ranks_than_cards_says_how_many_of_each(tiny_qwen3, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    with pytest.raises(ConfigError, match="needs 6 GPUs, and this machine has 4"):
        LLM(tiny_qwen3, pp=3, tp=2)
    with pytest.raises(ConfigError, match="DP 3 x PP 1 x TP 2 needs 6 GPUs, and this machine has 4"):
        LLM(tiny_qwen3, dp=3, tp=2)


def test_vllms_data_parallel_attention_is_refused_with_both_layouts_that_it_might_mean():
    with pytest.raises(ConfigError, match=r"use --tp 8 --ep 8 .*, or --dp 4 --tp 2 --ep 2 "):
        EngineOptions.from_keywords("model", dp=4, tp=2, enable_expert_parallel=True)
    assert EngineOptions.from_keywords("model", dp=4, tp=2, ep=2).data_parallel_size == 4


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": -1},
        {"temperature": NAN},
        {"temperature": "1"},
        {"temperature": 10**400},
        {"top_p": 0},
        {"top_k": 1.5},
        {"min_p": 2},
        {"n": 0},
        {"n": True},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"repetition_penalty": 0},
        {"frequency_penalty": 3},
        {"seed": 2**64},
        {"stop": [""]},
        {"stop": ["x"] * 65},
        {"stop_token_ids": [-1]},
        {"logit_bias": {1: NAN}},
        {"logit_bias": {"one": 1}},
        {"logit_bias": [1]},
        {"ignore_eos": 1},
        {"truncate_prompt_tokens": 0},
        {"temprature": 1},
    ],
    ids=lambda fields: repr(fields)[:40],
)
def test_bad_sampling_fields_are_named(fields):
    with pytest.raises(InvalidRequest, match=next(iter(fields))):
        SamplingParams.from_mapping(fields)


@pytest.mark.parametrize(
    ("prompt", "fields", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([1, 301], {}, "from 0 to 300, not 301"),
        ([1, 2.5], {}, "not 2.5"),
        (None, {}, "list of token ids"),
        ([1] * 512, {}, "512 tokens"),
        ("x" * (2**20 + 1), {}, "no more than"),
        ("a\ud800", {}, "not valid Unicode"),
        ([1], {"logprobs": 21}, "max_logprobs is 20"),
        ([1], {"logit_bias": {301: 1}}, "logit_bias"),
        ([1], {"stop_token_ids": [301]}, "stop_token_ids"),
        ([1] * 500, {"min_tokens": 13}, "room for 12"),
    ],
    ids=range(12),
)
def test_a_bad_request_is_refused_and_queues_nothing(plain, prompt, fields, cause):
    with pytest.raises(InvalidRequest, match=f"prompt 1: .*{cause}"):
        plain.run([Request([1]), Request(prompt, SamplingParams(**fields))])
    assert plain.engine.stats()[:2] == (0, 0)
