"""`llmbus gateway`: OpenAI's and Anthropic's HTTP APIs in front of one or more queues."""

import contextlib
import ipaddress
import signal
import socket
import sys
from collections.abc import Sequence

import uvicorn

from llmbus.cli import arguments as shared
from llmbus.cli.terminal import remark
from llmbus.client import LlmbusError
from llmbus.client.asynchronous import DEFAULT_TIMEOUT
from llmbus.client.relay import Relay
from llmbus.gateway.app import create_app
from llmbus.gateway.guard import Access
from llmbus.settings import DEFAULT_QUEUE

_DRAIN_SECONDS = 25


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
    shared.add_flag(
        parser, "max_requests", metavar="N", type=shared.whole_number(1, 10**6),
        default=Access.max_requests,
        help=f"open at once; more get status 429 (default: {Access.max_requests})",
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
    flags = parser.parse_args(arguments)

    queues = flags.queue or (shared.from_environment("QUEUE") or "").split() or [DEFAULT_QUEUE]
    waits = flags.wait_for_worker
    clients = {
        queue: Relay(flags.redis_url, queue=queue, timeout=flags.timeout, wait_for_worker=waits)
        for queue in queues
    }
    key = (flags.api_key or shared.from_environment("API_KEY") or "").strip() or None
    _allow_connections(flags.max_requests)
    with _listen(flags.host, flags.port, flags.timeout) as listener:
        host, port = listener.getsockname()[:2]
        local = ipaddress.ip_address(host).is_loopback
        if not (local or key):
            remark("llmbus: there is no LLMBUS_API_KEY, so whoever reaches this port is served")
        rules = Access(key, flags.max_requests, flags.timeout, local_only=local and not key)
        app = create_app(clients, rules, wait_for_worker=waits)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_DRAIN_SECONDS)
        place = f"[{host}]" if ":" in host else host
        remark(f"serving {', '.join(queues)} at http://{place}:{port}/v1, with a chat page at /")
        # Once it has drained, uvicorn raises the signal again.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])
    return 0


def _allow_connections(count: int) -> None:
    """The usual limit of 1,024 open files is below what the default of requests needs."""
    with contextlib.suppress(ImportError, OSError, ValueError):  # Windows has no such limit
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
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    if sys.platform == "linux":  # or closing would wait for ever for a caller that does not read
        milliseconds = int(min(1000 * (timeout + _DRAIN_SECONDS), 2**31 - 1))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener
