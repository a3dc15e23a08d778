"""Whoever made up an id takes its reply out of Redis."""

import asyncio

import pytest

from llmbus import AsyncClient, Client, RequestError
from llmbus.client.raw import RawClient
from llmbus.transport.queue import QueueTransport
from tests.support import relay as network
from tests.support.scripted import scripted
from tests.support.servers import RedisServer, wait_until
from tests.support.workers import Bus, thread_worker

FOREVER = {"text": "slow 3000", "max_new_tokens": 15_000}


@pytest.fixture
def in_order(monkeypatch):
    """Has workers read every entry through the script, and so in the order of the stream.

    The entry that a blocking read returns may be registered after those just behind it. A cancel
    among those then rightly leaves a notice for ten minutes, which would count as a trace.
    """

    async def poll(self):
        while True:
            self._wake.set()
            await asyncio.sleep(0.005)

    monkeypatch.setattr(QueueTransport, "await_entries", poll)


def traces(bus):
    """All that Redis holds of single requests."""
    keys = bus.redis.keys(bus.key("reply:*")) + bus.redis.keys(bus.key("cancel:*"))
    return keys + bus.leftovers()


def relayed(bus, work):
    async def main():
        async with RawClient(bus.url, queue=bus.queue) as relay:
            return await work(relay)

    return asyncio.run(main())


def entries_added(bus):
    return bus.redis.xinfo_stream(bus.key("requests"))["entries-added"]


@pytest.mark.usefixtures("in_order")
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


@pytest.mark.usefixtures("in_order")
def test_forgetting_ends_what_runs_and_waits_after_the_caller_has_gone(start):
    load = scripted()
    bus = start("--max-batch", 1, "--max-new-tokens", 15_000, load=load)
    bus.submit(id="runs", stream=True, **FOREVER)
    next(bus.follow("runs"))
    bus.submit(id="waits", **FOREVER)
    relayed(bus, lambda relay: relay.forget("waits", "runs"))
    bus.submit(id="runs", text="say anew")  # perhaps before the worker has erased the old one
    wait_until(lambda: [event.get("text") for event in bus.stored("runs")] == ["anew"])
    assert traces(bus) == [bus.key("reply:runs").encode()]
    assert len(load.backend.jobs) == 2


def test_a_client_leaves_only_the_replies_that_somebody_can_collect(start):
    bus = start()
    with Client(bus.url, queue=bus.queue) as client:
        client.ask("hi"), client.info(), client.tokenize("hi"), list(client.stream("count 9"))
        assert len(list(client.map(map(str, range(300))))) == 300
        with pytest.raises(RequestError):
            client.embed("a language model refuses this")
        client.ask("hi", id="named")
        client.result(submitted := client.submit("hi"))
    assert set(traces(bus)) == {bus.key(f"reply:{each}").encode() for each in ("named", submitted)}
    assert entries_added(bus) == 307  # so no cancel was sent


@pytest.mark.parametrize("how", ["break", "close the client", "timeout"])
def test_a_request_that_is_given_up_is_stopped_and_leaves_nothing(start, caplog, how):
    caplog.set_level("INFO")
    bus = start("--max-new-tokens", 15_000)
    with Client(bus.url, queue=bus.queue) as client:
        pieces = iter(client.stream("slow 3000", timeout=0.2 if how == "timeout" else None))
        if how == "timeout":
            with pytest.raises(RequestError):
                list(pieces)
        else:
            next(pieces)
            client.close() if how == "close the client" else pieces.close()
        wait_until(lambda: not traces(bus))
    [line] = wait_until(lambda: [each for each in caplog.records if each.msg == "request"])
    assert how == "timeout" or line.facts["outcome"] == "cancelled"


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_async_client_that_is_never_closed_leaves_nothing(start):
    bus = start()
    assert asyncio.run(AsyncClient(bus.url, queue=bus.queue).ask("hi")).text == "hi"
    assert traces(bus) == []


def test_the_text_of_a_forgotten_request_goes_while_no_worker_runs(server):
    bus, load = Bus(server.url), scripted()

    async def work(relay):
        await relay.send({"id": "a", "text": "a secret"})
        await relay.forget("a")

    relayed(bus, work)
    assert "secret" not in str(bus.redis.xrange(bus.key("requests")))
    with thread_worker(bus.url, *bus.flags, load=load):
        wait_until(lambda: not traces(bus))
    assert not load.backend.jobs


def test_a_repeat_that_no_worker_has_read_yet_does_not_run_again(server):
    bus, load, request = Bus(server.url), scripted(), {"id": "a", "text": "say one"}
    with thread_worker(bus.url, *bus.flags, load=load):
        relayed(bus, lambda relay: relay.answer(request))

    async def resume(relay):
        assert (await relay.answer(request)).text == "one"
        await relay.forget("a")

    relayed(bus, resume)
    assert bus.stored("a") == []
    with thread_worker(bus.url, *bus.flags, load=load):
        wait_until(lambda: not traces(bus))
    assert len(load.backend.jobs) == 1


@pytest.mark.usefixtures("in_order")
def test_a_request_that_was_sent_again_after_a_broken_link_runs_once(server, start):
    load = scripted()
    bus = start(load=load)
    with network.Relay(server.port) as link, Client(link.url, queue=bus.queue) as client:
        link.cut_answer_to = b"XADD"
        assert (client.ask("say once").text, link.cuts) == ("once", 1)
        wait_until(lambda: entries_added(bus) == 3 and not traces(bus))
    assert len(load.backend.jobs) == 1


def test_a_worker_that_missed_the_receipt_does_not_run_a_deleted_reply_again(server, start):
    load = scripted()
    with network.Relay(server.port) as link:
        with (
            thread_worker(server.url, "--redis-url", link.url, load=load) as bus,
            Client(bus.url, queue=bus.queue) as client,
        ):
            link.cut_answer_to = b'"outcome":"finished"'
            assert client.ask("say once").text == "once"
            assert client.ask("say next").text == "next"
        assert (link.cuts, len(load.backend.jobs), traces(bus)) == (1, 2, [])


def test_forgetting_overtakes_a_request_that_a_dead_worker_had_read(server, start):
    bus, load = Bus(server.url), scripted()
    bus.submit(id="a", text="hi")
    bus.redis.xgroup_create(bus.key("requests"), "workers", 0)
    bus.redis.xreadgroup("workers", "dead", {bus.key("requests"): ">"})
    relayed(bus, lambda relay: relay.forget("a"))
    start(*bus.flags, "--lease", 0.5, load=load)
    wait_until(lambda: not bus.leftovers())
    assert (bus.stored("a"), load.backend.jobs) == ([], [])


@pytest.mark.usefixtures("in_order")
def test_a_worker_deletes_for_a_user_that_may_not(tmp_path):
    with RedisServer(tmp_path) as server, thread_worker(server.url, load=scripted()) as bus:
        bus.redis.execute_command("ACL SETUSER old on >pw ~* +@all -del")
        with Client(server.url.replace("//", "//old:pw@"), queue=bus.queue) as client:
            assert [client.ask(text).text for text in "abc"] == ["a", "b", "c"]
        wait_until(lambda: not traces(bus))
