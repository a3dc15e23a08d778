"""What the queue promises while no worker dies."""

import json
from pathlib import Path

import pytest

from tests.support.scripted import counted
from tests.support.servers import wait_until
from tests.support.workers import checked

ENDLESS = {"text": "slow 3000", "max_new_tokens": 15_000, "stream": True}


def run_endless(bus, name, **fields):
    next(bus.follow(bus.submit(id=name, **ENDLESS, **fields)))


def finish_order(worker, count):
    wait_until(lambda: worker.log.count(" request id=") == count)
    return [line.split('"')[1] for line in worker.log.splitlines() if " request id=" in line]


def test_a_reply_expires_and_nothing_else_is_left(start):
    bus = start("--reply-ttl", 500)
    name = bus.submit(text="count 5", stream=True, timeout=100)
    _, reply = checked(list(bus.follow(name)))
    assert (reply["id"], reply["text"]) == (name, counted(5))
    assert 0 < bus.redis.ttl(bus.key(f"reply:{name}")) <= 500
    assert bus.leftovers() == []


def test_requests_wait_for_the_first_worker(bus, spawn):
    names = [bus.submit(text=f"say {n}") for n in range(700)]
    spawn(bus)
    assert [bus.result(name)["text"] for name in names] == list(map(str, range(700)))


def test_an_id_runs_once_while_it_runs_and_while_its_reply_is_kept(start):
    bus = start()
    bus.submit(id="a", text="slow 30")
    bus.submit(id="a", text="say second")
    bus.result("a")
    bus.submit(id="a", text="say third")
    wait_until(lambda: not bus.leftovers())
    assert [event["text"] for event in bus.stored("a")] == [counted(30)]
    bus.redis.delete(bus.key("reply:a"))
    assert bus.result(bus.submit(id="a", text="say anew"))["text"] == "anew"


@pytest.mark.parametrize("name", [7, "a b\n\0{c}*", "é🦒", "x" * 256])
def test_any_id_is_only_a_name(start, name):
    bus = start()
    assert bus.result(bus.submit(id=name, text="hi"))["id"] == name


def test_a_reader_goes_on_from_its_last_chunk(start):
    bus = start()
    bus.result(bus.submit(id="a", text="count 9", stream=True))
    [(_, entries)] = bus.redis.xread({bus.key("reply:a"): "1-4"})
    assert json.loads(entries[0][1][b"json"])["seq"] == 5


def test_bad_entries_get_errors_and_harm_no_other(start):
    bus = start()
    entries = [{"text": "hi"}, {"json": "[1"}, {"json": b"\xff\xfe\xfd"}, {"json": "{}", "v": 2}]
    entries += [{"json": '{"op": "cancel"}'}, {"json": '{"text": "hi", "reply_to": "x"}'}]
    names = [bus.redis.xadd(bus.key("requests"), entry).decode() for entry in entries]
    codes = [bus.result(name)["error"]["code"] for name in names]
    assert codes == ["bad_request"] * 3 + ["unsupported"] + ["bad_request"] * 2
    assert bus.result(bus.submit(text="hi"))["text"] == "hi"


def test_workers_take_only_what_they_have_room_for(bus, spawn):
    workers = [spawn(bus, "--max-batch", 2, wait=False) for _ in range(2)]
    for name in "abcd":
        run_endless(bus, name)
    bus.submit(id="e", text="hi")
    wait_until(lambda: bus.redis.zcard(bus.key("waiting")) == 1)
    consumers = bus.redis.xinfo_consumers(bus.key("requests"), "workers")
    assert [consumer["pending"] for consumer in consumers] == [2] * len(workers)  # distinct names
    assert bus.result(bus.submit(op="info"))["info"]["backend"] == "scripted"  # needs no room
    assert bus.stored("e") == []


def test_higher_priority_goes_first_and_equals_go_in_order(bus, spawn):
    priorities = [0, -1, 5, 0, 5, 1, 0, 0, 0, 0, 0, 0]
    for n, priority in enumerate(priorities):
        bus.submit(id=str(n), text="hi", priority=priority)
    order = finish_order(spawn(bus, "--max-batch", 1), len(priorities))
    assert list(map(int, order)) == sorted(range(len(priorities)), key=lambda n: -priorities[n])


