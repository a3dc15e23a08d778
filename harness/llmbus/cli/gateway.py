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
from llmbus.client.address import default_url
from llmbus.client.asynchronous import DEFAULT_TIMEOUT
from llmbus.client.raw import RawClient
from llmbus.concurrency import cancel_all
from llmbus.gateway.app import create_app
from llmbus.gateway.guard import AccessRules
from llmbus.gateway.queue_clients import QueueClients
from llmbus.redis.safety import check_eviction, durability
from llmbus.retrying import retry
from llmbus.settings import from_environment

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
    add_http_flags(parser)
    group = parser.add_argument_group("Redis")
    shared.add_url_flag(group)
    text = "serve only this queue; repeatable (default: those in LLMBUS_QUEUE, or else all)"
    group.add_argument("--queue", metavar="NAME", action="append", help=text)
    shared.add_wait_flag(group)
    text = "start on a Redis that may evict its keys (default: LLMBUS_ALLOW_EVICTION)"
    shared.add_flag(group, "allow_eviction", action="store_true", help=text)
    flags = parser.parse_args(arguments)
    may_evict = flags.allow_eviction or _is_on(parser, "ALLOW_EVICTION")
    queues = flags.queue or (from_environment("QUEUE") or "").split()
    rules = access_rules(parser, flags)
    with listen(flags) as listener:
        server = GatewayServer(
            listener, rules, flags.redis_url, queues,
            wait_for_worker=flags.wait_for_worker, may_evict=may_evict,
        )  # fmt: skip
        # Once it has drained, uvicorn raises the signal again.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listener])
    return 0


def add_http_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `llmbus up` has too."""
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)"
    )
    parser.add_argument(
        "--port", metavar="N", type=shared.whole_number(0, 65535), default=8000,
        help="0 is any free port (default: 8000)",
    )  # fmt: skip
    text = "the key that callers must send (default: LLMBUS_API_KEY, which ps does not show)"
    shared.add_flag(parser, "api_key", metavar="KEY", help=text)
    text = (
        "a name to answer to without a key, besides localhost and addresses; repeatable "
        "(default: those in LLMBUS_ALLOW_HOST)"
    )
    shared.add_flag(parser, "allow_host", metavar="NAME", action="append", help=text)
    shared.add_flag(
        parser, "max_requests", metavar="N", type=shared.whole_number(1, 10**6),
        default=AccessRules.max_requests,
        help=f"requests open at once; more get status 429 (default: {AccessRules.max_requests})",
    )  # fmt: skip
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=shared.whole_number(1, 10**7),
        default=DEFAULT_TIMEOUT, help=f"the limit for a request (default: {DEFAULT_TIMEOUT:g})",
    )  # fmt: skip


def access_rules(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> AccessRules:
    key = (flags.api_key or from_environment("API_KEY") or "").strip() or None
    return AccessRules(key, flags.max_requests, flags.timeout, _hosts(parser, flags))


def _hosts(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> frozenset[str]:
    names = flags.allow_host or (from_environment("ALLOW_HOST") or "").split()
    for name in names:
        if not re.fullmatch(r"[\w.-]+", name):
            parser.error(f"--allow-host takes a bare name, as gateway.example.com, not {name}")
    return frozenset(name.lower().removesuffix(".") for name in [*names, flags.host])


def _is_on(parser: argparse.ArgumentParser, name: str) -> bool:
    value = (from_environment(name) or "0").lower()
    if value not in (*_ON, *_OFF):
        parser.error(f"LLMBUS_{name} must be true or false, not {value}")
    return value in _ON


class GatewayServer(uvicorn.Server):
    """A uvicorn server that checks Redis's eviction policy.

    It starts even while Redis is down, and exits later if that Redis turns out to evict keys.
    """

    def __init__(
        self,
        listener: socket.socket,
        rules: AccessRules,
        redis_url: str | None,
        queues: Sequence[str],
        *,
        wait_for_worker: bool = False,
        may_evict: bool = False,
        drain_seconds: int = _DRAIN_SECONDS,
    ) -> None:
        """With no `queues`, it serves every queue that it finds."""
        url, waits = redis_url or default_url(), wait_for_worker

        def connect(queue: str) -> RawClient:
            return RawClient(url, queue=queue, timeout=rules.timeout, wait_for_worker=waits)

        clients = QueueClients.open(connect, queues)
        app = create_app(clients, rules, wait_for_worker=waits)
        super().__init__(
            uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=drain_seconds)
        )
        self._records = clients.first.records
        self._greeting = _greeting(listener, queues, has_key=bool(rules.api_key))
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

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            remark(f"stopping; open requests get {self.config.timeout_graceful_shutdown} s")
        await super().shutdown(sockets)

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


def _greeting(listener: socket.socket, queues: Sequence[str], *, has_key: bool) -> str:
    host, port = listener.getsockname()[:2]
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    served = f"the queue{'s' * (len(queues) > 1)} {', '.join(queues)}" if queues else "every queue"
    greeting = f"serving {served} at {address}, with a chat page at /"
    if ipaddress.ip_address(host).is_loopback or has_key:
        return greeting
    return f"{greeting}\nllmbus: there is no LLMBUS_API_KEY, so whoever reaches this port is served"


def _allow_connections(count: int) -> None:
    """Raises the limit on open files, since the usual 1,024 is too few for `--max-requests`."""
    with contextlib.suppress(ImportError, OSError, ValueError):  # Windows has no such limit.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2 * count + 1024 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def listen(flags: argparse.Namespace) -> socket.socket:
    host, port, timeout = flags.host, flags.port, flags.timeout
    _allow_connections(flags.max_requests)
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
