"""Whoever made up an id takes its reply out of Redis."""

import asyncio

from llmbus.client.relay import Relay
from tests.support.scripted import scripted
from tests.support.servers import wait_until

FOREVER = {"text": "slow 3000", "max_new_tokens": 15_000}


def traces(bus):
    """All that Redis holds of single requests."""
    keys = bus.redis.keys(bus.key("reply:*")) + bus.redis.keys(bus.key("cancel:*"))
    return keys + bus.leftovers()


def relayed(bus, work):
    async def main():
        async with Relay(bus.url, queue=bus.queue) as relay:
            return await work(relay)

    return asyncio.run(main())


def entries_added(bus):
    return bus.redis.xinfo_stream(bus.key("requests"))["entries-added"]


def test_a_relay_keeps_replies_until_it_forgets_them(start):
    bus = start("--max-new-tokens", 15_000)
    bus.submit(id="busy", **FOREVER)

    async def work(relay):
        await relay.answer({"id": "a", "text": "say one"})
        await relay.send({"id": "b", "text": "say two"})
        [_ async for _ in relay.exchange({"id": "c", "text": "say three"}, kept=True)]
        assert [bus.result(each)["text"] for each in "abc"] == ["one", "two", "three"]
        await relay.forget(*"abc")
        assert [bus.stored(each) for each in "abc"] == [[], [], []]
        assert entries_added(bus) == 4
        await relay.forget(*"abc", "busy")

    relayed(bus, work)
    wait_until(lambda: not traces(bus))


def test_forgetting_ends_what_runs_and_waits_after_the_caller_has_gone(start):
    load = scripted()
    bus = start("--max-batch", 1, "--max-new-tokens", 15_000, load=load)
    bus.submit(id="runs", stream=True, **FOREVER)
    next(bus.follow("runs"))
    bus.submit(id="waits", **FOREVER)
    relayed(bus, lambda relay: relay.forget("waits", "runs"))
    assert bus.result(bus.submit(id="runs", text="say anew"))["text"] == "anew"
    assert traces(bus) == [bus.key("reply:runs").encode()]
    assert len(load.backend.jobs) == 2
