"""The asyncio patterns that workers, clients and gateways share to run work and to stop it."""

import asyncio
import threading
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Sequence,
)
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Results must come in order, so a slow item holds up those behind it. Work goes on meanwhile, until
# this many times `concurrency` items have been started.
LOOK_AHEAD = 4


async def together(work: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs coroutines like `asyncio.gather`, but the first failure also cancels the rest."""
    if len(work) == 1:
        return [await work[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(part) for part in work]
    except ExceptionGroup as failures:
        # The others' tracebacks lead back to their tasks, and such a cycle would outlive the work.
        for other in failures, *failures.exceptions[1:]:
            other.__traceback__ = None
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def in_order(
    items: Iterable[T] | AsyncIterable[T], work: Callable[[T], Awaitable[R]], concurrency: int
) -> AsyncGenerator[R]:
    """Yields `work(item)` for each item in order, and runs up to `concurrency` of them at once.

    Closing the generator cancels the work that is under way.
    """
    slots, window = asyncio.Semaphore(concurrency), deque[asyncio.Task[R]]()

    async def in_turn(item: T) -> R:
        async with slots:
            return await work(item)

    try:
        async for item in items if isinstance(items, AsyncIterable) else _one_by_one(items):
            window.append(asyncio.create_task(in_turn(item)))
            while window and (len(window) >= LOOK_AHEAD * concurrency or window[0].done()):
                yield await window.popleft()
        while window:
            yield await window.popleft()
    finally:
        for task in window:
            task.cancel()
        await asyncio.gather(*window, return_exceptions=True)


async def _one_by_one(items: Iterable[T]) -> AsyncGenerator[T]:
    for item in items:
        yield item


async def in_own_thread(work: Callable[[], T]) -> T:
    """Runs `work` in a new thread, which ends with it and never delays the process's exit.

    A pool's thread would live on, and that matters for work in torch. Each thread that has used
    OpenMP keeps a team of threads. Once the teams' threads outnumber the cores, the model's team
    sleeps at every barrier instead of spinning.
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
    """Cancels the tasks, and waits up to a second for them to end.

    It cancels again and again, since redis-py swallows a cancel that meets one of its own timeouts.
    """
    for _ in range(20):
        if left := [task for task in tasks if task.cancel()]:
            await asyncio.wait(left, timeout=0.05)