def test_cancel_timeout_and_priority_reach_across_workers(bus, spawn):
    for _ in range(2):
        spawn(bus, "--max-batch", 1, wait=False)
    run_endless(bus, "a")
    run_endless(bus, "b")

    bus.submit(id="waits", text="hi")
    assert bus.result(bus.submit(text="hi", timeout=0.2))["error"]["code"] == "timeout"
    assert bus.result(bus.submit(text="urgent", priority=1))["text"] == "urgent"
    running = list(bus.follow(bus.submit(**ENDLESS, priority=1, timeout=1)))
    assert running[-1]["error"]["code"] == "timeout"

    for name in ("waits", "a", "b"):
        bus.submit(op="cancel", id=name)
        _, reply = checked(list(bus.follow(name)))
        assert reply["finish_reason"] == "cancelled"
        assert bool(reply["text"]) == (name != "waits")
    wait_until(lambda: not bus.leftovers())


def test_a_cancel_that_overtakes_its_request_still_ends_it(bus, spawn):
    bus.redis.xgroup_create(bus.key("requests"), "workers", 0, mkstream=True)
    bus.submit(id="a", text="hi")
    bus.redis.xreadgroup("workers", "dies-before-filing", {bus.key("requests"): ">"})
    spawn(bus, "--lease", 3600)
    bus.submit(op="cancel", id="a")
    wait_until(lambda: bus.redis.xlen(bus.key("requests")) == 1)
    spawn(bus, "--lease", 0.5)
    assert bus.result("a")["finish_reason"] == "cancelled"


def test_a_cancel_spares_a_later_request_of_that_id(start):
    bus = start()
    bus.submit(op="cancel", id="a")
    assert bus.result(bus.submit(id="a", text="hi"))["finish_reason"] == "stop"


@pytest.mark.extended
def test_a_queue_serves_one_model_at_a_time(bus, spawn):
    first = spawn(bus, "/models/one")
    spawn(bus, "/elsewhere/one").kill()
    other = spawn(bus, "/models/two", wait=False)
    assert other.process.wait() == 1
    assert f"queue {bus.queue} serves one; choose another --queue" in other.log

    first.process.terminate()
    first.process.wait()
    bus.redis.delete(bus.key("leases"))  # as if the killed worker's had run out
    spawn(bus, "/models/two")


def test_a_worker_refuses_data_of_a_later_format(bus, spawn):
    bus.redis.hset(bus.key("meta"), "format", 2)
    worker = spawn(bus, wait=False)
    assert worker.process.wait() == 1
    assert "format 2" in worker.log


def test_stored_data_of_format_1_is_served(bus, spawn):
    """The file holds what a killed worker left. Never change it: add one for a new format."""
    text = (Path(__file__).parent / "format_1.json").read_text("utf-8")
    for command in json.loads(text.replace("{Q}", f"{{{bus.queue}}}")):
        bus.redis.execute_command(command[0].encode(), *command[1:])  # bytes: its answer stays raw
    spawn(bus, "/models/one")
    # The model would say "abcdef"; the first three tokens can only have come from the journal.
    assert checked(list(bus.follow("running")))[1]["text"] == "XYZdef"
    assert [bus.result(name)["text"] for name in ("waiting", "unread")] == ["later", "last"]
    assert bus.leftovers() == []


def test_workers_announce_themselves_and_are_forgotten(bus, spawn):
    def described():
        return [json.loads(each) for each in bus.redis.hvals(bus.key("workers"))]

    dying = spawn(bus, "--lease", 0.5)
    staying = spawn(bus)
    bus.result(bus.submit(text="hi"))
    wait_until(lambda: sum(each["served"] for each in described()) == 1)
    dying.kill()
    wait_until(lambda: [each["holds_channel"] for each in described()] == [True])
    staying.process.terminate()
    staying.process.wait()
    assert described() == []
    assert bus.redis.xinfo_consumers(bus.key("requests"), "workers") == []


def test_a_short_reply_keeps_little_besides_itself(start):
    bus = start()
    key = bus.key(f"reply:{bus.result(bus.submit(text='count 20'))['id']}")
    [(_, fields)] = bus.redis.xrange(key)
    assert bus.redis.memory_usage(key) - len(fields[b"json"]) < 1000


def test_a_reader_can_tell_which_request_a_reply_is_for(start):
    def answered(body):
        entry = bus.submit(body)
        wait_until(lambda: not bus.leftovers())
        [(_, fields)] = bus.redis.xrange(bus.key("reply:a"))
        return fields[b"entry"].decode() == entry, fields[b"digest"]

    bus = start()
    is_its_own, digest = answered({"id": "a", "text": "say first"})
    assert is_its_own
    assert answered({"id": "a", "text": "say second"}) == (False, digest)
    bus.redis.delete(bus.key("reply:a"))
    assert answered({"text": "say first", "id": "a"}) == (True, digest)
    bus.redis.delete(bus.key("reply:a"))
    assert answered({"id": "a", "text": "say second"})[1] != digest
