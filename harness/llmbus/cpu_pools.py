"""Runs a request's heavy work beside the model: bounded, stoppable, and last in line for a core.

Work starts in the quickest lane that its size allows. If it outlasts that lane, it starts again in
the next, so that only slow work waits for slow work. A thread cannot be killed: the work calls
`checkpoint` as it goes, and ends there.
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

MOST_SECONDS = 30.0
NICENESS = 10  # a tenth of a core that the model wants too
_TURN_SECONDS = 0.0005  # with the GIL; the model thread needs it back many times in each step


def _give_way() -> None:
    """Lowers this thread's priority, on the one system where a thread has its own."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.nice(NICENESS)


def background(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, initializer=_give_way)


class _Spent(BaseException):
    """No Exception, which code that runs templates catches."""


class _Allowance:
    def __init__(self, seconds: float, clock: Callable[[], float]) -> None:
        self.abandoned = False
        self._seconds = seconds
        self._clock = clock
        self._ends = self._turn_ends = 0.0

    def spend(self, work: Callable[[], T]) -> T:
        self._ends = self._clock() + self._seconds
        self._turn_ends = time.monotonic() + _TURN_SECONDS
        token = _ALLOWANCE.set(self)
        try:
            return work()
        finally:
            _ALLOWANCE.reset(token)

    def check(self) -> None:
        if time.monotonic() > self._turn_ends:
            if self.abandoned or self._clock() > self._ends:
                raise _Spent
            time.sleep(0)
            self._turn_ends = time.monotonic() + _TURN_SECONDS


_ALLOWANCE: ContextVar[_Allowance | None] = ContextVar("allowance", default=None)


def checkpoint() -> None:
    """Ends work that has had its time, or whose request has ended. Outside a lane it is idle."""
    if allowance := _ALLOWANCE.get():
        allowance.check()


class _Lane(NamedTuple):
    most_bytes: float
    seconds: float
    threads: ThreadPoolExecutor | None  # None is the event loop itself
    clock: Callable[[], float] = time.thread_time  # a busy machine is no request's fault


class CpuPools:
    def __init__(self) -> None:
        self._lanes = [
            # This much takes about as long as a trip to another thread. This clock is cheap.
            _Lane(4096, 0.02, None, time.monotonic),
            _Lane(512 << 10, 1.0, background(2)),
            _Lane(float("inf"), MOST_SECONDS, background(1)),
        ]

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """`work` reads about `size` bytes, and can be begun again."""
        for lane in self._lanes:
            if size > lane.most_bytes:
                continue
            allowance = _Allowance(lane.seconds, lane.clock)
            try:
                if lane.threads is None:
                    return allowance.spend(work)
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(lane.threads, allowance.spend, work)
            except _Spent:
                continue
            finally:
                allowance.abandoned = True
        problem = f"rendering and tokenizing it took over {MOST_SECONDS:g} s"
        raise RequestError("too_large", f"{problem}; send fewer messages, or less text")
