"""How a layer declares the tensors that the runner allocates for it, and how it gets them in each step."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels.layouts import Batch, Rows, Tokens
from enfilade.parallel.collectives import Mesh
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.layers.sampler import Sampler


class Spec(NamedTuple):
    """The shape and type of one item of a tensor. The runner adds the first dimension: tokens, pages or rows."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    window: int = 0
    """For paged state: a token reads only this many of the latest tokens, itself included. With 0 it reads them all."""
    partial_sum: bool = False
    """For a tensor that passes between stages: its value is the sum over the shards. Otherwise all hold the same."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def zeros(self, count: int, device: torch.device) -> Tensor:
        return torch.zeros(count, *self.shape, dtype=self.dtype, device=device)


class Pass(NamedTuple):
    """One forward pass through one pipeline stage. It is what vLLM calls the forward context, passed explicitly."""

    batch: Batch
    intermediates: dict[str, Tensor]
    """The tensors that the previous stage sent, by name. What is here at the end goes to the next stage."""
    state: Mapping[str, Tensor]
    """The KV cache, the per-row state and the scratch buffers, under the names that layers declared."""
    rows: Rows | None = None
    """The requests' rows. The runner always gives them. In a drafter's `absorb` they hold the step's new tokens."""
    tokens: Tokens | None = None
    """Each token's row and position. A model whose kernels need them computes them once, for all its layers."""
    window_batches: Mapping[str, Batch] = {}
    """For each cache with a window: `batch`, with the page table and the slots of that cache's group."""
    hidden: Tensor | None = None
    """For a drafter's `absorb`: the target's output for every token, after its final norm."""
    proposes: bool = False
    """For a drafter's `absorb`: whether `propose` follows it in this step."""
    sampler: Sampler = Sampler(Mesh(ParallelState()))
    """For a drafter's `propose`: the target's, which also takes a shard's logits."""

    def batch_for(self, name: str) -> Batch:
        """The batch whose `page_table` and `slots` address the paged state `name`."""
        return self.window_batches.get(name, self.batch)
