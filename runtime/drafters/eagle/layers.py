"""EAGLE-3's decoder layers. Only the first differs from Llama's or Qwen3's."""

import torch
from torch import Tensor

from enfilade.runtime.config.model import DecoderConfig
from enfilade.runtime.drafters.eagle.config import EagleConfig
from enfilade.runtime.layers.attention import Attention
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.layers.norm import RMSNorm
from enfilade.runtime.layers.partial_sum import PendingUpdate
from enfilade.runtime.layers.state import Pass


class EagleLayer(Layer):
    def __init__(
        self,
        config: DecoderConfig,
        build: Builder,
        prefix: str,
        window: int,
        qk_norm: bool,
        input_size: int | None = None,
    ) -> None:
        super().__init__(prefix)
        hidden_size, eps, bias = config.hidden_size, config.rms_norm_eps, config.attention_bias
        self.input_norm = RMSNorm(build, f"{prefix}.input_layernorm", hidden_size, eps)
        self.attention = Attention(
            config,
            build,
            f"{prefix}.self_attn",
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=qk_norm,
            window=window,
            input_size=input_size,
        )
        self.mlp_norm = RMSNorm(build, f"{prefix}.post_attention_layernorm", hidden_size, eps)
        self.mlp = GatedMLP(build, f"{prefix}.mlp", hidden_size, config.intermediate_size, bias=config.mlp_bias)

    def __call__(self, residual: Tensor, update: PendingUpdate, step: Pass) -> PendingUpdate:
        return self._attend_and_feed_forward(self.input_norm(residual, update), residual, step)

    def _attend_and_feed_forward(self, x: Tensor, residual: Tensor, step: Pass) -> PendingUpdate:
        x = self.mlp.gate_up_proj.gated(self.mlp_norm(residual, self.attention(x, step)))
        if x.dtype == torch.float16:
            x.nan_to_num_()
        return self.mlp.down_proj.update(x, None)


class FirstLayer(EagleLayer):
    """Its attention reads a token's embedding beside the features, each with its own norm."""

    def __init__(self, eagle: EagleConfig, build: Builder, prefix: str, qk_norm: bool) -> None:
        config = eagle.backbone
        super().__init__(config, build, prefix, eagle.windows[0], qk_norm, input_size=2 * config.hidden_size)
        self.hidden_norm = RMSNorm(build, f"{prefix}.hidden_norm", config.hidden_size, config.rms_norm_eps)
        self.norm_before_residual = eagle.norm_before_residual

    def join(self, embedded: Tensor, features: Tensor, step: Pass) -> tuple[Tensor, PendingUpdate]:
        """Run the layer. Returns the residual, which may be `features` changed in place, and its pending update."""
        normed = self.hidden_norm(features)
        residual = normed.to(torch.float32, copy=True) if self.norm_before_residual else features
        return residual, self._attend_and_feed_forward(self._beside(embedded, normed), residual, step)

    def store(self, embedded: Tensor, features: Tensor, step: Pass) -> None:
        """Only write the keys and values."""
        self.attention.store(self._beside(embedded, self.hidden_norm(features)), step)

    def _beside(self, embedded: Tensor, normed_features: Tensor) -> Tensor:
        return torch.cat((self.input_norm(embedded), normed_features), dim=1)
