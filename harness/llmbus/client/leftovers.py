"""Has requests forgotten in the background, so that no caller waits for that."""

import asyncio
import contextlib
from itertools import count

from llmbus.client.links import Link
from llmbus.protocol import LlmbusError
from llmbus.retrying import retry_delay

_FAREWELL_SECONDS = 2.0  # for the last of them to reach Redis
_MOST = 100_000  # that wait for the end of an outage; further ones are left to --reply-ttl


class Leftovers:
    """Ids that come up while a round trip is under way share the next one."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._ids: list[str] = []
        self._task: asyncio.Task[None] | None = None

    def add(self, request_id: str) -> None:
        if len(self._ids) < _MOST:
            self._ids.append(request_id)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self._try_once_more()  # a task that had not begun has done nothing

    async def _work(self) -> None:
        try:
            while self._ids:
                for failures in count():
                    with contextlib.suppress(LlmbusError):
                        await self._forget()
                        break
                    await asyncio.sleep(retry_delay(failures))
        except asyncio.CancelledError:  # the client is closing, or `asyncio.run` is ending
            await self._try_once_more()
            raise

    async def _forget(self) -> None:
        ids = self._ids.copy()
        await self._link.forget(ids)
        del self._ids[: len(ids)]

    async def _try_once_more(self) -> None:
        with contextlib.suppress(LlmbusError, TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                while self._ids:
                    await self._forget()
        self._ids.clear()
