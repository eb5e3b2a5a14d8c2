"""The MTP head in the checkpoints of Qwen3.5 to 3.8: one gated attention layer, with the target's embedding and head.

It reads the target's output after the final norm, and in later passes its own output, which is normed too.
"""

from dataclasses import replace

import torch
from torch import Tensor

from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig, ModelInfo, SpeculativeConfig
from enfilade.runtime.drafters.autoregressive.shifted import ShiftedHead
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.attention import GatedAttention
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.linear import Linear
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.layers.state import Pass, Spec
from enfilade.runtime.loader.formats.choice import Quantization, has_matrix
from enfilade.runtime.loader.weights import Weights
from enfilade.runtime.models.base import Model
from enfilade.runtime.models.decoder import DecoderLayer
from enfilade.runtime.models.qwen3_5 import Qwen3_5

_NO_HEAD = "has no MTP head: {}. Use a checkpoint that kept its head, or another drafter, such as ngram"


class QwenMtpHead(ShiftedHead):
    settings = ("draft_sample_method",)

    @classmethod
    def configure(cls, config: SpeculativeConfig, target: ModelInfo) -> SpeculativeConfig:
        layers = target.raw.get("mtp_num_hidden_layers", 1)
        if layers == 0:
            raise ConfigError("the checkpoint " + _NO_HEAD.format("config.json's mtp_num_hidden_layers is 0"))
        if layers != 1:
            raise ConfigError(f"config.json's mtp_num_hidden_layers is {layers!r}, and only 1 is supported")
        if target.raw.get("mtp_use_dedicated_embeddings"):
            raise ConfigError("config.json sets mtp_use_dedicated_embeddings, which is not supported")
        return super().configure(replace(config, in_target=True), target)

    def __init__(self, config: EngineConfig, mesh: Mesh, weights: Weights, target: Model) -> None:
        super().__init__(config, mesh, weights, target)
        assert isinstance(target, Qwen3_5)
        if weights.files and not has_matrix(weights, "mtp.fc"):
            # transformers drops the head when it saves a model, but leaves its key in the config.
            raise ConfigError(f"{config.options.model} " + _NO_HEAD.format("mtp.fc.weight is not in its files"))
        if mesh.parallel.is_last:
            in_float16 = weights.dtype == torch.float16  # The head was trained in bfloat16, whose range is wider.
            quantization = Quantization.of_target(config)
            self._build(Builder(config, mesh, weights, quantization, target.cos_sin_caches, in_float16), target)

    def _build(self, build: Builder, target: Qwen3_5) -> None:
        config, prefix = target.config, "mtp.layers.0"
        self.embedding = target.input_embedding(build)
        self.embedding_norm = target.build_norm(build, "mtp.pre_fc_norm_embedding")
        self.hidden_norm = target.build_norm(build, "mtp.pre_fc_norm_hidden")
        self.fc = Linear(build, "mtp.fc", 2 * config.hidden_size, config.hidden_size)
        self.attention = GatedAttention(config, build, f"{prefix}.self_attn", bias=config.attention_bias)
        mlp = target.build_mlp(build, f"{prefix}.mlp")
        if isinstance(mlp, GatedMLP):
            mlp.saturates = build.dtype == torch.float16
        self.layer = DecoderLayer(config, build, prefix, self.attention, mlp, plus_one=True)
        self.norm = target.build_norm(build, "mtp.norm")
        self.use_head(target.head)
        self.use_caches(self.attention.paged_state, Spec((config.hidden_size,), build.dtype))
        self.token_bytes = (8 + 6 * build.dtype.itemsize) * config.hidden_size

    def hidden_states(self, step: Pass) -> Tensor:
        assert step.hidden is not None
        return step.hidden

    def store(self, step: Pass, earlier: Tensor) -> None:
        self.attention.store(self.layer.attention_norm(self._join(step.batch.ids, earlier)), step)

    def forward(self, step: Pass, carried: Tensor) -> tuple[Tensor, Tensor]:
        residual = self._join(step.batch.ids, carried)
        hidden = self.norm(residual, self.layer(residual, None, step))
        return hidden, hidden

    def _join(self, ids: Tensor, earlier: Tensor) -> Tensor:
        """The layer's float32 input, from each token and the hidden state of the position before it."""
        halves = self.embedding_norm(self.embedding.embed(ids)), self.hidden_norm(earlier.float())
        return self.fc(torch.cat(halves, dim=1), float32=True)
