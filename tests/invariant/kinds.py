"""A small model of each kind: of odd sizes for the CPU, and with its family's real heads for a GPU."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.checkpoints import write_tiny
from tests.deepseek.tiny import write_deepseek
from tests.families.test_on_gpu import SETTINGS, SHARED
from tests.families.tiny import FULL, SLIDING, build_model, write_family, write_mxfp4
from tests.hybrid.tiny import LINEAR, write_hybrid
from tests.quantized.writers import by_encoder, write_moe

COMMON = {"num_hidden_layers": 2, "max_position_embeddings": 1024}
WINDOWS = {"layer_types": [SLIDING, FULL]}
DELTA = {"layer_types": [LINEAR, FULL], "linear_num_key_heads": 4, "linear_num_value_heads": 8}


class Kind(NamedTuple):
    write: Callable[[Path, bool], Path]
    """Takes a folder, and whether the heads are to have their real sizes."""
    options: dict = {}  # noqa: RUF012
    drafter: dict = {"method": "ngram", "prompt_lookup_min": 1}  # noqa: RUF012
    is_long: bool = False
    """Whether the CPU too gives it long prompts."""


def _dense(folder, real):
    """SmolLM2's 9 and 3 heads, which no TP size divides."""
    sizes = SHARED | {"head_dim": 64, "intermediate_size": 1536} if real else {}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    return write_tiny(folder, tokenizer=False, attention_bias=True, **sizes | heads | COMMON)


def _eight_heads(folder, real):
    sizes = SHARED if real else {}
    return write_tiny(folder, tokenizer=False, **sizes | COMMON | {"num_attention_heads": 8, "num_key_value_heads": 2})


def _quantised(folder, real):
    """Layer 0 is dense, and layer 1 has experts."""
    formats = {
        r".*layers\.0\.self_attn": "fp8 block",
        r".*layers\.0\.mlp": "int4 zeros",
        r".*layers\.1\.self_attn": "nvfp4",
        r".*layers\.1\.mlp\.experts": "int4",
        "lm_head": "fp8 channel",
    }
    sizes = {"hidden_size": 256, "head_dim": 128, "vocab_size": 1024} if real else {}
    source = write_moe(folder / "source", max_position_embeddings=1024, **sizes)
    return by_encoder(source, folder, formats).folder


def _family(name, real_sizes=None, **settings):
    """`real_sizes` amend those of the family's own GPU test."""

    def write(folder, real):
        sizes = SHARED | SETTINGS[name] | (real_sizes or {}) if real else {}
        return write_family(folder, name, **sizes | COMMON | settings)

    return write


def _gpt_oss(folder, real):
    """As published, in MXFP4, which needs multiples of 32."""
    sizes = SHARED | SETTINGS["gpt_oss"] if real else {"hidden_size": 64, "intermediate_size": 32}
    return write_mxfp4(build_model("gpt_oss", **sizes | COMMON | WINDOWS), folder)


def _delta_net(folder, real):
    sizes = SHARED | {"linear_key_head_dim": 128, "linear_value_head_dim": 128} if real else {}
    return write_hybrid(folder, tokenizer=False, **sizes | COMMON | DELTA)


def _deepseek(packed):
    """With a layer of each kind of attention. The indexer chooses among more entries than it takes, from 68 tokens."""

    def write(folder, real):
        sizes = {"head_dim": 512, "num_attention_heads": 16, "sliding_window": 128, "hidden_size": 256}
        if not real:
            sizes = {"n_routed_experts": 7, "num_experts_per_tok": 3, "index_n_heads": 8, "hc_sinkhorn_iters": 3}
        layers = {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
        return write_deepseek(folder, packed=packed, index_topk=16, **sizes | layers)

    return write


_GROUPED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
KINDS = {
    "dense": Kind(_dense, is_long=True),
    "quantised": Kind(_quantised),
    "shared expert": Kind(_family("glm4_moe", _GROUPED, first_k_dense_replace=1)),
    "windows": Kind(_family("gemma3", {"sliding_window": 300}, **WINDOWS), is_long=True),
    "fp8 cache": Kind(_eight_heads, {"kv_cache_dtype": "fp8"}),
    "deltanet": Kind(_delta_net),
    "deltanet moe": Kind(_family("qwen3_5_moe", **DELTA)),
    "deepseek": Kind(_deepseek(packed=True), drafter={"method": "mtp"}),
    "deepseek unquantised": Kind(_deepseek(packed=False), {"kv_cache_dtype": "unquantized"}, drafter={"method": "mtp"}),
    "gemma4 moe": Kind(_family("gemma4_moe", **WINDOWS)),
    "gpt-oss": Kind(_gpt_oss),
    "minimax-m2": Kind(_family("minimax_m2", {"num_experts_per_tok": 3})),
}
