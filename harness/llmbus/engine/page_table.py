"""The page table, which is also the prefix cache.

A full page is cached under its tokens and the page before it, so the cached pages form a tree and
a look-up walks down it. Whoever uses a page uses its ancestors too, so a page goes idle no later
than its parent, and evicting the longest idle page never orphans another.

`windows.py` and `states.py` extend it for layers that keep less than the whole past.
"""

from collections.abc import Sequence as Many
from itertools import count

from llmbus.engine.pool import Pool
from llmbus.engine.sequences import BlockTable, Sequence
from llmbus.engine.step_batch import Span

# The page before (at the root, the job's cache key), and this page's tokens.
_Key = tuple[int | str | None, tuple[int, ...]]


class PageTable:
    def __init__(self, pages: int, page_tokens: int) -> None:
        self.capacity = pages
        self.page_tokens = page_tokens
        self._pages = Pool(pages)
        # A page's number passes to other text. A serial names one prefix for good.
        self._serials: dict[int, int] = {}
        self._next_serial = count()

    @property
    def available(self) -> int:
        return self._pages.available

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def reuse(self, blocks: BlockTable, tokens: Many[int], limit: int) -> None:
        """Takes the cached pages that continue `blocks` within the first `limit` tokens."""
        self._share_all(blocks, self._cached(blocks, tokens, limit))

    def begin(self, sequence: Sequence) -> None:
        """Hears that a sequence starts to run."""

    def lead(self, sequence: Sequence, followers: Many[Sequence], end: int) -> None:
        """Hears that it computes up to `end`, and that others wait for its next page."""

    def fits(self, blocks: BlockTable, tokens: int, spare: int = 0) -> bool:
        """Whether `blocks` can grow to `tokens` tokens in all, and leave `spare` pages."""
        return self.pages_for(tokens) - len(blocks.pages) + spare <= self.available

    def grow(self, blocks: BlockTable, tokens: int) -> bool:
        """Makes room for `tokens` tokens in all; or changes nothing and returns False."""
        if not self.fits(blocks, tokens):
            return False
        while len(blocks.pages) < self.pages_for(tokens):
            blocks.pages.append(self._pages.take())
        return True

    def reach(self, blocks: BlockTable) -> int:
        """The position where its next span must end, at the latest."""
        return len(blocks.pages) * self.page_tokens

    def grow_for_draft(self, blocks: BlockTable, start: int, length: int) -> int:
        """How many tokens of a draft it has made room for."""
        return min(length, self.reach(blocks) - start) if self.grow(blocks, start + length) else 0

    def locate(self, blocks: BlockTable, span: Span) -> Span:
        """Adds what a runner needs besides the pages."""
        return span

    def publish(self, blocks: BlockTable, tokens: Many[int], computed: int) -> None:
        """Caches the full pages among the first `computed` tokens."""
        while blocks.shared < computed // self.page_tokens:
            own = blocks.pages[blocks.shared]
            page = self._pages.keep(self.next_key(blocks, tokens), own)
            if page == own:
                self._serials[page] = next(self._next_serial)
            self._share_all(blocks, [page])

    def release(self, blocks: BlockTable) -> None:
        while blocks.pages:
            self._pages.leave(blocks.pages.pop())
        blocks.shared = 0

    def release_shared(self, blocks: BlockTable) -> None:
        """Leaves `blocks` with only what a fork needs and the cache does not have."""
        while blocks.shared:
            blocks.shared -= 1
            self._pages.leave(blocks.pages.pop(blocks.shared))

    def fork_start(self, blocks: BlockTable, tokens: Many[int], limit: int) -> int:
        """Where the cached pages end that a fork could build on."""
        return blocks.shared * self.page_tokens

    def fork(self, blocks: BlockTable, tokens: Many[int], source: BlockTable, at: int) -> None:
        """Readies `blocks` to go on from `source`, whose own pages begin `at` that fork start."""

    def next_key(self, blocks: BlockTable, tokens: Many[int]) -> _Key:
        before = blocks.pages[blocks.shared - 1] if blocks.shared else blocks.cache_key
        return before, self._tokens_of(tokens, blocks.shared)

    def _tokens_of(self, tokens: Many[int], index: int) -> tuple[int, ...]:
        return tuple(tokens[index * self.page_tokens : (index + 1) * self.page_tokens])

    def _cached(self, blocks: BlockTable, tokens: Many[int], limit: int) -> list[int]:
        found: list[int] = []
        key = self.next_key(blocks, tokens)
        for index in range(blocks.shared, limit // self.page_tokens):
            if (page := self._pages.find(key)) is None:
                break
            found.append(page)
            key = page, self._tokens_of(tokens, index + 1)
        return found

    def _share_all(self, blocks: BlockTable, pages: Many[int]) -> None:
        """Makes cached pages the next of `blocks`, in place of any of its own."""
        for page in pages:
            self._pages.use(page)
            place = slice(blocks.shared, blocks.shared + 1)
            for own in blocks.pages[place]:
                self._pages.leave(own)
            blocks.pages[place] = [page]
            blocks.shared += 1
