"""DeepSeek-V4's config.json."""

from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator

from enfilade.runtime.config.model import Integer, ModelConfig, Real, Size
from enfilade.runtime.layers.rope import Rope

INDEXED_RATIO, DENSE_RATIO = 4, 128
"""Tokens in a compressed KV entry. Entries of 4 overlap, and an indexer picks among them. Those of 128 are all read."""
_Positive = Annotated[Real, Field(gt=0)]
_KeySize = Annotated[Integer, Field(ge=128, le=512)]


class DeepSeekV4Config(ModelConfig):
    max_position_embeddings: Annotated[Integer, Field(ge=2)] = 2**20
    rms_norm_eps: _Positive = 1e-6
    tie_word_embeddings: Literal[False] = False

    # Hyper-connections
    hc_mult: Literal[4] = 4
    """The number of residual streams."""
    hc_eps: _Positive = 1e-6
    hc_sinkhorn_iters: Annotated[Size, Field(le=100)] = 20

    # Attention
    num_attention_heads: Size
    num_key_value_heads: Literal[1] = 1
    head_dim: _KeySize
    qk_rope_head_dim: Literal[64] = 64
    attention_bias: Literal[False] = False
    q_lora_rank: Size
    o_groups: Size
    o_lora_rank: Size
    sliding_window: Annotated[Size, Field(le=4096)] = 128
    compress_ratios: list[Integer]
    """For each layer, the tokens in a compressed entry, or zero for a window alone. Draft layers come last."""
    compress_rope_theta: Annotated[Real, Field(gt=1)] = 160000
    index_n_heads: Annotated[Size, Field(le=128)]
    index_head_dim: _KeySize = 128
    index_topk: Annotated[Size, Field(le=2048)] = 512

    # Experts
    hidden_act: Literal["silu"] = "silu"
    n_routed_experts: Annotated[Size, Field(le=1024)]
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Annotated[Size, Field(le=16)] = 6
    moe_intermediate_size: Size
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: _Positive = 1.5
    swiglu_limit: _Positive = 10.0
    num_hash_layers: Annotated[Integer, Field(ge=0)] = 3
    """The first layers look their experts up by token id."""

    @property
    def has_experts(self) -> bool:
        return True

    @property
    def rope(self) -> Rope:
        """Of the layers with compressed entries."""
        return super().rope.model_copy(update={"rope_theta": self.compress_rope_theta, "attention_factor": 1})

    @property
    def window_rope(self) -> Rope:
        """Of the layers with a window alone."""
        return super().rope.model_copy(update={"rope_type": "default"})

    def activation_bytes(self, tp: int, dtype: torch.dtype) -> int:
        """The peak is in attention, which holds three copies of the queries, or in the experts."""
        streams = 4 * self.hc_mult * self.hidden_size
        queries = self.num_attention_heads // tp * self.head_dim * dtype.itemsize
        in_experts = (2.8 if dtype == torch.bfloat16 else 3.5) * streams
        return round(max(2.25 * streams + 3 * queries, in_experts))

    @model_validator(mode="after")
    def _check_support(self) -> Self:
        layers, ratios = self.num_hidden_layers, self.compress_ratios
        if len(ratios) < layers or not set(ratios) <= {0, INDEXED_RATIO, DENSE_RATIO}:
            raise ValueError(f"config.json's compress_ratios must be 0, 4 or 128 for each of its {layers} layers")
        for name in ("head_dim", "index_head_dim"):
            if (size := getattr(self, name)) not in (128, 256, 512):
                raise ValueError(f"config.json's {name} must be 128, 256 or 512, not {size}")
        if self.num_attention_heads % self.o_groups:
            raise ValueError("config.json's num_attention_heads do not divide among its o_groups")
        if self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError(f"config.json's num_experts_per_tok is more than its {self.n_routed_experts} experts")
        if self.rope.rope_type not in ("default", "yarn"):
            raise ValueError(f"config.json's RoPE type must be default or yarn, not {self.rope.rope_type!r}")
        return self
