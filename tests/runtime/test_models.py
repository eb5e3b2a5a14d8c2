"""Each config feature against transformers, and each way in which a checkpoint can be broken."""

import json
import shutil

import pytest
import torch

from enfilade import LLM, ConfigError, GenerationError, InvalidRequest
from enfilade.runtime.config.model import QwenConfig
from enfilade.runtime.models.qwen3 import Qwen3Config
from tests import oracle
from tests.checkpoints import EOS, edit_json, edit_weights, write_tiny
from tests.runtime.helpers import greedy_params

SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 2.0},
    "yarn": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
    "yarn, tuned": {
        "rope_type": "yarn",
        "factor": 8.0,
        "original_max_position_embeddings": 64,
        "beta_fast": 4.0,
        "mscale": 1.5,
        "mscale_all_dim": 0.5,
        "truncate": False,
    },
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "original_max_position_embeddings": 64,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    },
}
LLAMA = {"family": "llama", "hidden_size": 48}
VARIANTS = {
    "qwen3": {},
    "qwen3, tied, with bias": {"tie_word_embeddings": True, "attention_bias": True},
    "qwen2": LLAMA | {"family": "qwen2"},
    "qwen2, tied": LLAMA | {"family": "qwen2", "tie_word_embeddings": True},
    "mistral, with a window": LLAMA | {"family": "mistral", "sliding_window": 21},
    "llama with biases": LLAMA | {"attention_bias": True, "mlp_bias": True},
    "llama, one KV head": LLAMA | {"num_key_value_heads": 1, "head_dim": 8},
} | {name: LLAMA | {"rope_parameters": scaling | {"rope_theta": 500.0}} for name, scaling in SCALINGS.items()}


def assert_matches_transformers(folder, reference=None, **options):
    prompt = oracle.random_ids(1, 90)
    with LLM(folder, show_progress=False, max_num_batched_tokens=32, **options) as llm:
        (result,) = llm.generate([prompt], greedy_params(8, logprobs=0, prompt_logprobs=0))
    ids = prompt + result.token_ids
    wanted = oracle.logprobs(reference or folder, ids)[torch.arange(len(ids) - 1), ids[1:]].tolist()
    found = [entry.logprob for entry in result.prompt_logprobs[1:] + result.logprobs]
    assert found == pytest.approx(wanted, abs=0.5 if "dtype" in options else 1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_equal_transformers(tmp_path, monkeypatch, variant):
    monkeypatch.setattr("enfilade.runtime.layers.linear.FUSED_ADD_ROWS", 32)  # Whole chunks take a long prefill's path.
    assert_matches_transformers(write_tiny(tmp_path, tokenizer=False, **VARIANTS[variant]))


@pytest.mark.parametrize("dtype", ["bfloat16", "half"])
def test_sixteen_bits_stay_close(tiny_qwen3, dtype):
    assert_matches_transformers(tiny_qwen3, dtype=dtype)


def test_the_old_spelling_of_a_config_means_the_same(tmp_path):
    new = write_tiny(tmp_path / "new", tokenizer=False, **VARIANTS["yarn"])
    old = shutil.copytree(new, tmp_path / "old")
    scaling = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
    edit_json(old / "config.json", ["rope_parameters", "dtype"], rope_theta=500, rope_scaling=scaling)
    text = json.dumps(json.loads((old / "config.json").read_text()), indent=1)
    (old / "config.json").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert_matches_transformers(old, reference=new)


def test_a_stored_head_wins_over_a_config_that_ties_it(copy):
    edit_json(copy / "config.json", tie_word_embeddings=True)
    assert_matches_transformers(copy)


def test_weights_that_cannot_fit_are_refused_before_they_are_looked_for(copy):
    edit_json(copy / "config.json", hidden_size=2**16, intermediate_size=2**20, num_hidden_layers=20)
    with pytest.raises(ConfigError, match=r"the weights need .* GiB"):
        LLM(copy)


def test_a_checkpoint_in_several_files(tiny_qwen3, tmp_path):
    oracle.reference_model(tiny_qwen3).save_pretrained(tmp_path, max_shard_size="200KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    assert_matches_transformers(tmp_path, reference=tiny_qwen3)
    shards[1].unlink()
    with pytest.raises(ConfigError, match=f"{shards[1].name}: it is missing"):
        LLM(tmp_path)


def test_dummy_weights_from_a_config_alone_serve_ids(tiny_qwen3, tmp_path):
    shutil.copy(tiny_qwen3 / "config.json", tmp_path)
    answers = []
    for seed in (0, 0, 1):
        with LLM(tmp_path, load_format="dummy", seed=seed, show_progress=False) as llm:
            (result,) = llm.generate([[5, 6, 7]], greedy_params(12))
            answers.append(result.token_ids)
            assert result.text == ""
            with pytest.raises(InvalidRequest, match="no tokenizer"):
                llm.generate("text")
    assert answers[0] == answers[1] != answers[2]


def test_generation_config_gives_defaults_and_more_eos_ids(copy, plain):
    free = plain.generate([[1, 2, 3]], greedy_params(16))[0].token_ids
    edit_json(copy / "generation_config.json", eos_token_id=[EOS, free[5]], top_k=1, do_sample=True)
    with LLM(copy, show_progress=False) as llm:
        (result,) = llm.generate([[1, 2, 3]])
    assert result.token_ids == free[: free.index(free[5]) + 1]
    assert (result.finish_reason, result.stop_reason) == ("stop", free[5])


def test_an_overflow_is_an_error_for_its_own_request_only(copy):
    def plant(tensors):  # Only token 9 lights up feature 0, and the first MLP takes that past 65,504.
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][9, 0] = 50
        tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0
        for name in ("gate", "up"):
            tensors[f"model.layers.0.mlp.{name}_proj.weight"][:, 0] = 300

    edit_weights(copy, plant)
    stem, params = list(range(20, 60)), greedy_params(6, logit_bias={9: -100})
    with LLM(copy, dtype="float16", show_progress=False) as llm:
        with pytest.raises(GenerationError, match="not finite") as raised:
            llm.generate([[*stem, 9, 1], [*stem, 8, 1]], params)
        bad, good = raised.value.results
        assert (bad.finish_reason, bad.token_ids) == ("error", [])
        assert (good.finish_reason, len(good.token_ids)) == ("length", 6)


def test_an_overflow_that_reaches_only_a_prompts_logprob_is_an_error(copy):
    def plant(tensors):  # The last layer's output at an earlier token reaches no later one.
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                tensor[0] = 0
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][9, 0] = 50
        last = max(name for name in tensors if name.endswith("gate_proj.weight"))
        tensors[last][:, 0] = tensors[last.replace("gate", "up")][:, 0] = 300

    edit_weights(copy, plant)
    with LLM(copy, dtype="float16", show_progress=False) as llm:
        assert llm.generate([[1, 9, 2, 3]], greedy_params(2, logit_bias={9: -100}))[0].finish_reason == "length"
        with pytest.raises(GenerationError, match="position 2 are not finite"):
            llm.generate([[1, 9, 2, 3]], greedy_params(20, prompt_logprobs=0, logit_bias={9: -100}))
        assert llm.engine.stats().used_pages == 0


