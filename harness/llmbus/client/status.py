"""Reads who serves a queue and how much work it holds, straight from Redis."""

import contextlib
from typing import Any

import msgspec
from msgspec import Struct, field
from redis.exceptions import ResponseError

from llmbus.redis.backlog import read_backlog
from llmbus.redis.connections import entry_time, server_time
from llmbus.redis.keys import GROUP, Keys
from llmbus.redis.queue_list import listed_queues

_MOST_RUNNING = 100_000
_PAGE = 16  # entries are read this many at a time, since they come with their bodies
# With no worker, this much of the backlog is read to discount requests that are cancelled or have
# timed out. Whatever lies behind that counts as waiting.
_SCANNED_BYTES = 4 << 20


class WorkerStatus(Struct, kw_only=True):
    """A worker's description of itself, as of its last heartbeat."""

    name: str
    model: str = ""
    source: str = ""  # what the worker loaded; `model` may be another name for it
    fingerprint: str = ""
    backend: str = ""
    tasks: list[str] = field(default_factory=lambda: ["generate", "score", "tokenize"])
    inputs: list[str] = field(default_factory=lambda: ["text"])
    plugins: list[str] = []
    reasoning_markers: list[str] | None = None
    adapters: list[str] = []
    adapter_versions: dict[str, str] = {}
    vector_space: str | None = None
    limits: dict[str, Any] = {}
    running: int = 0
    served: int = 0
    holds_channel: bool = False


class OnDemand(Struct, kw_only=True):
    """Says that `llmbus up` starts the queue's worker whenever a request waits for one."""

    names: list[str]  # All of these mean its model, and the first is the one that is shown.
    tasks: list[str]
    adapters: list[str]
    state: str  # such as "unloaded" or "loading"
    until: int  # This holds until then, in the server's milliseconds, unless it is renewed.


class Status(Struct, kw_only=True):
    """A queue's live workers, and the numbers of its requests."""

    queue: str
    workers: list[WorkerStatus]
    waiting: int
    running: int
    dead: int  # requests in the dead-letter stream
    last_worker: WorkerStatus | None = None  # the latest worker, given only while none is live
    on_demand: OnDemand | None = None

    @property
    def is_served(self) -> bool:
        """Whether a request would be answered: a worker is up, or one would be started for it."""
        return bool(self.workers or self.on_demand)

    @property
    def model_names(self) -> list[str]:
        """The names of the queue's present or last model, with the usual one first."""
        if self.on_demand:
            return self.on_demand.names
        worker = self.workers[0] if self.workers else self.last_worker
        return [worker.model] if worker else []


async def read_status(redis: Any, keys: Keys) -> Status:
    """Returns a queue's status. With no worker, it reads the backlog to count it exactly."""
    status = await read_counts(redis, keys)
    if status.waiting and not status.workers:
        spent = (await read_backlog(redis, keys, _SCANNED_BYTES)).spent
        status.waiting = max(0, status.waiting - spent)
    return status


async def read_counts(redis: Any, keys: Keys) -> Status:
    """Returns a queue's status cheaply, without reading any entry.

    So a request that was cancelled still counts as waiting.
    """
    now = await server_time(redis)
    pipeline = redis.pipeline(transaction=False)
    pipeline.zrange(keys.leases, 0, -1, withscores=True)
    pipeline.hgetall(keys.workers)
    pipeline.xlen(keys.requests)
    pipeline.xlen(keys.dead)
    pipeline.xpending(keys.requests, GROUP)
    pipeline.hgetall(keys.model)
    *results, model = await pipeline.execute(raise_on_error=False)
    model = model if isinstance(model, dict) else {}  # an ACL need not allow this key
    for result in results:
        if isinstance(result, Exception) and "NOGROUP" not in str(result):
            raise result
    leases, descriptions, unfinished, dead, pending = results
    workers = [
        msgspec.json.decode(descriptions[name], type=WorkerStatus)
        for name, expiry in sorted(leases)
        if expiry > now and name in descriptions
    ]
    # What a killed worker had in hand stays pending, but only waits for the next one.
    running = pending["pending"] if workers and not isinstance(pending, ResponseError) else 0
    waiting = max(0, unfinished - running)
    status = Status(queue=keys.queue, workers=workers, waiting=waiting, running=running, dead=dead)
    if not workers and (last := model.get(b"description")):
        status.last_worker = msgspec.json.decode(last, type=WorkerStatus)
    if notice := model.get(b"on_demand"):
        on_demand = msgspec.json.decode(notice, type=OnDemand)
        status.on_demand = on_demand if on_demand.until > now else None
    return status


async def read_all(redis: Any, first: str) -> list[Status]:
    """Returns the status of the queue `first`, and of each listed one that can be read."""
    statuses = [await read_status(redis, Keys(first))]
    for queue in await listed_queues(redis):
        if queue != first:
            with contextlib.suppress(ResponseError, msgspec.DecodeError):
                statuses.append(await read_status(redis, Keys(queue)))
    return statuses


async def read_oldest_waiting(redis: Any, keys: Keys) -> float:
    """Returns the age in seconds of the oldest entry that no live worker holds, or 0."""
    status, position = await read_status(redis, keys), b"0"
    if not status.waiting:
        return 0.0
    running = await _running_entries(redis, keys) if status.running else set()
    while found := await redis.xread({keys.requests: position}, _PAGE if running else 1):
        for position, _ in found[0][1]:
            if position not in running:
                return max(0, await server_time(redis) - entry_time(position)) / 1000
    return 0.0


async def _running_entries(redis: Any, keys: Keys) -> set[bytes]:
    try:
        pending = await redis.xpending_range(keys.requests, GROUP, "-", "+", _MOST_RUNNING)
    except ResponseError as error:
        if "NOGROUP" not in str(error):
            raise
        return set()
    return {each["message_id"] for each in pending}
