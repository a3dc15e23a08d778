"""A reference-counted allocator with LRU eviction, like vLLM's `BlockPool`.

The page tables have one for KV pages, and one for window pages or recurrent state slots.
"""

from collections import OrderedDict
from collections.abc import Hashable


class Pool:
    """Hands out indexes into a runner's memory.

    Every index is in exactly one state: free, in use, or idle. An idle index has no user, but is
    still cached under a key, and is evicted only when no index is free.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._touched = 0  # indexes from here on were never used, and so take no memory
        self._free: list[int] = []
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def available(self) -> int:
        return self.capacity - len(self._users)

    def take(self) -> int:
        """Returns an index with one user. If none is free, it evicts the one idle longest."""
        if not self._free and self._touched < self.capacity:
            self._free.append(self._touched)
            self._touched += 1
        if not self._free:
            self.forget(self._key_of[next(iter(self._idle))])
        return self.use(self._free.pop())

    def use(self, place: int) -> int:
        self._users[place] = self._users.get(place, 0) + 1
        self._idle.pop(place, None)
        return place

    def leave(self, place: int) -> None:
        self._users[place] -= 1
        if self._users[place]:
            return
        del self._users[place]
        if place in self._key_of:
            self._idle[place] = None
        else:
            self._free.append(place)

    def find(self, key: Hashable) -> int | None:
        return self._by_key.get(key)

    def keep(self, key: Hashable, place: int) -> int:
        """Caches `place` under `key` unless another index is there, and returns the cached one."""
        kept = self._by_key.setdefault(key, place)
        self._key_of[kept] = key
        return kept

    def forget(self, key: Hashable) -> None:
        place = self._by_key.pop(key, None)
        if place is None:
            return
        del self._key_of[place]
        if place in self._idle:
            del self._idle[place]
            self._free.append(place)
