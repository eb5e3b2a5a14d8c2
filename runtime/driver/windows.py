"""The pages of the sliding groups: a sequence takes them as it advances, and releases those that its window has passed.

All sliding groups move together, so their pages for the same tokens form a bundle in the pool. A released bundle stays
in the prefix cache until it is evicted. A hit needs the bundles of the last window before it, and no earlier ones.
"""

from collections.abc import Sequence

from enfilade.runtime.cache_groups import pages_touched
from enfilade.runtime.driver.hits import TURN_MARGIN, Hit
from enfilade.runtime.driver.pages import PagePool
from enfilade.runtime.driver.seqs import Capacity, Seq
from enfilade.runtime.steps import BundleEntry


def _bundle_key(page_key: bytes) -> bytes:
    """The full group's page for the same tokens has `page_key` itself."""
    return page_key + b"sliding"


class WindowPages:
    def __init__(self, capacity: Capacity, pool: PagePool) -> None:
        self._groups = capacity.groups
        self._page_size = capacity.page_size
        self._pool = pool
        self._entries: list[BundleEntry] = []

    # A sequence's own bundles.

    def admission_cost(self, seq: Seq, hit: Hit) -> int:
        """How many free pages it takes to share the hit's bundles, and to grow to `assured_prefill_end`."""
        end = min(self._pages_for(len(seq.tokens)), self._first_page(hit.position) + self._groups.span)
        new = end - hit.position // self._page_size
        return new * self._groups.sliding + self._pool.unheld(hit.bundles)

    def share(self, seq: Seq, hit: Hit) -> None:
        """Give a sequence that is being admitted the bundles of its hit."""
        seq.first_bundle = self._first_page(hit.position)
        seq.bundles = list(hit.bundles)
        self._pool.share(hit.bundles)
        for index, bundle in enumerate(hit.bundles, seq.first_bundle):
            self._entries.append((seq.row, index, self._pool.pages_of(bundle)))
        # Later prompts are likely to hit where this one did, where it left the cached pages, and near its end.
        self._favour(seq, self._pages_before(hit.position))
        seq.favoured_pages = self._pages_before(hit.pages_end), self._pages_before(seq.params.prompt_length)

    def end(self, seq: Seq) -> int:
        """The position up to which the sequence can write."""
        return (seq.first_bundle + len(seq.bundles)) * self._page_size

    def least_prefill_end(self, seq: Seq) -> int:
        """With pages up to here, a prefill can go on for at least a token."""
        return self._prefill_end(seq, pages_touched(self._groups.window, self._page_size))

    def assured_prefill_end(self, seq: Seq) -> int:
        """A prefill is admitted with pages up to here, and renews them before any other sequence is admitted."""
        return self._prefill_end(seq, self._groups.span)

    def missing(self, seq: Seq, tokens: int) -> int:
        """How many pages the sequence lacks to write up to `tokens`."""
        return max(0, self._pages_for(tokens - self.end(seq))) * self._groups.sliding

    def grow(self, seq: Seq, tokens: int, leave_free: int = 0) -> None:
        """Take the bundles to write up to `tokens`, or as many as the pool can spare."""
        pages = min(self.missing(seq, tokens), self._pool.free - leave_free)
        for _ in range(pages // self._groups.sliding):
            bundle = self._pool.allocate_bundle()
            self._entries.append((seq.row, seq.first_bundle + len(seq.bundles), self._pool.pages_of(bundle)))
            seq.bundles.append(bundle)

    def slide(self, seq: Seq, computed: int) -> None:
        """Release what no token from `computed` on reads. That is confirmed, so no rejected draft goes back further."""
        passed = self._first_page(computed) - seq.first_bundle
        if passed > 0:
            self._pool.release(seq.bundles[:passed])
            del seq.bundles[:passed]
            seq.first_bundle += passed

    def release(self, seq: Seq) -> None:
        """The sequence leaves its row. Its next turn, or its recompute, will hit where it has got to."""
        self._favour(seq, self._pages_before(seq.published_pages * self._page_size))
        self._pool.release(seq.bundles)
        seq.bundles = []

    def pages_at(self, seq: Seq, position: int) -> Sequence[int]:
        """The page of each sliding group that holds a position."""
        return self._pool.pages_of(seq.bundles[position // self._page_size - seq.first_bundle])

    def take_entries(self) -> list[BundleEntry]:
        """The page table entries that the ranks have yet to hear of."""
        entries, self._entries = self._entries, []
        return entries

    # The prefix cache.

    def longest_hit(self, keys: Sequence[bytes]) -> int:
        """The most leading pages whose last window is cached."""
        count = len(keys)
        for index in reversed(range(len(keys))):
            if index < self._first_page(count * self._page_size):
                break
            if _bundle_key(keys[index]) not in self._pool:
                count = index
        return count

    def complete(self, hit: Hit, keys: Sequence[bytes]) -> Hit | None:
        """Add the bundles of the last window to a hit, or return None if one of them is not cached."""
        full_pages, extra_tokens = divmod(hit.position, self._page_size)
        wanted = list(keys[self._first_page(hit.position) : full_pages])
        if hit.snapshot and extra_tokens:
            wanted.append(hit.snapshot.key)
        bundles = self._pool.lookup(map(_bundle_key, wanted))
        if len(bundles) < len(wanted):
            return None
        partial = self._pool.pages_of(bundles.pop()) if extra_tokens else ()
        return hit._replace(bundles=bundles, partial_pages=(*hit.partial_pages, *partial))

    def publish(self, seq: Seq, index: int, key: bytes) -> None:
        """Offer the bundle at an index of the sequence's page tables."""
        self._pool.publish(seq.bundles[index - seq.first_bundle], _bundle_key(key))
        is_partial = index >= len(seq.page_keys)  # It is the end of an answer.
        if is_partial or any(index in pages for pages in seq.favoured_pages):
            self._pool.favour(_bundle_key(key))

    def forget(self, seq: Seq) -> None:
        """Take the sequence's bundles out of the cache, with those that it has released."""
        for key in seq.page_keys:
            self._pool.forget(self._pool.lookup([_bundle_key(key)]))

    def _favour(self, seq: Seq, pages: range) -> None:
        for key in seq.page_keys[pages.start : pages.stop]:
            self._pool.favour(_bundle_key(key))

    def _pages_before(self, position: int) -> range:
        """The full pages that a hit at `position`, or a few tokens before it, needs."""
        earliest_hit = (position - TURN_MARGIN) // self._page_size * self._page_size
        return range(self._first_page(earliest_hit), position // self._page_size)

    def _first_page(self, position: int) -> int:
        """The first page that the token at `position` reads."""
        return max(0, position - self._groups.window + 1) // self._page_size

    def _prefill_end(self, seq: Seq, bundles: int) -> int:
        return min(seq.prefill_end, (seq.first_bundle + bundles) * self._page_size)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)
