"""Gives a checkpoint that transformers has saved again the names and the config of the published one."""

import re
from collections.abc import Mapping
from typing import Any

from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError

# Applied in this order. transformers undoes some of its renamings when it saves, or none.
_RENAMINGS = [
    (re.compile(pattern), published)
    for pattern, published in {
        r"^model\.": "",
        r"^embed_tokens\.": "embed.",
        r"^lm_head\.": "head.",
        r"^hc_head\.hc_": "hc_head_",
        r"\.(attn|ffn)_hc\.": r".hc_\1_",
        r"\.input_layernorm\.": ".attn_norm.",
        r"\.post_attention_layernorm\.": ".ffn_norm.",
        r"\.self_attn\.": ".attn.",
        r"\.mlp\.": ".ffn.",
        r"\.compressor\.indexer\.(scorer\.)?(weights_proj|q_b_proj)\.": r".indexer.\2.",
        r"\.compressor\.indexer\.": ".indexer.compressor.",
        r"\.compressor\.kv_norm\.": ".compressor.norm.",
        r"\.compressor\.gate_proj\.": ".compressor.wgate.",
        r"\.position_bias$": ".ape",
        r"\.attn\.norm\.": ".attn.kv_norm.",
        r"\.q_a_norm\.": ".q_norm.",
        r"\.(q_a|q_b|kv|o_a|o_b)_proj\.": r".w\1.",
        r"\.sinks$": ".attn_sink",
        r"\.e_score_correction_bias$": ".bias",
        r"\.gate_proj\.": ".w1.",
        r"\.down_proj\.": ".w2.",
        r"\.up_proj\.": ".w3.",
    }.items()
]
_PUBLISHED_EXPERT = re.compile(r"(layers|mtp)\.\d+\.ffn\.experts\.\d+\.w\d\.\w+")
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_check = Checks(ConfigError)


def published_name(name: str) -> str:
    if _PUBLISHED_EXPERT.fullmatch(name):  # Nearly all of 70,000 names, so this saves a second of the start.
        return name
    for pattern, published in _RENAMINGS:
        name = pattern.sub(published, name)
    return name


def published_config(raw: dict[str, Any]) -> dict[str, Any]:
    config = dict(raw)
    if isinstance(kinds := raw.get("layer_types"), list) and "compress_ratios" not in raw:
        rates = raw.get("compress_rates")
        ratios = _RATIOS | (rates if isinstance(rates, dict) else {})
        known = (_check.choice("each of config.json's layer_types", kind, _RATIOS) for kind in kinds)
        config["compress_ratios"] = [ratios[kind] for kind in known]
    if isinstance(kinds := raw.get("mlp_layer_types"), list):
        config["num_hash_layers"] = hashed = kinds.count("hash_moe")
        if kinds != ["hash_moe"] * hashed + ["moe"] * (len(kinds) - hashed):
            _check.refuse("config.json's mlp_layer_types", "hash_moe layers and then moe layers", kinds)
    ropes = raw.get("rope_parameters")
    if isinstance(ropes, Mapping) and all(isinstance(ropes.get(name), Mapping) for name in ("main", "compress")):
        config |= _published_rope(raw, ropes["main"], ropes["compress"])
    return config


def _published_rope(raw: Mapping[str, Any], main: Mapping[str, Any], compress: Mapping[str, Any]) -> dict[str, Any]:
    _check.choice("the type of config.json's main RoPE", main.get("rope_type", "default"), ("default",))
    if compress.get("attention_factor", 1) != 1:
        _check.refuse("the attention_factor of config.json's compress RoPE", "1", compress["attention_factor"])
    scaling = {name: value for name, value in compress.items() if name not in ("rope_theta", "partial_rotary_factor")}
    published = {
        "rope_parameters": None,
        "rope_scaling": scaling,
        "rope_theta": main.get("rope_theta", raw.get("rope_theta")),
        "compress_rope_theta": compress.get("rope_theta", raw.get("compress_rope_theta")),
        "partial_rotary_factor": None,
    }
    share, head_size = main.get("partial_rotary_factor"), raw.get("head_dim")
    if isinstance(share, float) and isinstance(head_size, int):
        published["qk_rope_head_dim"] = int(share * head_size)
    return published
