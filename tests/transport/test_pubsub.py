"""The channel: alone, shared by several workers, and changing hands."""

import json
import signal
import threading
import time

import pytest

from tests.support.scripted import counted, scripted
from tests.support.servers import wait_until
from tests.support.workers import Bus, checked

NO_QUEUE = ("--queue", "")
ENDLESS = {"text": "slow 3000", "max_new_tokens": 15_000, "stream": True}


def texts(bus, count):
    return [reply["text"] for reply in bus.receive_all(count)]


def test_without_a_queue_only_pubsub_commands_are_used(own_server, start):
    server = own_server()
    bus = Bus(server.url)
    before = bus.redis.info("commandstats")
    start(*bus.flags, *NO_QUEUE)
    assert bus.ask(text="hi", id="a", stream=True)["text"] == "hi"
    after = bus.redis.info("commandstats")
    used = {name[8:].partition("|")[0] for name in after if after[name] != before.get(name)}
    assert used - {"hello", "client", "info"} == {"ping", "psubscribe", "publish"}
    assert bus.redis.dbsize() == 0


def test_replies_without_an_id_keep_their_order_and_others_overtake(start):
    bus = start(load=(load := scripted()))
    for message in ({"text": "slow 100"}, b"junk", {"text": "b"}, {"text": "c", "id": "c"}):
        bus.publish(message)
    assert texts(bus, 1) == ["c"]
    load.backend.hurried = True
    assert texts(bus, 3) == [counted(100), "", "b"]


def test_a_worker_never_answers_its_own_replies(bus, start):
    bus.channel_in, bus.channel_out = "llm_in", "llm_out"
    start(*bus.flags, "--redis_in", "llm*", "--redis_out", "llm_out")
    assert bus.ask(text="one")["text"] == "one"
    assert bus.ask(text="two", reply_to="llm_out:me")["text"] == "two"
    assert bus.last_channel == "llm_out:me"
    assert "reply_to must begin" in bus.ask(text="x", reply_to="llm_in")["error"]["message"]
    assert bus.receive(0.3) is None


def test_cancel_timeout_and_priority_without_a_queue(start):
    bus = start(*NO_QUEUE, "--max-batch", 1)
    bus.publish({"id": "runs", "text": "slow 3000", "max_new_tokens": 15_000})
    for name, priority in (("low", -2), ("cancelled", 0), ("high", -1)):
        bus.publish({"id": name, "text": "hi", "priority": priority})
    assert bus.ask(text="hi", timeout=0.1)["error"]["code"] == "timeout"
    assert bus.ask(id="urgent", text="hi", priority=1)["id"] == "urgent"
    for name in ("cancelled", "runs"):
        bus.publish({"op": "cancel", "id": name})
    ends = [(reply["id"], reply["finish_reason"]) for reply in bus.receive_all(4)]
    assert ends[:2] == [("cancelled", "cancelled"), ("runs", "cancelled")]
    assert ends[2:] == [("high", "stop"), ("low", "stop")]


@pytest.mark.extended
def test_several_workers_answer_each_message_once_and_share_those_with_an_id(bus, spawn):
    workers = [spawn(bus, "--max-batch", 2, wait=False) for _ in range(3)]
    for worker in workers:
        worker.ready()
    wait_until(lambda: any(holds_channel(bus, worker) for worker in workers))
    for n in range(12):
        bus.publish({"text": f"say {n}"})
        bus.publish({"text": "slow 40", "id": "reused"})
    replies = bus.receive_all(24)
    assert [reply["text"] for reply in replies if "id" not in reply] == list(map(str, range(12)))
    assert bus.receive(0.3) is None
    assert all('id="reused"' in worker.log for worker in workers)
    assert sum("id=null" in worker.log for worker in workers) == 1

    bus.publish({"id": "long", **ENDLESS})
    first = bus.receive()
    bus.publish({"id": "long", "op": "cancel"})
    assert checked([first, *bus.receive_all()])[1]["finish_reason"] == "cancelled"
    assert bus.leftovers() == []


def test_a_stream_on_the_channel_goes_on_after_its_worker_is_killed(bus, spawn):
    first = spawn(bus, "--lease", 0.5)
    bus.publish({"id": "a", "text": "slow 150", "stream": True})
    events = [bus.receive()]
    first.kill()
    spawn(bus, "--lease", 0.5).hurry()
    assert checked(events + bus.receive_all())[1]["text"] == counted(150)


def test_no_message_is_lost_or_doubled_when_the_holder_leaves(bus, spawn):
    holder = spawn(bus)
    spawn(bus)
    sent = 0
    while holder.process.poll() is None:
        bus.publish({"text": f"say {sent}"} | ({"id": sent} if sent % 2 else {}))
        if (sent := sent + 1) == 20:
            holder.process.terminate()
        time.sleep(0.0005 if sent < 1000 else 0.02)
    assert sorted(map(int, texts(bus, sent))) == list(range(sent))
    assert bus.receive(0.3) is None


@pytest.mark.extended
def test_a_killed_holder_is_replaced_long_before_its_lease_ends(bus, spawn):
    spawn(bus, "--lease", 3600).kill()
    restarted = spawn(bus, "--lease", 3600)
    assert bus.publish({"text": "at once"}) == 1  # ready means listening
    assert texts(bus, 1) == ["at once"]

    standby = spawn(bus, "--lease", 3600)
    restarted.kill()
    wait_until(lambda: holds_channel(bus, standby))
    assert bus.ask(text="standby")["text"] == "standby"


def holds_channel(bus, worker):
    described = map(json.loads, bus.redis.hvals(bus.key("workers")))
    return any(
        f"-{worker.process.pid}-" in each["name"] for each in described if each["holds_channel"]
    )


def test_a_holder_that_stalls_answers_just_what_its_successor_never_saw(bus, spawn):
    stalled = spawn(bus, "--lease", 0.5)
    stalled.process.send_signal(signal.SIGSTOP)
    bus.publish({"text": "before"})
    successor = spawn(bus)
    wait_until(lambda: holds_channel(bus, successor))
    assert bus.ask(text="after")["text"] == "after"
    stalled.process.send_signal(signal.SIGCONT)
    assert texts(bus, 1) == ["before"]
    assert bus.ask(text="then")["text"] == "then"
    assert bus.receive(0.3) is None


def test_what_a_lone_worker_hears_in_its_first_moments_is_answered(bus, relay, start):
    relay.held_back = b"PUBLISH"  # widens the moment between subscribing and anything after it
    bus.listen()
    starting = threading.Thread(target=start, args=(*bus.flags, "--redis-url", relay.url))
    starting.start()
    wait_until(lambda: bus.publish({"text": "first"}))
    relay.let_through.set()
    starting.join()
    bus.publish({"text": "second"})
    assert texts(bus, 1) == ["first"]
