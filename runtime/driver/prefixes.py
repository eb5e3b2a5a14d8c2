"""The prefix cache: which earlier work a sequence can start from.

Pages are shared by key. Per-row state cannot be, so it is copied into checkpoints, cut at one position on every stage.
When the model or the drafter has such state, a hit must end at a checkpoint. The drafter's features are the exception:
a row that starts without them gets a floor, below which the drafter sees nothing.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from enfilade.runtime.driver.pages import PagePool, page_key, page_keys
from enfilade.runtime.driver.seqs import Capacity, Seq
from enfilade.runtime.driver.snapshots import Checkpoint, Checkpoints
from enfilade.runtime.steps import CAPTURE, FEATURE_RESTORE, Fault

_TURN_MARGIN = 8
"""A chat template may write a prompt's last few tokens differently once the answer follows them."""


class Hit(NamedTuple):
    position: int
    pages: list[int]
    """Full pages, to share."""
    next_key: bytes | None
    """The key of the first page that is not cached."""
    branch: int
    """Where the cached pages end."""
    checkpoint: int = 0
    last_page: int = 0
    """The page that holds a position inside it. It is copied, since the rest of it will be written."""
    source: Checkpoint | None = None


class _Start(NamedTuple):
    """An admission, as it was planned."""

    seq: Seq
    row: int
    generation: int
    hit: Hit
    floor: int
    asked: int
    """The tokens that it looked up, or zero for a recompute."""


@dataclass(slots=True)
class _Changes:
    """What one step does to per-row state."""

    saves: list[tuple[int, Checkpoint]] = field(default_factory=list)
    starts: list[_Start] = field(default_factory=list)
    retired: list[int] = field(default_factory=list)


