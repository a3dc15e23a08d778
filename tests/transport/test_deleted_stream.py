"""Someone deletes the requests stream, or entries of it, in place of `llmbus purge`."""

import pytest

from tests.support.scripted import counted, scripted
from tests.support.servers import wait_until
from tests.support.workers import checked


@pytest.mark.parametrize("stream", [False, True])
def test_an_id_that_a_killed_worker_held_can_be_sent_again(bus, spawn, stream):
    first = spawn(bus, "--lease", 0.5)
    request = {"id": "x", "text": "slow 150", "stream": stream}
    bus.submit(**request)
    wait_until(lambda: bus.redis.keys(bus.key("journal:*")))
    first.kill()
    bus.redis.delete(bus.key("requests"))
    spawn(bus, "--lease", 0.5).hurry()
    bus.submit(**request)
    assert bus.result("x")["text"] == counted(150)
    assert not stream or checked(bus.stored("x"))
    assert bus.leftovers() == []


def test_a_deleted_request_whose_worker_died_ends_in_time(bus, spawn):
    first = spawn(bus, "--lease", 0.5)
    next(bus.follow(bus.submit(id="x", text="slow 3000", max_new_tokens=15_000, stream=True)))
    first.kill()
    bus.redis.delete(bus.key("requests"))
    spawn(bus, "--lease", 0.5)
    [entry] = bus.redis.zrange(bus.key("orphans"), 0, -1)

    def has_ended():
        bus.redis.zadd(bus.key("orphans"), {entry: 0}, xx=True)  # as if five minutes had passed
        return "error" in bus.stored("x")[-1]

    wait_until(has_ended)
    assert "deleted the request" in bus.result("x")["error"]["message"]
    assert bus.leftovers() == []


def test_waiting_requests_are_told_what_happened_and_running_ones_finish(start):
    bus = start("--max-batch", 1, load=(load := scripted()))
    next(bus.follow(bus.submit(id="runs", text="slow 200", stream=True)))
    names = [bus.submit(id="named", text="hi"), bus.submit(text="hi")]
    wait_until(lambda: bus.redis.zcard(bus.key("waiting")) == 2)
    bus.redis.delete(bus.key("requests"))
    wait_until(lambda: bus.redis.exists(bus.key("orphans")))  # the worker has met the deletion
    load.backend.hurried = True
    assert checked(list(bus.follow("runs")))[1]["text"] == counted(200)
    for name in names:
        reply = bus.result(name)
        assert (reply["id"], reply["error"]["code"]) == (name, "internal")
        assert "deleted the request" in reply["error"]["message"]
    assert bus.result(bus.submit(text="hi"))["text"] == "hi"
    assert bus.leftovers() == []


@pytest.mark.extended
def test_deleting_the_consumer_group_loses_nothing(start):
    bus = start("--max-batch", 1, "--lease", 1, load=(load := scripted()))
    names = [bus.submit(text="slow 100", stream=True) for _ in range(3)]
    wait_until(lambda: bus.redis.zcard(bus.key("waiting")) == 2)
    bus.redis.xgroup_destroy(bus.key("requests"), "workers")
    bus.result(names[0])
    load.backend.hurried = True
    for name in names:
        assert bus.result(name)["text"] == counted(100) and checked(bus.stored(name))
    assert bus.leftovers() == []
