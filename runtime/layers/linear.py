"""Linear layers, for every weight format. Under tensor parallelism each rank reads only its slice of the matrix."""

from collections.abc import Sequence
from copy import copy
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.formats import Layout, Matrix, rounds_activations
from enfilade.kernels.invariant.reference.arithmetic import INVARIANT
from enfilade.kernels.layouts import Activation, Leaves
from enfilade.kernels.reference.arithmetic import PYTORCH
from enfilade.kernels.reference.dense import activate
from enfilade.parallel.leaves import halve_columns
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.partial_sum import PartialSum
from enfilade.runtime.loader.matrices import Shard, aligned, load_matrix, margins, select_rows

FUSED_ADD_ROWS = 2048
"""From this many rows on, a matmul adds itself to the residual. With fewer, that gains nothing on an H100."""
_SHUFFLED_INPUTS = 64
"""Before Hopper, Triton adds a packed weight's inputs out of order within each run of this many. So that every shard
has the same runs, an invariant layout's shard starts with one."""


class Projection(NamedTuple):
    """One of the checkpoint's linear layers, as a part of a `ColumnParallelLinear`."""

    name: str
    outputs: int
    part: range | None = None
    """The outputs that this rank computes. None is all."""
    padding: tuple[int, int] = (0, 0)
    """How many outputs of zero come before and after them."""


class Linear(Layer):
    """`x @ weight.T + bias`, with the whole matrix or with the slice `part` of it along `dim`. It sends nothing."""

    matrices: list[Matrix]
    """One, or for merged projections one for each run of them that has the same format."""
    bias: Tensor | None
    padding: tuple[int, int]
    """A packed weight may hold more inputs than the rank's own. They meet this many zeros before and after x."""

    def __init__(
        self,
        build: Builder,
        prefix: str,
        inputs: int,
        outputs: int,
        *,
        bias: bool = False,
        part: range | None = None,
        dim: int = 0,
    ) -> None:
        super().__init__(prefix)
        own_outputs, own_inputs = (part, None) if dim == 0 else (None, part)
        self._load(build, inputs, [Projection(prefix, outputs, own_outputs)], bias, own_inputs)

    @property
    def weight(self) -> Matrix:
        """For the kernels that take the layer as one matrix."""
        if len(self.matrices) > 1:
            raise ConfigError(f"the projections of {self.prefix} must all have the same format")
        return self.matrices[0]

    @property
    def outputs(self) -> int:
        return sum(matrix.shape[0] for matrix in self.matrices)

    def __call__(self, x: Tensor, out: Tensor | None = None, *, groups: int = 1, float32: bool = False) -> Tensor:
        """The arguments are those of `ops.linear`."""
        x = self._padded(x, groups)
        if len(self.matrices) == 1:
            return ops.linear(x, self.matrices[0], self.bias, out, groups=groups, float32=float32)
        if out is None:
            out = x.new_empty(len(x), self.outputs, dtype=torch.float32 if float32 else x.dtype)
        # The last is the smallest, such as DeltaNet's gates. While it runs, a larger one starts to read its weight.
        for matrix, (start, stop) in reversed(list(zip(self.matrices, self._bounds(), strict=True))):
            ops.linear(x, matrix, None if self.bias is None else self.bias[start:stop], out[:, start:stop])
        return out

    def after_norm(self, x: Tensor, norm: Tensor, eps: float) -> Tensor:
        """The layer's output for the RMS norm of x."""
        if self._is_one_matmul():
            return ops.norm_linear(x, norm, eps, self.weight)
        return self(ops.add_norm(x.float().contiguous(), None, norm, eps))

    def beside(self, other: "Linear", x: Tensor) -> tuple[Tensor, Tensor]:
        """This layer's output, and in float32 the other's."""
        if self._is_one_matmul() and other._is_one_matmul() and isinstance(other.weight, Tensor):
            return ops.linear_pair(x, self.weight, other.weight)
        return self(x), other(x, float32=True)

    def select_outputs(self, outputs: range) -> Self:
        """A layer that computes only some of this one's projections, from the same memory."""
        view = copy(self)
        view.matrices = []
        for matrix, (start, stop) in zip(self.matrices, self._bounds(), strict=True):
            if rows := range(max(outputs.start, start) - start, min(outputs.stop, stop) - start):
                view.matrices.append(select_rows(matrix, rows))
        view.bias = None if self.bias is None else self.bias[outputs.start : outputs.stop]
        return view

    def _load(
        self,
        build: Builder,
        inputs: int,
        projections: Sequence[Projection],
        bias: bool,
        columns: range | None = None,
        cuts: Leaves = (),
    ) -> None:
        formats = {
            name: build.format_of(name, outputs, inputs) for name, outputs in dict(p[:2] for p in projections).items()
        }
        shards: list[Shard] = []
        for name, outputs, part, padding in projections:
            rows = range(outputs) if part is None else part
            shards += Shard(name, formats[name], (outputs, inputs), rows).padded(*padding)
        own = range(inputs) if columns is None else columns
        held = aligned(own, list(formats.values()))
        if cuts and any(each.layout is not Layout.PLAIN for each in formats.values()):
            held = range(held.start - held.start % _SHUFFLED_INPUTS, held.stop)
        runs = groupby(
            shards, key=lambda shard: (shard.format.layout, shard.format.group, shard.format.fp8_activations)
        )
        self.matrices = [load_matrix(build.weights, list(run), held, cuts) for _, run in runs]
        self.padding = margins(own, held)
        self.bias = _read_bias(build, shards) if bias else None

    def _is_one_matmul(self) -> bool:
        return len(self.matrices) == 1 and self.bias is None and not any(self.padding)

    def _padded(self, x: Tensor, groups: int = 1) -> Tensor:
        return F.pad(x.unflatten(1, (groups, -1)), self.padding).flatten(1) if any(self.padding) else x

    def _bounds(self) -> list[tuple[int, int]]:
        """The first output of each matrix, and the one after its last."""
        return list(pairwise(accumulate((matrix.shape[0] for matrix in self.matrices), initial=0)))


