"""What an operator sees of a worker: a log line for each request, metrics, and health probes.

worker/handler.py reports each request here, and worker/service.py opens the port.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from llmbus.protocol import ErrorCode, Reply, StartupError
from llmbus.protocol.replies import FinishReason
from llmbus.transport.delivery import Delivery

log = logging.getLogger("llmbus.requests")

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)
_PROBE_SECONDS = 5


class Monitor:
    """Keeps a worker's Prometheus metrics, and serves /metrics, /live and /ready."""

    def __init__(self) -> None:
        self.is_ready: Callable[[], bool] = lambda: False
        self.running_now = 0
        self.served = 0
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"llmbus_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"llmbus_{name}_seconds", text, buckets=_SECONDS, registry=registry)

        replies = counter("requests", "Requests answered", "finish_reason")
        errors = counter("errors", "Requests failed", "code")
        # Each label's counter starts at zero, or Prometheus would not see its first rise.
        self._outcomes = {reason: replies.labels(reason) for reason in get_args(FinishReason)}
        self._outcomes |= {code: errors.labels(code) for code in get_args(ErrorCode)}
        self._prompt = counter("prompt_tokens", "Tokens in prompts")
        self._cached = counter("cached_tokens", "Prompt tokens that the prefix cache supplied")
        self._completion = counter("completion_tokens", "Tokens generated")
        self._wait = histogram("wait", "From submission until this worker took the request up")
        self._first_token = histogram("time_to_first_token", "From submission to the first token")
        self._duration = histogram("request_duration", "From submission to the final message")
        self.gauge("running", "Requests being served", lambda: self.running_now)

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        """Adds a gauge whose value is `read()` at the time of each scrape."""
        Gauge(f"llmbus_{name}", text, registry=self._registry).set_function(read)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Counts a request as running for the length of the block."""
        self.running_now += 1
        try:
            yield
        finally:
            self.running_now -= 1

    def finished(
        self, delivery: Delivery, reply: Reply, began: float, first_token_at: float | None
    ) -> None:
        """Counts and logs a request that has ended. The times are those of `time.monotonic`."""
        self.served += 1
        seconds = time.monotonic() - delivery.submitted
        self._duration.observe(seconds)
        self._wait.observe(began - delivery.submitted)
        outcome = reply.error.code if reply.error else reply.finish_reason
        self._outcomes[outcome].inc()
        facts: dict[str, object] = {
            "id": reply.id,
            "outcome": outcome,
            "seconds": round(seconds, 3),
            "waited": round(began - delivery.submitted, 3),
        }
        if first_token_at is not None:
            self._first_token.observe(first_token_at - delivery.submitted)
            facts["first_token"] = round(first_token_at - delivery.submitted, 3)
        if usage := reply.usage:
            self._prompt.inc(usage.prompt_tokens)
            self._cached.inc(usage.cached_tokens)
            self._completion.inc(usage.completion_tokens)
            facts["prompt_tokens"] = usage.prompt_tokens
            facts["cached_tokens"] = usage.cached_tokens
            facts["completion_tokens"] = usage.completion_tokens
        if log.isEnabledFor(logging.DEBUG):  # an error's message may quote the prompt too
            facts |= {
                "request": repr(delivery.incoming.request),
                "reply": repr(reply.error or reply.text),
            }
        log.info("request", extra={"facts": facts})

    async def listen(self, host: str, port: int) -> asyncio.Server:
        """Starts the HTTP server on the worker's own event loop, so /live shows that loop runs."""
        try:
            return await asyncio.start_server(self._probe, host, port)
        except OSError as error:
            problem = f"cannot listen on {host}:{port} ({error.strerror})"
            raise StartupError(f"{problem}; choose another --metrics-port") from None

    async def _probe(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answers one HTTP request, and closes the connection."""
        with (
            contextlib.closing(writer),
            contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError),
        ):
            async with asyncio.timeout(_PROBE_SECONDS):
                target = (await reader.readuntil(b"\r\n\r\n")).partition(b" ")[2].partition(b" ")[0]
                status, body = self._page(target.partition(b"?")[0])
                head = f"HTTP/1.0 {status}\r\nContent-Length: {len(body)}\r\n"
                head += "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n\r\n"
                writer.write(head.encode() + body)
                await writer.drain()

    def _page(self, path: bytes) -> tuple[str, bytes]:
        if path == b"/metrics":
            return "200 OK", generate_latest(self._registry)
        if path == b"/live" or (path == b"/ready" and self.is_ready()):
            return "200 OK", b"ok\n"
        if path == b"/ready":
            return "503 Service Unavailable", b"not ready\n"
        return "404 Not Found", b"there are /metrics, /live and /ready\n"
