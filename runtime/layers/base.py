"""What every layer is, and what it is built from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from enfilade.kernels.formats import Layout
from enfilade.kernels.layouts import Leaves
from enfilade.kernels.reference.weights import dequantize
from enfilade.parallel.collectives import Mesh
from enfilade.parallel.leaves import halve_columns
from enfilade.parallel.topology import ParallelState, scaled, split
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.layers.rope import Rope
from enfilade.runtime.layers.state import Spec
from enfilade.runtime.loader.formats.base import WHOLE, Format, ceil_div
from enfilade.runtime.loader.formats.choice import Quantization
from enfilade.runtime.loader.matrices import Shard, aligned, load_matrix
from enfilade.runtime.loader.weights import Weights

_UNEVEN = 1.04
"""How much larger than need be the largest shard may be, so that no cut goes through a group of scales."""


@dataclass(frozen=True)
class Builder:
    """All that a layer's constructor needs beside its sizes. Never keep one: it holds the checkpoint's files open."""

    engine: EngineConfig
    mesh: Mesh
    weights: Weights
    quantization: Quantization = field(default_factory=Quantization)
    cos_sin_caches: dict[str, Tensor] = field(default_factory=dict)
    float32_updates: bool = False
    """Whether attention, MLPs and experts return float32, and not the activations' type."""
    one_stage: bool = False
    """Whether the whole model is built on this stage, as a draft model is."""

    @property
    def parallel(self) -> ParallelState:
        parallel = self.mesh.parallel
        return replace(parallel, pp=1, rank=parallel.shard, partition=(), tail=0) if self.one_stage else parallel

    @property
    def dtype(self) -> torch.dtype:
        return self.weights.dtype

    @property
    def page_size(self) -> int:
        return self.engine.options.block_size

    def unquantized(self) -> "Builder":
        """For the matrices that stay in 16 bits, unless the checkpoint's own tensors are quantised."""
        return replace(self, quantization=replace(self.quantization, only_stored=True))

    def format_of(self, name: str, outputs: int, inputs: int) -> Format:
        return self.quantization.format_of(self.weights, name, (outputs, inputs))

    def read_decoded(self, name: str, outputs: int, inputs: int) -> Tensor:
        """A small matrix in the activations' type, however it is stored. It is for kernels that take no packed one."""
        stored = self.unquantized().format_of(name, outputs, inputs)
        shard = Shard(name, stored, (outputs, inputs), range(outputs))
        matrix = load_matrix(self.weights, [shard], aligned(range(inputs), [stored]))
        if isinstance(matrix, Tensor):
            return matrix
        decoded = torch.empty(outputs, inputs, dtype=self.dtype, device=self.weights.device)
        return decoded if decoded.is_meta else decoded.copy_(dequantize(matrix)[:, :inputs])

    def shard_of(self, width: int, down: Format, among: ParallelState | None = None) -> range:
        """This rank's part of an MLP's width, cut where it suits the format of the down projection.

        `among` is a smaller group of ranks.
        """
        parallel = among or self.parallel
        if parallel.invariant:
            return parallel.part_of(mlp_leaves(width, down))
        if down.layout is Layout.PLAIN or ceil_div(width, down.alignment) < parallel.tp:
            return parallel.columns(width)

        def largest_shard(unit: int) -> int:
            return ceil_div(ceil_div(width, unit), parallel.tp) * unit

        unit, largest_unit = down.alignment, 32 if down.group == WHOLE else down.group
        while largest_unit % (2 * unit) == 0 and ceil_div(width, 2 * unit) >= parallel.tp:
            if largest_shard(2 * unit) > _UNEVEN * largest_shard(down.alignment):
                break
            unit *= 2
        part = scaled(split(ceil_div(width, unit), parallel.tp)[parallel.shard], unit)
        return range(part.start, min(part.stop, width))

    def cos_sin_cache(self, rope: Rope, head_size: int, extra_positions: int = 0) -> Tensor:
        """Layers with the same RoPE share one table. A drafter's last block needs positions past the context."""
        positions = self.engine.max_model_len + extra_positions
        key = repr((rope, head_size, positions))
        if key not in self.cos_sin_caches:
            self.cos_sin_caches[key] = rope.table(positions, head_size, self.weights.device)
        return self.cos_sin_caches[key]

    def query_scales(self, rope: Rope) -> Tensor:
        """`Rope.query_scales` for the whole context. Layers share it, as they do the cosines and sines."""
        key = repr((rope, "query scales"))
        if key not in self.cos_sin_caches:
            self.cos_sin_caches[key] = rope.query_scales(self.engine.max_model_len, self.weights.device)
        return self.cos_sin_caches[key]


def mlp_leaves(width: int, down: Format) -> Leaves:
    """The leaves of an MLP's width, for the format of its down projection."""
    return halve_columns(width, down.alignment, down.group if down.group < width else 1)


class Layer:
    """Like `torch.nn.Module`, for inference. A layer owns its parameters, its shard of them, and its state.

    Its constructor reads this rank's slices of the tensors under `prefix` in the checkpoint. That one pass also checks
    a checkpoint, makes dummy weights and counts bytes, depending on the builder's `weights`. Attributes that are
    tensors are its parameters, and those that are layers, or lists or dictionaries of layers, are its children.
    """

    paged_state: Mapping[str, Spec] = {}
    """For each page of the KV cache. It grows with the sequence, and requests with equal prefixes share it."""
    row_state: Mapping[str, Spec] = {}
    """For each request's row. A new request finds zeros or a prefix snapshot. A finished row must not be written."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def walk(self) -> Iterator["Layer"]:
        """This layer and all below it. One that is held twice, such as a tied head, comes once."""
        found = {self: None}
        for _, value in _leaves("", list(vars(self).values())):
            if isinstance(value, Layer):
                found |= dict.fromkeys(value.walk())
        return iter(found)

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor of this layer and of those below it, under its layer's prefix and its attribute's name."""
        for layer in self.walk():
            for name, value in _leaves(layer.prefix, vars(layer)):
                if isinstance(value, Tensor):
                    yield name, value

    def all_state(self) -> tuple[dict[str, Spec], dict[str, Spec]]:
        """The paged state and the per-row state of this layer and of those below it."""
        layers = list(self.walk())
        paged = {name: spec for layer in layers for name, spec in layer.paged_state.items()}
        per_row = {name: spec for layer in layers for name, spec in layer.row_state.items()}
        return paged, per_row

    def state_bytes_read(self, context: float, page_size: int) -> float:
        """What one decode step reads of this layer's own state for one request. The byte floor adds these up."""
        return state_bytes(self.paged_state, self.row_state, context, page_size)


def state_bytes(paged: Mapping[str, Spec], per_row: Mapping[str, Spec], context: float, page_size: int) -> float:
    """All the state that one request with `context` tokens still reads."""
    paged_bytes = sum(spec.bytes * min(context, spec.window or context) for spec in paged.values()) / page_size
    return paged_bytes + sum(spec.bytes for spec in per_row.values())


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What is inside nested lists, tuples and dictionaries, each with its dotted path."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield name, value
        return
    for key, each in value.items():
        yield from _leaves(f"{name}.{key}".lstrip("."), each)
