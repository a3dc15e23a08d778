"""Connects to Redis by URL, and tells passing trouble from trouble that retrying cannot mend."""

import asyncio
import logging
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from redis import exceptions
from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from llmbus.protocol import StartupError

log = logging.getLogger(__name__)

SOCKET_TIMEOUT = 5.0  # a link that is silent for this long is dead
BLOCK_MS = 2000  # of a blocking read: well under the timeout, which it does not extend
REDIS_ERRORS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
_SCHEMES = "redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://"
_PASSING_REPLIES = ("NOGROUP", "UNBLOCKED", "BUSY", "MISCONF", "OOM", "LOADING", "READONLY")


def connect(url: str, password: str | None = None, *, one_node: bool = False) -> Any:
    """A client that connects on first use. `one_node` is for pub/sub, which any node carries.

    It never repeats a command by itself: only the caller knows whether that is safe.
    """
    try:
        return _connect(url, password, one_node=one_node)
    except (ValueError, TypeError, exceptions.RedisClusterException):
        # The cause is not shown, since it may quote the password.
        raise StartupError(f"the Redis URL is not valid; it begins with {_SCHEMES}") from None


def _connect(url: str, password: str | None, *, one_node: bool) -> Any:
    parts = urlsplit(url)
    scheme, _, mode = parts.scheme.partition("+")
    credentials, at, hosts = parts.netloc.rpartition("@")
    query = dict(parse_qsl(parts.query))
    for shape_changer in ("protocol", "legacy_responses", "decode_responses"):
        query.pop(shape_changer, None)
    of_sentinels = {name: query.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    service, _, db = parts.path[1:].partition("/")
    path = f"/{db}" if mode == "sentinel" else parts.path
    plain = f"{scheme}://{credentials}{at}{hosts.partition(',')[0]}{path}?{urlencode(query)}"
    options: dict[str, Any] = {
        "password": password,
        "socket_timeout": SOCKET_TIMEOUT,
        "socket_connect_timeout": SOCKET_TIMEOUT,
        "retry": Retry(NoBackoff(), 0),
        "max_connections": 10_000,  # each waiting reader holds one
    }
    if not mode or (mode == "cluster" and one_node):
        return Redis.from_url(plain, **options)
    if mode == "cluster":
        return RedisCluster.from_url(plain, **options)
    if mode != "sentinel" or not service:
        raise ValueError(mode)

    options |= parse_url(plain)
    for name in ("host", "port", "connection_class"):
        options.pop(name, None)
    tls: dict[str, Any] = {"ssl": scheme == "rediss"} | {
        k: v for k, v in options.items() if k.startswith("ssl_")
    }
    places = [urlsplit(f"//{host}") for host in hosts.split(",")]
    sentinels = Sentinel(
        [(place.hostname or "localhost", place.port or 26379) for place in places],
        sentinel_kwargs={"socket_timeout": 1, "retry": options["retry"], **tls, **of_sentinels},
    )
    return sentinels.master_for(service, **options | tls)


def without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def refusal(error: BaseException) -> str | None:
    """The cause and the cure, if `error` is one that no retry will mend."""
    if isinstance(error, exceptions.RedisClusterException) and error.__cause__:
        return refusal(error.__cause__)
    if isinstance(error, exceptions.AuthenticationError):
        return (
            "Redis refused the login; check the user and password (--redis_password, --redis-url)"
        )
    if isinstance(error, exceptions.NoPermissionError):
        return f"Redis refused: {error}; docs/deployment.md has the ACL that is needed"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "Redis's certificate is not trusted; add ?ssl_ca_certs=FILE to the URL"
    plain = type(error) is exceptions.ResponseError
    if plain and not any(word in str(error) for word in _PASSING_REPLIES):
        return f"Redis refused: {error}"
    return None


class Patience:
    """Waits out an outage, with one log line at each end of it."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._delay = 0.0

    @property
    def in_outage(self) -> bool:
        return self._delay > 0

    async def wait(self, error: BaseException) -> None:
        if problem := refusal(error):
            raise StartupError(problem) from None
        if not self._delay:
            log.warning("waiting for Redis, %s: %s", self._activity, str(error) or "no answer")
        self._delay = min(0.5, 2 * self._delay or 0.02)
        await asyncio.sleep(self._delay)

    def recovered(self) -> None:
        if self._delay:
            log.info("Redis is back, %s", self._activity)
        self._delay = 0.0