def _read_bias(build: Builder, shards: Sequence[Shard]) -> Tensor:
    bias = torch.zeros(sum(len(shard.rows) for shard in shards), dtype=build.dtype, device=build.weights.device)
    for shard, target in zip(shards, bias.split([len(shard.rows) for shard in shards]), strict=True):
        if not shard.is_padding:
            target.copy_(build.weights.read(f"{shard.name}.bias", shard.shape[:1], shard.rows))
    return bias


class ColumnParallelLinear(Linear):
    """Several projections of one input, such as Q, K and V, merged into one matmul. Ranks divide their outputs."""

    def __init__(
        self, build: Builder, prefix: str, inputs: int, projections: Sequence[Projection], *, bias: bool = False
    ) -> None:
        self.prefix = prefix
        self.arithmetic = INVARIANT if build.parallel.invariant else PYTORCH
        self._load(build, inputs, projections, bias)

    def gated(self, x: Tensor, activation: Activation = Activation.SILU) -> Tensor:
        """The `activation` of a gate and an up projection, in one kernel if they have the same format."""
        if len(self.matrices) == 1:
            return ops.gated_linear(self._padded(x), self.matrices[0], self.bias, activation)
        gate, up = self(x, float32=True).chunk(2, dim=1)
        return activate(gate, up, activation, self.arithmetic).to(x.dtype)


class RowParallelLinear(Linear):
    """Ranks divide the inputs, of which this one has `part`. An all-reduce gives every rank the whole result.

    `leaves` are those of all the inputs, by default as for `ParallelState.columns`. In an invariant layout they set the
    order of the sum, and the result is always a new float32 tensor.
    """

    def __init__(
        self,
        build: Builder,
        prefix: str,
        inputs: int,
        outputs: int,
        part: range,
        *,
        bias: bool = False,
        leaves: Leaves = (),
    ) -> None:
        self.prefix, self.mesh, self.float32_updates = prefix, build.mesh, build.float32_updates
        cuts = (leaves or halve_columns(inputs)) if build.parallel.invariant else ()
        if cuts and range(part.start, min(part.stop, inputs)) != build.parallel.part_of(cuts):
            raise ConfigError(f"batch_invariant needs {prefix} to be cut between its leaves")
        adds_bias = bias and build.parallel.shard == 0  # Or the all-reduce would count it once for each rank.
        self._load(build, inputs, [Projection(prefix, outputs)], adds_bias, part, cuts)
        self.leaves = build.parallel.own_leaves(cuts, part.start - self.padding[0])

    def __call__(self, x: Tensor, out: Tensor | None = None, *, groups: int = 1, float32: bool = False) -> Tensor:
        return self.partial(x, out, groups=groups, float32=float32).total()

    def partial(self, x: Tensor, out: Tensor | None = None, *, groups: int = 1, float32: bool = False) -> PartialSum:
        """The result before its all-reduce."""
        if self.leaves:
            return PartialSum(self.mesh, self._sum_of_leaves(x))
        return PartialSum(self.mesh, super().__call__(x, out, groups=groups, float32=float32))

    def update(self, x: Tensor, residual: Tensor | None) -> PartialSum | None:
        """The update for the float32 `residual`. In a long prefill the matmul adds it there, and this returns None.

        With no `residual`, the update is always returned.
        """
        if self.leaves:
            return self.partial(x)
        is_whole_sum = self.mesh.parallel.tp == 1 and self.bias is None
        can_fuse = len(x) >= FUSED_ADD_ROWS and not rounds_activations(self.weight, len(x))
        if residual is not None and is_whole_sum and can_fuse:
            ops.add_linear(residual, self._padded(x), self.weight)
            return None
        return self.partial(x, x.new_empty(len(x), self.outputs, dtype=torch.float32) if self.float32_updates else None)

    def _sum_of_leaves(self, x: Tensor) -> Tensor:
        if self.leaves[0] == self.leaves[-1]:
            return x.new_zeros(len(x), self.outputs, dtype=torch.float32)
        return ops.tree_linear(self._padded(x), self.weight, self.bias, self.leaves)
