"""What cannot be served is refused by name. All but bad values is refused before any rank starts."""

import json
import re
from dataclasses import replace

import pytest
import torch

from enfilade import ConfigError
from enfilade.kernels.formats import Layout, Packed
from enfilade.runtime.config.resolve import with_fp8_activations
from enfilade.runtime.inventory import contents
from enfilade.runtime.layers.linear import ColumnParallelLinear, Projection
from tests.checkpoints import edit_json, edit_weights
from tests.quantized.encoders import BLOCKS, ENCODINGS, FP8, compressed
from tests.quantized.helpers import builder, configure, store, surveyed
from tests.quantized.writers import LAYERS, by_encoder, write_moe
from tests.runtime.drafters.tiny import save, tiny_config
from tests.runtime.mock_hub import NAME, mock_hub

GPTQ, AWQ, INT4 = (ENCODINGS[kind].config for kind in ("gptq", "awq", "int4"))
O_PROJ = "model.layers.1.self_attn.o_proj"


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return write_moe(tmp_path_factory.mktemp("moe"))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (GPTQ | {"desc_act": True}, "has desc_act"),
        (GPTQ | {"bits": 3}, "3-bit weights"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "2-bit weights"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "bad regular expression"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format must be 'gptq' or 'gptq_v2'"),
        (GPTQ | {"group_size": 16}, "groups of 16, and 4-bit groups must be multiples of 32"),
        (GPTQ | {"rotation": "hadamard"}, "rotations"),
        (AWQ | {"version": "GEMV"}, "version must be 'gemm'"),
        (AWQ | {"w_bit": 8}, "8-bit weights"),
        (compressed(num_bits=4, group_size=128, actorder="group"), "actorder group"),
        (compressed(num_bits=4, group_size=128, actorder=True), "actorder True"),
        (compressed(num_bits=6), "6-bit weights"),
        (compressed(type="float", num_bits=4, group_size=64), "4-bit floats in groups of 64"),
        (
            INT4 | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
            "transform_config, and rotations",
        ),
        (INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo NVFP4_AWQ is not supported"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        ({"quant_method": "auto-round", "bits": 4, "packing_format": "auto_round"}, "packing_format must be"),
        (BLOCKS | {"fmt": "e5m2"}, "fmt must be 'e4m3'"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "gguf"}, "quant_method gguf is not supported"),
        ("fp8", "must be an object"),
    ],
)
def test_a_config_that_no_reader_takes(copy, config, cause):
    edit_json(copy / "config.json", quantization_config=config)
    with pytest.raises(ConfigError, match=cause):
        configure(copy, load_format="dummy")


@pytest.mark.parametrize(
    ("config", "asked", "cause"),
    [
        (GPTQ | {"desc_act": True, "group_size": -1}, "gptq_marlin", None),
        (compressed(num_bits=4, group_size=32, actorder="weight"), "compressed-tensors", None),
        (AWQ, "awq_marlin", None),
        ({"quant_algo": "NVFP4"}, "modelopt_fp4", None),
        (AWQ, "gptq", "quantization is gptq, but the checkpoint's format is awq"),
        (INT4, "fp8", "the checkpoint's format is compressed-tensors"),
        (None, "awq", "the checkpoint is not quantised"),
        (None, "bitsandbytes", "quantization bitsandbytes is not supported"),
    ],
)
def test_the_option_must_name_the_checkpoints_format(copy, config, asked, cause):
    edit_json(copy / "config.json", quantization_config=config)
    if cause:
        with pytest.raises(ConfigError, match=cause):
            configure(copy, load_format="dummy", quantization=asked)
    else:
        assert list(contents(surveyed(configure(copy, load_format="dummy", quantization=asked)), Packed))


