"""`llmbus gateway`: parses the flags, opens the socket and runs `gateway/app.py` in uvicorn."""

import argparse
import asyncio
import contextlib
import ipaddress
import re
import signal
import socket
import sys
from collections.abc import Sequence

import uvicorn

from llmbus.cli import client_flags as shared
from llmbus.cli.terminal import remark
from llmbus.client import BusError, LlmbusError
from llmbus.client.asynchronous import DEFAULT_TIMEOUT
from llmbus.client.raw import RawClient
from llmbus.client.records import GatewayRedis
from llmbus.concurrency import cancel_all
from llmbus.gateway.app import create_app
from llmbus.gateway.guard import AccessRules
from llmbus.redis.safety import check_eviction, durability
from llmbus.retrying import retry
from llmbus.settings import DEFAULT_QUEUE

_DRAIN_SECONDS = 25
_CHECK_SECONDS = 1  # The start waits this long for Redis, and then goes on without it.
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def main(arguments: Sequence[str]) -> int:
    parser = shared.new_parser(
        "gateway",
        "Serves OpenAI's and Anthropic's APIs under /v1, and a chat page. Its state is in Redis.",
        "llmbus gateway",
        "LLMBUS_API_KEY=secret llmbus gateway --host 0.0.0.0 --queue chat --queue code",
    )
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    parser.add_argument(
        "--port", metavar="N", type=shared.whole_number(0, 65535), default=8000,
        help="0 is any free port (default: 8000)",
    )  # fmt: skip
    text = "that callers must send (default: LLMBUS_API_KEY, which other users cannot see)"
    shared.add_flag(parser, "api_key", metavar="KEY", help=text)
    text = (
        "a name to answer to without a key, besides localhost and addresses; repeatable "
        "(default: those in LLMBUS_ALLOW_HOST)"
    )
    shared.add_flag(parser, "allow_host", metavar="NAME", action="append", help=text)
    shared.add_flag(
        parser, "max_requests", metavar="N", type=shared.whole_number(1, 10**6),
        default=AccessRules.max_requests,
        help=f"open at once; more get status 429 (default: {AccessRules.max_requests})",
    )  # fmt: skip
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=shared.whole_number(1, 10**7),
        default=DEFAULT_TIMEOUT, help=f"for each request (default: {DEFAULT_TIMEOUT:g})",
    )  # fmt: skip
    group = parser.add_argument_group("Redis")
    shared.add_url_flag(group)
    text = (
        f"repeatable; the first is the default (default: those in LLMBUS_QUEUE, or {DEFAULT_QUEUE})"
    )
    group.add_argument("--queue", metavar="NAME", action="append", help=text)
    shared.add_wait_flag(group)
    text = "start on a Redis that may evict its keys (default: LLMBUS_ALLOW_EVICTION)"
    shared.add_flag(group, "allow_eviction", action="store_true", help=text)
    flags = parser.parse_args(arguments)
    hosts, may_evict = (
        _hosts(parser, flags),
        flags.allow_eviction or _is_on(parser, "ALLOW_EVICTION"),
    )

    queues = flags.queue or (shared.from_environment("QUEUE") or "").split() or [DEFAULT_QUEUE]
    waits = flags.wait_for_worker
    clients = {
        queue: RawClient(flags.redis_url, queue=queue, timeout=flags.timeout, wait_for_worker=waits)
        for queue in queues
    }
    key = (flags.api_key or shared.from_environment("API_KEY") or "").strip() or None
    _allow_connections(flags.max_requests)
    with _listen(flags.host, flags.port, flags.timeout) as listener:
        host, port = listener.getsockname()[:2]
        rules = AccessRules(key, flags.max_requests, flags.timeout, hosts)
        app = create_app(clients, rules, wait_for_worker=waits)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_DRAIN_SECONDS)
        place = f"[{host}]" if ":" in host else host
        greeting = f"serving {', '.join(queues)} at http://{place}:{port}/v1, with a chat page at /"
        if not (ipaddress.ip_address(host).is_loopback or key):
            greeting += (
                "\nllmbus: there is no LLMBUS_API_KEY, so whoever reaches this port is served"
            )
        server = _Server(config, clients[queues[0]].records, greeting, may_evict=may_evict)
        # Once it has drained, uvicorn raises the signal again.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listener])
    return 0


def _hosts(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> frozenset[str]:
    names = flags.allow_host or (shared.from_environment("ALLOW_HOST") or "").split()
    for name in names:
        if not re.fullmatch(r"[\w.-]+", name):
            parser.error(f"--allow-host takes a bare name, as gateway.example.com, not {name}")
    return frozenset(name.lower().removesuffix(".") for name in [*names, flags.host])


def _is_on(parser: argparse.ArgumentParser, name: str) -> bool:
    value = (shared.from_environment(name) or "0").lower()
    if value not in (*_ON, *_OFF):
        parser.error(f"LLMBUS_{name} must be true or false, not {value}")
    return value in _ON


class _Server(uvicorn.Server):
    """A uvicorn server that checks Redis's eviction policy.

    It starts even while Redis is down, and exits later if that Redis turns out to evict keys.
    """

    def __init__(
        self, config: uvicorn.Config, records: GatewayRedis, greeting: str, *, may_evict: bool
    ) -> None:
        super().__init__(config)
        self._records = records
        self._greeting = greeting
        self._may_evict = may_evict

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        checking = asyncio.create_task(self._check_redis())
        try:
            if (await asyncio.wait([checking], timeout=_CHECK_SECONDS))[0]:
                checking.result()
            remark(self._greeting)
            checking.add_done_callback(self._on_checked)
            await super().serve(sockets)
        finally:
            await cancel_all([checking])
        if not checking.cancelled():
            checking.result()

    async def _check_redis(self) -> str:
        """Waits until Redis answers, and returns how durable it is. Raises if it evicts."""
        await retry(
            lambda _: self._records.run(lambda redis: redis.ping()),
            lambda error: isinstance(error, BusError),
        )
        if not self._may_evict:
            await check_eviction(self._records.redis)
        return await durability(self._records.redis)

    def _on_checked(self, checking: asyncio.Task[str]) -> None:
        if checking.cancelled():
            return
        if checking.exception():
            self.should_exit = True
        else:
            remark(f"Redis's durability: {checking.result()}")


def _allow_connections(count: int) -> None:
    """Raises the limit on open files, since the usual 1,024 is too few for `--max-requests`."""
    with contextlib.suppress(ImportError, OSError, ValueError):  # Windows has no such limit.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2 * count + 1024 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _listen(host: str, port: int, timeout: float) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        problem = (error.strerror or str(error)).partition(" (")[0]
        raise LlmbusError(
            f"cannot listen on {host}:{port}: {problem}; see --host, --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit this.
    # Without this, closing would wait for ever for a caller that does not read.
    if sys.platform == "linux":
        milliseconds = int(min(1000 * (timeout + _DRAIN_SECONDS), 2**31 - 1))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener
