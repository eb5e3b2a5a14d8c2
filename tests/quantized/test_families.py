"""The families' quantised checkpoints, with the names and the lists of the published ones, and the gate's reference."""

import re

import pytest
import torch
from safetensors.torch import load_file

from enfilade.kernels.formats import Packed
from enfilade.launch.tools.transformers_model import load_transformers
from enfilade.runtime.inventory import contents
from tests.checkpoints import edit_json, edit_weights
from tests.families.checks import PROMPTS, assert_matches
from tests.families.tiny import FAMILIES, build_model, save_model, unstack_experts, write_mxfp4
from tests.quantized.encoders import ENCODINGS
from tests.quantized.helpers import configure, surveyed
from tests.quantized.writers import by_encoder

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
QWEN = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "linear_value_head_dim": 16}
TEXT = r"(?!.*(vision|visual)).*layers\.\d+\.(?!.*(\.gate|_gate|router\.proj)$)"
"""The text model's matrices, but for the routers."""
EXPERTS = TEXT + r"(mlp\.)?experts"
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
PUBLISHED = {
    # The family, its sizes, the encoding of each pattern of modules, and changes to the first encoding's config.
    "Qwen3.6 by ModelOpt": (
        "qwen3_5_moe",
        QWEN,
        {TEXT + "mlp": "nvfp4 modelopt", TEXT + r"(?!.*in_proj_[ab])": "fp8 tensor", "lm_head": "nvfp4 modelopt"},
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"lm_head": {"quant_algo": "W4A16_NVFP4"}}
            | {
                f"model.language_model.layers.{layer}.{module}": {"quant_algo": algorithm}
                for algorithm, modules in {
                    "W4A16_NVFP4": "mlp.experts mlp.shared_expert",
                    "FP8": "self_attn linear_attn.in_proj_qkv linear_attn.in_proj_z linear_attn.out_proj",
                }.items()
                for module in modules.split()
                for layer in range(5)
            },
        },
    ),
    "Qwen3.6 in AWQ": (
        "qwen3_5_moe",
        QWEN,
        {r"(?!.*layers\.0\.)" + EXPERTS: "awq"},
        {"modules_to_not_convert": ["visual", "linear_attn", "self_attn", "shared_expert", "model.layers.0."]},
    ),
    "Qwen3.6 in GPTQ": (
        "qwen3_5_moe",
        QWEN,
        {EXPERTS: "gptq"},
        {"dynamic": {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}, "-:.*visual.*": {}}},
    ),
    "Gemma 3 by compressed-tensors": (
        "gemma3",
        {},
        {r"(?!.*layers\.1\.mlp)" + TEXT: "int4"},
        {"ignore": ["language_model.lm_head", r"re:language_model\.model\.layers\.1\.mlp", "re:vision_tower.*"]},
    ),
    "Gemma 4 by ModelOpt": (
        "gemma4_moe",
        {"moe_intermediate_size": 48},
        {EXPERTS: "nvfp4 modelopt"},
        MODELOPT | {"ignore": ["lm_head", "model.language_model.layers.*.self_attn*", "*.mlp*", "*.router*"]},
    ),
    "Gemma 4 in stacks by compressed-tensors": (
        "gemma4_moe",
        {"moe_intermediate_size": 192},
        {TEXT + r"(experts|self_attn)": "int4 zeros"},
        {"ignore": [r"re:.*\.mlp\.", r"re:.*router"]},
    ),
    "MiniMax-M2 in FP8": (
        "minimax_m2",
        {},
        {TEXT: "fp8 block"},
        {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"]},
    ),
    "GLM in FP8": ("glm4_moe", {"moe_intermediate_size": 128}, {TEXT: "fp8 block"}, {}),
    "Mistral 3 in FP8": (
        "ministral3",
        {},
        {TEXT: "fp8 mistral"},
        {"modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"]},
    ),
}


