"""Model names: each queue's model, the queue itself, and its adapters."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from llmbus.client import AsyncClient, NoWorkerError, Status
from llmbus.client.status import WorkerStatus
from llmbus.gateway.errors import ApiError
from llmbus.protocol.values import shorten

_FRESH_SECONDS = 1.0


@dataclass(frozen=True)
class Route:
    name: str
    client: AsyncClient
    tasks: Collection[str]
    adapter: str | None = None


class Models:
    def __init__(
        self, clients: Mapping[str, AsyncClient], *, wait_for_worker: bool = False
    ) -> None:
        self._clients = clients
        self._waits = wait_for_worker
        self._listed: dict[str, Route] = {}
        self._aliases: dict[str, Route] = {}
        self._unserved = False
        self._fresh_until = 0.0

    async def statuses(self) -> list[Status]:
        return [await client.status() for client in self._clients.values()]

    async def names(self) -> list[str]:
        await self._refresh()
        return list(self._listed)

    async def find(self, name: str | None, task: str = "generate") -> Route:
        """No name is the model of the first queue that can do the task."""
        wanted = name or next(iter(self._clients))
        if wanted not in self._listed | self._aliases or time.monotonic() > self._fresh_until:
            await self._refresh()
        # A queue without a worker is not passed over: another model would answer, unasked.
        able = (
            q for q in self._clients if q not in self._aliases or task in self._aliases[q].tasks
        )
        name = name or next(able, wanted)
        if route := self._aliases.get(name) or self._listed.get(name):
            return route
        if self._unserved:  # it may well be the model of a worker that is not up yet
            raise NoWorkerError
        problem = f'there is no model "{shorten(name)}"; choose from {", ".join(self._listed)}'
        raise ApiError(404, "model_not_found", problem, "model")

    async def _refresh(self) -> None:
        self._fresh_until = time.monotonic() + _FRESH_SECONDS
        statuses = await self.statuses()
        self._listed, self._aliases = {}, {}
        self._unserved = not (self._waits or all(status.workers for status in statuses))
        for status in statuses:
            workers = status.workers
            if self._waits and not workers:  # a queue that has never had one goes by its own name
                workers = [status.last_worker or WorkerStatus(name="", model=status.queue)]
            if not workers:
                continue
            route = Route(workers[0].model, self._clients[status.queue], workers[0].tasks)
            self._add(route, alias=status.queue)
            # Any worker may get the request, so all must have the adapter.
            for adapter in sorted(set.intersection(*(set(w.adapters) for w in workers))):
                self._add(
                    replace(route, name=adapter, adapter=adapter), f"{status.queue}:{adapter}"
                )

    def _add(self, route: Route, alias: str) -> None:
        """Under its own name if that is free; `alias` is for good."""
        if route.name in self._listed or route.name in self._clients:
            route = replace(route, name=alias)
        self._listed[route.name] = self._aliases[alias] = route
