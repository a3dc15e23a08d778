"""Allocates the KV cache's pages to sequences, and keeps full pages as the prefix cache.

This is the scheduler's counterpart of vLLM's `KVCacheManager`. A full page is cached under its
tokens and the page before it, so the cached pages form a tree and a look-up walks down it. A
sequence that uses a page uses its ancestors too, so a page goes idle no later than its parent, and
evicting the longest idle page never orphans another.

`sliding_windows.py` and `recurrent_states.py` extend it for layers that keep less than the whole
past.
"""

from collections import abc
from itertools import count

from llmbus.engine.block_pool import BlockPool
from llmbus.engine.sequences import BlockTable, Sequence, page_array
from llmbus.engine.step_batch import Span

# A cached page's key: its parent page (at the root, the job's cache key), and its own tokens.
_Key = tuple[int | str | None, tuple[int, ...]]


class PageTable:
    """The page table of a model with full attention. The methods that do nothing are hooks."""

    def __init__(self, pages: int, page_tokens: int) -> None:
        self.capacity = pages
        self.page_tokens = page_tokens
        self._pages = BlockPool(pages)
        # A page's number is reused for other text, so each cached page also gets an id that names
        # its prefix for good. Subclasses cache window pages and recurrent states under those ids.
        self._prefix_ids: dict[int, int] = {}
        self._next_prefix_id = count()

    @property
    def available(self) -> int:
        return self._pages.available

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def reuse_prefix(self, blocks: BlockTable, tokens: abc.Sequence[int], limit: int) -> None:
        """Extends `blocks` by the cached pages that match the first `limit` of `tokens`."""
        self._share_all(blocks, self._find_cached(blocks, tokens, limit))

    def on_admit(self, sequence: Sequence) -> None:
        """Is called when the scheduler admits a sequence."""

    def on_shared_prefill(
        self, sequence: Sequence, followers: abc.Sequence[Sequence], end: int
    ) -> None:
        """Is called when a sequence prefills up to `end`, and `followers` wait for its pages."""

    def fits(self, blocks: BlockTable, tokens: int, spare: int = 0) -> bool:
        """Returns whether `blocks` can grow to `tokens` tokens and leave `spare` pages free."""
        return self.pages_for(tokens) - len(blocks.pages) + spare <= self.available

    def grow(self, blocks: BlockTable, tokens: int) -> bool:
        """Allocates pages for `tokens` tokens in all, or changes nothing and returns False."""
        if not self.fits(blocks, tokens):
            return False
        while len(blocks.pages) < self.pages_for(tokens):
            blocks.pages.append(self._pages.allocate())
        return True

    def allocated_end(self, blocks: BlockTable) -> int:
        """Returns the position up to which `blocks` has pages. No span may go past it."""
        return len(blocks.pages) * self.page_tokens

    def grow_for_draft(self, blocks: BlockTable, start: int, length: int) -> int:
        """Allocates pages for a draft of `length` tokens, and returns how many of them fit."""
        return (
            min(length, self.allocated_end(blocks) - start)
            if self.grow(blocks, start + length)
            else 0
        )

    def fill_span(self, blocks: BlockTable, span: Span) -> Span:
        """Returns the span with the window pages or state slots that the runner needs for it."""
        return span

    def cache_full_pages(
        self, blocks: BlockTable, tokens: abc.Sequence[int], computed: int
    ) -> None:
        """Adds the full pages among the first `computed` tokens to the prefix cache.

        Where an equal page is cached already, `blocks` takes that page and frees its own.
        """
        while blocks.shared < computed // self.page_tokens:
            own = blocks.pages[blocks.shared]
            page = self._pages.cache(self.next_key(blocks, tokens), own)
            if page == own:
                self._prefix_ids[page] = next(self._next_prefix_id)
            self._share_all(blocks, [page])

    def release(self, blocks: BlockTable) -> None:
        """Gives up all the pages of `blocks`. The cached ones stay until they are evicted."""
        while blocks.pages:
            self._pages.release(blocks.pages.pop())
        blocks.shared = 0

    def release_shared(self, blocks: BlockTable) -> None:
        """Gives up the cached pages of `blocks`, and keeps the rest for a snapshot."""
        while blocks.shared:
            blocks.shared -= 1
            self._pages.release(blocks.pages.pop(blocks.shared))

    def fork_start(self, blocks: BlockTable, tokens: abc.Sequence[int], limit: int) -> int:
        """Returns the end of the cached prefix, which is where a usable snapshot must start."""
        return blocks.shared * self.page_tokens

    def fork(
        self, blocks: BlockTable, tokens: abc.Sequence[int], source: BlockTable, at: int
    ) -> None:
        """Prepares `blocks` to continue the snapshot `source`, whose pages start at token `at`."""

    def next_key(self, blocks: BlockTable, tokens: abc.Sequence[int]) -> _Key:
        """Returns the key of the first page of `blocks` that is not in the prefix cache."""
        before = blocks.pages[blocks.shared - 1] if blocks.shared else blocks.cache_key
        return before, self._tokens_of(tokens, blocks.shared)

    def _tokens_of(self, tokens: abc.Sequence[int], index: int) -> tuple[int, ...]:
        return tuple(tokens[index * self.page_tokens : (index + 1) * self.page_tokens])

    def _find_cached(self, blocks: BlockTable, tokens: abc.Sequence[int], limit: int) -> list[int]:
        """Returns the cached pages that continue `blocks` within the first `limit` tokens."""
        found: list[int] = []
        key = self.next_key(blocks, tokens)
        for index in range(blocks.shared, limit // self.page_tokens):
            if (page := self._pages.lookup(key)) is None:
                break
            found.append(page)
            key = page, self._tokens_of(tokens, index + 1)
        while found and blocks.image_cut_by((blocks.shared + len(found)) * self.page_tokens):
            found.pop()
        return found

    def _share_all(self, blocks: BlockTable, pages: abc.Sequence[int]) -> None:
        """Extends the shared prefix of `blocks` by `pages`, and frees any pages they replace."""
        for page in pages:
            self._pages.acquire(page)
            place = slice(blocks.shared, blocks.shared + 1)
            for own in blocks.pages[place]:
                self._pages.release(own)
            blocks.pages[place] = page_array([page])
            blocks.shared += 1