class PrefixCache:
    def __init__(self, capacity: Capacity, pool: PagePool) -> None:
        self._capacity, self._pool, self._size = capacity, pool, capacity.page_size
        self.checkpoints = Checkpoints(capacity)
        self.counts: Counter[str] = Counter()
        """By the names of `Stats`. An admission counts once its step is confirmed."""
        self._next: _Changes | None = None
        self._sent: dict[int, _Changes] = {}

    def clear(self) -> None:
        self._pool.forget()
        self.checkpoints.clear()

    def restart(self) -> None:
        """The ranks have lost their state, and the steps in flight."""
        self.clear()
        self._next, self._sent = None, {}

    def match(self, seq: Seq) -> Hit:
        """The last token is always computed, for its logits. Prompt logprobs need the logits of every token."""
        keys = self._keys(seq, len(seq.tokens) - 1)
        if seq.prompt_logprobs is not None:
            return Hit(0, [], None, 0)
        pages = self._pool.lookup(keys)
        found = Hit(len(pages) * self._size, pages, keys[len(pages)] if len(pages) < len(keys) else None, 0)
        if not self._capacity.num_checkpoints:
            return found
        found = found._replace(branch=found.position)
        for parent in reversed([seq.salt, *keys[: len(pages)]]):
            for source in self.checkpoints.after(parent):
                if (
                    source.position < len(seq.tokens)
                    and self._cut_keys(seq, source.position)[1] == source.key
                    and (last := self._pool.lookup([source.key]))
                ):
                    self.checkpoints.touch(source)
                    full, inside = divmod(source.position, self._size)
                    found = found._replace(position=source.position, pages=pages[:full], source=source)
                    return found._replace(checkpoint=source.slot, last_page=last[0] if inside else 0)
        return found._replace(position=0, pages=[])

    def admit(self, seq: Seq, hit: Hit) -> None:
        """`seq` has a row, and starts from `hit` in the next step."""
        seq.floor = hit.position if self._capacity.feature_span and not (hit.source and hit.source.features) else 0
        seq.cuts, asked = self.cuts(seq, hit), 0
        if seq.cached_tokens is None:
            seq.cached_tokens, asked = hit.position, len(seq.tokens)
        self._changes().starts.append(_Start(seq, seq.row, seq.generation, hit, seq.floor, asked))

    def retire(self, seq: Seq) -> None:
        if self._capacity.feature_span:
            self._changes().retired.append(seq.row)

    def cuts(self, seq: Seq, hit: Hit) -> list[int]:
        """Where later prompts are likely to hit: where this one leaves the cached pages, and near its end.

        Also where it can give a checkpoint the features that it lacks.
        """
        near_end = (len(seq.tokens) - _TURN_MARGIN) // self._size * self._size
        wanted = {hit.branch, near_end} if self._capacity.num_checkpoints else set()
        for key in seq.keys[len(hit.pages) :] if self._capacity.feature_bytes else ():
            if (old := self.checkpoints.get(key)) and not old.features and self._has_features(seq, old.position):
                wanted.add(old.position)
        return sorted(position for position in wanted if hit.position < position < len(seq.tokens))

    def publish(self, seq: Seq, computed: int) -> None:
        """Offer the full pages among the first `computed` tokens, which the driver has confirmed."""
        if computed // self._size > seq.published:
            for key in self._keys(seq, computed)[seq.published :]:
                self._pool.publish(seq.pages[seq.published], key)
                seq.published += 1

    def checkpoint(self, seq: Seq, position: int) -> None:
        """Save the row's state, which the steps so far leave at `position`. A hit also needs the pages."""
        if not self._capacity.num_checkpoints:
            return
        parent, key = self._cut_keys(seq, position)
        if position % self._size:
            self._pool.publish(seq.pages[position // self._size], key)
        if self.checkpoints.add(new := Checkpoint(key, parent, position, self._has_features(seq, position))):
            self._changes().saves.append((seq.row, new))

    def forget(self, seq: Seq) -> None:
        """Take out all that a sequence may have put in."""
        self._pool.forget(seq.pages)
        for key in seq.keys:
            self.checkpoints.drop(key)

    def hand_over(self, step: int) -> dict[str, Any]:
        """The fields of a `Step` that carry what has been asked for since the last one."""
        if not (changes := self._next):
            return {"saves": []}
        self._sent[step], self._next = changes, None
        return {
            "saves": [(row, checkpoint.slot) for row, checkpoint in changes.saves],
            "featureless": [i for i, (_, checkpoint) in enumerate(changes.saves) if not checkpoint.features],
            "floors": [(start.row, start.floor) for start in changes.starts if start.floor],
            "retired": changes.retired,
        }

    def confirm(self, step: int, faults: Sequence[Fault]) -> list[Seq]:
        """Take in how a step's copies went. Returns the sequences whose rows hold nonsense, and must start again."""
        if not (changes := self._sent.pop(step, None)):
            return []
        failed = {(kind, place) for kind, place, _ in faults}
        for i, (_, checkpoint) in enumerate(changes.saves):
            self.counts["failed_captures"] += (CAPTURE, i) in failed
            (self.checkpoints.discard if (CAPTURE, i) in failed else self.checkpoints.confirm)(checkpoint)
        again = []
        for i, start in enumerate(changes.starts):
            if not (kinds := {kind for kind, place in failed if place == i and kind != CAPTURE}):
                self._count(start)
                continue
            assert start.hit.source
            self.counts["failed_restores"] += 1
            (self.checkpoints.strip if kinds == {FEATURE_RESTORE} else self.checkpoints.discard)(start.hit.source)
            stayed = start.seq.generation == start.generation
            again += [start.seq] * stayed
            if start.asked:
                start.seq.cached_tokens = None if stayed else 0
        if changes.saves and not any(each and each.saves for each in (self._next, *self._sent.values())):
            self.checkpoints.keep_one_free()
        return again

    def _count(self, start: _Start) -> None:
        self.counts["prefix_cache_queries"] += start.asked
        self.counts["prefix_cache_hits"] += start.hit.position if start.asked else 0
        if start.hit.position and self._capacity.feature_span:
            self.counts["hits_without_features" if start.floor else "hits_with_features"] += 1

    def _changes(self) -> _Changes:
        self._next = self._next or _Changes()
        return self._next

    def _has_features(self, seq: Seq, position: int) -> bool:
        filled = not seq.floor or position >= seq.floor + self._capacity.feature_span
        return filled and self._capacity.feature_bytes > 0

    def _cut_keys(self, seq: Seq, position: int) -> tuple[bytes, bytes]:
        """The keys of the page before the one that `position` ends, and of that one as far as `position`."""
        start = (position - 1) // self._size * self._size
        parent = self._keys(seq, start)[-1] if start else seq.salt
        return parent, page_key(parent, seq.tokens[start:position])

    def _keys(self, seq: Seq, tokens: int) -> list[bytes]:
        """The keys of the full pages among the first `tokens`."""
        count = tokens // self._size if self._capacity.prefix_caching else 0
        if new := seq.tokens[len(seq.keys) * self._size : count * self._size]:
            seq.keys += page_keys(seq.keys[-1] if seq.keys else seq.salt, new, self._size)
        return seq.keys[:count]
