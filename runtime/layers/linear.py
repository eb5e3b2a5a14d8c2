"""Linear layers, for every weight format. Under tensor parallelism each rank reads only its slice of the matrix."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple, Self

from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.formats import Matrix
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.loader.formats import LinearFormat, Shard, concatenate

FUSED_ADD_ROWS = 2048
"""From this many rows on, a matmul adds itself to the residual. With fewer, that gains nothing on an H100."""


class Linear(Layer):
    """`x @ weight.T + bias`, with the whole matrix or with the slice `part` of it along `dim`. It sends nothing."""

    weight: Matrix
    bias: Tensor | None
    format: LinearFormat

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
        self.format = build.quantization.linear_format(build.weights, prefix)
        self.weight = self.format.read(build.weights, prefix, Shard((outputs, inputs), part, dim))
        own_outputs = part if dim == 0 else None
        self.bias = build.weights.read(f"{prefix}.bias", (outputs,), own_outputs) if bias else None

    def __call__(self, x: Tensor, out: Tensor | None = None, *, groups: int = 1, float32: bool = False) -> Tensor:
        """The arguments are those of `ops.linear`."""
        return ops.linear(x, self.weight, self.bias, out, groups=groups, float32=float32)

    def select_outputs(self, outputs: range) -> Self:
        """A layer that computes only some of this one's outputs, from the same memory."""
        view = copy(self)
        view.weight = self.format.select_outputs(self.weight, outputs)
        view.bias = None if self.bias is None else self.bias[outputs.start : outputs.stop]
        return view


class Projection(NamedTuple):
    """One of the checkpoint's linear layers, as a part of a `ColumnParallelLinear`."""

    name: str
    outputs: int
    part: range | None = None
    """The outputs that this rank computes. None is all."""


class ColumnParallelLinear(Linear):
    """Several projections of one input, such as Q, K and V, merged into one matmul. Ranks divide their outputs."""

    def __init__(
        self, build: Builder, prefix: str, inputs: int, projections: Sequence[Projection], *, bias: bool = False
    ) -> None:
        self.prefix = prefix
        parts = [Linear(build, name, inputs, outputs, bias=bias, part=part) for name, outputs, part in projections]
        self.format = parts[0].format
        if any(part.format is not self.format for part in parts):
            names = " and ".join(projection.name for projection in projections)
            raise ConfigError(f"{names} must all be quantised, or none of them")
        self.weight = self.format.concatenate([part.weight for part in parts])
        self.bias = concatenate([part.bias for part in parts if part.bias is not None]) if bias else None

    def silu_and_mul(self, x: Tensor) -> Tensor:
        """`silu(first projection) * second projection`, in one kernel."""
        return ops.gated_linear(x, self.weight, self.bias)


class RowParallelLinear(Linear):
    """Ranks divide the inputs, of which this one has `part`. An all-reduce gives every rank the whole result."""

    def __init__(
        self, build: Builder, prefix: str, inputs: int, outputs: int, part: range, *, bias: bool = False
    ) -> None:
        adds_bias = bias and build.parallel.shard == 0  # Or the all-reduce would count it once for each rank.
        super().__init__(build, prefix, inputs, outputs, bias=adds_bias, part=part, dim=1)
        self.mesh, self.outputs = build.mesh, outputs

    def __call__(self, x: Tensor, out: Tensor | None = None, *, groups: int = 1, float32: bool = False) -> Tensor:
        return self.mesh.all_reduce(super().__call__(x, out, groups=groups, float32=float32))

    def update(self, x: Tensor, residual: Tensor | None) -> Tensor | None:
        """The update for the float32 `residual`. In a long prefill the matmul adds it there, and this returns None.

        With no `residual`, the update is always returned.
        """
        is_whole_sum = self.mesh.parallel.tp == 1 and self.bias is None
        if residual is not None and is_whole_sum and len(x) >= FUSED_ADD_ROWS and isinstance(self.weight, Tensor):
            ops.add_linear(residual, x, self.weight)
            return None
        return self(x)
