"""What config.json says about the network."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from enfilade.kernels.formats import FP8_BLOCK, ROTARY
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.rope import Rope

INDEXED_RATIO, DENSE_RATIO = 4, 128
"""Entries of 4 tokens overlap, and an indexer chooses among them. Entries of 128 tokens are all seen."""

_check = Checks(ConfigError)
# The one value that each of these may have.
_FIXED: dict[str, Any] = {
    "attention_bias": False,
    "hidden_act": "silu",
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_key_value_heads": 1,
    "qk_rope_head_dim": ROTARY,
    "scoring_func": "sqrtsoftplus",
    "tie_word_embeddings": False,
    "hc_mult": 4,
}
_FORMAT = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}


@dataclass(frozen=True)
class Geometry:
    vocab_size: int
    hidden: int
    eps: float
    ratios: tuple[int, ...]
    """For each layer, the tokens in a compressed entry, or zero for a window alone."""
    draft_blocks: int
    quantised: bool

    streams: int
    gate_eps: float
    iterations: int

    heads: int
    head_size: int
    query_rank: int
    groups: int
    group_rank: int
    window: int
    window_rope: Rope
    """For the layers with a window alone."""
    compressed_rope: Rope

    index_heads: int
    index_size: int
    index_count: int

    experts: int
    top_k: int
    expert_width: int
    hash_layers: int
    route_scale: float
    limit: float

    @classmethod
    def from_config(cls, raw: Mapping[str, Any]) -> "Geometry":
        def size(name: str, low: int = 1, high: int = 2**20) -> int:
            return _check.integer(f"config.json's {name}", raw.get(name), low, high)

        def real(name: str, low: float = 0) -> float:
            return _check.real(f"config.json's {name}", raw.get(name), low, above=True)

        def key_size(name: str) -> int:
            if size(name) not in (128, 256, 512):
                _check.refuse(f"config.json's {name}", "128, 256 or 512", raw[name])
            return size(name)

        for name, value in _FIXED.items():
            if raw.get(name, value) != value:
                _check.refuse(f"config.json's {name}", repr(value), raw[name])
        layers, ratios = size("num_hidden_layers", high=1024), raw.get("compress_ratios")
        known = isinstance(ratios, list) and all(
            type(r) is int and r in (0, INDEXED_RATIO, DENSE_RATIO) for r in ratios
        )
        if not (known and ratios and len(ratios) >= layers):
            _check.refuse("config.json's compress_ratios", f"0, 4 or 128 for each of its {layers} layers", ratios)
        if size("num_attention_heads") % size("o_groups"):
            raise ConfigError("config.json's num_attention_heads do not divide among its o_groups")
        rope = Rope.from_config(raw)
        _check.choice("config.json's RoPE type", rope.kind, ("default", "yarn"))
        no_gain = {**rope.settings, "attention_factor": 1}
        return cls(
            vocab_size=size("vocab_size", high=2**31 - 1),
            hidden=size("hidden_size"),
            eps=real("rms_norm_eps"),
            ratios=tuple(ratios[:layers]),
            draft_blocks=len(ratios) - layers,
            quantised=_is_quantised(raw),
            streams=_FIXED["hc_mult"],
            gate_eps=real("hc_eps"),
            iterations=size("hc_sinkhorn_iters", high=100),
            heads=size("num_attention_heads"),
            head_size=key_size("head_dim"),
            query_rank=size("q_lora_rank"),
            groups=size("o_groups"),
            group_rank=size("o_lora_rank"),
            window=size("sliding_window", high=4096),
            window_rope=replace(rope, kind="default"),
            compressed_rope=replace(rope, theta=real("compress_rope_theta", 1), settings=no_gain),
            index_heads=size("index_n_heads", high=128),
            index_size=key_size("index_head_dim"),
            index_count=size("index_topk", high=2048),
            experts=size("n_routed_experts", high=1024),
            top_k=size("num_experts_per_tok", high=min(size("n_routed_experts"), 16)),
            expert_width=size("moe_intermediate_size"),
            hash_layers=size("num_hash_layers", 0),
            route_scale=real("routed_scaling_factor"),
            limit=real("swiglu_limit"),
        )


def _is_quantised(raw: Mapping[str, Any]) -> bool:
    if not (settings := raw.get("quantization_config")):
        return False
    if not isinstance(settings, Mapping):
        _check.refuse("config.json's quantization_config", "an object", settings)
    for name, value in _FORMAT.items():
        if settings.get(name) != value:
            _check.refuse(f"the {name} of config.json's quantization_config", repr(value), settings.get(name))
    _check.choice("a quantised checkpoint's expert_dtype", raw.get("expert_dtype"), ("fp4",))
    return True
