"""A drafter's first layer, `fc`, across ranks.

It is linear in the tapped features. So each stage applies the columns of the taps that it holds and passes on one
float32 sum. Under TP that sum is partial on each shard, and the last stage reduces it once.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.linear import Linear
from enfilade.runtime.layers.state import Pass, Spec
from enfilade.runtime.models.base import Model

TapNorm = Literal["none", "each", "joined"]
"""The RMS norm before `fc`: one on each tap (`fc_norm`), or one over all of them (`input_norm`)."""
_SUM, _MEAN_SQUARE = "drafter.features", "drafter.mean_square"


class FeatureSum(Layer):
    """`taps` are the target's layers, in the order of `fc`'s columns. A layer may be tapped twice."""

    def __init__(
        self,
        build: Builder,
        prefix: str,
        target: Model,
        taps: Sequence[int],
        outputs: int,
        norm: TapNorm = "none",
        eps: float = 0,
    ) -> None:
        super().__init__(prefix)
        _, width = target.depth_and_width(build.engine.model)
        self.mesh, self.dtype, self.taps, self.norm, self.eps = build.mesh, build.dtype, taps, norm, eps
        self.columns, inputs = build.parallel.columns(width), len(taps) * width
        self.intermediates = {_SUM: Spec((outputs,), torch.float32, partial_sum=True)}
        self.token_bytes = torch.float32.itemsize * outputs
        if norm == "joined":
            self.intermediates[_MEAN_SQUARE] = Spec((1,), torch.float32)

        self.projections: dict[int, Linear] = {}
        """By the tap's place, for the taps of this stage."""
        self.gains: dict[int, Tensor] = {}
        for place in (place for place, layer in enumerate(taps) if target.holds(layer)):
            first = place * width
            own = range(first + self.columns.start, first + self.columns.stop)
            self.projections[place] = Linear(build, f"{prefix}.fc", inputs, outputs, part=own, dim=1)
            if norm == "each":
                self.gains[place] = build.weights.read(f"{prefix}.fc_norm.{place}.weight", (width,))
            elif norm == "joined":
                name = f"{prefix}.input_norm.weight"
                self.gains[place] = build.weights.read(name, (inputs,), range(first, first + width))

    def add(self, step: Pass, layer: int, residual: Tensor) -> None:
        """Fold a layer's output into the sum."""
        total = step.intermediates[_SUM]
        for place in (place for place, tapped in enumerate(self.taps) if tapped == layer):
            x = residual if self.norm == "none" else ops.add_norm(residual, None, self.gains[place], self.eps)
            x = x[:, self.columns.start : self.columns.stop]
            if self.dtype == torch.float16 and self.norm == "none":
                x = x.clamp(-65504, 65504)
            projected = self.projections[place](x.to(self.dtype).contiguous(), out=torch.empty_like(total))
            if self.norm == "joined":
                # No stage sees all the taps. Each was normed alone, to fit in 16 bits, and gets its size back here.
                mean_square = residual.square().mean(1, keepdim=True).add_(self.eps)
                projected *= mean_square.sqrt()
                step.intermediates[_MEAN_SQUARE].add_(mean_square, alpha=1 / len(self.taps))
            total += projected

    def whole(self, step: Pass) -> Tensor:
        """On the last stage: `fc`'s output for each token, in float32."""
        total = self.mesh.all_reduce(step.intermediates[_SUM])
        return total * step.intermediates[_MEAN_SQUARE].rsqrt() if self.norm == "joined" else total
