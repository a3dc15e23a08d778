"""Lists the stored files, batches and responses, without a scan of Redis's keys."""

import time
from collections.abc import Callable
from typing import Any

from llmbus.client.records import GatewayRedis


class RecordIndex:
    """A Redis sorted set of the ids of records, scored by the time when each expires."""

    def __init__(self, records: GatewayRedis, key: str) -> None:
        self._records = records
        self._key = key

    async def add(self, name: str, expires_at: int) -> None:
        async def write(redis: Any) -> None:
            await redis.zremrangebyscore(self._key, 0, time.time())
            await redis.zadd(self._key, {name: expires_at})

        await self._records.run(write)

    async def remove(self, name: str) -> None:
        await self._records.run(lambda redis: redis.zrem(self._key, name))

    async def names(self, most: int = 0) -> list[str]:
        """Returns up to `most` ids, or all if that is 0. Those that expire first come first."""
        found = await self._records.run(lambda redis: redis.zrange(self._key, 0, most - 1))
        return [name.decode() for name in found]

    async def read(self, command: Callable[[Any, str], object]) -> list[Any]:
        """Runs `command(pipeline, id)` for every id, and returns the results that are not empty."""
        names = await self.names()

        async def read_all(redis: Any) -> Any:
            pipeline = redis.pipeline(transaction=False)
            for name in names:
                command(pipeline, name)
            return await pipeline.execute()

        return list(filter(None, await self._records.run(read_all)))
