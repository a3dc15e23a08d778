import asyncio
import dataclasses
import itertools
import multiprocessing
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

import llmbus
from llmbus import (
    AsyncClient,
    BusError,
    Client,
    LlmbusError,
    NoWorkerError,
    Options,
    ParseError,
    RequestError,
)
from llmbus.client.options import EmbedOptions, RankOptions
from llmbus.client.shapes import parse_reply
from llmbus.protocol import Reply, Request
from tests.support.scripted import counted, scripted
from tests.support.servers import RedisServer, free_port, wait_until
from tests.support.workers import thread_worker

FOREVER = {"max_new_tokens": 15_000}  # with "slow 3000": over a minute


def route(bus, transport):
    channels = {"channels": (bus.channel_in, bus.channel_out)}
    return {"queue": bus.queue} if transport == "queue" else channels


@pytest.fixture(params=["queue", "channels", "channels of a worker with no queue"])
def client(request, start):
    bus = start("--queue", "") if "no queue" in request.param else start()
    wait_until(lambda: bus.redis.publish(bus.channel_in, "{}"))
    with Client(bus.url, **route(bus, request.param)) as client:
        yield client


@pytest.fixture
def bus(start):
    return start()


@pytest.fixture
def queued(bus):
    with Client(bus.url, queue=bus.queue) as client:
        yield client


def test_ask_stream_submit_and_cancel(client):
    reply = client.ask("say héllo 🦒", metadata={"row": 1})
    assert (reply.text, reply.finish_reason, reply.metadata) == ("héllo 🦒", "stop", {"row": 1})
    assert client.ask("RESET").text == "RESET"
    assert client.ask([{"role": "user", "content": "count 3"}]).text == "0 1 2"

    stream = client.stream("slow 20")
    pieces = list(stream)
    assert len(pieces) > 1
    assert "".join(pieces) == stream.reply.text == counted(20)

    first, second = client.submit("count 4"), client.submit("slow 3000", **FOREVER)
    client.cancel(second)
    assert client.result(second).finish_reason == "cancelled"
    assert client.result(first).text == counted(4)

    with pytest.raises(RequestError, match="no adapter") as failure:
        client.ask("hi", adapter="absent")
    assert failure.value.code == "bad_request"


def test_map_keeps_order_and_a_bad_item_fails_alone(client):
    items = ["slow 30", {"text": "say b"}, {"text": "c", "top_p": 7}, 5, *map(str, range(100))]
    replies = list(client.map(items, concurrency=8))
    assert [r.text for r in replies] == [counted(30), "b", "", "", *map(str, range(100))]
    assert [i for i, reply in enumerate(replies) if reply.error] == [2, 3]


def test_map_reads_its_input_lazily(queued):
    numbers = itertools.count()
    replies = queued.map(map(str, numbers), concurrency=2)
    assert [next(replies).text for _ in range(3)] == ["0", "1", "2"]
    replies.close()
    assert next(numbers) <= 3 + 8


def test_conversation_remembers_only_finished_turns(start):
    load = scripted()
    bus = start(load=load)
    with Client(bus.url, queue=bus.queue) as client:
        chat = client.conversation(system="Be brief")
        chat.ask("say one")
        assert "".join(chat.stream("say two")) == "two"
        with chat.stream("slow 3000", **FOREVER) as stream:
            next(iter(stream))
        with pytest.raises(RequestError):
            chat.ask("say lost", adapter="absent")
        chat.ask("say three")
        contents = [message["content"] for message in chat.messages]
        assert contents == ["say one", "one", "say two", "two", "say three", "three"]
        prompt = bytes(token for token in load.backend.jobs[-1].prompt if token < 256)
        assert prompt.startswith(b"system\nBe brief\nuser\nsay one\nassistant\none\n")
        chat.reset()
        assert chat.messages == []


def test_a_named_request_outlives_its_reader(queued):
    with queued.stream("slow 60", id="kept") as stream:
        next(iter(stream))
    assert queued.result("kept").text == counted(60)


def test_chunks_of_several_outputs(queued):
    stream = queued.stream("count 5", n=3)
    texts = ["", "", ""]
    for chunk in stream.chunks():
        texts[chunk.index] += chunk.delta
    assert texts == [output.text for output in stream.reply.outputs] == [counted(5)] * 3


