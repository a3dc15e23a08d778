"""This worker's view of who holds the pub/sub channel. The queue's heartbeat keeps it current."""

import asyncio
import time


class ChannelLock:
    def __init__(self) -> None:
        self._term: str | None = None
        self._certain_until = 0.0
        self._updated = asyncio.Event()

    @property
    def held(self) -> bool:
        return self._term is not None

    def update(self, term: str | None, certain_until: float) -> None:
        self._term, self._certain_until = term, certain_until
        self._updated.set()

    async def term(self) -> str | None:
        """Names the unbroken time for which this worker has held the channel, if it does.

        After a stall longer than the lease, this waits to learn whether another took over.
        """
        while time.monotonic() > self._certain_until:
            await self._next_update()
        return self._term

    async def acquired(self) -> str:
        while (term := await self.term()) is None:
            await self._next_update()
        return term

    async def _next_update(self) -> None:
        self._updated.clear()
        await self._updated.wait()
