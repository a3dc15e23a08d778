"""Resolves the `model` of an HTTP request to a queue, and perhaps to an adapter.

A request may name the model that a queue's workers serve, the queue itself, an adapter, or
`QUEUE:ADAPTER`. The names come from the workers' heartbeats.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from llmbus.client import NoWorkerError, Status
from llmbus.client.raw import RawClient
from llmbus.client.status import WorkerStatus
from llmbus.gateway.errors import ApiError
from llmbus.gateway.queue_clients import QueueClients
from llmbus.protocol.values import shorten
from llmbus.settings import RedisSettings

_FRESH_SECONDS = 1.0


@dataclass(frozen=True)
class ServedModel:
    """A model or an adapter that callers can name, with the client of its queue."""

    name: str
    client: RawClient
    tasks: Sequence[str]
    reply_ttl: int  # Workers keep a reply for this many seconds.
    is_served: bool  # It has a worker, or its requests may wait for one.
    context: int | None  # This is unknown until the queue has had a worker.
    inputs: Sequence[str] | None  # So is this. All its workers can read these.
    adapter: str | None = None

    @property
    def queue(self) -> str:
        return self.client.records.keys.queue


class ModelRegistry:
    """The models of all the gateway's queues. A lookup rereads them if they are a second old."""

    def __init__(self, clients: QueueClients, *, wait_for_worker: bool = False) -> None:
        self.clients = clients
        self._wait_for_worker = wait_for_worker
        self._by_name: dict[str, ServedModel] = {}
        self._by_alias: dict[str, ServedModel] = {}
        self._by_nickname: dict[str, ServedModel] = {}  # the other names that `llmbus up` gives
        self._defaults: list[ServedModel] = []  # for a request that names no model
        self._fresh_until = 0.0

    def only(self, queues: Iterable[str], *, wait_for_worker: bool = False) -> "ModelRegistry":
        """Returns the registry that a gateway with just these queues, in this order, would have."""
        waits = self._wait_for_worker or wait_for_worker
        return ModelRegistry(self.clients.only(queues), wait_for_worker=waits)

    async def listed(self) -> list[ServedModel]:
        await self._refresh()
        return [model for model in self._by_name.values() if model.is_served]

    async def find(self, name: str | None, task: str = "generate") -> ServedModel:
        """Returns the model of this name, or without a name the first that can do the task.

        Raises NoWorkerError if it has no worker, and a 404 if there is no such model.
        """
        model = self._look_up(name, task)
        if not (model and model.is_served) or time.monotonic() > self._fresh_until:
            await self._refresh()
            model = self._look_up(name, task)
        if model and model.is_served:
            return model
        served = [each.name for each in self._by_name.values() if each.is_served]
        if model or not served:  # With no worker at all, any name may be right.
            raise NoWorkerError
        problem = f'there is no model "{shorten(name or "")}"; choose from {", ".join(served)}'
        raise ApiError(404, "model_not_found", problem, "model")

    def _look_up(self, name: str | None, task: str) -> ServedModel | None:
        if name:
            tables = self._by_alias, self._by_name, self._by_nickname
            return next((table[name] for table in tables if name in table), None)
        # A given queue without a worker is not skipped, or another model would answer unasked.
        able = [each for each in self._defaults if task in each.tasks]
        return next(iter(able or self._defaults), None)

    async def _refresh(self) -> None:
        self._fresh_until = time.monotonic() + _FRESH_SECONDS
        statuses, given = await self.clients.statuses(), self.clients.given
        self._by_name, self._by_alias, self._by_nickname = {}, {}, {}
        models: dict[str, ServedModel] = {}

        def is_dormant(status: Status) -> bool:
            return not (status.is_served or (self._wait_for_worker and status.queue in given))

        # A name goes to a queue that has a worker before one that has none.
        for status in sorted(statuses, key=is_dormant):
            queue = status.queue
            workers = status.workers or [status.last_worker or _expected_worker(status)]
            ttl = min(each.limits.get("reply_ttl", RedisSettings.reply_ttl) for each in workers)
            is_served = self._wait_for_worker or status.is_served
            context = min(
                filter(None, (w.limits.get("max_context") for w in workers)), default=None
            )
            first, is_known = workers[0], status.workers or status.last_worker
            inputs = [kind for kind in first.inputs if all(kind in w.inputs for w in workers)]
            facts = first.tasks, ttl, is_served, context, inputs if is_known else None
            model = ServedModel(first.model, self.clients[queue], *facts)
            models[queue] = self._add(model, alias=queue)
            for name in status.on_demand.names if status.on_demand else ():
                self._by_nickname.setdefault(name, models[queue])
            # Any worker may get the request, so all must have the adapter.
            for adapter in sorted(set.intersection(*(set(w.adapters) for w in workers))):
                self._add(replace(model, name=adapter, adapter=adapter), f"{queue}:{adapter}")
        statuses.sort(key=lambda status: status.queue not in given and is_dormant(status))
        self._defaults = [models[status.queue] for status in statuses]

    def _add(self, model: ServedModel, alias: str) -> ServedModel:
        """Registers a model under its own name if that is free, and under `alias`.

        The alias of a queue that was only found takes no name from another model.
        """
        if model.name in self._by_name or model.name in self.clients.given:
            model = replace(model, name=alias)
        if alias not in self._by_name or model.queue in self.clients.given:
            self._by_alias[alias] = model
        self._by_name.setdefault(model.name, model)
        return model


def _expected_worker(status: Status) -> WorkerStatus:
    """Returns what is known of a queue that has never had a worker, which may be only its name."""
    if known := status.on_demand:
        return WorkerStatus(
            name="", model=known.names[0], tasks=known.tasks, adapters=known.adapters
        )
    return WorkerStatus(name="", model=status.queue)
