"""Signals, exit codes, probes, metrics and logs."""

import json
import re
import signal
import sys
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from llmbus.transport.queue import QueueTransport
from tests.support.scripted import counted, scripted
from tests.support.servers import free_port, is_listening, wait_until
from tests.support.workers import ROOT, Bus, thread_worker

ENDLESS = {"text": "slow 3000", "max_new_tokens": 15_000}
NEVER_LOADS = (
    "import sys, time; from llmbus.cli.serve import main;"
    "sys.exit(main(sys.argv[1:], load=lambda settings: time.sleep(3600)))"
)
NEVER_CLEANS_UP = """
import sys, time
from llmbus.cli import serve
from llmbus.engine.model_thread import Engine
from tests.support.scripted import scripted

assert serve._EXIT_DEADLINE_SECONDS
serve._EXIT_DEADLINE_SECONDS = 1
Engine.stop = lambda self: time.sleep(3600)
sys.exit(serve.main(sys.argv[1:], load=scripted()))
"""


def get(port, path):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, response.read().decode()


def metrics(port):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([each.name, *each.labels.values()]): each.value for each in samples}


@pytest.mark.parametrize(
    ("number", "flags"), [(signal.SIGTERM, ["--queue", ""]), (signal.SIGINT, [])]
)
def test_a_signal_lets_requests_on_the_channel_finish(bus, spawn, number, flags):
    worker = spawn(bus, "--max-batch", 2, *flags)
    for _ in range(10):
        bus.publish({"text": "slow 20"})
    worker.process.send_signal(number)
    assert [reply["text"] for reply in bus.receive_all(10)] == [counted(20)] * 10
    assert worker.process.wait() == 0
    assert "Traceback" not in worker.log


@pytest.mark.parametrize("seconds", [0.2, 3600])
def test_the_drain_ends_at_its_timeout_or_a_second_signal(bus, spawn, seconds):
    worker = spawn(bus, "--max-batch", 1, "--drain-timeout", seconds)
    for _ in range(3):
        bus.publish(ENDLESS)
    worker.process.terminate()
    wait_until(lambda: "stopping" in worker.log)
    if seconds > 1:
        worker.process.terminate()
    assert [reply["error"]["code"] for reply in bus.receive_all(3)] == ["overloaded"] * 3
    assert worker.process.wait() == 0


def test_a_model_that_is_loading_is_live_but_not_ready_and_can_be_stopped(bus, spawn):
    port = free_port()
    command = (sys.executable, "-c", NEVER_LOADS)
    worker = spawn(bus, "--metrics-port", port, command=command, wait=False)
    wait_until(lambda: is_listening(port))
    assert [get(port, path)[0] for path in ("/live", "/ready", "/other")] == [200, 503, 404]
    rival = spawn(bus, "--metrics-port", port, wait=False)
    assert (rival.process.wait(), "choose another --metrics-port" in rival.log) == (1, True)
    worker.process.terminate()
    assert worker.process.wait() == 0


@pytest.mark.extended
def test_a_worker_without_redis_is_not_ready_and_can_be_stopped(own_server, spawn):
    server, port = own_server(), free_port()
    bus = Bus(server.url)
    worker = spawn(bus, "--metrics-port", port, "--drain-timeout", 3600)
    assert get(port, "/ready")[0] == 200
    next(bus.follow(bus.submit(**ENDLESS, stream=True)))
    server.stop()
    wait_until(lambda: get(port, "/ready")[0] == 503)
    assert get(port, "/live")[0] == 200
    worker.process.terminate()
    assert worker.process.wait() == 0
    assert "Traceback" not in worker.log


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise", "model broke"), pytest.param("hang", "--step-timeout", marks=pytest.mark.extended)],
)
def test_a_dead_or_hung_model_ends_the_worker_and_loses_nothing(bus, spawn, fault, cause):
    worker = spawn(bus, "--step-timeout", 2, "--lease", 3600)
    next(bus.follow(bus.submit(id="queued", text="slow 200", stream=True)))
    assert bus.ask(text=fault)["error"]["code"] == "internal"
    assert worker.process.wait() == 1
    assert cause in worker.log.splitlines()[-1]
    spawn(bus).hurry()
    assert bus.result("queued")["text"] == counted(200)


