"""The page table, which is also the prefix cache.

A full page is cached under its tokens and the page before it, so the cached pages form a tree and
a look-up walks down it. Invariants:

- Every page is in exactly one state: free, in use, or idle (cached and unused).
- Whoever uses a page uses its ancestors too, so a page goes idle no later than its parent, and
  evicting the longest idle page never orphans another.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

# The page before (at the root, the job's cache key), and this page's tokens.
_Key = tuple[int | str | None, tuple[int, ...]]


@dataclass
class BlockTable:
    """The pages of one sequence. The first `shared` of them are in the cache."""

    cache_key: str | None
    pages: list[int] = field(default_factory=list)
    shared: int = 0


class PageTable:
    def __init__(self, pages: int, page_tokens: int) -> None:
        self.capacity = pages
        self.page_tokens = page_tokens
        self._touched = 0  # pages from here on have never been used, and so take no memory
        self._free: list[int] = []
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[_Key, int] = {}
        self._key_of: dict[int, _Key] = {}

    @property
    def available(self) -> int:
        return self.capacity - len(self._users)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def missing(self, blocks: BlockTable, tokens: int) -> int:
        """How many more pages `blocks` needs to hold `tokens` tokens."""
        return self.pages_for(tokens) - len(blocks.pages)

    def reuse(self, blocks: BlockTable, tokens: Sequence[int], limit: int) -> None:
        """Takes every cached page that continues `blocks` within the first `limit` tokens."""
        while blocks.shared < limit // self.page_tokens:
            page = self._by_key.get(self.next_key(blocks, tokens))
            if page is None:
                return
            self._share(blocks, page)

    def grow(self, blocks: BlockTable, tokens: int) -> bool:
        """Makes room for `tokens` tokens in all; or changes nothing and returns False."""
        missing = self.missing(blocks, tokens)
        if missing > self.available:
            return False
        for _ in range(missing):
            page = self._take()
            self._use(page)
            blocks.pages.append(page)
        return True

    def publish(self, blocks: BlockTable, tokens: Sequence[int], computed: int) -> None:
        """Caches the full pages among the first `computed` tokens."""
        while blocks.shared < computed // self.page_tokens:
            key = self.next_key(blocks, tokens)
            # If another sequence got there first, its copy is the one to keep.
            page = self._by_key.setdefault(key, blocks.pages[blocks.shared])
            self._key_of[page] = key
            self._share(blocks, page)

    def release(self, blocks: BlockTable) -> None:
        while blocks.pages:
            self._leave(blocks.pages.pop())
        blocks.shared = 0

    def release_shared(self, blocks: BlockTable) -> None:
        """Leaves `blocks` with only the pages that are its own."""
        while blocks.shared:
            blocks.shared -= 1
            self._leave(blocks.pages.pop(blocks.shared))

    def next_key(self, blocks: BlockTable, tokens: Sequence[int]) -> _Key:
        start = blocks.shared * self.page_tokens
        before = blocks.pages[blocks.shared - 1] if blocks.shared else blocks.cache_key
        return before, tuple(tokens[start : start + self.page_tokens])

    def _share(self, blocks: BlockTable, page: int) -> None:
        """Makes a cached page the next of `blocks`, in place of its own if it has one."""
        self._use(page)
        place = slice(blocks.shared, blocks.shared + 1)
        for own in blocks.pages[place]:
            self._leave(own)
        blocks.pages[place] = [page]
        blocks.shared += 1

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        if self._touched < self.capacity:
            self._touched += 1
            return self._touched - 1
        page, _ = self._idle.popitem(last=False)
        del self._by_key[self._key_of.pop(page)]
        return page

    def _use(self, page: int) -> None:
        self._users[page] = self._users.get(page, 0) + 1
        self._idle.pop(page, None)

    def _leave(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        del self._users[page]
        if page in self._key_of:
            self._idle[page] = None
        else:
            self._free.append(page)
