"""How much of Redis's memory files may take. The rest is for requests and their replies."""

import math
import re

from llmbus.client.records import Records

# An upload stops earlier than an output does, so that its batch has room to answer it.
FOR_OUTPUT, FOR_UPLOAD = 1, 2
CURE = "delete some files, or raise Redis's maxmemory"
_MOST_RESERVED = 512 << 20

# A script reaches the node that has the key, in a Cluster too.
_MEMORY = "local info = redis.pcall('INFO', 'memory') return type(info) == 'string' and info"


async def room(records: Records, reserves: int) -> float:
    """The bytes that are free beyond so many reserves. A reserve is a quarter of `maxmemory`.

    A Redis without that limit, or one that denies INFO, has room until it refuses a write.
    """
    info = await records.run(lambda redis: redis.eval(_MEMORY, 1, records.keys.files))
    sizes = dict(re.findall(rb"^(used_memory|maxmemory):(\d+)", info or b"", re.MULTILINE))
    if not (limit := int(sizes.get(b"maxmemory", 0))):
        return math.inf
    return limit - int(sizes[b"used_memory"]) - reserves * min(limit // 4, _MOST_RESERVED)
