"""Each family passes `launch gate` on both backends, at a small size but with its real heads.

Families share their other sizes, so that they also share compiled kernels.
"""

import pytest

from enfilade.launch.tools.gate import golden
from enfilade.launch.tools.gate.reference import record_golden
from enfilade.launch.tools.gate.replay import gate_config, replay
from enfilade.launch.tools.gate.report import render
from enfilade.runtime.config.options import EngineOptions
from tests.families.tiny import FULL, SLIDING, build_model, save_model, write_mxfp4

SHARED = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
SHARED |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
WINDOWS = {"sliding_window": 100, "layer_types": [SLIDING, FULL]}
# Rounding can swap a token's last expert for the next, and one such swap would decide the gate's regret. So every token
# takes all the experts. The kernels' own tests check the routers' choices.
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 128}
LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 8, "intermediate_size": 128}
# With a tied head and scaled embeddings, a random model always picks its input token, so regret would show nothing.
GEMMA = WINDOWS | {"head_dim": 256, "final_logit_softcapping": 30.0, "tie_word_embeddings": False}
GEMMA4 = GEMMA | {
    "global_head_dim": 512,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
GPT_OSS = WINDOWS | LOCAL_EXPERTS | {"head_dim": 64, "swiglu_limit": 7.0}
MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
SETTINGS = {
    "gemma3": GEMMA | {"query_pre_attn_scalar": 256},
    "gemma4": GEMMA4,
    "gemma4_moe": GEMMA4 | {"num_experts": 8, "top_k_experts": 8, "moe_intermediate_size": 128},
    "glm4_moe": {"n_routed_experts": 8, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
    | {"moe_intermediate_size": 128, "n_shared_experts": 1, "first_k_dense_replace": 1},
    "gpt_oss": GPT_OSS,
    "gpt_oss-mxfp4": GPT_OSS,
    "minimax_m2": LOCAL_EXPERTS
    | {"rotary_dim": 64, "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5}},
    "ministral3": {},
    "mistral": {"sliding_window": 100},
    "qwen3_5_moe": EXPERTS
    | {"head_dim": 256, "shared_expert_intermediate_size": 128, "layer_types": ["linear_attention", FULL]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"rope_parameters": MROPE | {"partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}},
    "qwen3_vl": {"rope_parameters": MROPE},
    "qwen3_vl_moe": EXPERTS | {"rope_parameters": MROPE, "mlp_only_layers": []},
}
ENGINE = {"max_model_len": 320, "max_num_seqs": 48, "max_num_batched_tokens": 512, "num_gpu_blocks_override": 2048}


def write_small(folder, case):
    name, _, quantization = case.partition("-")
    model = build_model(name, **SHARED | SETTINGS[case])
    return write_mxfp4(model, folder) if quantization else save_model(model, folder)


def run_gate(folder, **options):
    config = gate_config(EngineOptions.from_keywords(folder, show_progress=False, **ENGINE, **options))
    report = replay(config, record_golden(config, [config.dtype]))
    print(render(report))
    return report


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["triton", "sm70"])
@pytest.mark.parametrize("case", SETTINGS)
def test_passes_the_gate(tmp_path, monkeypatch, case, kernels):
    if kernels == "sm70":  # Float16 seldom swaps the top token, so the limit on regret needs more positions to settle.
        monkeypatch.setattr(golden, "SEQUENCES", 4 * golden.SEQUENCES)
    report = run_gate(write_small(tmp_path, case), device="cuda", kernels=kernels)
    assert "CUDA graphs" in report.setting
    assert not report.failed
