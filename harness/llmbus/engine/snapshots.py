"""What ended sequences leave that the prefix cache cannot hold, for later ones to fork from.

That is a part-filled last page, or all the state of a model that shares no pages. A fork gets a
copy of it to write to, so one snapshot serves every beam that continues it.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from llmbus.engine.pages import BlockTable, PageTable

_MOST = 64  # two rounds of the widest beam search
_LARGEST_SHARE = 4  # one for this many pages, so that they never crowd out a small prefix cache


@dataclass(frozen=True)
class Snapshot:
    sequence: int
    tokens: list[int]  # all that were computed
    start: int  # the tokens before this position are left to the prefix cache
    blocks: BlockTable  # of the rest


class Snapshots:
    def __init__(self, table: PageTable, release: Callable[[int], None]) -> None:
        self._table = table
        self._release = release
        self._most = min(_MOST, table.capacity // _LARGEST_SHARE)
        self.kept: deque[Snapshot] = deque()  # oldest first

    def keep(self, sequence: int, tokens: list[int], blocks: BlockTable) -> None:
        """Takes over `blocks`, and the duty to release the sequence."""
        start = blocks.shared * self._table.page_tokens
        self._table.release_shared(blocks)
        self.kept.append(Snapshot(sequence, tokens, start, blocks))
        if len(self.kept) > self._most:
            self._drop_oldest()

    def find(
        self, cache_key: str | None, tokens: list[int], start: int, limit: int
    ) -> Snapshot | None:
        """The one that goes furthest from `start` within the first `limit` of `tokens`."""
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

    def make_available(self, pages: int) -> bool:
        """Drops snapshots until that many pages are available; False if that is not enough."""
        while self.kept and self._table.available < pages:
            self._drop_oldest()
        return self._table.available >= pages

    def _drop_oldest(self) -> None:
        snapshot = self.kept.popleft()
        self._table.release(snapshot.blocks)
        self._release(snapshot.sequence)
