"""Who serves a queue, and how much work it holds."""

import contextlib
from typing import Any

import msgspec
from msgspec import Struct, field
from redis.exceptions import NoPermissionError, ResponseError

from llmbus.redis.backlog import read_backlog
from llmbus.redis.connections import server_time
from llmbus.redis.keys import GROUP, Keys

_MOST_RUNNING = 100_000
_PAGE = 16  # entries, which come with their bodies
_SIFTED_BYTES = 4 << 20  # of a backlog with no worker; what lies behind that counts as waiting


class WorkerStatus(Struct, kw_only=True):
    """As of the worker's last heartbeat."""

    name: str
    model: str = ""
    source: str = ""  # what it loaded, which `model` may be another name for
    fingerprint: str = ""
    backend: str = ""
    tasks: list[str] = field(default_factory=lambda: ["generate", "score", "tokenize"])
    plugins: list[str] = []
    reasoning_markers: list[str] | None = None
    adapters: list[str] = []
    adapter_versions: dict[str, str] = {}
    vector_space: str | None = None
    limits: dict[str, Any] = {}
    running: int = 0
    served: int = 0
    holds_channel: bool = False


class Status(Struct, kw_only=True):
    queue: str
    workers: list[WorkerStatus]
    waiting: int
    running: int
    dead: int  # requests in the dead-letter stream
    last_worker: WorkerStatus | None = None  # while there is no live one


async def read_status(redis: Any, keys: Keys) -> Status:
    status = await read_counts(redis, keys)
    if not status.workers:
        if status.waiting:
            spent = (await read_backlog(redis, keys, _SIFTED_BYTES)).spent
            status.waiting = max(0, status.waiting - spent)
        with contextlib.suppress(NoPermissionError):  # an ACL need not allow this key
            if last := (await redis.hgetall(keys.model)).get(b"description"):
                status.last_worker = msgspec.json.decode(last, type=WorkerStatus)
    return status


async def read_counts(redis: Any, keys: Keys) -> Status:
    """It is cheap, since it reads no entry: one that was cancelled still counts as waiting."""
    now = await server_time(redis)
    pipeline = redis.pipeline(transaction=False)
    pipeline.zrange(keys.leases, 0, -1, withscores=True)
    pipeline.hgetall(keys.workers)
    pipeline.xlen(keys.requests)
    pipeline.xlen(keys.dead)
    pipeline.xpending(keys.requests, GROUP)
    results = await pipeline.execute(raise_on_error=False)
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
    return Status(queue=keys.queue, workers=workers, waiting=waiting, running=running, dead=dead)


async def read_oldest_waiting(redis: Any, keys: Keys) -> float:
    """The age of the stream's first entry that is in no live worker's hands."""
    status, place = await read_status(redis, keys), b"0"
    if not status.waiting:
        return 0.0
    running = await _running_entries(redis, keys) if status.running else set()
    while found := await redis.xread({keys.requests: place}, _PAGE if running else 1):
        for place, _ in found[0][1]:
            if place not in running:
                return max(0, await server_time(redis) - int(place.split(b"-")[0])) / 1000
    return 0.0


async def _running_entries(redis: Any, keys: Keys) -> set[bytes]:
    try:
        pending = await redis.xpending_range(keys.requests, GROUP, "-", "+", _MOST_RUNNING)
    except ResponseError as error:
        if "NOGROUP" not in str(error):
            raise
        return set()
    return {each["message_id"] for each in pending}
