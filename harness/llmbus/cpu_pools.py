"""Runs a request's CPU-heavy work, such as rendering and tokenizing, without delaying the model.

Work starts in the quickest pool that its size allows. If it outlasts that pool's time limit, it
starts again in the next, so that only slow work waits for slow work. A thread cannot be killed, so
the work calls `check_deadline` as it goes, and is ended there. The worker's tasks and the grammar
compiler use these pools.
"""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from llmbus.protocol import RequestError

T = TypeVar("T")

MAX_CPU_SECONDS = 30.0
NICENESS = 10  # Such a thread gets a tenth of a core that the model wants too.
# Work holds the GIL only this long, since the model thread needs it many times in each step.
_GIL_SECONDS = 0.0005


def _lower_priority() -> None:
    """Lowers this thread's priority on Linux, the one system where a thread has its own."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.nice(NICENESS)


def low_priority_pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, initializer=_lower_priority)


class _OutOfTime(BaseException):
    """Ends work at a call of `check_deadline`.

    It is no Exception, since code that runs templates catches those.
    """


class _TimeBudget:
    """The time that one attempt at some work may take."""

    def __init__(self, seconds: float, clock: Callable[[], float]) -> None:
        self.abandoned = False
        self._seconds = seconds
        self._clock = clock
        self._deadline = self._next_yield = 0.0

    def spend(self, work: Callable[[], T]) -> T:
        self._deadline = self._clock() + self._seconds
        self._next_yield = time.monotonic() + _GIL_SECONDS
        token = _BUDGET.set(self)
        try:
            return work()
        finally:
            _BUDGET.reset(token)

    def check(self) -> None:
        if time.monotonic() > self._next_yield:
            if self.abandoned or self._clock() > self._deadline:
                raise _OutOfTime
            time.sleep(0)
            self._next_yield = time.monotonic() + _GIL_SECONDS


_BUDGET: ContextVar[_TimeBudget | None] = ContextVar("budget", default=None)


def check_deadline() -> None:
    """Yields the GIL, and ends work that is out of time or whose request has ended.

    It does nothing outside `CpuPools.run`.
    """
    if budget := _BUDGET.get():
        budget.check()


class _Pool(NamedTuple):
    """Threads for work of up to `max_bytes`, which may run there for `seconds`."""

    max_bytes: float
    seconds: float
    threads: ThreadPoolExecutor | None  # None means that the work runs on the event loop itself.
    # CPU time is counted, since a busy machine is no request's fault.
    clock: Callable[[], float] = time.thread_time


class CpuPools:
    """Three pools: the event loop for tiny work, and low-priority threads for medium and large."""

    def __init__(self) -> None:
        self._pools = [
            # This many bytes take about as long as a trip to another thread. The wall clock is used
            # here because it is cheap to read.
            _Pool(4096, 0.02, None, time.monotonic),
            _Pool(512 << 10, 1.0, low_priority_pool(2)),
            _Pool(float("inf"), MAX_CPU_SECONDS, low_priority_pool(1)),
        ]

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """Returns the result of `work`, which reads about `size` bytes and may be restarted."""
        for pool in self._pools:
            if size > pool.max_bytes:
                continue
            budget = _TimeBudget(pool.seconds, pool.clock)
            try:
                if pool.threads is None:
                    return budget.spend(work)
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(pool.threads, budget.spend, work)
            except _OutOfTime:
                continue
            finally:
                budget.abandoned = True
        problem = f"rendering and tokenizing it took over {MAX_CPU_SECONDS:g} s"
        raise RequestError("too_large", f"{problem}; send fewer messages, or less text")
