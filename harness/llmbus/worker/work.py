"""What the handler and the code for one kind of request know of each other."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from llmbus.protocol import Reply, Request
from llmbus.transport.delivery import Delivery
from llmbus.worker.generate.progress import Progress


@dataclass
class Work:
    """One request, and what its task leaves behind for the reply."""

    delivery: Delivery
    progress: Progress
    warnings: Sequence[str] = ()
    so_far: Callable[[], Awaitable[Reply]] | None = None  # for when it is cancelled

    @property
    def request(self) -> Request:
        return self.delivery.incoming.request


Perform = Callable[[Work], Awaitable[Reply]]


class Abilities(Protocol):
    """What a worker can do with its model."""

    fingerprint: str

    @property
    def tasks(self) -> Mapping[str, Perform]:
        """How it performs each, by name."""

    def describe(self) -> dict[str, Any]:
        """Its part of `info`, with its `limits`."""

    async def close(self) -> None: ...
