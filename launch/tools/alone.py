"""A mesh for running one rank of a larger layout by itself."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from enfilade.parallel.collectives import Mesh


class Alone(Mesh):
    """Collectives return tensors of the right shapes, and communicate nothing.

    In a gather every shard seems to have sent the same, so the sampler has as many candidates as with real peers.
    """

    _sizes: dict[str, list[int]] | None = None

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._counted("all-reduce", x)

    def all_gather(self, x: Tensor) -> Tensor:
        return self._counted("all-gather", x.expand(self.parallel.tp, *x.shape))

    @contextmanager
    def counting(self) -> Iterator[dict[str, list[int]]]:
        """The bytes of each collective's result, by kind."""
        self._sizes = {}
        try:
            yield self._sizes
        finally:
            self._sizes = None

    def _counted(self, kind: str, result: Tensor) -> Tensor:
        if self._sizes is not None and self.parallel.tp > 1:
            self._sizes.setdefault(kind, []).append(result.nbytes)
        return result
