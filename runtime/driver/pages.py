"""The pool of pages, and the prefix cache that lives in the ones that no request holds."""

import hashlib
import struct
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

_EXPENDABLE_SHARE = 0.25
"""Bundles that are not favoured are evicted first while they are more than this share of the idle pages.

They are most of what a long prompt leaves behind, and would flush the cache. But with no share at all, a full cache
would drop them at once, and the second prompt with some prefix would never hit.
"""


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page by its tokens and, through its parent's key, all those before it."""
    return hashlib.sha256(parent + struct.pack(f"{len(tokens)}i", *tokens)).digest()


def page_keys(parent: bytes, tokens: Sequence[int], size: int) -> Iterator[bytes]:
    """The `page_key` of each of a run of pages."""
    data = struct.pack(f"{len(tokens)}i", *tokens)
    page_bytes = 4 * size
    for start in range(0, len(data), page_bytes):
        parent = hashlib.sha256(parent + data[start : start + page_bytes]).digest()
        yield parent


class PagePool:
    """Pages are numbered from 1, since page 0 takes the padding's writes.

    A bundle is one page for each sliding group. Its pages are held, cached and evicted together, under the number of
    the first.
    """

    def __init__(self, size: int, bundle_size: int = 0) -> None:
        self.size = size
        self._bundle_size = bundle_size
        self._holders = [0] * (size + 1)
        self._empty = list(range(size, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Cached and unheld, the least recently used first.
        self._idle_pages = 0
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._bundles: dict[int, list[int]] = {}
        self._favoured: set[bytes] = set()
        """The keys of the cached bundles that a hit is likely to need."""
        self._expendable: OrderedDict[int, None] = OrderedDict()
        """The idle bundles that are not favoured, in the order of `_idle`."""

    @property
    def free(self) -> int:
        return len(self._empty) + self._idle_pages

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_of

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages of the longest run of leading keys."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def pages_of(self, bundle: int) -> Sequence[int]:
        return self._bundles[bundle]

    def unheld(self, pages: Iterable[int]) -> int:
        """How many pages would no longer count as free if these cached pages or bundles were shared."""
        return sum(self._size_of(page) for page in pages if page in self._idle)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page in self._idle:
                self._leave_idle(page)
            self._holders[page] += 1

    def allocate(self) -> int:
        page = self._take_empty()
        self._holders[page] = 1
        return page

    def allocate_bundle(self) -> int:
        bundle = self.allocate()
        self._bundles[bundle] = [bundle, *(self._take_empty() for _ in range(self._bundle_size - 1))]
        return bundle

    def release(self, pages: Sequence[int]) -> None:
        """A sequence's last pages are evicted first, since they are useless without its first."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._key_of:
                    self._enter_idle(page)
                else:
                    self._make_empty(page)

    def publish(self, page: int, key: bytes) -> None:
        """Offer a held page, which is confirmed and will not be written again, to later requests."""
        if older := self._page_of.get(key):
            if older not in self._idle:
                return
            # The page was computed again, so the new copy is the one that was used last.
            del self._key_of[older]
            self._leave_idle(older)
            self._make_empty(older)
        self._page_of[key] = page
        self._key_of[page] = key

    def favour(self, key: bytes) -> None:
        """If this bundle is cached, keep it as long as a full group's page that was used just now."""
        if bundle := self._page_of.get(key):
            self._favoured.add(key)
            if bundle in self._idle:
                self._idle.move_to_end(bundle)
                self._expendable.pop(bundle, None)

    def forget(self, pages: Iterable[int] | None = None) -> None:
        """Take these pages, or all, out of the prefix cache."""
        for page in list(self._key_of) if pages is None else pages:
            if key := self._key_of.pop(page, None):
                del self._page_of[key]
                self._favoured.discard(key)
            if page in self._idle:
                self._leave_idle(page)
                self._make_empty(page)

    def _take_empty(self) -> int:
        if not self._empty:
            over_share = len(self._expendable) * self._bundle_size > _EXPENDABLE_SHARE * self._idle_pages
            self.forget([next(iter(self._expendable if over_share else self._idle))])
        return self._empty.pop()

    def _make_empty(self, page: int) -> None:
        self._empty += self._bundles.pop(page, (page,))

    def _enter_idle(self, page: int) -> None:
        self._idle[page] = None
        self._idle_pages += self._size_of(page)
        if page in self._bundles and self._key_of[page] not in self._favoured:
            self._expendable[page] = None

    def _leave_idle(self, page: int) -> None:
        del self._idle[page]
        self._idle_pages -= self._size_of(page)
        self._expendable.pop(page, None)

    def _size_of(self, page: int) -> int:
        return self._bundle_size if page in self._bundles else 1
