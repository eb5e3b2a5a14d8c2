"""What published checkpoints hold, beyond their formats' definitions."""

import json
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from enfilade import ConfigError
from enfilade.kernels.formats import Layout, Packed
from enfilade.kernels.reference.weights import dequantize
from enfilade.launch.tools.alone import Alone
from enfilade.launch.tools.decoded_weights import _decode
from enfilade.runtime.inventory import contents, tensor_bytes
from enfilade.runtime.layers.linear import Linear
from enfilade.runtime.loader.tensor_files import TensorFiles
from enfilade.runtime.loader.weights import Loader
from enfilade.runtime.rank.stage import Stage
from tests.checkpoints import edit_json, edit_weights
from tests.quantized.encoders import BLOCKS, ENCODINGS, gptq
from tests.quantized.helpers import builder, configure, store, surveyed
from tests.quantized.writers import LAYERS, by_encoder, stack_experts, write_moe

INT4 = ENCODINGS["int4"].config
DENSE = {"sparsity_config": {"format": "dense", "global_sparsity": 0.15, "sparsity_structure": "unstructured"}}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return write_moe(tmp_path_factory.mktemp("moe"))


def load(config, rank=0, device="cpu"):
    """A rank's model, and the digests of what it read."""
    files = TensorFiles(config)
    loader = Loader(files, torch.device(device), torch.float32, 0, lambda _: None)
    return Stage.build(config, Alone(config.parallel_state(rank)), loader).model, files.finish()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("written", "label"), [(2, "gptq"), (1, "gptq_v2")])
def test_symmetric_gptq_is_right_under_the_wrong_version(tmp_path, bits, written, label):
    """Qwen/Qwen3.5-27B-GPTQ-Int4 says that it is of version 1, and has the zero points of version 2."""
    parts, values = gptq(torch.randn(16, 256, generator=torch.Generator().manual_seed(0)), bits, 128, True, written)
    files = store(tmp_path, {"a": parts})
    config = {"quant_method": "gptq", "bits": bits, "sym": True, "checkpoint_format": label}
    assert dequantize(Linear(builder(files, config), "a", 256, 16).weight).equal(values)
    assert _decode(parts, config)["weight"].equal(values)

    asymmetric = config | {"sym": False}  # Then the label is all there is to go by.
    shifted = values + (1 if written == 1 else -1) * parts["scales"].T.float().repeat_interleave(128, 1)
    assert dequantize(Linear(builder(files, asymmetric), "a", 256, 16).weight).equal(shifted)
    assert _decode(parts, asymmetric)["weight"].equal(shifted)


@pytest.mark.parametrize(
    ("section", "asked", "layout"),
    [
        ({"quantization_config": INT4 | DENSE}, None, Layout.INT4),
        ({"quantization_config": INT4 | {"transform_config": {"config_groups": {}}}}, None, Layout.INT4),
        ({"compression_config": INT4 | DENSE}, "compressed-tensors", Layout.INT4),
        ({"quantization_config": BLOCKS | {"fmt": "float8_e4m3fn"}}, None, Layout.FP8),
        ({"compression_config": DENSE}, "fp8", Layout.FP8),
        ({"quantization_config": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, "fp8", Layout.FP8),
    ],
)
def test_configs_as_their_writers_spell_them(copy, section, asked, layout):
    edit_json(copy / "config.json", **section)
    stage = surveyed(configure(copy, load_format="dummy", quantization=asked))
    assert {weight.layout for weight in contents(stage, Packed)} == {layout}


def test_a_stale_config_beside_16_bit_weights(copy, monkeypatch):
    edit_json(copy / "config.json", quantization_config=BLOCKS)
    declared, stored = surveyed(configure(copy, load_format="dummy")), surveyed(configure(copy))
    assert not any(contents(stored, Packed))
    with pytest.raises(ConfigError, match="weights are not quantised; remove its quantization_config"):
        configure(copy, quantization="fp8")
    between = (tensor_bytes(declared) + tensor_bytes(stored)) // 2
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=between))
    configure(copy, load_format="dummy")
    with pytest.raises(ConfigError, match="the weights need"):
        configure(copy)


def test_stacked_experts_whose_scales_are_in_another_file(moe, tmp_path):
    folder, twin = by_encoder(moe, tmp_path, {LAYERS: "fp8 block"})
    stack_experts(folder, 1, ("weight", "weight_scale_inv"))
    tensors = load_file(folder / "model.safetensors")
    places = {name: f"model-0000{1 + ('scale' in name)}-of-00002.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    found, wanted = (load(configure(each))[0].layers[1].mlp.experts.w13 for each in (folder, twin))
    assert dequantize(found).equal(wanted)


@pytest.mark.parametrize("kind", ["gptq", "awq", "nvfp4 modelopt", None])
def test_the_same_weights_check_reads_what_a_rank_reads(moe, tmp_path, kind):
    """The driver reads its own copy on the meta device. The router is quantised too."""
    written = by_encoder(moe, tmp_path, {LAYERS: kind or "awq", r".*mlp\.gate$": "int8"})
    folder = written.folder if kind else written.twin
    scale = "model.layers.0.self_attn.k_scale"
    edit_weights(folder, lambda tensors: tensors.update({scale: torch.tensor(0.5)}))
    options = {"tp": 2, "kv_cache_dtype": "fp8", "quantization": None if kind else "fp8"}
    config = configure(folder, **options)
    (served,), (checked,) = (load(config, 1, device)[1] for device in ("cpu", "meta"))
    assert served == checked
    edit_weights(folder, lambda tensors: tensors[scale].mul_(2))
    (changed,) = load(configure(folder, **options), 1, "meta")[1]
    assert changed.digest != served.digest
