"""DeepSeek-V4: sparse attention and a mixture of experts in every layer, joined by hyper-connections."""

from typing import Any

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import Router, Scoring, Update
from enfilade.runtime.config.engine import ModelInfo
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.moe import FusedMoE, SharedExpert
from enfilade.runtime.layers.state import Pass, Spec
from enfilade.runtime.models.base import Taps
from enfilade.runtime.models.decoder import Decoder
from enfilade.runtime.models.deepseek.attention import Role, SparseAttention
from enfilade.runtime.models.deepseek.config import DENSE_RATIO, DeepSeekV4Config
from enfilade.runtime.models.deepseek.hyper_connection import HyperNorm
from enfilade.runtime.models.deepseek.resaved import published_config, published_name

_GATE_UP_DOWN = "w1", "w3", "w2"


class DeepSeekV4Layer(Layer):
    """With `hashed`, a token's id chooses its experts. The draft heads are made of these layers too."""

    def __init__(
        self,
        config: DeepSeekV4Config,
        build: Builder,
        prefix: str,
        role: Role,
        *,
        ratio: int = 0,
        hashed: bool = False,
    ) -> None:
        super().__init__(prefix)
        self.attention_norm = HyperNorm(config, build, f"{prefix}.hc_attn", f"{prefix}.attn_norm")
        self.attention = SparseAttention(config, build, f"{prefix}.attn", ratio, role)
        if build.dtype == torch.float16 and build.weights.device.type != "meta":
            self.attention.check_float16(self.attention_norm.weights.norm)
        self.mlp_norm = HyperNorm(config, build, f"{prefix}.hc_ffn", f"{prefix}.ffn_norm")
        self.mlp = _build_moe(config, build, f"{prefix}.ffn", hashed)

    def __call__(self, streams: Tensor, update: Update | None, step: Pass) -> Update:
        x, gates = self.attention_norm.with_gates(streams, update)
        update = Update(self.attention(x, step), gates)
        x, gates = self.mlp_norm.with_gates(streams, update)
        return Update(self.mlp(x, ids=step.batch.ids).total(), gates)


def _build_moe(config: DeepSeekV4Config, build: Builder, prefix: str, hashed: bool) -> FusedMoE:
    weights, gate = build.weights, f"{prefix}.gate"
    num_experts, top_k, width = config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size
    router = Router(
        build.read_decoded(gate, num_experts, config.hidden_size),
        top_k,
        scoring=Scoring.SQRT_SOFTPLUS,
        normalise=True,
        scale=config.routed_scaling_factor,
        bias=None if hashed else weights.read_float32(f"{gate}.bias", (num_experts,)),
        table=weights.read_integers(f"{gate}.tid2eid", (config.vocab_size, top_k), num_experts) if hashed else None,
    )
    shared = SharedExpert(build, f"{prefix}.shared_experts", config.hidden_size, width, names=_GATE_UP_DOWN)
    return FusedMoE(build, prefix, router, width, names=_GATE_UP_DOWN, limit=config.swiglu_limit, shared=shared)


class DeepSeekV4(Decoder[DeepSeekV4Config]):
    """After the last stage's `forward`, `intermediates["streams"]` holds the final streams, for the MTP head."""

    config_class = DeepSeekV4Config
    body_name, embedding_name, head_name, residual_name = "", "embed", "head", "streams"
    packs_cache = True
    smallest_page = DENSE_RATIO

    def build_layer(self, build: Builder, prefix: str, index: int) -> DeepSeekV4Layer:
        ratio, hashed = self.config.compress_ratios[index], index < self.config.num_hash_layers
        return DeepSeekV4Layer(self.config, build, prefix, "target", ratio=ratio, hashed=hashed)

    def build_norm(self, build: Builder, prefix: str) -> HyperNorm:
        return HyperNorm(self.config, build, f"{self.prefix}hc_head", prefix, is_head=True)

    def forward(self, step: Pass, taps: Taps) -> Tensor | None:
        return super().forward(step._replace(tokens=ops.locate(step.batch)), taps)

    def residual_spec(self) -> Spec:
        return Spec((self.config.hc_mult, self.config.hidden_size), torch.float32)

    def start_residual(self, embedded: Tensor) -> Tensor:
        return embedded[:, None].repeat(1, self.config.hc_mult, 1)

    def add_update(self, residual: Tensor, update: Update) -> None:
        ops.spread(residual, update)

    def hidden_states(self, residual: Tensor, update: Update) -> tuple[Tensor, None]:
        """A drafter reads the mean of the streams."""
        self.add_update(residual, update)
        return residual.mean(1), None

    @classmethod
    def complete_config(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return published_config(raw)

    @classmethod
    def rename(cls, stored_name: str) -> str:
        return published_name(stored_name)

    @classmethod
    def draft_method(cls, model: ModelInfo) -> str:
        """Both releases claim one MTP layer in their config, so DSpark's own keys decide."""
        return "dspark" if "dspark_block_size" in model.raw else "mtp"

    def ignores(self, name: str) -> bool:
        return name.startswith("mtp.")
