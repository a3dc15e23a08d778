"""Who serves a queue, and how much work it holds."""

from typing import Any

import msgspec
from msgspec import Struct
from redis.exceptions import ResponseError

from llmbus.keys import GROUP, Keys


class WorkerStatus(Struct, kw_only=True):
    """As of the worker's last heartbeat."""

    name: str
    model: str = ""
    backend: str = ""
    adapters: list[str] = []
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


async def read_status(redis: Any, keys: Keys) -> Status:
    seconds, microseconds = await redis.time()  # leases are in the server's time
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
    running = 0 if isinstance(pending, ResponseError) else pending["pending"]  # no worker ever came
    now = seconds * 1000 + microseconds // 1000
    workers = [
        msgspec.json.decode(descriptions[name], type=WorkerStatus)
        for name, expiry in sorted(leases)
        if expiry > now and name in descriptions
    ]
    waiting = max(0, unfinished - running)
    return Status(queue=keys.queue, workers=workers, waiting=waiting, running=running, dead=dead)
