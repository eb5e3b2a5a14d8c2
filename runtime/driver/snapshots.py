"""Which checkpoints the ranks hold, and in which slots.

A capture never writes over the checkpoint that it replaces: that one keeps its slot until every rank has the new one.
The new one may be hit at once, since steps run in order. Should its capture fail, so does that restore.
"""

from collections import OrderedDict
from dataclasses import dataclass

from enfilade.runtime.driver.seqs import Capacity


@dataclass(eq=False, slots=True)
class Checkpoint:
    key: bytes
    """Of the page, full or not, that ends at the cut."""
    parent: bytes
    position: int
    features: bool
    slot: int = 0
    replaces: "Checkpoint | None" = None
    """Until its capture is confirmed."""


class Checkpoints:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity, self.evictions = capacity, 0
        self.clear()

    def clear(self) -> None:
        first = self._capacity.max_num_seqs + 1
        self._free = list(range(first, first + self._capacity.num_checkpoints))
        self._by_key: OrderedDict[bytes, Checkpoint] = OrderedDict()  # The least recently used comes first.
        self._children: dict[bytes, set[bytes]] = {}
        self._with_features: set[int] = set()

    @property
    def count(self) -> int:
        return self._capacity.num_checkpoints - len(self._free)

    @property
    def size(self) -> int:
        """In bytes, on all ranks together."""
        bare = self.count - len(self._with_features)
        return self.count * self._capacity.checkpoint_bytes - bare * self._capacity.feature_bytes

    def get(self, key: bytes) -> Checkpoint | None:
        return self._by_key.get(key)

    def after(self, parent: bytes) -> list[Checkpoint]:
        """Those that end in the page after `parent`, the longest first."""
        return sorted((self._by_key[key] for key in self._children.get(parent, ())), key=lambda each: -each.position)

    def touch(self, checkpoint: Checkpoint) -> None:
        self._by_key.move_to_end(checkpoint.key)

    def add(self, new: Checkpoint) -> bool:
        """Give it a slot, unless one as good is held already. Says whether it is to be captured."""
        if old := self.get(new.key):
            self.touch(old)
            if old.features or not new.features or self._capacity.num_checkpoints == 1:
                return False
        if not self._free:
            self._evict()
        new.slot, new.replaces, self._by_key[new.key] = self._free.pop(), old, new
        self._children.setdefault(new.parent, set()).add(new.key)
        if new.features:
            self._with_features.add(new.slot)
        return True

    def confirm(self, checkpoint: Checkpoint) -> None:
        if self.get(checkpoint.key) is checkpoint:
            self._release_replaced(checkpoint)

    def keep_one_free(self) -> None:
        """So that the next capture need not evict before it is known to succeed. Two slots are too few for that."""
        if not self._free and self._capacity.num_checkpoints > 2:
            self._evict()

    def discard(self, checkpoint: Checkpoint) -> None:
        """It cannot be used. If it was to replace another, that one is back."""
        current = self.get(checkpoint.key)
        if current is checkpoint and (old := checkpoint.replaces):
            self._by_key[old.key] = old
            self._release(checkpoint)
        elif current is checkpoint:
            self.drop(checkpoint.key)
        elif current and current.replaces is checkpoint:
            self._release_replaced(current)

    def strip(self, checkpoint: Checkpoint) -> None:
        """Its features cannot be used, but the rest can."""
        if self.get(checkpoint.key) is checkpoint:
            checkpoint.features = False
            self._with_features.discard(checkpoint.slot)

    def drop(self, key: bytes) -> None:
        if checkpoint := self._by_key.pop(key, None):
            self._release(checkpoint)
            self._release_replaced(checkpoint)
            self._children[checkpoint.parent].remove(key)
            if not self._children[checkpoint.parent]:
                del self._children[checkpoint.parent]

    def _evict(self) -> None:
        self.drop(next(iter(self._by_key)))
        self.evictions += 1

    def _release(self, checkpoint: Checkpoint) -> None:
        self._with_features.discard(checkpoint.slot)
        self._free.append(checkpoint.slot)

    def _release_replaced(self, checkpoint: Checkpoint) -> None:
        if checkpoint.replaces:
            self._release(checkpoint.replaces)
            checkpoint.replaces = None
