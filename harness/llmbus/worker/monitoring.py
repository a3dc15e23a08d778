"""What an operator sees of a worker: a log line for each request, metrics, spans and probes.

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

from llmbus.engine.stats import EngineStats
from llmbus.protocol import ErrorCode, Reply, StartupError
from llmbus.protocol.replies import FinishReason
from llmbus.tracing import Tracer, trace_id, traceparent_of
from llmbus.worker.engine_metrics import EngineCollector
from llmbus.worker.work import STAGES, Work

log = logging.getLogger("llmbus.requests")

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)
_PROBE_SECONDS = 5


class Monitor:
    """Keeps a worker's Prometheus metrics, and serves /metrics, /live and /ready."""

    def __init__(self) -> None:
        self.is_ready: Callable[[], bool] = lambda: False
        self.running_now = 0
        self.served = 0
        self.tracer: Tracer | None = None
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"llmbus_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str, *labels: str) -> Histogram:
            name = f"llmbus_{name}_seconds"
            return Histogram(name, text, labels, buckets=_SECONDS, registry=registry)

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
        stages = histogram("stage", "The time that a request spent in each stage", "stage")
        self._stages = {stage: stages.labels(stage) for stage in STAGES}
        self.gauge("running", "Requests being served", lambda: self.running_now)

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        """Adds a gauge whose value is `read()` at the time of each scrape."""
        Gauge(f"llmbus_{name}", text, registry=self._registry).set_function(read)

    def watch_engine(self, stats: EngineStats) -> None:
        self._registry.register(EngineCollector(stats))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Counts a request as running for the length of the block."""
        self.running_now += 1
        try:
            yield
        finally:
            self.running_now -= 1

    def finished(self, work: Work, reply: Reply) -> None:
        """Counts, traces and logs a request that has ended."""
        delivery, began, first_token_at = work.delivery, work.began, work.progress.first_token_at
        self.served += 1
        ended = time.monotonic()
        seconds = ended - delivery.submitted
        for stage, start, end in work.stages(ended):
            self._stages[stage].observe(end - start)
        if self.tracer:
            _trace(self.tracer, work, reply, ended)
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
        if trace := work.request.traceparent and trace_id(work.request.traceparent):
            facts["trace_id"] = trace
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


def _trace(tracer: Tracer, work: Work, reply: Reply, ended: float) -> None:
    """Exports a request's span, with one inside it for each stage. None holds any of its text."""
    request = work.request
    whole = tracer.begin(request.task, request.traceparent, work.delivery.submitted, "CONSUMER")
    for stage, start, end in work.stages(ended):
        tracer.end(tracer.begin(stage, traceparent_of(whole), start), end, {})
    facts: dict[str, str | int] = {"gen_ai.response.model": reply.model or ""}
    if reply.id is not None:
        facts["gen_ai.response.id"] = str(reply.id)
    if usage := reply.usage:
        facts["gen_ai.usage.input_tokens"] = usage.prompt_tokens
        facts["gen_ai.usage.cache_read.input_tokens"] = usage.cached_tokens
        facts["gen_ai.usage.output_tokens"] = usage.completion_tokens
    tracer.end(whole, ended, facts, reply.error.code if reply.error else None)
