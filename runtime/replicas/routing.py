"""Chooses a replica for each request: the one that holds most of its prefix, unless that one is overloaded.

The router asks no replica what it holds. It keeps the hashes of what it sent to each, and evicts them as a prefix cache
of that size would. A wrong guess costs a prefill, and never changes an answer.
"""

import threading
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence

import xxhash

from enfilade.runtime.driver.seqs import Capacity

_SMALLEST_BLOCK = 32
_MAX_BLOCKS = 2**16
"""For each replica. A larger cache is followed in larger blocks."""
_LOAD_RATIO, _MAX_EXTRA_LOAD = 1.5, 8
"""A conversation leaves its replica only if that has more than this ratio to the others' load, plus these requests."""
_ABOUT_EQUAL = 1.25
_COMMON_BRANCHES = 4
"""A prefix is common, as a system prompt is, once this many prompts have gone their own ways after it."""
_MAX_LEAD = 0.125
"""A common prefix is copied when its replica has taken in this share of a cache more than another has."""


class _Cache:
    """The blocks that one replica probably holds."""

    def __init__(self, size: int, written: int) -> None:
        self.branches: OrderedDict[int, int] = OrderedDict()
        """By a block's key, how many prompts' matches ended there. The least recently used comes first."""
        self.written = written
        """A count of the blocks that it took in, to compare with other replicas'."""
        self._size = size

    def match(self, keys: Sequence[int]) -> int:
        """How many leading blocks it holds. No block outlives the one before it, so a bisection finds the end."""
        return bisect_left(keys, True, key=lambda key: key not in self.branches)

    def add(self, keys: Sequence[int]) -> None:
        keys = keys[: self._size]
        self.written += max(len(keys) - self.match(keys), 1)  # Short prompts count too, so that they take turns.
        for key in reversed(keys):
            self.branches[key] = self.branches.pop(key, 0)
        while len(self.branches) > self._size:
            self.branches.popitem(last=False)


class Router:
    """`choose` a replica for each request, `note` its tokens when it ends, and `forget` a lost cache.

    A salt is any bytes that are equal only for requests that may share a cached prefix. Every method is safe on any
    thread, and none waits for a replica.
    """

    def __init__(self, capacity: Capacity) -> None:
        """`capacity` is that of one replica."""
        tokens = capacity.tokens_in(capacity.num_pages) if capacity.prefix_caching else 0
        self._block = max(capacity.page_size, _SMALLEST_BLOCK, -(-tokens // _MAX_BLOCKS))
        self._size = tokens // self._block
        self._max_extra_load = min(_MAX_EXTRA_LOAD, capacity.max_num_seqs - 1)
        self._caches: dict[int, _Cache] = {}
        self._lock = threading.Lock()

    def choose(self, prompt: Sequence[int], salt: bytes, loads: Mapping[int, int]) -> int:
        """The replica for a prompt, which is noted as sent there.

        `loads` has each replica that may be chosen, with its unfinished answers. Those of earlier choices must be
        counted at once, or a burst goes to one replica.
        """
        keys = self._keys(prompt, salt)
        with self._lock:
            caches = {replica: self._cache(replica) for replica in loads}
            matches = {replica: cache.match(keys) for replica, cache in caches.items()}
            written = {replica: cache.written for replica, cache in caches.items()}
            fallback = _least_used(loads, loads, written)

            def is_worth_it(replica: int) -> bool:
                saved = matches[replica] - matches[fallback]
                if saved <= 0:
                    return False
                is_common = caches[replica].branches[keys[matches[replica] - 1]] >= _COMMON_BRANCHES
                if not is_common:
                    others_mean = (sum(loads.values()) - loads[replica]) / (len(loads) - 1)
                    return loads[replica] <= _LOAD_RATIO * others_mean + self._max_extra_load
                # Under a light load, one system prompt would otherwise draw every conversation into one cache.
                is_ahead = written[replica] - written[fallback] > _MAX_LEAD * self._size + saved
                return not is_ahead and loads[replica] <= loads[fallback] + min(saved, self._max_extra_load)

            holders = list(filter(is_worth_it, loads)) or [fallback]
            longest = max(matches[replica] for replica in holders)
            chosen = _least_used([replica for replica in holders if matches[replica] == longest], loads, written)
            if matches[chosen]:
                caches[chosen].branches[keys[matches[chosen] - 1]] += 1
            caches[chosen].add(keys)
        return chosen

    def note(self, replica: int, tokens: Sequence[int], salt: bytes) -> None:
        """A replica has computed these tokens: a prompt with its answer, or a prompt that was pinned there."""
        keys = self._keys(tokens, salt)
        with self._lock:
            self._cache(replica).add(keys)

    def forget(self, replica: int) -> None:
        """Its prefix cache is empty: it died, its ranks were rebuilt, or the cache was reset."""
        with self._lock:
            self._caches.pop(replica, None)

    def _cache(self, replica: int) -> _Cache:
        if replica not in self._caches:
            least_written = min((cache.written for cache in self._caches.values()), default=0)
            self._caches[replica] = _Cache(self._size, least_written)
        return self._caches[replica]

    def _keys(self, tokens: Sequence[int], salt: bytes) -> list[int]:
        """A hash for each whole block, of the salt and all the tokens up to the block's end."""
        if not self._size:
            return []
        ids = memoryview(array("i", tokens))
        running = xxhash.xxh3_64(xxhash.xxh3_128_digest(salt))
        keys = []
        for end in range(self._block, len(ids) + 1, self._block):
            running.update(ids[end - self._block : end])
            keys.append(running.intdigest())
        return keys


def _least_used(replicas: Collection[int], loads: Mapping[int, int], written: Mapping[int, int]) -> int:
    """Of those with about the least load, the one whose cache has taken in least, and so holds the oldest pages."""
    least = min(loads[replica] for replica in replicas)
    return min((replica for replica in replicas if loads[replica] <= _ABOUT_EQUAL * least), key=written.__getitem__)
