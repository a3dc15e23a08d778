"""Asks a Redis whether it may lose data, by eviction or in a crash.

Workers and gateways check at start-up, and `llmbus status` shows the answer.
"""

from typing import Any

from llmbus.protocol import StartupError
from llmbus.redis.connections import REDIS_ERRORS, try_twice


async def check_eviction(redis: Any) -> None:
    """Raises StartupError if Redis may delete keys to make room. One that hides INFO passes."""
    memory = await _info(redis, "memory")
    policy = memory.get("maxmemory_policy", "noeviction")
    if memory.get("maxmemory") and policy != "noeviction":
        raise StartupError(
            f"Redis has maxmemory with the policy {policy}, so it deletes requests, replies and "
            "files when it is full; set `maxmemory-policy noeviction` there, or accept such losses "
            "with --allow-eviction"
        )


async def durability(redis: Any) -> str:
    """Returns a short phrase that says what is lost if this Redis is killed."""
    persistence = await _info(redis, "persistence")
    if "aof_enabled" not in persistence:
        return "unknown, since INFO is not answered"
    config = await _config(redis)
    if not persistence["aof_enabled"]:
        if config.get("save") == "":
            return "a restart loses everything (no persistence)"
        return "a crash loses all since the last snapshot (appendonly no)"
    match config.get("appendfsync"):
        case "always":
            return "a crash loses nothing (appendfsync always)"
        case None:
            return "a crash can lose the last writes, unless appendfsync is always (appendonly yes)"
        case other:
            return f"a crash can lose the last writes (appendfsync {other})"


async def _info(redis: Any, section: str) -> dict[str, Any]:
    """Returns a section of INFO, or nothing on failure. In a Cluster, one node answers for all."""
    try:
        return dict(await try_twice(lambda: redis.info(section)))
    except REDIS_ERRORS:
        return {}


async def _config(redis: Any) -> dict[str, str]:
    """Returns the persistence settings that INFO leaves out, or nothing if CONFIG is refused.

    Few users may run CONFIG, since it can show passwords.
    """
    try:
        return {**await redis.config_get("appendfsync"), **await redis.config_get("save")}
    except REDIS_ERRORS:
        return {}
