"""What every part of the network is built from, and what it is run with."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels.formats import ROTARY, index_key_bytes, key_bytes
from enfilade.kernels.layouts import Batch, HyperConnection, Tokens
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.layers.linear import Weights
from enfilade.runtime.loader.formats import PackedWeights
from enfilade.runtime.models.base import Spec
from enfilade.runtime.models.deepseek.config import Geometry


class Walk(NamedTuple):
    """The tokens that pass through some layers."""

    ids: Tensor
    tokens: Tokens
    batch: Batch
    state: Mapping[str, Tensor]
    block: bool = False
    """Whether each sequence is a drafter's block, which sees all of itself and is not stored."""
    floors: Tensor | None = None
    """For a draft head: each row's windows hold nothing below this position."""


class Parts:
    """Reads tensors, and gathers the state that the layers declare."""

    def __init__(self, config: EngineConfig, mesh: Mesh, weights: Weights) -> None:
        self.config, self.mesh, self.weights = config, mesh, weights
        self.geometry = Geometry.from_config(config.model.raw)
        self.packed = PackedWeights(weights, self.geometry.quantised)
        self.paged_state: dict[str, Spec] = {}
        self.row_state: dict[str, Spec] = {}
        self.rotations: dict[bool, Tensor] = {}

    def float32(self, name: str, shape: tuple[int, ...], part: range | None = None) -> Tensor:
        return self.weights.read_stack([name], "float32", shape, part)[0]

    def norm(self, name: str, size: int | None = None) -> Tensor:
        return self.weights.read(f"{name}.weight", (size or self.geometry.hidden,))

    def hyper(self, name: str, norm: str, head: bool = False) -> HyperConnection:
        g = self.geometry
        mixes = g.streams if head else g.streams * (g.streams + 2)
        fn, base = self.float32(f"{name}_fn", (mixes, g.streams * g.hidden)), self.float32(f"{name}_base", (mixes,))
        scale = self.float32(f"{name}_scale", (1 if head else 3,))
        return HyperConnection(fn, base, scale, self.norm(norm), g.eps, g.gate_eps, g.iterations)

    def cos_sin_cache(self, compressed: bool) -> Tensor:
        """One table for all layers of a kind. A drafter's last block reaches past the end of the context."""
        if compressed not in self.rotations:
            rope = self.geometry.compressed_rope if compressed else self.geometry.window_rope
            self.rotations[compressed] = rope.table(self.config.max_model_len + 64, ROTARY, self.weights.device)
        return self.rotations[compressed]

    def keys(self, count: int, indexes: bool = False) -> Spec:
        size = self.geometry.index_size if indexes else self.geometry.head_size
        if self.config.options.kv_cache_dtype == "unquantized":
            return Spec((count, size), self.weights.dtype)
        return Spec((count, index_key_bytes(size) if indexes else key_bytes(size)), torch.uint8)

    def ring(self, span: int) -> int:
        """A ring also has room for a round's drafts, which would otherwise overwrite what a retry needs."""
        return span + self.config.max_drafts
