"""What a model owes the runner. It declares its state and what it passes between stages; the runner does the rest."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from enfilade.kernels.layouts import Batch, Rows
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig, ModelInfo
from enfilade.runtime.layers.linear import VocabTable, Weights

FLOORS = "rows.floors"
"""In `Pass.state`: int32 [rows], the first position of which each row has the drafter's features."""


class Spec(NamedTuple):
    """One item of a tensor whose first dimension the runner chooses: a token, a page or a row."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def zeros(self, count: int, device: torch.device) -> Tensor:
        return torch.zeros(count, *self.shape, dtype=self.dtype, device=device)


class Pass(NamedTuple):
    """One step's trip through one stage."""

    batch: Batch
    intermediates: dict[str, Tensor]
    """What the stage before left, by name. What is here at the end goes to the next stage."""
    state: Mapping[str, Tensor]
    """The paged and per-row tensors and the scratch, by name."""
    rows: Rows | None = None
    """The runner always gives these. By the time of a drafter's `absorb`, they show the step's commit."""


Taps = Mapping[int, Callable[[Pass, int, Tensor], None]]
"""By layer, a function to call with the layer's number and the residual stream after it. -1 is the embedding."""


class Stateful:
    """The declarations that models and drafters share. Names must differ between the two."""

    intermediates: Mapping[str, Spec] = {}
    """For each token, what passes from stage to stage."""
    paged_state: Mapping[str, Spec] = {}
    """For each page. It grows with the sequence, is shared between equal prefixes, and rolls back with the length."""
    row_state: Mapping[str, Spec] = {}
    """For each row. A new owner finds zeros, or a prefix checkpoint. A row that has finished must not write it."""
    scratch: Mapping[str, Spec] = {}
    """For each sampled sequence. It is allocated once, and holds nothing from step to step."""
    token_bytes = 0
    """For `launch plan`: about the most activations that a prefill holds for each token. The engine measures them."""

    def ignores(self, name: str) -> bool:
        """Whether a tensor that no stage reads is harmless in its checkpoint."""
        return False

    def cache_bytes(self, context: float, page_size: int) -> float:
        """What a step reads of one row's state, for the byte floor."""
        paged, per_row = (sum(spec.bytes for spec in specs.values()) for specs in (self.paged_state, self.row_state))
        return paged * context / page_size + per_row


class Model(Stateful, ABC):
    """The layers of one stage and one shard."""

    head: VocabTable
    """On the last stage."""
    has_experts = False
    packs_cache = False
    """Whether its cache is quantised unless `kv_cache_dtype` says otherwise."""
    smallest_page = 1
    """`block_size` is raised to this."""
    config_defaults: Mapping[str, Any] = {}
    """What transformers assumes where config.json is silent."""

    @abstractmethod
    def __init__(self, config: EngineConfig, mesh: Mesh, weights: Weights) -> None: ...

    @classmethod
    def complete_config(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """config.json as the model reads it, from any of the ways in which it may have been saved."""
        return {**cls.config_defaults, **raw}

    @classmethod
    def rename(cls, stored_name: str) -> str:
        """The name under which the model reads a tensor, from any under which it may have been saved."""
        return stored_name

    @classmethod
    @abstractmethod
    def max_positions(cls, model: ModelInfo) -> int:
        """The longest sequence that the checkpoint allows."""

    @classmethod
    @abstractmethod
    def depth_and_width(cls, model: ModelInfo) -> tuple[int, int]:
        """The number of layers, and the width of the features that a drafter taps."""

    @abstractmethod
    def holds(self, layer: int) -> bool:
        """Whether this stage runs a layer. -1 is the embedding."""

    @abstractmethod
    def input_table(self, weights: Weights) -> VocabTable:
        """The embedding, for a drafter. A stage that has no copy reads one."""

    @abstractmethod
    def forward(self, step: Pass, taps: Taps) -> Tensor | None:
        """Run this stage's layers. The last stage returns the input of `logits` for every token."""

    @abstractmethod
    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """Fill `out`, float32 [tokens, vocabulary], the same on every shard."""
