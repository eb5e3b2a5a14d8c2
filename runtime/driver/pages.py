"""The pool of pages, and the prefix cache that lives in the ones that no request holds."""

import hashlib
import struct
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence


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
    """Pages are numbered from 1, since page 0 takes the padding's writes."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * (size + 1)
        self._empty = list(range(size, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Cached and unheld, the least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages of the longest run of leading keys."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def unheld(self, pages: Iterable[int]) -> int:
        """How many of these cached pages count as free now."""
        return sum(page in self._idle for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def allocate(self) -> int:
        if not self._empty:
            self.forget([next(iter(self._idle))])
        page = self._empty.pop()
        self._holders[page] = 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        """A sequence's last pages are evicted first, since they are useless without its first."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._empty.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Offer a held page, which is confirmed and will not be written again, to later requests."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def forget(self, pages: Iterable[int] | None = None) -> None:
        """Take these pages, or all, out of the prefix cache."""
        for page in list(self._key_of) if pages is None else pages:
            if page in self._key_of:
                del self._page_of[self._key_of.pop(page)]
            if page in self._idle:
                del self._idle[page]
                self._empty.append(page)
