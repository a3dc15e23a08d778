"""The exceptions that only the client raises, and the translation of redis-py's into them."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from redis.exceptions import OutOfMemoryError

from llmbus.protocol import LlmbusError, Reply
from llmbus.redis.connections import REDIS_ERRORS, permanent_problem, try_twice, without_secrets

T = TypeVar("T")


class BusError(LlmbusError):
    """Redis cannot be reached, or it refuses this client."""


class NoWorkerError(LlmbusError):
    """Nobody would answer, so the request was not sent."""


class ParseError(LlmbusError):
    """The model's text is not the object that was asked for. `reply` has the text."""

    def __init__(self, message: str, reply: Reply) -> None:
        super().__init__(message, reply)
        self.reply = reply

    def __str__(self) -> str:
        return str(self.args[0])


def is_out_of_memory(error: BaseException) -> bool:
    # From inside a script, Redis 6 reports it as a plain error.
    return isinstance(error, OutOfMemoryError) or "OOM command not allowed" in str(error)


def bus_error(url: str, error: BaseException) -> BusError:
    """Returns a BusError that names the cause of a redis-py error, and its cure."""
    if is_out_of_memory(error):
        cure = "raise maxmemory, or free some with `llmbus purge --replies` or `llmbus purge`"
        return BusError(f"Redis at {without_secrets(url)} is out of memory; {cure}")
    unreachable = f"Redis does not answer at {without_secrets(url)}; start it, or check the URL"
    return BusError(permanent_problem(error) or unreachable)


async def or_bus_error(url: str, command: Callable[[], Awaitable[T]]) -> T:
    """Tries a command twice, and then raises BusError. It does not wait out an outage."""
    try:
        return await try_twice(command)
    except REDIS_ERRORS as error:
        raise bus_error(url, error) from None
