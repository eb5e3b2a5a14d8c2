"""The one decoder. A family says how to build a layer, and this does the rest: embedding, pipeline stages and head.

The residual is float32. Attention and the MLP each return an update, which the next norm adds as it reads the residual.
The update is a `PartialSum`, so that the norm can do its all-reduce too. One that has been added already is None.
"""

import re
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from enfilade.runtime.config.model import ModelConfig
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.embedding import VocabParallelEmbedding
from enfilade.runtime.layers.norm import RMSNorm
from enfilade.runtime.layers.partial_sum import PendingUpdate, summed
from enfilade.runtime.layers.state import Pass, Spec
from enfilade.runtime.loader.formats.choice import has_matrix
from enfilade.runtime.models.base import Model, Taps

ConfigT = TypeVar("ConfigT", bound=ModelConfig)
_TEXT_TENSOR = re.compile(r"(?:model\.|language_model\.)*((embed_tokens|layers|norm|lm_head)\..*)")
"""The start of a name depends on the class that was saved: the base model, one with a head, or a multimodal one."""


class DecoderLayer(Layer):
    """A pre-norm transformer layer, from any attention and any MLP."""

    def __init__(
        self,
        config: ModelConfig,
        build: Builder,
        prefix: str,
        attention: Callable[[Tensor, Pass, Tensor], PendingUpdate],
        mlp: Callable[[Tensor, Tensor], PendingUpdate],
        *,
        plus_one: bool = False,
    ) -> None:
        super().__init__(prefix)

        def norm(name: str) -> RMSNorm:
            return RMSNorm(build, f"{prefix}.{name}", config.hidden_size, config.rms_norm_eps, plus_one=plus_one)

        self.attention_norm, self.attention = norm("input_layernorm"), attention
        self.mlp_norm, self.mlp = norm("post_attention_layernorm"), mlp

    def __call__(self, residual: Tensor, update: PendingUpdate, step: Pass) -> PendingUpdate:
        update = self.attention(self.attention_norm(residual, update), step, residual)
        return self.mlp(self.mlp_norm(residual, update), residual)


class Decoder(Model, Layer, Generic[ConfigT]):
    """A family sets `config_class` and writes `build_layer`. The other hooks are for what differs from Llama."""

    body_name = "model."
    """In the checkpoint, what comes before the embedding, the layers and the final norm."""
    embedding_name, head_name = "embed_tokens", "lm_head"
    residual_name = "residual"
    """Among the tensors that pass between stages."""

    def __init__(self, config: ConfigT, build: Builder, prefix: str = "") -> None:
        Layer.__init__(self, prefix)
        self.config, self.parallel = config, build.parallel
        self.cos_sin_caches = build.cos_sin_caches
        body = prefix + self.body_name
        self._embedding_prefix, head_prefix = self._table_names(
            build, body + self.embedding_name, prefix + self.head_name
        )
        self.tied = head_prefix == self._embedding_prefix

        if self.parallel.is_first:
            self.embedding = self._table(build, self._embedding_prefix)
        own_layers = self.parallel.layers(config.num_hidden_layers)
        self.layers = {index: self.build_layer(build, f"{body}layers.{index}", index) for index in own_layers}
        if self.parallel.is_last:
            self.norm = self.build_norm(build, f"{body}norm")
            if self.tied and self.parallel.is_first:
                self.head = self.embedding
            else:
                self.head = self._table(build, head_prefix, is_head=not self.tied)

        self.paged_state, self.row_state = self.all_state()
        self.intermediates = {self.residual_name: self.residual_spec()}
        self.token_bytes = config.activation_bytes(self.parallel.tp, build.dtype)

    @abstractmethod
    def build_layer(self, build: Builder, prefix: str, index: int) -> Callable[[Tensor, Any, Pass], Any]:
        """Layer `index`, whose tensors are under `prefix`.

        It is called with the residual, the previous layer's update and the pass. It adds that update to the residual,
        and returns its own.
        """

    def build_norm(self, build: Builder, prefix: str) -> Callable[[Tensor, Any], Tensor]:
        """The norm before the head."""
        return RMSNorm(build, prefix, self.config.hidden_size, self.config.rms_norm_eps)

    def embed(self, ids: Tensor) -> Tensor:
        """In float32."""
        embedded = self.embedding.embed(ids)
        return embedded if self.embedding_scale == 1 else embedded.mul_(self.embedding_scale)

    def forward(self, step: Pass, taps: Taps) -> Tensor | None:
        if self.parallel.is_first:
            embedded = self.embed(step.batch.ids)
            step.intermediates[self.residual_name] = self.start_residual(embedded)
            if -1 in taps:
                taps[-1](step, -1, embedded)
        residual, update = step.intermediates[self.residual_name], None
        for index, layer in self.layers.items():
            update = layer(residual, update, step)
            if index in taps:
                hidden_states, update = self.hidden_states(residual, update)
                taps[index](step, index, hidden_states)
        if self.parallel.is_last:
            return self.norm(residual, update)
        if update is not None:
            self.add_update(residual, update)
        return None

    # A family whose residual is not one vector for each token overrides these four.

    def residual_spec(self) -> Spec:
        return Spec((self.config.hidden_size,), torch.float32)

    def start_residual(self, embedded: Tensor) -> Tensor:
        return embedded

    def add_update(self, residual: Tensor, update: Any) -> None:
        """Only for the last update of a stage, before the residual is sent on. Layers add theirs in their norms."""
        residual += summed(update)

    def hidden_states(self, residual: Tensor, update: Any) -> tuple[Tensor, Any]:
        """A layer's output, for a drafter, and the update that is still pending afterwards."""
        return residual.clone() if update is None else residual + summed(update), update

    def holds(self, layer: int) -> bool:
        return self.parallel.is_first if layer == -1 else layer in self.layers

    def input_embedding(self, build: Builder) -> VocabParallelEmbedding:
        if self.parallel.is_first:
            return self.embedding
        return self.head if self.tied else self._table(build, self._embedding_prefix)

    def cache_bytes(self, context: float, page_size: int) -> float:
        return sum(layer.state_bytes_read(context, page_size) for layer in self.walk() if layer is not self)

    @classmethod
    def rename(cls, stored_name: str) -> str:
        if not (found := _TEXT_TENSOR.fullmatch(stored_name)):
            return stored_name
        return found[1] if found[2] == "lm_head" else cls.body_name + found[1]

    def ignores(self, name: str) -> bool:
        """Other towers and heads, such as a vision model, an MTP head or a trainer's value head."""
        if not (found := _TEXT_TENSOR.fullmatch(name)):
            return True
        depth = self.config.num_hidden_layers
        return found[1].startswith(tuple(f"layers.{depth + i}." for i in range(self.num_mtp_layers())))

    def num_mtp_layers(self) -> int:
        """How many layers the checkpoint may hold after the model's own, for multi-token prediction."""
        return 0

    def _table_names(self, build: Builder, embedding: str, head: str) -> tuple[str, str]:
        """Where the embedding and the head are read from. As in transformers, a stored head wins over tying."""
        if not self.config.tie_word_embeddings:
            return embedding, head
        if not has_matrix(build.weights, head):
            return embedding, embedding
        # Of tensors that share memory, safetensors' `save_model` keeps only the head.
        return (embedding if has_matrix(build.weights, embedding) else head), head

    def _table(self, build: Builder, prefix: str, *, is_head: bool = False) -> VocabParallelEmbedding:
        return VocabParallelEmbedding(build, prefix, self.config.vocab_size, self.config.hidden_size, is_head=is_head)
