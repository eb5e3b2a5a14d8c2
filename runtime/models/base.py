"""What the runner needs of a model. The model declares its state and what it sends between stages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig, ModelInfo
from enfilade.runtime.config.model import ModelConfig
from enfilade.runtime.layers.base import Builder, state_bytes
from enfilade.runtime.layers.embedding import VocabParallelEmbedding
from enfilade.runtime.layers.state import Pass, Spec
from enfilade.runtime.loader.formats.choice import Quantization
from enfilade.runtime.loader.weights import Weights

FLOORS = "rows.floors"
"""In `Pass.state`: int32 [rows], each row's first valid position. The drafter's windows hold nothing before it."""
Taps = Mapping[int, Callable[[Pass, int, Tensor], None]]
"""How a drafter reads hidden states: by layer, a function of the layer's number and its output. -1 is the embedding."""


class Stateful:
    """The tensors that the runner allocates for a model or a drafter. Their names must differ between the two."""

    intermediates: Mapping[str, Spec] = {}
    """For each token, what one pipeline stage sends to the next."""
    paged_state: Mapping[str, Spec] = {}
    """For each page of the KV cache. It grows with the sequence, and requests with equal prefixes share it."""
    row_state: Mapping[str, Spec] = {}
    """For each request's row. A new request finds zeros or a prefix snapshot. A finished row must not be written."""
    scratch: Mapping[str, Spec] = {}
    """For each sampled sequence. It is allocated once, and holds nothing from step to step."""
    token_bytes = 0
    """For `launch plan`: about the most activations that a prefill holds for each token. The engine measures them."""

    def ignores(self, name: str) -> bool:
        """Whether a tensor of the checkpoint that no rank reads is harmless. Any other is refused."""
        return False

    def cache_bytes(self, context: float, page_size: int) -> float:
        """What a step reads of one request's state, for the byte floor."""
        return state_bytes(self.paged_state, self.row_state, context, page_size)


class Model(Stateful, ABC):
    """One rank's share of a model: its stage's layers, and its shard of each. Families subclass `Decoder`."""

    config_class: ClassVar[type[ModelConfig]]
    head: VocabParallelEmbedding
    """On the last stage."""
    embedding_scale = 1.0
    """What multiplies the rows of its embedding table, for the model and for a drafter that borrows the table."""
    overflows_float16 = False
    """Whether its updates can pass float16's range. In float16 they are then made and summed in float32."""
    packs_cache = False
    """Whether its cache is quantised unless `kv_cache_dtype` says otherwise."""
    smallest_page = 1
    """`block_size` is raised to this."""

    @abstractmethod
    def __init__(self, config: Any, build: Builder, prefix: str = "") -> None:
        """`config` is a `config_class`. `prefix` goes before every name that is read from the checkpoint."""

    @classmethod
    def load(cls, engine: EngineConfig, mesh: Mesh, weights: Weights) -> Self:
        """The engine's target model."""
        return cls.build(engine.model, Builder(engine, mesh, weights, Quantization.of_target(engine)))

    @classmethod
    def build(cls, model: ModelInfo, build: Builder, prefix: str = "") -> Self:
        float32_updates = cls.overflows_float16 and build.dtype == torch.float16
        return cls(cls.config_class.read(model.raw), replace(build, float32_updates=float32_updates), prefix)

    @classmethod
    def complete_config(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """config.json as `config_class` reads it, from any of the ways in which it may have been saved."""
        return raw

    @classmethod
    def rename(cls, stored_name: str) -> str:
        """The name under which the model reads a tensor, from any under which it may have been saved."""
        return stored_name

    @classmethod
    def draft_method(cls, model: ModelInfo) -> str | None:
        """The speculative method of the draft head inside the checkpoint, if there is one."""
        return None

    @classmethod
    def has_experts(cls, model: ModelInfo) -> bool:
        return cls.config_class.read(model.raw).has_experts

    @classmethod
    def max_positions(cls, model: ModelInfo) -> int:
        """The longest sequence that the checkpoint allows."""
        return cls.config_class.read(model.raw).max_positions

    @classmethod
    def depth_and_width(cls, model: ModelInfo) -> tuple[int, int]:
        """The number of layers, and the width of the hidden states that a drafter reads."""
        config = cls.config_class.read(model.raw)
        return config.num_hidden_layers, config.hidden_size

    @abstractmethod
    def holds(self, layer: int) -> bool:
        """Whether this stage runs a layer. -1 is the embedding."""

    @abstractmethod
    def input_embedding(self, build: Builder) -> VocabParallelEmbedding:
        """For a drafter on the last stage, which reads a copy if it has none."""

    @abstractmethod
    def forward(self, step: Pass, taps: Taps) -> Tensor | None:
        """Run this stage's layers. The last stage returns the input of `logits` for every token."""

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """Fill the float32 `out` as the head does: with this shard's logits, or with the whole vocabulary's."""
        return self.head.logits(hidden, out)
