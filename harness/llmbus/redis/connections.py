"""Connects to Redis by URL, and tells passing outages from errors that no retry will mend.

Workers, clients and commands all connect through here, to one server, Sentinel or a Cluster.
"""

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
BLOCK_MS = 2000  # a read blocks for this long; it must end well within the socket timeout
# After an outage, clients get this long to subscribe again. redis-py retries once a second.
RESUBSCRIBE_SECONDS = 2
REDIS_ERRORS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
_SCHEMES = "redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://"
_TRANSIENT_REPLIES = re.compile(
    r"\b(NOGROUP|UNBLOCKED|BUSY|MISCONF|OOM|LOADING|READONLY|NOREPLICAS|REDIRECT)\b"
    r"|invalid bulk length"  # one command was too large: see `refuses_size`
)
_ALWAYS_ACCEPTED_BYTES = 1_000_000  # Redis's limit on a command's size cannot be set below this


def connect(url: str, password: str | None = None, *, one_node: bool = False) -> Any:
    """Returns a redis-py client that connects on first use.

    With `one_node`, it talks to a single node of a Cluster. That is for pub/sub, which any node
    carries. The client never repeats a command by itself, since only the caller knows whether that
    is safe.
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
    # These options would change the shape of the replies, which all callers rely on.
    for ignored in ("protocol", "legacy_responses", "decode_responses"):
        query.pop(ignored, None)
    sentinel_options: dict[str, Any] = {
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
    sentinel_options |= tls | {"socket_timeout": 1, "retry": options["retry"]}
    return Sentinel(addresses, sentinel_kwargs=sentinel_options).master_for(
        service, **options | tls
    )


def _to_first_that_answers(kind: Any, addresses: list[tuple[str, int]]) -> Any:
    """Returns a subclass of the connection class `kind` that tries each address in turn."""

    class ToAnyNode(kind):  # type: ignore[misc]
        async def _connect(self) -> None:
            for self.host, self.port in addresses[:-1]:
                with contextlib.suppress(OSError):
                    return await super()._connect()  # type: ignore[no-any-return]
            self.host, self.port = addresses[-1]
            return await super()._connect()  # type: ignore[no-any-return]

    return ToAnyNode


def without_secrets(url: str) -> str:
    """Returns the URL without its credentials and options, so that it can be shown."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def permanent_problem(error: BaseException) -> str | None:
    """Returns a message with the cause and the cure if no retry will mend `error`, or else None."""
    if isinstance(error, exceptions.RedisClusterException) and error.__cause__:
        return permanent_problem(error.__cause__)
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
    if plain and not _TRANSIENT_REPLIES.search(str(error)):
        return f"Redis refused: {error}"
    return None


async def server_time(redis: Any) -> int:
    """Returns Redis's clock in milliseconds, which entry ids and leases are measured by."""
    seconds, microseconds = await redis.time()
    return int(seconds * 1000 + microseconds // 1000)


def entry_time(entry: bytes | str) -> int:
    """Returns the server's milliseconds at which a stream's entry was added, from its id."""
    return int((entry.decode() if isinstance(entry, bytes) else entry).partition("-")[0])


async def refuses_size(redis: Any, size: int) -> bool:
    """Returns whether Redis refuses commands of `size` bytes, after one of that size has failed.

    Redis hangs up on a command that is over `proto-max-bulk-len`, which looks like any broken link,
    and CONFIG is rarely allowed. So this finds out by trying: a PING of that size must fail twice,
    each time between two small ones that work.
    """
    if size <= _ALWAYS_ACCEPTED_BYTES:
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
        return bool(await try_twice(redis.ping))
    return False


async def try_twice(command: Callable[[], Awaitable[T]]) -> T:
    """Runs a command, and once more if it fails: a pooled connection may have died while idle."""
    try:
        return await command()
    except REDIS_ERRORS:
        return await command()


async def next_message(subscription: Any, quiet_seconds: float, spells: int) -> Any:
    """Returns a subscription's next message, and sends a PING after each quiet spell.

    Raises redis-py's TimeoutError after `spells` of them in a row, since that link is dead.
    """
    for _ in range(spells):
        if message := await subscription.get_message(timeout=quiet_seconds):
            return message
        await subscription.ping()
    raise exceptions.TimeoutError("no answer to a PING")


class Backoff:
    """Paces a worker's loop during an outage of Redis, with one log line at each end of the outage.

    The loop calls `wait` after each failure, and `recovered` after each success.
    """

    def __init__(self, redis: Any, activity: str) -> None:
        self._redis = redis
        self._activity = activity
        self._failures = 0

    @property
    def in_outage(self) -> bool:
        return self._failures > 0

    async def wait(self, error: BaseException) -> None:
        if not (self._failures or permanent_problem(error)):
            # After the colon, Sentinel's error lists its connections with their settings.
            cause = str(error).partition(" : ")[0] or "no answer"
            log.warning("waiting for Redis, %s: %s", self._activity, cause)
        if isinstance(self._redis, Redis):
            # Idle connections are likely as dead, or lead to a primary that has been demoted.
            with contextlib.suppress(*REDIS_ERRORS):
                await self._redis.connection_pool.disconnect(inuse_connections=False)
        self._failures += 1
        await self.pause(error, self._failures - 1)

    @staticmethod
    async def pause(error: BaseException, failures: int) -> None:
        """Sleeps before a retry, or raises StartupError if no retry will mend `error`."""
        if problem := permanent_problem(error):
            raise StartupError(problem) from None
        await asyncio.sleep(retry_delay(failures))

    def recovered(self) -> None:
        if self._failures:
            log.info("Redis is back, %s", self._activity)
        self._failures = 0
