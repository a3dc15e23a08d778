"""A worker's metrics by stage and of its engine, and spans as a collector receives them."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from llmbus.backends.choose import load_model
from tests.support import web
from tests.support.commands import environment, gateway
from tests.support.servers import free_port, wait_until
from tests.support.workers import Bus, ProcessWorker

TRACE, PARENT = "4b" * 16, "a7" * 8
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


def scrape(port):
    page = web.fetch(f"127.0.0.1:{port}", "/metrics").text
    samples = (each for family in text_string_to_metric_families(page) for each in family.samples)
    return {
        (each.name.removeprefix("llmbus_"), *each.labels.values()): each.value for each in samples
    }


def test_the_engines_metrics_count_what_happened(start, tiny):
    port = free_port()
    bus = start(tiny, "--metrics-port", port, "--max-batch", 2, load=load_model)
    repeats = {"text": "Go", "logit_bias": {"70": 100}, "temperature": 0, "max_tokens": 40}
    bus.ask_all([repeats])
    found = scrape(port)
    accepted = found["accepted_draft_tokens_total",]
    assert 10 < accepted <= found["draft_tokens_total",]
    assert found["batch_size_count",] == found["batch_size_bucket", "1.0"] == 40 - accepted
    stages = "queue", "tokenize", "prefill", "decode"
    assert [found["stage_seconds_count", stage] for stage in stages] == [1] * 4
    seconds = sum(found["stage_seconds_sum", stage] for stage in stages)
    assert seconds == pytest.approx(found["request_duration_seconds_sum",])
    assert found["kv_cache_use_ratio",] < 0.01 and found["preemptions_total",] == 0

    long = {"text": "Go", "ignore_eos": True, "max_tokens": -1, "stream": True, "n": 2}
    idle, name = found["kv_cache_use_ratio",], bus.submit(id="long", **long)
    next(bus.follow(name))
    bus.ask_all([repeats | {"priority": 1}])
    found = scrape(port)
    assert found["preemptions_total",] >= 1
    assert found["batch_size_bucket", "2.0"] > found["batch_size_bucket", "1.0"]
    assert found["kv_cache_use_ratio",] > idle


@pytest.fixture
def collector():
    """Yields an OTLP endpoint, and the list of the (service, span) pairs that it has received."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                about = {each.key: each.value.string_value for each in batch.resource.attributes}
                spans.extend((about["service.name"], s) for s in batch.scope_spans[0].spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def chat(address, text, traceparent):
    body = {"messages": web.user(text), "stream": True}
    return web.fetch(address, "/v1/chat/completions", body, traceparent=traceparent)


def test_a_trace_goes_from_the_caller_through_the_gateway_to_the_workers_stages(server, collector):
    (endpoint, spans), bus = collector, Bus(server.url)
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint}
    with ProcessWorker(*bus.flags, env=environment(**variables)) as worker:
        worker.ready()
        with gateway(bus=bus, **variables) as address:
            assert chat(address, "say a secret", TRACEPARENT).status == 200
            assert chat(address, "say unsampled", TRACEPARENT[:-1] + "0").status == 200
        worker.process.terminate()  # Both export what they have left when they stop.
        assert worker.process.wait() == 0
    named = {span.name: span for _, span in spans}
    assert len(spans) == 6 and {span.trace_id.hex() for _, span in spans} == {TRACE}
    assert {service for service, _ in spans} == {"llmbus-gateway", "llmbus-worker"}
    http, whole = named["POST /v1/chat/completions"], named["generate"]
    assert (http.parent_span_id.hex(), whole.parent_span_id) == (PARENT, http.span_id)
    stages = [named[name] for name in ("queue", "tokenize", "prefill", "decode")]
    assert {stage.parent_span_id for stage in stages} == {whole.span_id}
    assert all(a.start_time_unix_nano < b.end_time_unix_nano for a, b in pairwise(stages))
    counts = {each.key: each.value.int_value for each in whole.attributes}
    assert counts["gen_ai.usage.output_tokens"] == len("a secret") + 1
    assert "secret" not in str(spans)


def test_without_a_collector_the_trace_reaches_the_log_and_a_broken_one_is_ignored(server):
    bus = Bus(server.url)
    with ProcessWorker(*bus.flags) as worker, gateway(bus=bus) as address:
        worker.ready()
        for traceparent in "x" * 1000, f"00-{'0' * 32}-{PARENT}-01", TRACEPARENT:
            assert chat(address, "Hi", traceparent).status == 200
        wait_until(lambda: f'trace_id="{TRACE}"' in worker.log)
        assert worker.log.count("trace_id") == 1
