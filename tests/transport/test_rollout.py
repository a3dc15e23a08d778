"""A model is replaced under load, and no reply is written by two of them."""

import json

import pytest

from llmbus.settings import Settings
from llmbus.worker.identity import identity
from tests.support import successor
from tests.support.scripted import counted, scripted
from tests.support.servers import wait_until
from tests.support.successor import lettered
from tests.support.workers import checked, is_final

NEW = {"command": (*successor.COMMAND, "--served-model-name", identity(Settings()))}
LONG_LEASE = ("--lease", 3600)


def begin(bus, **fields):
    """Submits a request, and returns its id once tokens of it are stored."""
    name = bus.submit(text="slow 150", **fields)
    wait_until(lambda: bus.redis.keys(bus.key("journal:*")))
    if fields.get("stream"):
        next(bus.follow(name))
    return name


def stop(worker):
    worker.process.terminate()
    assert worker.process.wait() == 0


def test_a_reply_that_nobody_has_seen_is_begun_again(bus, spawn):
    old = spawn(bus)
    name = begin(bus)
    stop(old)
    spawn(bus, **NEW).hurry()
    assert bus.result(name)["text"] == lettered(counted(150))


@pytest.mark.extended
def test_a_reply_that_was_begun_again_goes_on_from_its_new_tokens(bus, spawn):
    old = spawn(bus)
    name = begin(bus)
    stop(old)
    [journal] = bus.redis.keys(bus.key("journal:*"))
    first_step = bus.redis.get(journal).splitlines()[0]
    new = spawn(bus, **NEW)
    wait_until(lambda: not bus.redis.get(journal).startswith(first_step))
    stop(new)
    last = spawn(bus, **NEW).hurry()
    assert bus.result(name)["text"] == lettered(counted(150))
    assert "beginning request" in new.log
    assert "beginning request" not in last.log


def test_a_stream_that_no_worker_can_go_on_with_is_told_to_retry(bus, spawn):
    old = spawn(bus)
    name = begin(bus, stream=True)
    stop(old)
    spawn(bus, **NEW)
    deltas, reply = checked(list(bus.follow(name)))
    assert counted(150).startswith("".join(deltas))
    assert reply["error"]["code"] == "overloaded"
    assert "retry it under a new id" in reply["error"]["message"]
    assert bus.leftovers() == []


@pytest.mark.extended
def test_a_stream_waits_for_a_worker_of_its_model_and_holds_up_nothing(bus, spawn):
    first = spawn(bus, *LONG_LEASE)
    name = begin(bus, stream=True)
    stop(first)
    bus.submit(id="endless", text="slow 3000", max_new_tokens=15_000, stream=True, priority=1)
    second = spawn(bus, *LONG_LEASE, "--max-batch", 1)  # of the same model, and full
    next(bus.follow("endless"))
    spawn(bus, **NEW)
    assert bus.result(bus.submit(text="count 3"))["text"] == "a b c"
    assert not is_final(bus.stored(name)[-1])

    bus.submit(op="cancel", id="endless")
    bus.result("endless")
    second.hurry()
    assert checked(list(bus.follow(name)))[1]["text"] == counted(150)


def test_the_last_worker_of_a_model_finishes_its_streams_before_it_leaves(bus, spawn):
    old = spawn(bus)
    bus.submit(id="unseen", text="slow 500")
    bus.submit(id="seen", text="slow 500", stream=True)
    next(bus.follow("seen"))
    spawn(bus, **NEW).hurry()
    old.process.terminate()
    assert bus.result("unseen")["text"] == lettered(counted(500))
    assert old.hurry().process.wait() == 0
    assert checked(bus.stored("seen"))[1]["text"] == counted(500)


def test_a_stream_on_the_channel_is_not_continued_by_another_model(bus, spawn):
    old = spawn(bus, "--lease", 0.5)
    bus.publish({"id": "a", "text": "slow 150", "stream": True})
    events = [bus.receive()]
    old.kill()
    spawn(bus, "--lease", 0.5, **NEW)
    deltas, reply = checked(events + bus.receive_all())
    assert counted(150).startswith("".join(deltas))
    assert reply["error"]["code"] == "overloaded"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "journal",
    [
        b"\xff\x00junk",
        b'["s",0,[70000],0,null,[]]\n',
        pytest.param(b'["s",0,[-1],0,null,[]]\n', marks=pytest.mark.extended),
        pytest.param(b'["s",0,[48],0,null,[[0.0,[[70000,0.0]]]]]\n', marks=pytest.mark.extended),
        pytest.param(b'["s",0,[48,', marks=pytest.mark.extended),
    ],
)
def test_a_journal_is_checked_like_any_input(bus, start, spawn, journal, stream):
    old = spawn(bus)
    name = begin(bus, stream=stream)
    stop(old)
    [key] = bus.redis.keys(bus.key("journal:*"))
    bus.redis.set(key, journal)
    start(*bus.flags, load=scripted(hurried=True))
    reply = bus.result(name)
    if stream:
        assert "retry it under a new id" in reply["error"]["message"]
    else:
        assert reply["text"] == counted(150)
    assert bus.leftovers() == []


def test_the_served_name_joins_models_of_different_names(bus, spawn):
    named = ("--served-model-name", "helper")
    spawn(bus, "/runs/checkpoint-100", *named)
    spawn(bus, "/runs/checkpoint-200", *named, **NEW)
    assert bus.result(bus.submit(text="hi"))["model"] == "helper"
    assert bus.result(bus.submit(b"junk"))["model"] == "helper"
    workers = [json.loads(each) for each in bus.redis.hvals(bus.key("workers"))]
    assert {each["source"] for each in workers} == {"/runs/checkpoint-100", "/runs/checkpoint-200"}
    assert len({each["fingerprint"] for each in workers}) == 2
