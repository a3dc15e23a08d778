"""A queue's keys and a connection, for what a gateway keeps beside the requests."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from llmbus.client.errors import promptly
from llmbus.redis.keys import Keys

T = TypeVar("T")


@dataclass(frozen=True)
class Records:
    url: str
    keys: Keys
    redis: Any

    async def run(self, commands: Callable[[Any], Awaitable[T]]) -> T:
        """They may be sent twice. Raises BusError."""
        return await promptly(self.url, lambda: commands(self.redis))
