"""A full queue fails no row."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import count
from typing import TypeVar

from llmbus.protocol import RequestError
from llmbus.retrying import retry_delay

R = TypeVar("R")


def suffix_of(attempt: int) -> str:
    return f"-{attempt}" if attempt else ""


async def retry_overloaded(attempt: Callable[[str], Awaitable[R]]) -> R:
    """Each attempt gets a suffix for its request's id: the old id would find the refusal again.

    The suffixes are the same at every start, so that a later one finds the reply of an earlier one.
    """
    for number in count():
        try:
            return await attempt(suffix_of(number))
        except RequestError as error:
            if error.code != "overloaded":
                raise
        await asyncio.sleep(retry_delay(number, longest=2))
    raise AssertionError("count never ends")
