"""What a built stage holds, found by walking its attributes, so that no model has to list it."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from enfilade.parallel.collectives import Mesh

T = TypeVar("T")


def contents(root: Any, kind: type[T]) -> Iterator[T]:
    """Each object of a kind that `root` holds, at any depth, once. A mesh's buffers are not the stage's."""
    pending, seen = [root], set()
    while pending:
        if isinstance(item := pending.pop(), int | float | str | type) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, kind):
            yield item
        elif isinstance(item, Mapping):
            pending += item.values()
        elif isinstance(item, tuple | list):
            pending += item
        elif not isinstance(item, Tensor | Mesh):
            pending += getattr(item, "__dict__", {}).values()


def tensor_bytes(root: Any) -> int:
    """The memory behind the tensors that `root` holds. Views of one tensor count once."""
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in contents(root, Tensor)})


def checksum(root: Any) -> list[int]:
    """A wrapping sum of each of those tensors' words."""
    words = (tensor.reshape(-1).view(torch.uint8) for tensor in contents(root, Tensor) if tensor.numel())
    words = (x if x.nbytes % 4 or x.storage_offset() % 4 else x.view(torch.int32) for x in words)
    return [int(x.sum(dtype=x.dtype)) for x in words]