def test_timeouts(bus, queued):
    with pytest.raises(RequestError) as failure:
        queued.ask("slow 3000", timeout=0.2, id="late", **FOREVER)
    assert failure.value.code == "timeout"
    assert bus.result("late")["error"]["code"] == "timeout"  # the worker gave up too
    with pytest.raises(RequestError, match=r"no reply within 0\.1 s"):
        queued.result("never submitted", timeout=0.1)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"temprature": 0}, 'did you mean "temperature"'),
        ({"temperature": -1}, "temperature must be"),
        ({"prompt": "also"}, "only one of"),
        ({"metadata": object()}, "not JSON"),
        ({"system": "x" * (4 << 20)}, "the limit is"),
    ],
)
def test_mistakes_are_refused_before_redis_is_asked(options, problem):
    client = Client(f"redis://127.0.0.1:{free_port()}")
    with client, pytest.raises(RequestError, match=problem):
        client.ask("hi", **options)


@pytest.mark.parametrize("where", [{"queue": "unserved"}, {"channels": ("nobody", "out")}])
def test_no_worker_is_said_and_nothing_is_left(server, where):
    with Client(server.url, **where) as client, pytest.raises(NoWorkerError, match="llmbus serve"):
        client.ask("hi")
    assert server.client().keys("llmbus:{unserved}:*") == []


def test_a_worker_whose_lease_has_lapsed_does_not_count(server):
    server.client().zadd("llmbus:{lapsed}:leases", {"gone": 1})
    server.client().hset("llmbus:{lapsed}:workers", "gone", '{"name": "gone"}')
    with Client(server.url, queue="lapsed") as client, pytest.raises(NoWorkerError):
        client.ask("hi")


def test_work_can_wait_for_a_worker(server, start):
    with Client(server.url, queue="later", wait_for_worker=True) as client:
        submitted = client.submit("say a")
        with ThreadPoolExecutor() as pool:
            asked = pool.submit(client.ask, "say b")
            wait_until(lambda: client.status().waiting == 2)
            start("--queue", "later")
            assert (client.result(submitted).text, asked.result().text) == ("a", "b")
        [worker] = client.status().workers
        assert (worker.backend, client.status().waiting) == ("scripted", 0)


def test_unreachable_redis_and_passwords(tmp_path, monkeypatch):
    with Client(f"redis://:secret@127.0.0.1:{free_port()}") as client:
        with pytest.raises(BusError, match="does not answer") as failure:
            client.ask("hi")
        assert "secret" not in str(failure.value)
    with RedisServer(tmp_path, "--requirepass", "p@ss/") as server:
        with Client(server.url, password="no") as client, pytest.raises(BusError, match="login"):
            client.submit("hi")
        monkeypatch.setenv("LLMBUS_REDIS_PASSWORD", "p@ss/")
        with Client(server.url) as client:
            assert client.status().workers == []


def test_a_reader_goes_on_after_a_restart_of_redis(tmp_path):
    options = "--appendonly", "yes", "--appendfsync", "always"
    with (
        RedisServer(tmp_path, *options) as server,
        thread_worker(server.url, load=scripted()) as bus,
        Client(bus.url, queue=bus.queue) as client,
    ):
        pieces = iter(client.stream("slow 100"))
        text = next(pieces)
        server.stop()
        with ThreadPoolExecutor() as pool:
            rest = pool.submit("".join, pieces)
            server.start()
            assert text + rest.result() == counted(100)


def test_a_waiting_request_is_sent_again_if_redis_comes_back_empty(tmp_path):
    with (
        RedisServer(tmp_path) as server,
        ThreadPoolExecutor() as pool,
        Client(server.url, queue="q", wait_for_worker=True) as client,
    ):
        asked = pool.submit(client.ask, "say again")
        wait_until(lambda: server.client().info("clients")["blocked_clients"])
        server.stop()
        with thread_worker(server.start().url, "--queue", "q", load=scripted()):
            assert asked.result().text == "again"


def test_channels_say_when_a_reply_may_be_lost(tmp_path):
    with RedisServer(tmp_path) as server:
        deaf = server.client().pubsub()
        deaf.subscribe("in")
        assert deaf.get_message(timeout=60)
        with Client(server.url, channels=("in", "out")) as client:
            submitted = client.submit("hi")
            server.client().client_kill_filter(_type="pubsub")
            with pytest.raises(BusError, match="keep no replies"):
                client.result(submitted)


