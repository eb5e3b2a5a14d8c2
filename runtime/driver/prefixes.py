"""The prefix cache: which earlier work a sequence can start from.

Pages are shared by key. Per-row state cannot be, so it is copied into snapshots, taken at one position on every stage.
When the model or the drafter has such state, a hit must end at a snapshot. The drafter's features are the exception:
a row may start without them, and the drafter then sees nothing before that row's first valid position.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from enfilade.runtime.driver.hits import TURN_MARGIN, Hit
from enfilade.runtime.driver.pages import PagePool, page_key, page_keys
from enfilade.runtime.driver.seqs import Capacity, Seq
from enfilade.runtime.driver.snapshots import Snapshot, Snapshots
from enfilade.runtime.driver.windows import WindowPages
from enfilade.runtime.steps import CAPTURE, FEATURE_RESTORE, Fault


class _Admitted(NamedTuple):
    """An admission, as it was planned."""

    seq: Seq
    row: int
    generation: int
    hit: Hit
    first_valid_position: int
    queried_tokens: int
    """The tokens that it looked up, or zero for a recompute."""


@dataclass(slots=True)
class _Copies:
    """What one step does to per-row state."""

    saves: list[tuple[int, Snapshot]] = field(default_factory=list)
    admitted: list[_Admitted] = field(default_factory=list)
    retired: list[int] = field(default_factory=list)


class PrefixCache:
    def __init__(self, capacity: Capacity, pool: PagePool, windows: WindowPages | None) -> None:
        self._capacity = capacity
        self._pool = pool
        self._windows = windows
        self._page_size = capacity.page_size
        self.snapshots = Snapshots(capacity)
        self.counts: Counter[str] = Counter()
        """By the names of `Stats`. An admission counts once its step is confirmed."""
        self._next: _Copies | None = None
        self._in_flight: dict[int, _Copies] = {}

    def clear(self) -> None:
        self._pool.forget()
        self.snapshots.clear()

    def restart(self) -> None:
        """The ranks have lost their state, and the steps in flight."""
        self.clear()
        self._next = None
        self._in_flight = {}

    def match(self, seq: Seq) -> Hit:
        """The longest cached prefix. The last token is always computed, for its logits."""
        keys = self._full_page_keys(seq, len(seq.tokens) - 1)
        if seq.prompt_logprobs is not None:
            return Hit(0, [], None)  # It needs the logits of every token.
        pages = []
        if self._capacity.groups.full:
            pages = self._pool.lookup(keys)
            candidates = keys[: len(pages)]
        else:
            candidates = keys
        usable = self._windows.longest_hit(candidates) if self._windows else len(pages)
        next_key = keys[usable] if usable < len(keys) else None
        miss = Hit(0, [], next_key, pages_end=max(len(pages), usable) * self._page_size)
        if not self._capacity.num_snapshots:
            hit = miss._replace(position=usable * self._page_size, pages=pages[:usable])
            return self._with_window(hit, keys) or miss

        for snapshot in self._snapshots_along(seq, candidates):
            full_pages, extra_tokens = divmod(snapshot.position, self._page_size)
            last_page = self._pool.lookup([snapshot.key])
            if self._capacity.groups.full and not last_page:
                continue
            hit = miss._replace(position=snapshot.position, pages=pages[:full_pages], snapshot=snapshot)
            if extra_tokens:
                hit = hit._replace(partial_pages=last_page)
            if whole_hit := self._with_window(hit, keys):
                self.snapshots.touch(snapshot)
                return whole_hit
        return miss

    def admit(self, seq: Seq, hit: Hit) -> None:
        """`seq` has a row, and starts from `hit` in the next step."""
        lacks_features = self._capacity.feature_span and not (hit.snapshot and hit.snapshot.has_features)
        seq.first_valid_position = hit.position if lacks_features else 0
        seq.snapshot_positions = self._snapshot_positions(seq, hit)
        queried_tokens = 0
        if seq.cached_tokens is None:
            seq.cached_tokens = hit.position
            queried_tokens = len(seq.tokens)
        admitted = _Admitted(seq, seq.row, seq.generation, hit, seq.first_valid_position, queried_tokens)
        self._next_copies().admitted.append(admitted)

    def retire(self, seq: Seq) -> None:
        """`seq` has left its row, so the next step clears the row's features."""
        if self._capacity.feature_span:
            self._next_copies().retired.append(seq.row)

    def publish(self, seq: Seq, computed: int) -> None:
        """Offer the full pages among the first `computed` tokens, which the driver has confirmed."""
        if computed // self._page_size > seq.published_pages:
            for key in self._full_page_keys(seq, computed)[seq.published_pages :]:
                self._publish_page(seq, seq.published_pages, key)
                seq.published_pages += 1

    def snapshot(self, seq: Seq, position: int) -> None:
        """Have the next step save the row's state, which the steps so far leave at `position`."""
        if not self._capacity.num_snapshots:
            return
        parent, key = self._snapshot_keys(seq, position)
        if position % self._page_size:  # A hit also needs the page that is partly filled.
            self._publish_page(seq, position // self._page_size, key)
        snapshot = Snapshot(key, parent, position, self._has_features(seq, position))
        if self.snapshots.add(snapshot):
            self._next_copies().saves.append((seq.row, snapshot))

    def forget(self, seq: Seq) -> None:
        """Take out all that a sequence may have put in."""
        self._pool.forget(seq.pages)
        if self._windows:
            self._windows.forget(seq)
        for key in seq.page_keys:
            self.snapshots.drop(key)

    def take_copies(self, step_id: int) -> dict[str, Any]:
        """The fields of a `Step` that carry the copies that have been asked for since the last step."""
        copies = self._next
        if not copies:
            return {"saves": []}
        self._in_flight[step_id] = copies
        self._next = None
        return {
            "saves": [(row, snapshot.slot) for row, snapshot in copies.saves],
            "saves_without_features": [i for i, (_, snapshot) in enumerate(copies.saves) if not snapshot.has_features],
            "first_valid_positions": [
                (each.row, each.first_valid_position) for each in copies.admitted if each.first_valid_position
            ],
            "retired": copies.retired,
        }

    def confirm(self, step_id: int, faults: Sequence[Fault]) -> list[Seq]:
        """Take in how a step's copies went. Returns the sequences whose restores failed, which must start again."""
        copies = self._in_flight.pop(step_id, None)
        if not copies:
            return []
        failed_saves = {fault.entry for fault in faults if fault.kind == CAPTURE}
        for i, (_, snapshot) in enumerate(copies.saves):
            if i in failed_saves:
                self.counts["failed_captures"] += 1
                self.snapshots.discard(snapshot)
            else:
                self.snapshots.confirm(snapshot)

        start_again = []
        for i, admitted in enumerate(copies.admitted):
            failures = {fault.kind for fault in faults if fault.entry == i and fault.kind != CAPTURE}
            if not failures:
                self._count(admitted)
                continue
            self._on_failed_restore(admitted.hit, failures)
            still_in_row = admitted.seq.generation == admitted.generation
            if still_in_row:
                start_again.append(admitted.seq)
            if admitted.queried_tokens:  # The hit did not happen. With None, the next admission counts instead.
                admitted.seq.cached_tokens = None if still_in_row else 0

        if copies.saves and not self._has_unconfirmed_saves():
            self.snapshots.keep_one_free()
        return start_again

    def _snapshots_along(self, seq: Seq, keys: list[bytes]) -> Iterator[Snapshot]:
        """The snapshots of prefixes of `seq` that end within a page after those of `keys`. The longest comes first."""
        for parent in reversed([seq.salt, *keys]):
            for snapshot in self.snapshots.children(parent):
                if snapshot.position >= len(seq.tokens):
                    continue
                _, key = self._snapshot_keys(seq, snapshot.position)
                if key == snapshot.key:
                    yield snapshot

    def _with_window(self, hit: Hit, keys: list[bytes]) -> Hit | None:
        return self._windows.complete(hit, keys) if self._windows else hit

    def _publish_page(self, seq: Seq, index: int, key: bytes) -> None:
        if self._capacity.groups.full:
            self._pool.publish(seq.pages[index], key)
        if self._windows:
            self._windows.publish(seq, index, key)

    def _on_failed_restore(self, hit: Hit, failures: set[str]) -> None:
        assert hit.snapshot
        self.counts["failed_restores"] += 1
        if failures == {FEATURE_RESTORE}:
            self.snapshots.discard_features(hit.snapshot)
        else:
            self.snapshots.discard(hit.snapshot)

    def _has_unconfirmed_saves(self) -> bool:
        return any(copies and copies.saves for copies in (self._next, *self._in_flight.values()))

    def _count(self, admitted: _Admitted) -> None:
        if admitted.queried_tokens:
            self.counts["prefix_cache_queries"] += admitted.queried_tokens
            self.counts["prefix_cache_hits"] += admitted.hit.position
        if admitted.hit.position and self._capacity.feature_span:
            self.counts["hits_without_features" if admitted.first_valid_position else "hits_with_features"] += 1

    def _next_copies(self) -> _Copies:
        if self._next is None:
            self._next = _Copies()
        return self._next

    def _snapshot_positions(self, seq: Seq, hit: Hit) -> list[int]:
        """Where the prefill of `seq` should take snapshots."""
        wanted = set()
        if self._capacity.num_snapshots:
            # Later prompts are likely to hit where this one leaves the cached pages, and near its end.
            near_end = (len(seq.tokens) - TURN_MARGIN) // self._page_size * self._page_size
            wanted = {hit.pages_end, near_end}
        if self._capacity.feature_bytes:
            # A snapshot that lacks the drafter's features is replaced by one that has them.
            for key in seq.page_keys[len(hit.pages) :]:
                old = self.snapshots.get(key)
                if old and not old.has_features and self._has_features(seq, old.position):
                    wanted.add(old.position)
        return sorted(position for position in wanted if hit.position < position < len(seq.tokens))

    def _has_features(self, seq: Seq, position: int) -> bool:
        """Whether a snapshot of `seq` at `position` would hold all of the drafter's features."""
        first = seq.first_valid_position
        complete = not first or position >= first + self._capacity.feature_span
        return complete and self._capacity.feature_bytes > 0

    def _snapshot_keys(self, seq: Seq, position: int) -> tuple[bytes, bytes]:
        """`Snapshot.parent` and `Snapshot.key` for the first `position` tokens."""
        page_start = (position - 1) // self._page_size * self._page_size
        parent = self._full_page_keys(seq, page_start)[-1] if page_start else seq.salt
        return parent, page_key(parent, seq.tokens[page_start:position])

    def _full_page_keys(self, seq: Seq, tokens: int) -> list[bytes]:
        """The keys of the full pages among the first `tokens`. Each is hashed once, and kept in the sequence."""
        size = self._page_size
        count = tokens // size if self._capacity.prefix_caching else 0
        if unhashed := seq.tokens[len(seq.page_keys) * size : count * size]:
            parent = seq.page_keys[-1] if seq.page_keys else seq.salt
            seq.page_keys += page_keys(parent, unhashed, size)
        return seq.page_keys[:count]
