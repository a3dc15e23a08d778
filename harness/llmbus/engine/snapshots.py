"""Keeps what a finished sequence leaves that the prefix cache cannot hold, for others to fork.

That is its partly filled last page with any recurrent state, or all its state if the runner shares
no pages. The scheduler so starts the next round of a beam search, or the next turn of a chat, at
the exact token where the last one ended. A fork copies the snapshot and never writes to it, so one
snapshot serves every beam that continues it.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from llmbus.engine.page_table import PageTable
from llmbus.engine.sequences import BlockTable, Sequence
from llmbus.engine.step_batch import CacheSpec, Copy

_MAX_SNAPSHOTS = 64  # two rounds of the widest beam search
# One snapshot is kept for this many pages at most, so that they never crowd out a small cache.
_PAGES_PER_SNAPSHOT = 4


@dataclass(frozen=True)
class Snapshot:
    sequence: int
    tokens: list[int]  # all the tokens that were computed
    start: int  # the tokens before this position are left to the prefix cache
    blocks: BlockTable  # holds the tokens from `start` on


class Snapshots:
    def __init__(self, cache: CacheSpec, table: PageTable, release: Callable[[int], None]) -> None:
        self._cache = cache
        self._table = table
        self._release = release
        self._limit = min(_MAX_SNAPSHOTS, table.capacity // _PAGES_PER_SNAPSHOT)
        if cache.states:
            self._limit = min(self._limit, cache.states // 2)
        self.kept: deque[Snapshot] = deque()  # oldest first

    def keep(self, sequence: int, tokens: list[int], blocks: BlockTable) -> None:
        """Takes over a finished sequence's `blocks`, and the duty to release the sequence."""
        start = blocks.shared * self._table.page_tokens
        self._table.release_shared(blocks)
        self.kept.append(Snapshot(sequence, tokens, start, blocks))
        if len(self.kept) > self._limit:
            self._drop_oldest()

    def fork(
        self, admitted: list[Sequence]
    ) -> tuple[tuple[Copy, ...], tuple[Copy, ...], tuple[Copy, ...]]:
        """Starts each new sequence from the longest snapshot that matches it, if any does.

        Returns the `forks`, `copies` and `window_copies` of the step's batch.
        """
        forks, copies, window_copies = [], [], []
        for sequence in admitted:
            blocks, tokens = sequence.blocks, sequence.keys
            start = self._table.fork_start(blocks, tokens, sequence.logits_from)
            snapshot = self._find(blocks.cache_key, tokens, start, sequence.logits_from)
            if snapshot is None:
                continue
            self._table.fork(blocks, tokens, snapshot.blocks, start)
            sequence.computed = len(snapshot.tokens)
            forks.append(Copy(snapshot.sequence, sequence.id))
            if self._cache.shares_prefix:
                copies.append(Copy(snapshot.blocks.pages[0], blocks.pages[blocks.shared]))
            if self._cache.window:
                own = blocks.window_pages[blocks.shared - blocks.window_start]
                window_copies.append(Copy(snapshot.blocks.window_pages[0], own))
        return tuple(forks), tuple(copies), tuple(window_copies)

    def drop_until(self, fits: Callable[[], bool]) -> bool:
        """Drops the oldest snapshots until `fits()`, and returns False if it never holds."""
        while self.kept and not fits():
            self._drop_oldest()
        return fits()

    def _find(
        self, cache_key: str | None, tokens: list[int], start: int, limit: int
    ) -> Snapshot | None:
        """Returns the longest snapshot that starts at `start` and matches `tokens[:limit]`."""
        best, reached = None, start
        for snapshot in self.kept:
            end = len(snapshot.tokens)
            if (
                (snapshot.blocks.cache_key, snapshot.start) == (cache_key, start)
                and reached < end <= limit
                and snapshot.tokens[-1] == tokens[end - 1]  # spares most of the long comparisons
                and snapshot.tokens == tokens[:end]
            ):
                best, reached = snapshot, end
        return best

    def _drop_oldest(self) -> None:
        snapshot = self.kept.popleft()
        self._table.release(snapshot.blocks)
        self._release(snapshot.sequence)
