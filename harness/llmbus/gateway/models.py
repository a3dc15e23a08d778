"""Model names: each queue's model, the queue itself, and its adapters."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from llmbus.client import NoWorkerError, Status
from llmbus.client.relay import Relay
from llmbus.client.status import WorkerStatus
from llmbus.gateway.errors import ApiError
from llmbus.protocol.values import shorten
from llmbus.settings import RedisSettings

_FRESH_SECONDS = 1.0


@dataclass(frozen=True)
class Route:
    name: str
    client: Relay
    tasks: Sequence[str]
    reply_ttl: int  # seconds
    is_served: bool  # or its requests may wait until it is
    adapter: str | None = None

    @property
    def queue(self) -> str:
        return self.client.records.keys.queue


class Models:
    def __init__(self, clients: Mapping[str, Relay], *, wait_for_worker: bool = False) -> None:
        self.clients = clients
        self._waits = wait_for_worker
        self._named: dict[str, Route] = {}
        self._aliases: dict[str, Route] = {}
        self._fresh_until = 0.0

    def only(self, queues: Iterable[str], *, wait_for_worker: bool = False) -> "Models":
        """The names as a gateway would see them that had just these queues, in this order."""
        clients = {queue: self.clients[queue] for queue in queues if queue in self.clients}
        return Models(clients, wait_for_worker=self._waits or wait_for_worker)

    async def statuses(self) -> list[Status]:
        return await asyncio.gather(*(client.status() for client in self.clients.values()))

    async def listed(self) -> list[Route]:
        await self._refresh()
        return [route for route in self._named.values() if route.is_served]

    async def find(self, name: str | None, task: str = "generate") -> Route:
        """No name is the model of the first queue that can do the task."""
        route = self._route(name, task)
        if not (route and route.is_served) or time.monotonic() > self._fresh_until:
            await self._refresh()
            route = self._route(name, task)
        if route and route.is_served:
            return route
        served = [each.name for each in self._named.values() if each.is_served]
        if route or not served:  # with no worker at all, any name may be right
            raise NoWorkerError
        problem = f'there is no model "{shorten(name or "")}"; choose from {", ".join(served)}'
        raise ApiError(404, "model_not_found", problem, "model")

    def _route(self, name: str | None, task: str) -> Route | None:
        if name:
            return self._aliases.get(name) or self._named.get(name)
        # One without a worker is not passed over: another model would answer, unasked.
        queues = [self._aliases[queue] for queue in self.clients if queue in self._aliases]
        return next((each for each in queues if task in each.tasks), queues[0] if queues else None)

    async def _refresh(self) -> None:
        self._fresh_until = time.monotonic() + _FRESH_SECONDS
        statuses = await self.statuses()
        self._named, self._aliases = {}, {}
        # A name goes to a queue that has a worker before one that has none.
        for status in sorted(statuses, key=lambda each: not (each.workers or self._waits)):
            queue = status.queue  # which stands for the model, if it has never had a worker
            workers = status.workers or [status.last_worker or WorkerStatus(name="", model=queue)]
            ttl = min(each.limits.get("reply_ttl", RedisSettings.reply_ttl) for each in workers)
            is_served = self._waits or bool(status.workers)
            route = Route(workers[0].model, self.clients[queue], workers[0].tasks, ttl, is_served)
            self._add(route, alias=queue)
            # Any worker may get the request, so all must have the adapter.
            for adapter in sorted(set.intersection(*(set(w.adapters) for w in workers))):
                self._add(replace(route, name=adapter, adapter=adapter), f"{queue}:{adapter}")

    def _add(self, route: Route, alias: str) -> None:
        """Under its own name if that is free; `alias` is for good."""
        if route.name in self._named or route.name in self.clients:
            route = replace(route, name=alias)
        self._named[route.name] = self._aliases[alias] = route