def put(suffix, make):
    return lambda tensors: tensors.update({f"{O_PROJ}.{suffix}": make(tensors.get(f"{O_PROJ}.{suffix}"))})


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("gptq zeros", put("g_idx", lambda old: old.flip(0)), "o_proj.g_idx reorders the groups"),
        ("int4 zeros 96", put("weight_g_idx", lambda _: torch.arange(128) % 2), "weight_g_idx reorders the groups"),
        ("gptq", put("qweight", lambda old: old[:12]), "other bit widths are not supported"),
        ("awq", lambda tensors: tensors.pop(f"{O_PROJ}.qzeros"), "no tensor .*o_proj.qzeros"),
        ("int4", put("weight_scale", lambda old: old.repeat(1, 8)), "o_proj has groups of 16"),
        ("fp8 block", put("weight_scale_inv", lambda old: old.repeat(3, 3)), "fits no block or group size"),
        ("fp8 tensor", put("weight", lambda old: old.float().to(torch.float8_e5m2)), "stored as F8_E5M2"),
        ("nvfp4 modelopt", put("pre_quant_scale", lambda _: torch.ones(128)), "o_proj.pre_quant_scale that"),
        ("nvfp4", lambda tensors: tensors.pop(f"{O_PROJ}.weight_global_scale"), "no tensor .*weight_global_scale"),
    ],
)
def test_tensors_that_no_reader_takes(moe, tmp_path, kind, change, cause):
    folder = by_encoder(moe, tmp_path, {LAYERS: kind}).folder
    edit_weights(folder, change)
    with pytest.raises(ConfigError, match=cause):
        configure(folder)


def test_a_quantised_embedding_and_experts_of_two_layouts(moe, tmp_path):
    folder = by_encoder(moe, tmp_path, {r".*experts\.2": "int8", LAYERS: "int4"}).folder
    with pytest.raises(ConfigError, match=r"experts\.0\.gate_proj is INT4 and .*experts\.2\.\w+ is INT8"):
        configure(folder)
    parts, _ = ENCODINGS["int8"].encode(torch.ones(301, 128))
    edit_weights(folder, lambda tensors: tensors.update({f"model.embed_tokens.{key}": parts[key] for key in parts}))
    with pytest.raises(ConfigError, match="embed_tokens is quantised"):
        configure(folder)


def test_gguf(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").touch()
    for name in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        with pytest.raises(ConfigError, match="GGUF, which is not supported"):
            configure(name)


@pytest.mark.parametrize(
    ("kind", "suffix", "value", "dtype", "cause"),
    [
        ("fp8 block", "weight_scale_inv", 129, torch.bfloat16, "a scale larger than 128"),
        ("fp8 block", "weight_scale_inv", 129, torch.float32, None),
        ("fp8 block", "weight_scale_inv", 128, torch.float16, None),
        ("fp8 block", "weight", torch.nan, torch.float32, "a weight that is not finite"),
        ("gptq", "scales", -200, torch.float16, "a scale larger than 128"),
        ("awq", "scales", torch.nan, torch.float32, "a scale that is not finite"),
        ("fp8 channel", "weight_scale", torch.inf, torch.float32, "a scale that is not finite"),
        ("fp8 channel", "weight_scale", 200, torch.float16, "a weight that is too large for float16"),
        ("fp8 channel", "weight_scale", 200, torch.bfloat16, None),
        ("int8", "weight_scale", 400, torch.float16, None),
        ("nvfp4", "weight_global_scale", 0, torch.float32, "a scale that is not finite"),
        ("nvfp4", "weight_global_scale", 1e6, torch.float16, None),
        ("nvfp4", "weight_scale", -1, torch.float32, "a scale that is negative"),
        ("mxfp4", "weight_scale", 255, torch.bfloat16, "a scale that is not finite"),
        ("mxfp4", "weight_scale", 150, torch.float16, "a weight that is too large for float16"),
    ],
)
def test_values_that_the_type_cannot_hold(tmp_path, kind, suffix, value, dtype, cause):
    encode, config, _ = ENCODINGS[kind]
    modules = {name: encode(torch.randn(256, 256, generator=torch.Generator().manual_seed(0)))[0] for name in "abc"}
    tensor = modules["b"][suffix]
    tensor[(-1,) * tensor.ndim] = value
    arguments = builder(store(tmp_path, modules), config, dtype=dtype), "all", 256, [Projection(n, 256) for n in "abc"]
    if cause:
        with pytest.raises(ConfigError, match=f"^b has {cause}"):
            ColumnParallelLinear(*arguments)
    else:
        assert ColumnParallelLinear(*arguments)(torch.eye(256, dtype=dtype)[:32]).isfinite().all()


def test_a_block_drafter_is_quantised_only_by_its_own_setting(tiny_qwen3, tmp_path):
    drafter = {"model": save(tmp_path, tiny_config("dflash2"))}
    for own, target in ({"quantization": "fp8"}, None), ({}, "fp8"):
        stage = surveyed(
            configure(tiny_qwen3, load_format="dummy", quantization=target, speculative_config=drafter | own)
        )
        assert [any(contents(part, Packed)) for part in (stage.drafter.fc, stage.model)] == [bool(own), bool(target)]
    with pytest.raises(ConfigError, match="the drafter's quantization is awq, but"):
        configure(tiny_qwen3, load_format="dummy", speculative_config=drafter | {"quantization": "awq"})


def test_the_config_is_found_in_each_of_its_places(hybrid, copy, tmp_path, monkeypatch):
    raw = json.loads((hybrid / "config.json").read_text())
    raw["text_config"]["quantization_config"] = INT4
    for outer, layout in (({}, Layout.INT4), ({"quantization_config": BLOCKS}, Layout.FP8)):
        (tmp_path / "config.json").write_text(json.dumps(raw | outer))
        assert {each.layout for each in contents(surveyed(configure(tmp_path, load_format="dummy")), Packed)} == {
            layout
        }
    section = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "model.layers.0*"]}
    (copy / "hf_quant_config.json").write_text(json.dumps({"quantization": section}))
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.push(copy)
        model = surveyed(configure(NAME, load_format="dummy")).model
    assert [len(list(contents(part, Packed))) for part in (model.head, model.layers[0], model.layers[1])] == [0, 0, 4]


