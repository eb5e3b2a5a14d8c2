"""Layers whose weights are cut across a stage's shards. Each reads only its own slice of the checkpoint."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels import ops
from enfilade.parallel.collectives import Mesh

Kind = Literal["activations", "float32", "fp8", "fp8 scales", "fp4", "fp4 scales"]
"""What a tensor is read as. The first two are converted; the others are bytes, as they are stored."""
LONG_PRODUCT = 2048
"""With fewer rows, adding in the product gains nothing on an H100."""


class Weights(Protocol):
    """Where tensors come from: a checkpoint, a random generator, or a check that reads nothing."""

    device: torch.device
    dtype: torch.dtype

    def read(self, name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0) -> Tensor:
        """The tensor `name`, whose whole shape is `shape`, cut to `part` along `dim`."""

    def read_stack(
        self, names: Sequence[str], kind: Kind, shape: tuple[int, ...], part: range | None = None, dim: int = 0
    ) -> Tensor:
        """Tensors of one shape, each cut as by `read`, stacked."""

    def read_integers(self, name: str, shape: tuple[int, ...], below: int | None = None) -> Tensor:
        """A whole table of indices, as int64. With `below`, they are checked to be from 0 up to that."""

    def has(self, name: str) -> bool:
        """Whether there is a tensor that a checkpoint need not have."""


class Projection(NamedTuple):
    """A checkpoint's linear layer, its number of outputs, and the outputs that this shard computes."""

    name: str
    outputs: int
    part: range


def join(matrices: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, which on tensors with no data would spend seconds importing PyTorch's compiler."""
    first = matrices[0]
    if not first.is_meta:
        return torch.cat(list(matrices))
    return torch.empty(sum(map(len, matrices)), *first.shape[1:], dtype=first.dtype, device=first.device)


class ColumnLinear:
    """Projections of one input, fused into one product. Each shard computes some of the outputs."""

    def __init__(self, weights: Weights, inputs: int, projections: Sequence[Projection], bias: bool) -> None:
        self.weight = join([weights.read(f"{p.name}.weight", (p.outputs, inputs), p.part) for p in projections])
        self.bias = join([weights.read(f"{p.name}.bias", (p.outputs,), p.part) for p in projections]) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)

    def reorder(self, outputs: Tensor) -> None:
        self.weight, self.bias = self.weight[outputs], None if self.bias is None else self.bias[outputs]

    def gated(self, x: Tensor) -> Tensor:
        """`silu(first projection) * second projection`"""
        return ops.gated_linear(x, self.weight, self.bias)


class RowLinear:
    """A projection of an input that is cut across the shards. Every shard gets the whole sum."""

    def __init__(
        self, weights: Weights, mesh: Mesh, name: str, shape: tuple[int, int], part: range, bias: bool
    ) -> None:
        self.mesh = mesh
        self.weight = weights.read(f"{name}.weight", shape, part, dim=1)
        self.bias = weights.read(f"{name}.bias", shape[:1]) if bias and mesh.parallel.shard == 0 else None

    def __call__(self, x: Tensor, float32: bool = False) -> Tensor:
        out = x.new_empty(len(x), len(self.weight), dtype=torch.float32) if float32 else None
        return self.mesh.all_reduce(ops.linear(x, self.weight, self.bias, out))

    def update(self, x: Tensor, residual: Tensor | None) -> Tensor | None:
        """What is left to add to a float32 stream. A long product on one shard adds itself, and saves a round trip."""
        if residual is None or len(x) < LONG_PRODUCT or self.mesh.parallel.tp > 1 or self.bias is not None:
            return self(x)
        ops.add_linear(residual, x, self.weight)
        return None


class VocabTable:
    """An embedding or a head, cut by token id into equal shards. The last is padded with zeros."""

    def __init__(self, weights: Weights, mesh: Mesh, name: str, vocab_size: int, hidden_size: int) -> None:
        self.mesh, self.vocab_size = mesh, vocab_size
        size = -(-vocab_size // mesh.parallel.tp)
        self.first_id = size * mesh.parallel.shard
        part = range(min(self.first_id, vocab_size), min(self.first_id + size, vocab_size))
        weight = weights.read(f"{name}.weight", (vocab_size, hidden_size), part)
        self._own_ids, self.own_bytes = len(part), weight.nbytes
        self.weight = weight if len(part) == size else F.pad(weight, (0, 0, 0, size - len(part)))

    def embed(self, ids: Tensor) -> Tensor:
        """The float32 vectors of `ids`."""
        return self.mesh.all_reduce(ops.embed(ids, self.weight, self.first_id))

    def own_logits(self, x: Tensor, out: Tensor) -> Tensor:
        """The logits of this shard's ids, from `first_id` on. `out` is float32, and as wide as the padded shard."""
        return ops.linear(x, self.weight, out=out)[:, : self._own_ids]

    def logits(self, x: Tensor, out: Tensor) -> Tensor:
        """Fill the float32 `out` with logits over the whole vocabulary, the same on every shard."""
        if self.mesh.parallel.tp == 1:
            return ops.linear(x, self.weight, out=out)
        own = ops.linear(x, self.weight, out=out.new_empty(len(x), len(self.weight)))
        return out.copy_(self.mesh.all_gather(own).transpose(0, 1).flatten(1)[:, : self.vocab_size])
