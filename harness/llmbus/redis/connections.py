"""Connects to Redis by URL, and tells passing trouble from trouble that retrying cannot mend."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode, urlsplit

from redis import exceptions
from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError
from redis.backoff import NoBackoff

from llmbus.protocol import StartupError
from llmbus.retrying import retry_delay

log = logging.getLogger(__name__)

T = TypeVar("T")

SOCKET_TIMEOUT = 5.0  # a link that is silent for this long is dead
BLOCK_MS = 2000  # of a blocking read: well under the timeout, which it does not extend
RESUBSCRIBE_SECONDS = 2  # that clients get after an outage; redis-py retries once a second
REDIS_ERRORS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
_SCHEMES = "redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://"
_PASSING_REPLIES = re.compile(
    r"\b(NOGROUP|UNBLOCKED|BUSY|MISCONF|OOM|LOADING|READONLY|NOREPLICAS|REDIRECT)\b"
    r"|invalid bulk length"  # one command was too large: see `refuses_size`
)
_ALWAYS_TAKEN = 1_000_000  # bytes; no limit on a command's size can be set lower


def connect(url: str, password: str | None = None, *, one_node: bool = False) -> Any:
    """A client that connects on first use. `one_node` is for pub/sub, which any node carries.

    It never repeats a command by itself: only the caller knows whether that is safe.
    """
    try:
        return _connect(url, password, one_node=one_node)
    except (ValueError, TypeError, exceptions.RedisClusterException):
        # The cause is not shown, since it may quote the password.
        cure = f"it begins with {_SCHEMES}, its password is percent-encoded, and its options exist"
        raise StartupError(f"the Redis URL is not valid; check that {cure}") from None


def _connect(url: str, password: str | None, *, one_node: bool) -> Any:
    parts = urlsplit(url)
    if "@" in parts.fragment + parts.query.partition("=")[0] or (
        "@" in parts.path and parts.netloc.rpartition("@")[2]
    ):
        raise ValueError("the password has ended the address early, and would be logged as one")
    scheme, _, mode = parts.scheme.partition("+")
    credentials, at, hosts = parts.netloc.rpartition("@")
    query = dict(parse_qsl(parts.query))
    for shape_changer in ("protocol", "legacy_responses", "decode_responses"):
        query.pop(shape_changer, None)
    of_sentinels: dict[str, Any] = {
        name: query.pop(f"sentinel_{name}", None) for name in ("username", "password")
    }
    service, _, db = parts.path[1:].partition("/")
    path = f"/{db}" if mode == "sentinel" else parts.path
    plain = f"{scheme}://{credentials}{at}{hosts.partition(',')[0]}{path}?{urlencode(query)}"
    options: dict[str, Any] = {
        "password": password,
        "socket_timeout": SOCKET_TIMEOUT,
        "socket_connect_timeout": SOCKET_TIMEOUT,
        "retry": Retry(NoBackoff(), 0),
        "socket_read_size": 1 << 20,  # a subscriber must keep up with bursts
        "max_connections": 10_000,  # each waiting reader holds one
    }
    single: Any = Redis.from_url(plain, **options)
    single.connection_pool.make_connection()  # connects to nothing, but refuses an unknown option
    if not mode:
        return single
    default_port = 26379 if mode == "sentinel" else 6379
    places = [urlsplit(f"//{host}") for host in hosts.split(",")]
    addresses = [(place.hostname or "localhost", place.port or default_port) for place in places]
    if mode == "cluster" and one_node:
        pool = single.connection_pool
        pool.connection_class = _to_first_that_answers(pool.connection_class, addresses)
        return single
    if mode == "cluster":
        others = [ClusterNode(*address) for address in addresses[1:]]
        return RedisCluster.from_url(plain, startup_nodes=others, **options)
    if mode != "sentinel" or not service:
        raise ValueError(mode)

    options |= parse_url(plain)
    for name in ("host", "port", "connection_class"):
        options.pop(name, None)
    tls: dict[str, Any] = {"ssl": scheme == "rediss"} | {
        k: v for k, v in options.items() if k.startswith("ssl_")
    }
    of_sentinels |= tls | {"socket_timeout": 1, "retry": options["retry"]}
    return Sentinel(addresses, sentinel_kwargs=of_sentinels).master_for(service, **options | tls)


def _to_first_that_answers(kind: Any, addresses: list[tuple[str, int]]) -> Any:
    class ToAnyNode(kind):  # type: ignore[misc]
        async def _connect(self) -> None:
            for self.host, self.port in addresses[:-1]:
                with contextlib.suppress(OSError):
                    return await super()._connect()  # type: ignore[no-any-return]
            self.host, self.port = addresses[-1]
            return await super()._connect()  # type: ignore[no-any-return]

    return ToAnyNode


def without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def refusal(error: BaseException) -> str | None:
    """The cause and the cure, if `error` is one that no retry will mend."""
    if isinstance(error, exceptions.RedisClusterException) and error.__cause__:
        return refusal(error.__cause__)
    if isinstance(error, exceptions.MovedError):
        return "this Redis is part of a Cluster; begin --redis-url with redis+cluster://"
    if "Cluster mode is not enabled" in str(error) or "cluster support disabled" in str(error):
        return "this Redis is no Cluster; begin --redis-url with redis://"
    if isinstance(error, MasterNotFoundError) and "AuthenticationError" in str(error):
        return "Sentinel refused the login; add ?sentinel_password=PASSWORD to the URL"
    if isinstance(error, exceptions.AuthenticationError):
        return (
            "Redis refused the login; check the user and password (--redis_password, --redis-url)"
        )
    if isinstance(error, exceptions.NoPermissionError):
        return f"Redis refused: {error}; docs/deployment.md has the ACL that is needed"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "Redis's certificate is not trusted; add ?ssl_ca_certs=FILE to the URL"
    plain = type(error) is exceptions.ResponseError
    if plain and "psubscribe" in str(error).lower():
        return "this Redis has no PSUBSCRIBE; give --redis_in a plain name, without * ? [ or \\"
    if plain and not _PASSING_REPLIES.search(str(error)):
        return f"Redis refused: {error}"
    return None


async def server_time(redis: Any) -> int:
    """In milliseconds, as entry ids and leases are."""
    seconds, microseconds = await redis.time()
    return int(seconds * 1000 + microseconds // 1000)


async def refuses_size(redis: Any, size: int) -> bool:
    """Whether a command has just failed for its size.

    Redis hangs up on one that is over `proto-max-bulk-len`, which looks like any broken link, and
    CONFIG is rarely allowed. So this tries: a command of that size fails between two that work.
    """
    if size <= _ALWAYS_TAKEN:
        return False
    for _ in range(2):
        if not await _is_up(redis):
            return False
        try:
            await redis.execute_command("PING", bytes(size))
            return False
        except exceptions.TimeoutError:  # a slow link is no refusal
            return False
        except REDIS_ERRORS:
            pass
    return await _is_up(redis)


async def _is_up(redis: Any) -> bool:
    with contextlib.suppress(*REDIS_ERRORS):
        return bool(await twice(redis.ping))
    return False


async def twice(command: Callable[[], Awaitable[T]]) -> T:
    """The first try may go to a pooled connection that has died while it lay idle."""
    try:
        return await command()
    except REDIS_ERRORS:
        return await command()


async def next_message(subscription: Any, quiet_seconds: float, spells: int) -> Any:
    """Asks for a sign of life after each quiet spell. A link that stays silent is dead."""
    for _ in range(spells):
        if message := await subscription.get_message(timeout=quiet_seconds):
            return message
        await subscription.ping()
    raise exceptions.TimeoutError("no answer to a PING")


class Backoff:
    """Waits out an outage, with one log line at each end of it."""

    def __init__(self, redis: Any, activity: str) -> None:
        self._redis = redis
        self._activity = activity
        self._failures = 0

    @property
    def in_outage(self) -> bool:
        return self._failures > 0

    async def wait(self, error: BaseException) -> None:
        if not (self._failures or refusal(error)):
            # After the colon, Sentinel's error lists its connections with their settings.
            cause = str(error).partition(" : ")[0] or "no answer"
            log.warning("waiting for Redis, %s: %s", self._activity, cause)
        if isinstance(self._redis, Redis):
            # Idle connections are likely as dead, or lead to a primary that has been demoted.
            with contextlib.suppress(*REDIS_ERRORS):
                await self._redis.connection_pool.disconnect(inuse_connections=False)
        self._failures += 1
        await self.pause(error, retry_delay(self._failures - 1))

    @staticmethod
    async def pause(error: BaseException, seconds: float) -> None:
        if problem := refusal(error):
            raise StartupError(problem) from None
        await asyncio.sleep(seconds)

    def recovered(self) -> None:
        if self._failures:
            log.info("Redis is back, %s", self._activity)
        self._failures = 0