@pytest.mark.extended
def test_a_model_that_fails_on_its_first_step_always_ends_the_worker(server, spawn):
    buses = [Bus(server.url) for _ in range(6)]
    for bus in buses:
        bus.submit(text="raise")
    workers = [spawn(bus, wait=False) for bus in buses]
    assert [worker.process.wait() for worker in workers] == [1] * 6
    assert all("model broke" in worker.log.splitlines()[-1] for worker in workers)


def test_a_failed_worker_ends_even_if_its_clean_up_hangs(bus, spawn):
    bus.submit(text="raise")
    worker = spawn(bus, command=(sys.executable, "-c", NEVER_CLEANS_UP), wait=False)
    assert worker.process.wait() == 1
    assert "model broke" in worker.log.splitlines()[-1]


def test_metrics(start):
    port = free_port()
    bus = start("--metrics-port", port, "--max-batch", 1)
    usage = bus.result(bus.submit(text="hello"))["usage"]
    bus.result(bus.submit(b"junk"))
    next(bus.follow(bus.submit(**ENDLESS, stream=True)))
    bus.submit(text="waits"), bus.submit(text="waits too")
    wait_until(lambda: metrics(port)["llmbus_queue_depth"] == 2)
    found = metrics(port)
    expected = {
        "llmbus_running": 1,
        "llmbus_requests_total stop": 1,
        "llmbus_errors_total bad_request": 1,
        "llmbus_errors_total overloaded": 0,  # so that the first one shows as a rise
        "llmbus_prompt_tokens_total": usage["prompt_tokens"],
        "llmbus_completion_tokens_total": 6,
        "llmbus_time_to_first_token_seconds_count": 1,
        "llmbus_request_duration_seconds_count": 2,
        "llmbus_wait_seconds_count": 2,
    }
    assert {name: found[name] for name in expected} == expected
    documented = re.findall(r"^\| `(llmbus_\w+)", (ROOT / "docs/deployment.md").read_text(), re.M)
    ours = {name.split()[0] for name in found if name.startswith("llmbus_")}
    assert {re.sub("_(count|sum|bucket)$", "", name) for name in ours} == set(documented)


@pytest.mark.parametrize("flags", [[], ["--log-format", "json"], ["--verbose"]])
def test_one_log_line_a_request_and_no_prompt_unless_verbose(bus, spawn, flags):
    worker = spawn(bus, *flags)
    bus.ask(text="confidential", id="a\nforged line")
    bus.ask(text="hi", temperature="confidential")
    worker.process.terminate()
    worker.process.wait()
    lines = worker.log.partition("ready after")[2].splitlines()[1:-1]
    assert len(lines) == 2
    assert ("confidential" in worker.log) == ("--verbose" in flags)
    if "json" in flags:
        events = [json.loads(line) for line in worker.log.splitlines()][-3:-1]
        assert [event["outcome"] for event in events] == ["stop", "bad_request"]


def test_a_fatal_error_is_json_too(bus, spawn):
    worker = spawn(bus, "--log-format", "json", "--prompt-template", "none-such", wait=False)
    assert worker.process.wait() == 1
    assert "none-such" in json.loads(worker.log)["message"]


def test_a_worker_says_farewell_once_however_often_it_is_woken(server, monkeypatch):
    farewells, call = [], QueueTransport._call

    async def woken_meanwhile(self):
        is_farewell = self._leaving
        pause = await call(self)
        if is_farewell:
            farewells.append(self.name)
            self._heartbeat_now()  # as another worker's signal does
        return pause

    monkeypatch.setattr(QueueTransport, "_call", woken_meanwhile)
    with thread_worker(server.url, load=scripted()) as bus:
        assert bus.ask(text="hi")["text"] == "hi"
    assert len(farewells) == 1
    assert not bus.redis.exists(bus.key("leases"))