def restack(tensors):
    """As a tool does that quantises the stacks in place."""
    first_experts = [re.fullmatch(r"(.*\.experts)\.0\.gate_proj\.weight(.*)", name) for name in tensors]
    for layer, ending in [match.groups() for match in first_experts if match]:
        count = sum(name.startswith(layer) and name.endswith(f".gate_proj.weight{ending}") for name in tensors)
        for stack, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
            experts = [[tensors.pop(f"{layer}.{e}.{part}_proj.weight{ending}") for part in parts] for e in range(count)]
            if ending != "_shape":
                tensors[f"{layer}.{stack}{ending}"] = torch.stack([torch.cat(matrices) for matrices in experts])


@torch.no_grad()
def assert_is_the_gates_reference(folder, model, **options):
    ids = torch.tensor(PROMPTS[:1])
    found = load_transformers(configure(folder, **options), "float32", "cpu", attn_implementation="eager")
    torch.testing.assert_close(found(input_ids=ids).logits, model(input_ids=ids).logits, atol=1e-4, rtol=0)


def layouts(folder, **options):
    return [(weight.layout, weight.shape) for weight in contents(surveyed(configure(folder, **options)), Packed)]


@pytest.mark.parametrize("layout", [{}, pytest.param({"tp": 2}, marks=pytest.mark.full)], ids=str)
@pytest.mark.parametrize("case", PUBLISHED)
def test_a_published_checkpoint(tmp_path, case, layout):
    name, sizes, kinds, changes = PUBLISHED[case]
    original = build_model(name, multimodal=bool(FAMILIES[name].wrapper), **SIZES | sizes)
    source = save_model(original, tmp_path / "source")
    edit_weights(source, unstack_experts)
    folder, twin = by_encoder(source, tmp_path, kinds)
    edit_json(folder / "config.json", quantization_config=ENCODINGS[next(iter(kinds.values()))].config | changes)
    edit_weights(twin, restack)
    if "stacks" in case:
        edit_weights(folder, restack)
    model, report = type(original).from_pretrained(twin, attn_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"]

    assert_matches(folder, model, **layout)
    if not layout:
        assert_is_the_gates_reference(folder, model)
        assert layouts(folder) == layouts(folder, load_format="dummy") != []


@pytest.mark.parametrize(
    ("name", "multimodal"),
    [(name, True) for name in FAMILIES if FAMILIES[name].wrapper]
    + [pytest.param(name, False, marks=pytest.mark.full if FAMILIES[name].wrapper else ()) for name in FAMILIES],
)
def test_the_gates_reference_is_the_model_that_was_saved(tmp_path, name, multimodal):
    model = build_model(name, multimodal=multimodal)
    assert_is_the_gates_reference(save_model(model, tmp_path), model)
    if name == "gemma4_moe":
        edit_weights(tmp_path, unstack_experts)
        assert_is_the_gates_reference(tmp_path, model)


def test_the_gate_decodes_gpt_oss_as_transformers_does(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = build_model("gpt_oss", hidden_size=64, intermediate_size=96)
    stored = load_file(write_mxfp4(model, tmp_path) / "model.safetensors")
    for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]:
        blocks, scales = stored[f"{name}_blocks"], stored[f"{name}_scales"]
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert_is_the_gates_reference(tmp_path, model, quantization="mxfp4")
    assert layouts(tmp_path) == layouts(tmp_path, load_format="dummy") != []


@pytest.mark.parametrize(
    "name",
    [name if name in ("gemma4_moe", "gpt_oss") else pytest.param(name, marks=pytest.mark.full) for name in FAMILIES],
)
def test_quantization_fp8_rounds_what_the_gate_says_it_does(tmp_path, name):
    model = build_model(name, multimodal=bool(FAMILIES[name].wrapper), hidden_size=96)
    folder = save_model(model, tmp_path)
    reference = load_transformers(configure(folder, quantization="fp8"), "float32", "cpu", attn_implementation="eager")
    assert_matches(folder, reference, quantization="fp8")
    ids = torch.tensor(PROMPTS[:1])
    assert (reference(input_ids=ids).logits - model(input_ids=ids).logits).abs().max() > 0.01
