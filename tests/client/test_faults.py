"""A full or emptied Redis, ids that are used again, and event loops that come and go."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from llmbus import AsyncClient, BusError, Client, LlmbusError, RequestError
from llmbus.client import links
from tests.support.scripted import counted, scripted
from tests.support.servers import RedisServer, wait_until
from tests.support.workers import Bus, ProcessWorker, thread_worker


@pytest.fixture
def bus(start):
    return start()


@pytest.fixture
def client(bus):
    with Client(bus.url, queue=bus.queue) as client:
        yield client


def test_a_full_redis_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(links, "_FULL_SECONDS", 0.1)
    with (
        RedisServer(tmp_path) as server,
        thread_worker(server.url, load=scripted()) as bus,
        Client(bus.url, queue=bus.queue) as client,
    ):
        bus.redis.config_set("maxmemory", 1)
        for call in (client.ask, client.submit, client.cancel):
            with pytest.raises(BusError, match="out of memory; raise maxmemory"):
                call("hi")
        assert len(client.status().workers) == 1
        bus.redis.config_set("maxmemory", 0)
        assert client.ask("say again").text == "again"


def test_an_id_with_another_body_raises(client):
    assert client.ask("say one", id="a").text == "one"
    for call in (client.ask, client.submit, lambda *a, **k: list(client.stream(*a, **k))):
        with pytest.raises(RequestError, match="id a belongs to another request"):
            call("say two", id="a")
    with pytest.raises(RequestError, match="another request"):
        client.ask("say one", id="a", temperature=0)
    [failed] = client.map([{"text": "say two", "id": "a"}])
    assert failed.error.code == "bad_request"
    assert client.result("a").text == "one"


def test_a_plain_repeat_gets_the_same_reply(start):
    load = scripted()
    bus = start(load=load)
    with Client(bus.url, queue=bus.queue) as client:
        first = client.ask("say one", id="a", seed=1, top_k=2)
        again = {"top_k": 2, "seed": 1, "id": "a", "timeout": 50, "priority": 1}
        assert client.ask("say one", **again) == first
        assert client.result(client.submit("say one", **again)) == first
        stream = client.stream("say one", **again)
        assert ("".join(stream), stream.reply) == ("one", first)
    assert len(load.backend.jobs) == 1


def test_an_id_that_is_submitted_twice_before_any_reply(server, start):
    bus = Bus(server.url)
    with Client(bus.url, queue=bus.queue) as client:
        client.submit("say one", id="a")
        client.submit("say two", id="a")
        start("--queue", bus.queue)
        with pytest.raises(RequestError, match="another request"):
            client.result("a")


def test_a_stream_ends_when_redis_and_its_worker_have_both_lost_it(tmp_path, monkeypatch):
    monkeypatch.setattr(links, "_SILENT_SECONDS", 0.2)
    with RedisServer(tmp_path) as server, Client(server.url, queue="q") as client:
        flags = "--redis-url", server.url, "--queue", "q", "--max-new-tokens", 15_000
        with ProcessWorker(*flags).ready():
            pieces = iter(client.stream("slow 3000", max_new_tokens=15_000))
            next(pieces)
        server.stop()
        with thread_worker(server.start().url, *flags, load=scripted()):
            with pytest.raises(BusError, match="lost the reply"):
                list(pieces)
            assert client.ask("say again").text == "again"


def test_a_stream_goes_on_when_only_redis_has_lost_it(tmp_path):
    load = scripted()
    with (
        RedisServer(tmp_path) as server,
        thread_worker(server.url, "--max-new-tokens", 15_000, load=load) as bus,
        Client(bus.url, queue=bus.queue) as client,
        ThreadPoolExecutor() as pool,
    ):
        pieces = iter(client.stream("slow 150"))
        text = next(pieces)
        server.stop()
        rest = pool.submit("".join, pieces)
        server.start()
        wait_until(bus.workers)
        load.backend.hurried = True
        assert text + rest.result() == counted(150)


def test_a_silent_stream_that_redis_still_has_is_waited_for(server, monkeypatch):
    monkeypatch.setattr(links, "_SILENT_SECONDS", 0.01)
    bus = Bus(server.url)

    def looks():
        return bus.redis.info("commandstats").get("cmdstat_xlen", {"calls": 0})["calls"]

    bus.redis.xadd(bus.key("reply:a"), {"json": '{"seq": 0, "delta": "x"}'})
    with Client(bus.url, queue=bus.queue) as client, ThreadPoolExecutor() as pool:
        enough, result = looks() + 50, pool.submit(client.result, "a")
        wait_until(lambda: looks() > enough or result.done())
        bus.redis.xadd(bus.key("reply:a"), {"json": '{"text": "x", "finish_reason": "stop"}'})
        assert result.result().text == "x"


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("over_channels", [False, True])
def test_an_async_client_serves_one_event_loop_after_another(bus, over_channels):
    wait_until(lambda: bus.redis.publish(bus.channel_in, "{}"))
    channels = {"channels": (bus.channel_in, bus.channel_out)}
    client = AsyncClient(bus.url, **channels if over_channels else {"queue": bus.queue})

    async def ask_and_close(text):
        async with client:
            return await client.ask(text)

    assert [asyncio.run(client.ask(text)).text for text in "ab"] == ["a", "b"]
    assert [asyncio.run(ask_and_close(text)).text for text in "cd"] == ["c", "d"]


def test_an_async_client_refuses_two_loops_at_once(bus):
    async def main():
        async with AsyncClient(bus.url, queue=bus.queue) as client:
            await client.status()
            with pytest.raises(LlmbusError, match="another event loop"):
                await asyncio.to_thread(asyncio.run, client.ask("hi"))
            assert (await client.ask("say mine")).text == "mine"

    asyncio.run(main())


def test_a_reply_has_the_history_to_go_on_from(start):
    bus = start(load=scripted(lambda prompt: f"{prompt.count('Ada')} Ada"))
    with Client(bus.url, queue=bus.queue) as client:
        first = client.ask("My name is Ada.", system="Be brief")
        assert ("My name is Ada." in first.history, first.turns) == (True, 1)
        stream = client.stream("RESET", history=first.history, turns=first.turns)
        assert ("".join(stream), stream.reply.turns) == ("2 Ada", 2)
        assert stream.reply.history.startswith(first.history)
        assert stream.reply.history.count("Be brief") == 1
        assert client.ask([{"role": "user", "content": "Hi"}]).history is None


@pytest.mark.filterwarnings("ignore")  # of work that never began, and of interrupted finalizers
def test_ctrl_c_at_any_line_of_a_call_stays_a_keyboard_interrupt(client):
    def interrupted_at(line):
        lines = count()

        def trace(frame, event, _):
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        work = asyncio.sleep(0.005)
        sys.settrace(trace)
        try:
            client._run(work)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    assert next(line for line in count() if not interrupted_at(line)) > 10
    assert client.ask("say still here").text == "still here"