def test_many_requests_share_few_connections(tmp_path):
    async def main(server, bus):
        async with AsyncClient(bus.url, queue=bus.queue) as client:
            held = []
            for _ in range(80):  # one by one, so that each finds all reads blocked
                held.append(asyncio.create_task(client.result("end")))
                await asyncio.sleep(0.002)
            replies = await asyncio.gather(*(client.ask(f"say {i}") for i in range(500)))
            assert [reply.text for reply in replies] == list(map(str, range(500)))
            await client.submit("say end", id="end")
            assert {reply.text for reply in await asyncio.gather(*held)} == {"end"}
            assert len(server.client().client_list()) < 120

    with RedisServer(tmp_path) as server, thread_worker(server.url, load=scripted()) as bus:
        asyncio.run(main(server, bus))


def test_async_client(bus):
    async def main():
        async with AsyncClient(bus.url, queue=bus.queue) as client:
            chat = client.conversation()
            assert "".join([piece async for piece in chat.stream("count 4")]) == counted(4)
            assert (await chat.ask("say b")).text == "b"
            assert len(chat.messages) == 4
            texts = [
                reply.text async for reply in client.map(["slow 9", "say x"] * 9, concurrency=2)
            ]
            assert texts == [counted(9), "x"] * 9

            task = asyncio.create_task(client.ask("slow 3000", **FOREVER))
            while not (await client.status()).running:
                await asyncio.sleep(0.01)
            task.cancel()
            await asyncio.wait([task])

    asyncio.run(main())
    wait_until(lambda: not bus.redis.xlen(bus.key("requests")), 30)


def test_threads_and_forks_share_a_client(queued):
    with ThreadPoolExecutor(8) as pool:
        texts = [reply.text for reply in pool.map(queued.ask, map(str, range(40)))]
    assert texts == list(map(str, range(40)))

    def in_child():
        assert queued.ask("say forked").text == "forked"

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    with warnings.catch_warnings(action="ignore"):
        child.start()
    child.join(60)
    assert child.exitcode == 0
    queued.close()
    with pytest.raises(LlmbusError, match="closed"):
        queued.ask("hi")


def test_a_reply_that_does_not_fit_its_shape():
    @dataclasses.dataclass
    class Point:
        x: int

    assert parse_reply(Reply(text='{"x": 1}', finish_reason="stop"), Point) == Point(1)
    with pytest.raises(ParseError, match="does not fit"):
        parse_reply(Reply(text='{"x": "a"}', finish_reason="stop"), Point)
    with pytest.raises(ParseError, match="cut short") as failure:
        parse_reply(Reply(text="12", finish_reason="length"), int)
    assert failure.value.reply.text == "12"


def test_options_cover_the_protocol():
    set_by_methods = {"messages", "stream", "op", "reply_to", "score"}
    set_by_methods |= {"input", "query", "documents"}
    fields = {field.name for field in msgspec.structs.fields(Request)}
    options = {
        name for kind in (Options, EmbedOptions, RankOptions) for name in kind.__annotations__
    }
    assert options == fields - set_by_methods | {"max_tokens", "files", "pages"}


def test_imports_stay_light():
    code = (
        "import sys, llmbus.cli, llmbus.tools.child; assert 'redis' not in sys.modules;"
        "from llmbus import *; assert not {'torch', 'rich', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not hasattr(llmbus, "nothing")


def test_the_queue_on_a_cluster(tmp_path):
    options = "--cluster-enabled", "yes", "--cluster-port", free_port()
    with RedisServer(tmp_path, *options, "--cluster-announce-ip", "127.0.0.1") as server:
        node = server.client()
        node.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        wait_until(lambda: b"cluster_state:ok" in node.execute_command("CLUSTER", "INFO"))
        url = f"redis+cluster://127.0.0.1:{server.port}"
        with Client(url, queue="q") as client:
            assert client.status().workers == []
            with thread_worker(server.url, "--redis-url", url, "--queue", "q", load=scripted()):
                assert [reply.text for reply in client.map("abc")] == ["a", "b", "c"]
