"""A rank's paged state. With sliding groups, each layer's cache is a strided view of one pool of pages."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from enfilade.runtime.cache_groups import place_layers
from enfilade.runtime.layers.state import Spec

_ALIGNMENT = 16
"""The kernels want a multiple of this many bytes between pages."""


def layer_bytes(specs: Mapping[str, Spec], *, sliding: bool) -> dict[str, int]:
    """The room that each cache with a window, or each without, takes in a page of the pool."""
    chosen = {name: spec for name, spec in specs.items() if bool(spec.window) == sliding}
    return {name: -(-spec.bytes // _ALIGNMENT) * _ALIGNMENT for name, spec in chosen.items()}


class KVCache:
    """Page 0 takes the padding's writes."""

    def __init__(self, specs: Mapping[str, Spec], pages: int, sliding_groups: int, device: torch.device) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.sliding_group_of: dict[str, int] = {}
        """The caches that are not in group 0."""
        self._pool: Tensor | None = None
        if not sliding_groups:
            for name, spec in specs.items():
                self.tensors[name] = torch.empty(pages + 1, *spec.shape, dtype=spec.dtype, device=device)
            return

        offsets = {}
        full_bytes = 0
        for name, size in layer_bytes(specs, sliding=False).items():
            offsets[name] = full_bytes
            full_bytes += size
        sliding = layer_bytes(specs, sliding=True)
        placement = place_layers(list(sliding.values()), sliding_groups)
        for name, (group, offset) in zip(sliding, placement.places, strict=True):
            self.sliding_group_of[name] = 1 + group
            offsets[name] = offset

        self._pool = torch.empty(pages + 1, max(full_bytes, placement.page_bytes), dtype=torch.uint8, device=device)
        for name, spec in specs.items():
            own_bytes = self._pool.narrow(1, offsets[name], spec.bytes)
            self.tensors[name] = own_bytes.view(spec.dtype).unflatten(1, spec.shape)

    def copy_pairs(self, copies: Sequence[tuple[int, int]]) -> dict[str, tuple[Tensor, Tensor]]:
        """The (source, target) tensors that copy one page in each group."""
        if self._pool is None:
            ((source, target),) = copies
            return {name: (tensor[source], tensor[target]) for name, tensor in self.tensors.items()}
        # The sources are cloned, since one group's may have been evicted to become another's target.
        return {f"page {source}": (self._pool[source].clone(), self._pool[target]) for source, target in copies}
