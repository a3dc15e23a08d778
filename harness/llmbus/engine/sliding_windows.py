"""The page table for models that have sliding-window layers.

Those layers have pages in a pool of their own, as in vLLM's hybrid KV cache manager. A sequence
holds only the window pages from the start of its window to a little past its position. Earlier ones
stay cached until their room is needed. A cached prefix is a hit only as far as all the pages of the
window that ends there are still cached.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from llmbus.engine.block_pool import BlockPool
from llmbus.engine.page_table import PageTable
from llmbus.engine.sequences import BlockTable, page_array
from llmbus.engine.step_batch import CacheSpec, Span

_LONGEST_CHUNK = 512  # tokens of prefill, each of which needs room beside the window


def max_window_pages(window: int, page_tokens: int, whole_image_tokens: int = 0) -> int:
    """Returns the most window pages that one sequence holds: its window and a prefill chunk."""
    chunk = min(window, _LONGEST_CHUNK)
    if whole_image_tokens:  # After a fork, one may begin a page past where the window last slid.
        chunk = max(chunk, whole_image_tokens + page_tokens)
    return -(-(window + chunk) // page_tokens) + 1


class SlidingWindowPageTable(PageTable):
    def __init__(self, cache: CacheSpec) -> None:
        super().__init__(cache.pages, cache.page_tokens)
        self.windows = BlockPool(cache.window_pages)
        self._window = cache.window
        self._most_held = max_window_pages(
            cache.window, cache.page_tokens, cache.whole_image_tokens
        )

    def reuse_prefix(self, blocks: BlockTable, tokens: Sequence[int], limit: int) -> None:
        """Takes the longest cached prefix whose last window is cached too, searching backwards."""
        if not (cached := self._find_cached(blocks, tokens, limit)):
            return
        pages = [*blocks.pages[: blocks.shared], *cached]
        end, index, window_pages = len(pages), len(pages), list[int]()
        while end > blocks.shared and index > self._first_page(end * self.page_tokens):
            index -= 1
            page = self.windows.lookup(self._prefix_ids[pages[index]])
            if page is None or blocks.image_cut_by(end * self.page_tokens):
                end, window_pages = index, []
            else:
                window_pages.append(page)
        if end > blocks.shared:
            self._share_all(blocks, pages[blocks.shared : end])
            blocks.window_start = index
            self._release_window(blocks)
            blocks.window_pages.extend(map(self.windows.acquire, reversed(window_pages)))

    def fits(self, blocks: BlockTable, tokens: int, spare: int = 0) -> bool:
        enough = self._missing_pages(blocks, tokens) + spare <= self.windows.available
        return enough and super().fits(blocks, tokens, spare)

    def grow(self, blocks: BlockTable, tokens: int) -> bool:
        if not super().grow(blocks, tokens):
            return False
        for _ in range(self._missing_pages(blocks, tokens)):
            blocks.window_pages.append(self.windows.allocate())
        return True

    def allocated_end(self, blocks: BlockTable) -> int:
        return (blocks.window_start + len(blocks.window_pages)) * self.page_tokens

    def fill_span(self, blocks: BlockTable, span: Span) -> Span:
        passed = page_array([0]) * blocks.window_start
        return replace(span, window_pages=passed + blocks.window_pages)

    def cache_full_pages(self, blocks: BlockTable, tokens: Sequence[int], computed: int) -> None:
        before = blocks.shared
        super().cache_full_pages(blocks, tokens, computed)
        for index in range(before, blocks.shared):
            prefix_id = self._prefix_ids[blocks.pages[index]]
            self.windows.cache(prefix_id, blocks.window_pages[index - blocks.window_start])
        self._slide(blocks, self._first_page(computed))

    def release(self, blocks: BlockTable) -> None:
        super().release(blocks)
        self._release_window(blocks)
        blocks.window_start = 0

    def release_shared(self, blocks: BlockTable) -> None:
        self._slide(blocks, blocks.shared)
        super().release_shared(blocks)

    def _first_page(self, position: int) -> int:
        """Returns the index of the first page that the token at `position` attends to."""
        return max(0, position + 1 - self._window) // self.page_tokens

    def _missing_pages(self, blocks: BlockTable, tokens: int) -> int:
        """Returns how many more window pages `blocks` needs in order to grow to `tokens` tokens."""
        return min(self.pages_for(tokens) - blocks.window_start, self._most_held) - len(
            blocks.window_pages
        )

    def _slide(self, blocks: BlockTable, first: int) -> None:
        """Releases the window pages before page `first`."""
        for _ in range(min(first - blocks.window_start, len(blocks.window_pages))):
            self.windows.release(blocks.window_pages.pop(0))
        blocks.window_start = first

    def _release_window(self, blocks: BlockTable) -> None:
        while blocks.window_pages:
            self.windows.release(blocks.window_pages.pop(0))
