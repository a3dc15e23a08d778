"""Metrics, model names and a queue that scales from zero."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.gateway.test_api import CHAT
from tests.support.commands import gateway
from tests.support.scripted import scripted
from tests.support.servers import RedisServer, wait_until
from tests.support.web import connect, fetch, send, user
from tests.support.workers import ROOT, Bus, ProcessWorker, thread_worker

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as openai calls completions

IDLE = {"up": 1, "workers": 0, "waiting": 0, "running": 0}
IDLE |= {"oldest_waiting_seconds": 0, "dead_letters": 0}
HOUR = 3600


@pytest.fixture
def bus(server):
    """It has no worker."""
    return Bus(server.url)


def metrics(address, bus, **headers):
    response = fetch(address, "/metrics", **headers)
    assert response.status == 200
    return {
        sample.name.removeprefix("llmbus_queue_"): sample.value
        for family in text_string_to_metric_families(response.text)
        for sample in family.samples
        if sample.labels == {"queue": bus.queue}
    }


def submit_hours_ago(bus, hours, **request):
    entry = f"{int(time.time() - hours * HOUR) * 1000}-0"
    bus.redis.xadd(bus.key("requests"), {"json": json.dumps(request)}, entry)


def test_metrics_need_no_worker(server, bus):
    other = Bus(server.url)
    with gateway("--queue", bus.queue, "--queue", other.queue, bus=bus) as address:
        assert metrics(address, bus) == IDLE
        submit_hours_ago(bus, 2, text="hi")
        bus.submit(text="hi")
        bus.redis.xadd(bus.key("dead"), {"id": "a", "json": "{}"})
        found = metrics(address, bus)
        assert (found["waiting"], found["dead_letters"], found["workers"]) == (2, 1, 0)
        assert found["oldest_waiting_seconds"] // HOUR == 2
        assert metrics(address, other) == IDLE
    manual = (ROOT / "docs" / "gateway.md").read_text()
    assert [name for name in found if f"`llmbus_queue_{name}`" not in manual] == []


@pytest.mark.extended
def test_a_request_waits_unless_a_live_worker_has_it(bus):
    def seen():
        found = metrics(address, bus)
        hours = found["oldest_waiting_seconds"] // HOUR
        return found["workers"], found["running"], found["waiting"], hours

    submit_hours_ago(bus, 5, text="slow 3000")
    submit_hours_ago(bus, 2, text="slow 3000")
    flags = "--max-batch", 1, "--max-new-tokens", 15_000, "--lease", 1
    with gateway(bus=bus) as address:
        with ProcessWorker(*bus.flags, *flags).ready():
            wait_until(lambda: seen() == (1, 1, 1, 2))
        wait_until(lambda: seen()[0] == 0)
        assert seen() == (0, 0, 2, 5)


@pytest.mark.extended
def test_metrics_say_when_redis_is_frozen_or_gone(tmp_path):
    with RedisServer(tmp_path) as server, gateway(bus=(bus := Bus(server.url))) as address:
        server.process.send_signal(signal.SIGSTOP)
        assert metrics(address, bus) == {"up": 0}
        server.stop()
        assert metrics(address, bus) == {"up": 0}
        server.start()
        assert metrics(address, bus) == IDLE


def test_metrics_need_the_key_but_no_free_place(bus):
    key = {"Authorization": "Bearer k"}
    with gateway("--wait-for-worker", "--max-requests", 1, "--api-key", "k", bus=bus) as address:
        assert fetch(address, "/metrics").status == 401
        waiting = send(address, CHAT, {"messages": user("hi")}, **key)
        wait_until(lambda: bus.redis.xlen(bus.key("requests")))
        assert fetch(address, "/v1/models", **key).status == 429
        assert metrics(address, bus, **key)["waiting"] == 1
        waiting.close()


def test_the_served_name_is_the_model(start):
    bus = start("runs/7/final", "--served-model-name", "acme/chat")
    with gateway(bus=bus) as address, connect(address) as client:
        assert [model.id for model in client.models.list()] == ["acme/chat", "base"]
        assert client.models.retrieve(bus.queue).id == "acme/chat"
        for model in ("acme/chat", bus.queue):
            answers = [
                client.chat.completions.create(model=model, messages=user("hi")),
                *client.chat.completions.create(model=model, messages=user("hi"), stream=True),
                client.completions.create(model=model, prompt="hi"),
            ]
            assert {answer.model for answer in answers} == {"acme/chat"}
        assert fetch(address, CHAT, {"model": "runs/7/final", "messages": user("hi")}).status == 404


def test_a_queue_scales_from_zero(bus):
    def answered_by_a_later_worker(model):
        asked = pool.submit(client.chat.completions.create, model=model, messages=user("say hi"))
        wait_until(lambda: bus.redis.xlen(bus.key("requests")) or asked.done())
        with thread_worker(bus.url, *bus.flags, "--served-model-name", "chat", load=scripted()):
            return asked.result()

    with (
        gateway("--wait-for-worker", bus=bus) as address,
        connect(address) as client,
        ThreadPoolExecutor() as pool,
    ):
        assert [model.id for model in client.models.list()] == [bus.queue]
        for model in (bus.queue, "chat"):  # the second is known from the worker that has left
            answer = answered_by_a_later_worker(model)
            assert (answer.model, answer.choices[0].message.content) == (model, "hi")
        assert [model.id for model in client.models.list()] == ["chat", "base"]
        assert fetch(address, CHAT, {"model": "chta", "messages": user("hi")}).status == 404
    with gateway(bus=bus) as address:
        assert fetch(address, CHAT, {"model": "chat", "messages": user("hi")}).status == 503


def test_neither_a_cancel_nor_its_request_is_waiting_work(bus):
    bus.submit(op="cancel", id=bus.submit(text="hi"))
    bus.submit(text="still wanted")
    with gateway(bus=bus) as address:
        assert metrics(address, bus)["waiting"] == 1
