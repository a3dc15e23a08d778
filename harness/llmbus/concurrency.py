"""Running work beside other work, and ending it."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

LOOK_AHEAD = 4  # times `concurrency`: how far the work runs ahead of a slow item


async def together(work: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure also stops the rest."""
    if len(work) == 1:
        return [await work[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(part) for part in work]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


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


async def in_own_thread(work: Callable[[], T]) -> T:
    """Unlike a pool's thread, this one ends with its work and never delays the process's exit.

    Ending matters for work in torch: each thread that has used OpenMP keeps a team, and once the
    teams outnumber the cores, the model's team sleeps at every barrier instead of spinning.
    """
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, name="slow work", daemon=True).start()
    return await asyncio.wrap_future(future)


async def cancel_all(tasks: list[asyncio.Task[Any]]) -> None:
    """Again and again, since redis-py swallows a cancel that meets one of its own timeouts."""
    for _ in range(20):
        if left := [task for task in tasks if task.cancel()]:
            await asyncio.wait(left, timeout=0.05)
