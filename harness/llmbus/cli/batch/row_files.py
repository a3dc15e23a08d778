"""Holds the files of the rows that are under way: each once, and only so many bytes of them."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from llmbus.client.attachments import Blob, read_blob

# No row opens a file while this much is held. That also bounds what waits in Redis.
HELD_BYTES = 128 << 20


class RowFiles:
    def __init__(self) -> None:
        self._blobs: dict[Path, Blob] = {}
        self._rows = Counter[Path]()
        self._latest: Sequence[Path] = ()  # These are kept, since the next page may follow.
        self._turn = asyncio.Lock()
        self._released = asyncio.Event()

    @asynccontextmanager
    async def holding(self, paths: Sequence[Path]) -> AsyncIterator[list[Blob]]:
        """Gives the files' bytes once there is room. Raises RequestError for an unreadable one."""
        async with self._turn:
            self._latest = paths
            self._drop_unused()
            while self._rows and self._is_full() and not self._blobs.keys() >= set(paths):
                self._released.clear()
                await self._released.wait()
            for path in paths:
                if path not in self._blobs:
                    self._blobs[path] = await asyncio.to_thread(read_blob, path)
            self._rows += Counter(paths)
        try:
            yield [self._blobs[path] for path in paths]
        finally:
            self._rows -= Counter(paths)
            self._drop_unused()
            self._released.set()

    def _is_full(self) -> bool:
        return sum(len(blob.data) for blob in self._blobs.values()) >= HELD_BYTES

    def _drop_unused(self) -> None:
        for path in self._blobs.keys() - self._rows.keys() - set(self._latest):
            del self._blobs[path]
