"""A mesh for running one rank of a larger layout by itself."""

from torch import Tensor

from enfilade.parallel.collectives import Mesh


class Alone(Mesh):
    """Collectives return tensors of the right shapes, and communicate nothing."""

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x.expand(self.parallel.tp, *x.shape)