BROKEN_WEIGHTS = {
    "no tensor lm_head.weight": lambda t: t.pop("lm_head.weight"),
    "no tensor model.layers.4.self_attn.k_norm": lambda t: t.pop("model.layers.4.self_attn.k_norm.weight"),
    r"model.norm.weight has the shape \[3\]": lambda t: t.update({"model.norm.weight": torch.ones(3)}),
    "stored as I8": lambda t: t.update({"lm_head.weight": t["lm_head.weight"].to(torch.int8)}),
    "lm_head.bias that": lambda t: t.update({"lm_head.bias": torch.ones(301)}),
    "embed_tokens.lora_A that": lambda t: t.update({"model.embed_tokens.lora_A": torch.ones(4, 301)}),
    "one tensor twice": lambda t: t.update({"norm.weight": torch.ones(56)}),
    "q_proj.bias that": lambda t: t.update({"model.layers.0.self_attn.q_proj.bias": torch.ones(96)}),
}
BROKEN_CONFIGS = {
    "'GPT2LMHeadModel' is not supported": {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"},
    "'Qwen3ForTokenClassification' is not": {"architectures": ["Qwen3ForTokenClassification"]},
    "'OwnForCausalLM' is not": {"architectures": ["OwnForCausalLM"], "auto_map": {}},
    "hidden_size must be an integer": {"hidden_size": "56"},
    "do not divide among 4 KV heads": {"num_key_value_heads": 4},
    "sliding-window": {"layer_types": ["sliding_attention"] * 5},
    "quantization_config": {"quantization_config": {"quant_method": "hqq"}},
    "hidden_act": {"hidden_act": "gelu"},
    "longrope": {"rope_parameters": {"rope_type": "longrope"}},
    "RoPE factor": {"rope_parameters": {"rope_type": "linear"}},
    "model.layers.4": {"num_hidden_layers": 4},
}
BROKEN_FILES = {
    "config.json is not valid JSON": ("config.json", lambda data: data[:40]),
    "does not hold a JSON object": ("config.json", lambda data: b"[]"),
    "cannot read .*model.safetensors": ("model.safetensors", lambda data: data[:-100]),
    "cannot load the tokenizer": ("tokenizer.json", lambda data: data[:100]),
}


@pytest.mark.parametrize("cause", [*BROKEN_WEIGHTS, *BROKEN_CONFIGS, *BROKEN_FILES])
def test_a_broken_checkpoint_is_refused_in_one_line_before_ranks_load(copy, cause, monkeypatch):
    monkeypatch.setattr("enfilade.runtime.rank.worker.Worker.load", lambda self: pytest.fail("a rank loaded"))
    if cause in BROKEN_WEIGHTS:
        edit_weights(copy, BROKEN_WEIGHTS[cause])
    elif cause in BROKEN_CONFIGS:
        edit_json(copy / "config.json", **BROKEN_CONFIGS[cause])
    else:
        name, damage = BROKEN_FILES[cause]
        (copy / name).write_bytes(damage((copy / name).read_bytes()))
    with pytest.raises(ConfigError, match=cause) as raised:
        LLM(copy)
    assert "\n" not in str(raised.value)


@pytest.mark.full
def test_qwen2_across_stages_and_shards(tmp_path):
    assert_matches_transformers(write_tiny(tmp_path, tokenizer=False, **VARIANTS["qwen2"]), pp=2, tp=2)


@pytest.mark.parametrize("is_used", [False, True])
def test_qwen2s_window_counts_only_if_it_is_used(tmp_path, is_used):
    write_tiny(tmp_path, tokenizer=False, **VARIANTS["qwen2"])
    window = {"use_sliding_window": is_used, "sliding_window": 4, "max_window_layers": 3}
    edit_json(tmp_path / "config.json", ["layer_types"], **window)
    assert_matches_transformers(tmp_path)


def test_a_head_dim_of_null_is_the_familys_default():
    raw = {"vocab_size": 9, "hidden_size": 64, "intermediate_size": 9, "num_hidden_layers": 1, "head_dim": None}
    raw |= {"num_attention_heads": 32, "sliding_window": False}
    assert (Qwen3Config.read(raw).head_size, QwenConfig.read(raw).head_size) == (128, 2)