@pytest.mark.parametrize(
    ("config", "packed"),
    [
        (BLOCKS | {"modules_to_not_convert": ["model.layers.0", "down_proj"]}, "1.*(qkv|o|gate_up)_proj"),
        (AWQ | {"modules_to_not_convert": ["self_attn", "model.layers.0."]}, "1.mlp"),
        (GPTQ | {"lm_head": True, "dynamic": {"+:.*o_proj": {"bits": 8}, "-:.*layers": {}}}, "o_proj|lm_head"),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.o_proj"], ["mlp.down_proj"]]}, "o_proj|down_proj"),
        (INT4 | {"ignore": ["re:.*mlp.*", "model.layers.0.self_attn"]}, "self_attn|lm_head"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"model.layers.1.mlp": {"quant_algo": "FP8"}}}, "1.mlp"),
        (ENCODINGS["auto-round"].config | {"extra_config": {".*attn.*": {"bits": 16}}}, "mlp"),
    ],
)
def test_with_no_files_the_configs_lists_decide(copy, config, packed):
    edit_json(copy / "config.json", quantization_config=config, num_hidden_layers=2, drop=["layer_types"])
    model = surveyed(configure(copy, load_format="dummy")).model
    for layer in contents(model, ColumnParallelLinear.__base__):
        assert isinstance(layer.weight, Packed) == bool(re.search(packed, layer.prefix)), layer.prefix


@pytest.mark.parametrize(
    ("config", "options", "engine", "rounds"),
    [
        (BLOCKS, {}, {}, True),
        (compressed(FP8, **FP8) | {"ignore": []}, {}, {}, True),
        (None, {"quantization": "fp8"}, {}, True),
        (compressed(**FP8), {}, {}, False),
        (compressed(FP8, num_bits=4), {}, {}, False),
        (BLOCKS, {"fp8_activations": False}, {}, False),
        (BLOCKS, {}, {"dtype": "float32"}, False),
        (BLOCKS, {}, {"kernels": "sm70"}, False),
    ],
)
def test_which_weights_take_fp8_activations(copy, config, options, engine, rounds):
    edit_json(copy / "config.json", quantization_config=config)
    on_gpu = replace(
        configure(copy, load_format="dummy", **options), **{"dtype": "float16", "kernels": "triton"} | engine
    )
    assert not with_fp8_activations(on_gpu, has_fp8_cores=False).fp8_activations
    model = surveyed(with_fp8_activations(on_gpu, has_fp8_cores=True)).model
    assert {weight.fp8_activations for weight in contents(model.layers, Packed)} == {rounds}
    assert not any(weight.fp8_activations for weight in contents(model.head, Packed))
