"""Which snapshots of per-row state the ranks hold, and in which slots.

A capture never writes over the snapshot that it replaces: the old one keeps its slot until every rank has the new one.
The new one may be hit at once, since steps run in order. If its capture fails, so does that restore.
"""

from collections import OrderedDict
from dataclasses import dataclass

from enfilade.runtime.driver.seqs import Capacity


@dataclass(eq=False, slots=True)
class Snapshot:
    key: bytes
    """The key of the page, full or not, that ends at `position`."""
    parent: bytes
    """The key of the page before that one, or the salt if there is none."""
    position: int
    has_features: bool
    slot: int = 0
    replaces: "Snapshot | None" = None
    """An older snapshot with the same key, which is kept until this one's capture is confirmed."""


class Snapshots:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.evictions = 0
        self.clear()

    def clear(self) -> None:
        first_slot = self._capacity.max_num_seqs + 1  # Slots are numbered on from the rows.
        self._free = list(range(first_slot, first_slot + self._capacity.num_snapshots))
        self._by_key: OrderedDict[bytes, Snapshot] = OrderedDict()  # The least recently used comes first.
        self._children: dict[bytes, set[bytes]] = {}
        self._slots_with_features: set[int] = set()

    @property
    def count(self) -> int:
        return self._capacity.num_snapshots - len(self._free)

    @property
    def size(self) -> int:
        """The bytes that the snapshots hold, on all ranks together."""
        without_features = self.count - len(self._slots_with_features)
        return self.count * self._capacity.snapshot_bytes - without_features * self._capacity.feature_bytes

    def get(self, key: bytes) -> Snapshot | None:
        return self._by_key.get(key)

    def children(self, parent: bytes) -> list[Snapshot]:
        """The snapshots with this `parent`. The longest comes first, since it saves the most prefill."""
        found = (self._by_key[key] for key in self._children.get(parent, ()))
        return sorted(found, key=lambda snapshot: -snapshot.position)

    def touch(self, snapshot: Snapshot) -> None:
        self._by_key.move_to_end(snapshot.key)

    def add(self, new: Snapshot) -> bool:
        """Give `new` a slot, unless an equally good snapshot is held already. Returns whether to capture it."""
        old = self.get(new.key)
        if old:
            self.touch(old)
            adds_features = new.has_features and not old.has_features
            if not adds_features or self._capacity.num_snapshots == 1:
                return False
        if not self._free:
            self._evict()
        new.slot = self._free.pop()
        new.replaces = old
        self._by_key[new.key] = new
        self._children.setdefault(new.parent, set()).add(new.key)
        if new.has_features:
            self._slots_with_features.add(new.slot)
        return True

    def confirm(self, snapshot: Snapshot) -> None:
        """Every rank has captured `snapshot`."""
        if self.get(snapshot.key) is snapshot:
            self._release_replaced(snapshot)

    def keep_one_free(self) -> None:
        """Free a slot now, so that a capture that fails later has evicted nothing. Two slots are too few for that."""
        if not self._free and self._capacity.num_snapshots > 2:
            self._evict()

    def discard(self, snapshot: Snapshot) -> None:
        """A copy to or from `snapshot` failed. If it was to replace another, that one is used again."""
        current = self.get(snapshot.key)
        if current is snapshot and (old := snapshot.replaces):
            self._by_key[old.key] = old
            self._release(snapshot)
        elif current is snapshot:
            self.drop(snapshot.key)
        elif current and current.replaces is snapshot:
            self._release_replaced(current)

    def discard_features(self, snapshot: Snapshot) -> None:
        """Restoring the snapshot's features failed. The rest of it can still be used."""
        if self.get(snapshot.key) is snapshot:
            snapshot.has_features = False
            self._slots_with_features.discard(snapshot.slot)

    def drop(self, key: bytes) -> None:
        if snapshot := self._by_key.pop(key, None):
            self._release(snapshot)
            self._release_replaced(snapshot)
            self._children[snapshot.parent].remove(key)
            if not self._children[snapshot.parent]:
                del self._children[snapshot.parent]

    def _evict(self) -> None:
        self.drop(next(iter(self._by_key)))
        self.evictions += 1

    def _release(self, snapshot: Snapshot) -> None:
        self._slots_with_features.discard(snapshot.slot)
        self._free.append(snapshot.slot)

    def _release_replaced(self, snapshot: Snapshot) -> None:
        if snapshot.replaces:
            self._release(snapshot.replaces)
            snapshot.replaces = None
