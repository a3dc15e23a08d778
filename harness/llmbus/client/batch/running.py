"""Works through many items in flat memory, and fails none of them for a full queue."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from itertools import count
from typing import TypeVar

from llmbus.protocol import RequestError
from llmbus.redis.connections import retry_delay

T = TypeVar("T")
R = TypeVar("R")

LOOK_AHEAD = 4  # times `concurrency`: how far the work runs ahead of a slow item


async def in_order(
    items: Iterable[T], work: Callable[[T], Awaitable[R]], concurrency: int
) -> AsyncGenerator[R]:
    """Closing it cancels what is under way."""
    room, window = asyncio.Semaphore(concurrency), deque[asyncio.Task[R]]()

    async def in_turn(item: T) -> R:
        async with room:
            return await work(item)

    try:
        for item in items:
            window.append(asyncio.create_task(in_turn(item)))
            while window and (len(window) >= LOOK_AHEAD * concurrency or window[0].done()):
                yield await window.popleft()
        while window:
            yield await window.popleft()
    finally:
        for task in window:
            task.cancel()
        await asyncio.gather(*window, return_exceptions=True)


async def despite_overload(attempt: Callable[[str], Awaitable[R]]) -> R:
    """Each attempt gets an ending for its request's id: the old id would find the refusal again.

    The endings are the same at every start, so that a later one finds the reply of an earlier one.
    """
    for number in count():
        try:
            return await attempt(f"-{number}" if number else "")
        except RequestError as error:
            if error.code != "overloaded":
                raise
        await asyncio.sleep(retry_delay(number, longest=2))
    raise AssertionError("count never ends")
