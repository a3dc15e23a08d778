"""A reference-counted allocator with LRU eviction, like vLLM's `BlockPool`.

The page tables have one for KV pages, and one for window pages or recurrent state slots.
"""

from collections import OrderedDict
from collections.abc import Hashable


class BlockPool:
    """Hands out indexes into a runner's memory.

    Every index is in exactly one state: free, in use, or idle. An idle index has no user, but is
    still cached under a key, and is evicted only when no index is free.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._never_used_from = 0  # indexes from here on were never used, and so take no memory
        self._free: list[int] = []
        self._ref_counts: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def available(self) -> int:
        return self.capacity - len(self._ref_counts)

    def allocate(self) -> int:
        """Returns an index with one user. If none is free, it evicts the one idle longest."""
        if not self._free and self._never_used_from < self.capacity:
            self._free.append(self._never_used_from)
            self._never_used_from += 1
        if not self._free:
            self.evict(self._key_of[next(iter(self._idle))])
        return self.acquire(self._free.pop())

    def acquire(self, index: int) -> int:
        self._ref_counts[index] = self._ref_counts.get(index, 0) + 1
        self._idle.pop(index, None)
        return index

    def release(self, index: int) -> None:
        self._ref_counts[index] -= 1
        if self._ref_counts[index]:
            return
        del self._ref_counts[index]
        if index in self._key_of:
            self._idle[index] = None
        else:
            self._free.append(index)

    def lookup(self, key: Hashable) -> int | None:
        return self._by_key.get(key)

    def cache(self, key: Hashable, index: int) -> int:
        """Caches `index` under `key` unless another index is there, and returns the cached one."""
        cached = self._by_key.setdefault(key, index)
        self._key_of[cached] = key
        return cached

    def evict(self, key: Hashable) -> None:
        index = self._by_key.pop(key, None)
        if index is None:
            return
        del self._key_of[index]
        if index in self._idle:
            del self._idle[index]
            self._free.append(index)
