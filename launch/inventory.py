"""What a built stage holds, found by walking its attributes, so that no model has to list it."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")


def contents(root: Any, kind: type[T]) -> Iterator[T]:
    """Each object of a kind that `root` holds, at any depth, once."""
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
        elif not isinstance(item, Tensor):
            pending += getattr(item, "__dict__", {}).values()


def tensor_bytes(root: Any) -> int:
    """The memory behind the tensors that `root` holds. Views of one tensor count once."""
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in contents(root, Tensor)})
