"""Gives a gateway direct access to Redis, for the files, batches and responses that it stores."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from llmbus.client.errors import or_bus_error
from llmbus.redis.keys import Keys

T = TypeVar("T")


@dataclass(frozen=True)
class GatewayRedis:
    """A queue's key names, and the connection of a client of that queue."""

    url: str
    keys: Keys
    redis: Any

    async def run(self, commands: Callable[[Any], Awaitable[T]]) -> T:
        """Returns `commands(redis)`, or raises BusError. They must be safe to run twice."""
        return await or_bus_error(self.url, lambda: commands(self.redis))
