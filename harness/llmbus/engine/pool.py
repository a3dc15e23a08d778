"""Numbered places in a runner's memory, which sequences share and the cache keeps."""

from collections import OrderedDict
from collections.abc import Hashable


class Pool:
    """Every place is in exactly one state: free, in use, or idle (kept under a key, and unused)."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._touched = 0  # places from here on have never been used, and so take no memory
        self._free: list[int] = []
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def available(self) -> int:
        return self.capacity - len(self._users)

    def take(self) -> int:
        """A place to write to, with one user. The last resort is the one idle longest."""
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
        """The place that is now kept under `key`: this one, unless another got there first."""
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
