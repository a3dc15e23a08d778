"""Redis goes away, forgets, fills up or stops answering."""

import signal
import sys
import time

import pytest

from llmbus.redis.connections import SOCKET_TIMEOUT
from tests.support.scripted import counted
from tests.support.servers import RedisServer, wait_until
from tests.support.workers import Bus, checked

APPEND_ONLY = ("--appendonly", "yes", "--appendfsync", "always")
IMPATIENT = """
from llmbus.redis import connections
from llmbus.transport import queue, subscriber
from tests.support.scripted import scripted, serve

connections.SOCKET_TIMEOUT, queue.BLOCK_MS, subscriber._QUIET_SECONDS = 1, 200, 0.4
serve(scripted())
"""


def has_loaded(server):
    return not server.client().info("persistence")["loading"]


@pytest.mark.extended
def test_a_worker_waits_for_redis_and_outlasts_every_timeout_without_it(
    tmp_path, stack, spawn, start
):
    idle_bus = start()  # on the shared server, these seconds are its idle spell
    idle_bus.listen()
    idle = spawn(other := Bus(idle_bus.url))
    server = RedisServer(tmp_path)
    bus = Bus(server.url)
    worker = spawn(bus, "--queue", "", wait=False)
    queued = spawn(bus, "--redis_in", "elsewhere", "--lease", 1, wait=False)
    wait_until(lambda: all("waiting for Redis" in each.log for each in (worker, queued)))
    stack.enter_context(server)
    worker.ready(), queued.ready()

    server.stop()
    time.sleep(SOCKET_TIMEOUT + 1)
    server.start()
    assert bus.result(bus.submit(text="hi"))["text"] == "hi"
    wait_until(lambda: "Redis is back, to subscribe" in worker.log.partition("ready after")[2])
    assert bus.ask(text="hi")["text"] == "hi"
    assert worker.log.count("loading") == 1
    assert len(queued.log.splitlines()) < 16

    assert idle_bus.ask(text="hi")["text"] == other.ask(text="hi")["text"] == "hi"
    assert "WARNING" not in idle.log


def test_replies_finished_in_an_outage_are_sent_afterwards(own_server, spawn):
    server = own_server(*APPEND_ONLY)
    bus = Bus(server.url)
    worker = spawn(bus)
    bus.publish({"text": "slow 150"})
    bus.publish({"text": "slow 150", "id": "on the channel"})
    next(bus.follow(bus.submit(id="a", text="slow 150", stream=True)))
    wait_until(lambda: bus.pending() == 2)
    server.stop()
    assert " request id=" not in worker.log
    worker.hurry()
    wait_until(lambda: worker.log.count(" request id=") == 3)

    worker.process.send_signal(signal.SIGSTOP)  # so that the client is surely back first
    server.start()
    wait_until(lambda: has_loaded(server))
    bus.listen()
    worker.process.send_signal(signal.SIGCONT)
    assert [reply["text"] for reply in bus.receive_all(2)] == [counted(150)] * 2
    assert checked(list(bus.follow("a")))[1]["text"] == counted(150)
    assert worker.log.count(" request id=") == 3  # none was computed again


@pytest.mark.parametrize(
    "loss", ["everything", pytest.param("the last writes", marks=pytest.mark.extended)]
)
def test_running_requests_survive_a_restart_that_loses(own_server, spawn, loss):
    server = own_server()
    bus = Bus(server.url)
    worker = spawn(bus, "--lease", 2)
    ended = bus.submit(text="slow 20", stream=True)
    names = [bus.submit(text="slow 200", stream=True)]
    next(bus.follow(names[0]))
    if loss == "the last writes":
        bus.redis.save()
    names.append(bus.submit(id="later", text="slow 200", stream=True))
    bus.result(ended)
    next(bus.follow("later"))
    server.stop()
    server.start()
    wait_until(lambda: has_loaded(server) and "Redis has lost data" in worker.log)
    worker.hurry()

    assert [checked(list(bus.follow(name)))[1]["text"] for name in names] == [counted(200)] * 2
    assert bus.result(bus.submit(text="hi"))["text"] == "hi"
    wait_until(lambda: not bus.leftovers())


def test_a_flush_repeats_no_chunk_on_the_channel(own_server, spawn):
    bus = Bus(own_server().url)
    worker = spawn(bus)
    bus.publish({"id": "a", "text": "slow 150", "stream": True})
    events = [bus.receive() for _ in range(5)]
    bus.redis.flushall()
    wait_until(lambda: "Redis has lost data" in worker.log)
    worker.hurry()
    assert checked(events + bus.receive_all())[1]["text"] == counted(150)


def test_a_full_redis_is_relieved(own_server, spawn):
    bus = Bus(own_server().url)
    names = [bus.submit(prompt="x", metadata=n, stop=["y" * 200] * 60) for n in range(300)]
    bus.redis.config_set("maxmemory", bus.redis.info("memory")["used_memory"] - 1_000_000)
    spawn(bus)
    assert [bus.result(name)["metadata"] for name in names] == list(range(300))
    assert bus.result(bus.submit(text="hi"))["text"] == "hi"


@pytest.mark.parametrize(
    "how",
    [
        pytest.param({"command": (sys.executable, "-c", IMPATIENT)}, id="short timeouts"),
        pytest.param({}, id="real timeouts", marks=pytest.mark.extended),
    ],
)
def test_a_link_that_goes_silent_is_replaced(bus, relay, spawn, how):
    worker = spawn(bus, "--redis-url", relay.url, **how)
    next(bus.follow(bus.submit(id="running", text="slow 100", stream=True)))
    relay.freeze()
    worker.hurry()
    bus.submit(id="swallowed", text="hi")
    assert checked(list(bus.follow("running")))[1]["text"] == counted(100)
    assert bus.result("swallowed")["text"] == "hi"
    wait_until(lambda: "Redis is back, to subscribe" in worker.log)
    assert "no answer to a PING" in worker.log
    wait_until(lambda: bus.publish({"text": "again"}) and bus.receive(0.2))


@pytest.mark.parametrize(
    ("way", "sign"),
    [
        ("cut_answer", b"count 40"),  # the new entry
        ("cut_answer", b'"holder"'),  # the request that was taken
        ("cut_answer_to", b"delta"),
        ("cut_answer_to", b"finish_reason"),
    ],
)
def test_a_lost_answer_loses_and_doubles_nothing(bus, relay, start, way, sign):
    start(*bus.flags, "--redis-url", relay.url, "--lease", 3600)
    setattr(relay, way, sign)
    name = bus.submit(text="count 40", stream=True)
    bus.result(name)
    wait_until(lambda: relay.cuts)
    bus.result(bus.submit(text="hi"))
    assert checked(bus.stored(name))[1]["text"] == counted(40)
    assert bus.leftovers() == []


@pytest.mark.extended
def test_a_message_is_moved_into_the_queue_once_though_the_answer_is_lost(bus, relay, start):
    start(*bus.flags, "--redis-url", relay.url)
    relay.cut_answer_to = b"say once"
    assert bus.ask(id="a", text="say once")["text"] == "once"
    assert bus.ask(id="b", text="next")["text"] == "next"
    assert (relay.cuts, bus.receive(0.3)) == (1, None)
