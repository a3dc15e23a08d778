"""The interface between `handler.py` and the tasks of `generate/tasks.py` and `retrieval.py`."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, get_args

from llmbus.protocol import Reply, Request
from llmbus.transport.delivery import Delivery
from llmbus.worker.generate.progress import Progress

Stage = Literal["queue", "tokenize", "prefill", "decode"]
STAGES: tuple[Stage, ...] = get_args(Stage)


@dataclass
class Work:
    """One request in progress, with what its task leaves for the handler to put in the reply."""

    delivery: Delivery
    progress: Progress
    warnings: list[str] = field(default_factory=list)
    # This builds the partial reply if the request is cancelled.
    so_far: Callable[[], Awaitable[Reply]] | None = None
    began: float = field(default_factory=time.monotonic)
    tokenized_at: float | None = None

    @property
    def request(self) -> Request:
        return self.delivery.incoming.request

    def stages(self, ended: float) -> list[tuple[Stage, float, float]]:
        """Returns each stage that the request reached, with the times of its start and its end."""
        times = [self.delivery.submitted, self.began]
        if self.tokenized_at:
            times += filter(None, [self.tokenized_at, self.progress.first_token_at])
        return list(zip(STAGES, times, [*times[1:], ended], strict=False))


Perform = Callable[[Work], Awaitable[Reply]]


class ModelTasks(Protocol):
    """The tasks that a worker can perform with its model."""

    fingerprint: str

    @property
    def tasks(self) -> Mapping[str, Perform]:
        """Maps the name of each task to the function that performs it."""

    def describe(self) -> dict[str, Any]:
        """Returns the model's part of the `info` reply, which must include `limits`."""

    async def close(self) -> None: ...
