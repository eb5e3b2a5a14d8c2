"""The prefix cache: which earlier work a sequence can start from.

Pages are shared by key. Per-row state cannot be, so it is copied into checkpoints: spare rows past the real ones, cut
at one position on every stage. When the model or the drafter has such state, a hit must end at a checkpoint.
"""

from collections import OrderedDict
from typing import NamedTuple

from enfilade.runtime.driver.pages import PagePool, page_key
from enfilade.runtime.driver.seqs import Capacity, Seq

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


class _Checkpoint(NamedTuple):
    row: int
    parent: bytes
    position: int


class PrefixCache:
    def __init__(self, capacity: Capacity, pool: PagePool) -> None:
        self._capacity, self._pool, self._size = capacity, pool, capacity.page_size
        self.saves: list[tuple[int, int]] = []
        """(row, checkpoint) copies, which the next step must make before all else."""
        self.clear()

    def clear(self) -> None:
        self._pool.forget()
        first = self._capacity.max_num_seqs + 1
        self._spare = list(range(first, first + self._capacity.num_checkpoints))
        # By the key of the page, full or not, that ends at the cut. The least recently used comes first.
        self._checkpoints: OrderedDict[bytes, _Checkpoint] = OrderedDict()
        self._children: dict[bytes, set[bytes]] = {}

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
        for parent in reversed([b"", *keys[: len(pages)]]):
            for key in sorted(self._children.get(parent, ()), key=lambda key: -self._checkpoints[key].position):
                row, _, position = self._checkpoints[key]
                if (
                    position < len(seq.tokens)
                    and self._cut_keys(seq, position)[1] == key
                    and (last := self._pool.lookup([key]))
                ):
                    self._checkpoints.move_to_end(key)
                    full, inside = divmod(position, self._size)
                    return found._replace(
                        position=position, pages=pages[:full], checkpoint=row, last_page=last[0] if inside else 0
                    )
        return found._replace(position=0, pages=[])

    def cuts(self, seq: Seq, hit: Hit) -> list[int]:
        """Where later prompts are likely to hit: where this one leaves the cached pages, and near its end."""
        near_end = (len(seq.tokens) - _TURN_MARGIN) // self._size * self._size
        wanted = {hit.branch, near_end} if self._capacity.num_checkpoints else ()
        return sorted(position for position in wanted if position > hit.position)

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
        if key not in self._checkpoints:
            if not self._spare:
                self._drop(next(iter(self._checkpoints)))
            self._checkpoints[key] = _Checkpoint(self._spare.pop(), parent, position)
            self._children.setdefault(parent, set()).add(key)
            self.saves.append((seq.row, self._checkpoints[key].row))
        self._checkpoints.move_to_end(key)

    def forget(self, seq: Seq) -> None:
        """Take out all that a sequence may have put in."""
        self._pool.forget(seq.pages)
        for key in seq.keys:
            if key in self._checkpoints:
                self._drop(key)

    def _drop(self, key: bytes) -> None:
        row, parent, _ = self._checkpoints.pop(key)
        self._spare.append(row)
        self._children[parent].remove(key)
        if not self._children[parent]:
            del self._children[parent]

    def _cut_keys(self, seq: Seq, position: int) -> tuple[bytes, bytes]:
        """The keys of the page before the one that `position` ends, and of that one as far as `position`."""
        start = (position - 1) // self._size * self._size
        parent = self._keys(seq, start)[-1] if start else b""
        return parent, page_key(parent, seq.tokens[start:position])

    def _keys(self, seq: Seq, tokens: int) -> list[bytes]:
        """The keys of the full pages among the first `tokens`."""
        count = tokens // self._size if self._capacity.prefix_caching else 0
        for start in range(len(seq.keys) * self._size, count * self._size, self._size):
            seq.keys.append(page_key(seq.keys[-1] if seq.keys else b"", seq.tokens[start : start + self._size]))
        return seq.keys[:count]
