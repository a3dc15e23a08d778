"""Exports spans through OpenTelemetry's SDK, for the gateway and the worker.

The SDK reads its usual OTEL_ variables. It is imported only if they name an endpoint.
"""

import os
import re
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from llmbus.protocol import StartupError

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_ENDPOINTS = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")

Attributes = Mapping[str, str | int | float]


def trace_id(traceparent: str | None) -> str | None:
    """Returns the trace that a W3C `traceparent` names. A broken one is to be ignored."""
    found = _TRACEPARENT.fullmatch(traceparent or "")
    return found[1] if found else None


def configured_tracer(service: str) -> "Tracer | None":
    """Returns a tracer if the environment names a collector and the SDK is installed."""
    if not any(map(os.environ.get, _ENDPOINTS)):
        return None
    try:
        return Tracer(service)
    except ModuleNotFoundError:  # A cluster may set those variables for every program in it.
        return None
    except ValueError as error:
        raise StartupError(f"an OTEL_ variable is not valid: {error}") from None


class Tracer:
    """Begins and ends spans at given times of `time.monotonic`, and exports them on a thread."""

    def __init__(self, service: str) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        # The variables are read last, so that OTEL_SERVICE_NAME wins.
        resource = Resource.create({"service.name": service}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("llmbus")

    def begin(
        self, name: str, traceparent: str | None, at: float, kind: str = "INTERNAL"
    ) -> "Span":
        from opentelemetry.trace import SpanKind
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""})
        return self._tracer.start_span(name, parent, SpanKind[kind], start_time=_nanoseconds(at))

    def end(
        self, span: "Span", at: float, attributes: Attributes, error: str | None = None
    ) -> None:
        from opentelemetry.trace import StatusCode

        span.set_attributes(attributes)
        if error:
            span.set_attribute("error.type", error)
            span.set_status(StatusCode.ERROR)
        span.end(_nanoseconds(at))

    def close(self) -> None:
        """Exports the spans that are left."""
        self._provider.shutdown()


def traceparent_of(span: "Span") -> str:
    own = span.get_span_context()
    return f"00-{own.trace_id:032x}-{own.span_id:016x}-{own.trace_flags:02x}"


def _nanoseconds(at: float) -> int:
    return time.time_ns() - round(1e9 * (time.monotonic() - at))
