"""The retry loop and the delays that workers, clients, gateways and commands all use.

The delays have jitter, so that clients do not all come back at the same moment after an outage.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_FIRST_SECONDS = 0.02


def retry_delay(failures: int, longest: float = 0.5) -> float:
    """Returns the seconds to wait after a failure that had `failures` others before it.

    The delay doubles with each failure, up to `longest` seconds.
    """
    ceiling = min(longest, _FIRST_SECONDS * 2.0 ** min(failures, 16))
    return random.uniform(ceiling / 2, ceiling)


async def retry(
    attempt: Callable[[int], Awaitable[T]],
    is_transient: Callable[[Exception], bool],
    *,
    longest: float = 0.5,
) -> T:
    """Calls `attempt` with 0, 1, 2 and so on, until it returns or its error is not transient."""
    failures = 0
    while True:
        try:
            return await attempt(failures)
        except Exception as error:
            if not is_transient(error):
                raise
        await asyncio.sleep(retry_delay(failures, longest))
        failures += 1
