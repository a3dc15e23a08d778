"""Limits how much of Redis's memory files may take, so that requests and replies keep room."""

import math
import re

from llmbus.client.records import GatewayRedis

# An upload stops earlier than an output does, so that its batch has room to answer it.
OUTPUT_RESERVES, UPLOAD_RESERVES = 1, 2
OUT_OF_MEMORY_ADVICE = "delete some files, or raise Redis's maxmemory"
_MOST_RESERVED = 512 << 20

# INFO runs in a script, so that in a Cluster it reaches the node that has the files.
_MEMORY = "local info = redis.pcall('INFO', 'memory') return type(info) == 'string' and info"


async def free_bytes(records: GatewayRedis, reserves: int) -> float:
    """Returns the bytes that Redis has free, less so many reserves.

    A reserve is a quarter of `maxmemory`, up to 512 MiB. The result is infinite for a Redis that
    has no such limit or denies INFO: it has room until it refuses a write.
    """
    info = await records.run(lambda redis: redis.eval(_MEMORY, 1, records.keys.files))
    sizes = dict(re.findall(rb"^(used_memory|maxmemory):(\d+)", info or b"", re.MULTILINE))
    if not (limit := int(sizes.get(b"maxmemory", 0))):
        return math.inf
    return limit - int(sizes[b"used_memory"]) - reserves * min(limit // 4, _MOST_RESERVED)
