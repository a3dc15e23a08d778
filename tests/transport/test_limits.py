"""Floods and very large messages get answers, and hold on to no memory."""

from collections import Counter

import pytest

from tests.support.servers import wait_until
from tests.support.workers import Bus, encode

ENDLESS = {"id": "endless", "text": "slow 3000", "max_new_tokens": 15_000}
MEGABYTE = "x" * 1_000_000


def outcome(reply):
    return reply["error"]["code"] if "error" in reply else reply["finish_reason"]


@pytest.mark.parametrize("limit", [("--max-waiting", 10), ("--max-waiting-bytes", "10KB")])
@pytest.mark.parametrize("way", ["queue", "channel", "channel without a queue"])
def test_a_flood_is_refused_while_those_that_fit_wait(start, limit, way):
    bus = start("--max-batch", 1, *limit, *(["--queue", ""] if "without" in way else []))
    send = bus.submit if way == "queue" else bus.publish
    send(ENDLESS)
    names = [f"{n:03}" for n in range(100)]
    for name in names:
        # The entry that ends a quiet spell may be filed after those that came just behind it.
        if way == "queue" and name in ("000", "010"):
            filed = 1, int(name)
            wait_until(lambda n=filed: (bus.pending(), bus.redis.zcard(bus.key("waiting"))) == n)
        send(encode({"id": name, "text": "hi"}).ljust(1000))

    def outcomes(names):
        replies = map(bus.result, names) if way == "queue" else bus.receive_all(len(names))
        return Counter(map(outcome, replies))

    assert outcomes(names[10:]) == {"overloaded": 90}
    send({"op": "cancel", "id": "endless"})
    assert outcomes([*names[:10], "endless"]) == {"stop": 10, "cancelled": 1}


def test_only_requests_that_will_wait_count_against_the_waiting_bytes(bus, start):
    # Sent before there is a worker, they are all filed in one call.
    sizes = {"seated": 900, "refused": 2000, "fits": 1000, "one too many": 100}
    for name, size in sizes.items():
        bus.submit(encode({"id": name, "text": "hi"}).ljust(size))
    start(*bus.flags, "--max-batch", 1, "--max-waiting-bytes", "1KB")
    assert [outcome(bus.result(name)) for name in sizes] == ["stop", "overloaded"] * 2


def test_a_flood_is_refused_while_redis_is_too_slow_to_queue_it(bus, relay, start):
    start(*bus.flags, "--redis-url", relay.url, "--max-waiting", 300)
    relay.held_back = b"EVALSHA"
    for n in range(400):
        bus.publish({"id": n, "text": "hi"})
    refused = bus.receive_all(100)
    relay.let_through.set()
    assert {outcome(reply) for reply in refused} == {"overloaded"}
    assert sorted(reply["id"] for reply in refused + bus.receive_all(300)) == list(range(400))
    assert bus.receive(0.3) is None


def test_rising_priorities_cannot_crowd_a_worker_without_end(start):
    bus = start("--max-batch", 1)
    for priority in range(8):
        bus.submit(**ENDLESS | {"id": f"p{priority}", "priority": priority, "stream": True})
        if priority < 4:
            next(bus.follow(f"p{priority}"))
    wait_until(lambda: bus.redis.zcard(bus.key("waiting")) == 4 == bus.pending())


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.extended
def test_sixty_messages_of_a_megabyte_each_get_an_answer(own_server, spawn, named):
    bus = Bus(own_server().url)
    worker = spawn(bus)
    bus.publish(ENDLESS)
    for n in range(60):
        bus.publish({"prompt": MEGABYTE} | ({"id": n} if named else {}))
        # As a network paces a sender. On loopback a busy machine could overrun any subscriber.
        wait_until(lambda: max(int(c["omem"]) for c in bus.redis.client_list()) < 16 << 20)
    assert Counter(map(outcome, bus.receive_all(60))) == {"context_overflow": 60}
    assert "WARNING" not in worker.log


@pytest.mark.extended
def test_very_large_entries_are_refused_without_being_fetched(own_server, spawn):
    bus = Bus(own_server().url)
    names = [bus.submit(text=MEGABYTE * 30, id=f"big{n}") for n in range(3)]
    spawn(bus)
    assert [outcome(bus.result(name)) for name in names] == ["too_large"] * 3
    assert bus.redis.info("stats")["total_net_output_bytes"] < 1_000_000
    reply = bus.result(bus.submit(id="to a waiting worker", text=MEGABYTE * 30))
    assert "30,000,041 bytes" in reply["error"]["message"]
    assert bus.result(bus.submit(text="hi"))["text"] == "hi"
    assert bus.leftovers() == []
