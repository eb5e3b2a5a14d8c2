"""A sublayer's output before its all-reduce, which the norm that takes it can then do in its own kernel."""

from torch import Tensor

from enfilade.kernels import ops
from enfilade.parallel.collectives import Mesh


class PartialSum:
    """This shard's part of a sum over the stage's shards, all of which must use it in the same way.

    It is not a tensor, even on one shard, so code that forgets the sum fails in any layout.
    """

    def __init__(self, mesh: Mesh, part: Tensor) -> None:
        self._mesh = mesh
        self._values = part
        self._is_summed = False

    def total(self) -> Tensor:
        """The sum. Only the first call communicates."""
        if not self._is_summed:
            self._values, self._is_summed = self._mesh.all_reduce(self._values), True
        return self._values

    def add_norm(self, residual: Tensor, weight: Tensor, eps: float, *, plus_one: bool = False) -> Tensor:
        """`ops.add_norm`, with the sum as its update."""
        custom = self._mesh.custom
        # The fused kernel adds a row's squares in its own order, so its last bits are not those of one rank.
        may_fuse = not (self._is_summed or self._mesh.parallel.invariant)
        if custom and may_fuse and custom.shots_for(self._values, weight):
            return custom.all_reduce_add_norm(self._values, residual, weight, eps, plus_one)
        return ops.add_norm(residual, self.total(), weight, eps, plus_one=plus_one)


PendingUpdate = Tensor | PartialSum | None
"""What a sublayer leaves for the next norm to add to the residual. It is None if the sublayer has added it itself."""


def summed(update: PendingUpdate) -> Tensor:
    """As a tensor. A sublayer that is given no residual always leaves an update."""
    assert update is not None
    return update.total() if isinstance(update, PartialSum) else update
