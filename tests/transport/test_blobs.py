"""A picture stays in Redis for as long as anything names it, and no longer."""

import asyncio
import hashlib
import json

import pytest
import redis.asyncio

from llmbus import Client
from llmbus.backends.choose import load_model
from llmbus.redis.blobs import Blobs
from llmbus.redis.keys import Keys
from llmbus.transport.dead_letters import DeadLetters
from tests.support import vision
from tests.support.commands import LLMBUS
from tests.support.seer import seeing
from tests.support.servers import wait_until
from tests.support.workers import checked, is_final, thread_worker

DATA = vision.saved(vision.picture(40, 40))
NAME = hashlib.sha256(DATA).hexdigest()
REQUEST = json.dumps({"text": "?", "images": [f"blob:{NAME}"]})


@pytest.fixture
def blobs(bus):
    """Runs a function of the queue's blobs, and says whether the picture is still there."""

    async def run(work):
        async with redis.asyncio.from_url(bus.url) as client:
            await work(Blobs(client, Keys(bus.queue)), client)

    def blobs(work):
        asyncio.run(run(work))
        return bool(bus.redis.exists(bus.key(f"blob:{NAME}")))

    return blobs


def sweep(blobs, _):
    return blobs.sweep()


def keep_until(bus, milliseconds):
    bus.redis.zadd(bus.key("blobs"), {NAME: milliseconds})


def test_a_blob_outlasts_its_time_while_an_older_request_waits(bus, blobs):
    assert blobs(lambda each, _: each.put({NAME: DATA})) and blobs(sweep)
    keep_until(bus, 2000)
    for entry in "1000-0", "3000-0":
        bus.redis.xadd(bus.key("requests"), {"json": REQUEST}, entry)
    assert blobs(sweep)
    bus.redis.xdel(bus.key("requests"), "1000-0")
    assert not blobs(sweep) and not bus.redis.exists(bus.key("blobs"))


def test_a_dead_letter_keeps_its_blob_through_a_retry(bus, blobs):
    async def retry(_, client):
        letters = DeadLetters(client, Keys(bus.queue))
        async for letter in letters:
            await letters.retry(letter)

    blobs(lambda each, _: each.put({NAME: DATA}))
    bus.redis.xadd(bus.key("dead"), {"id": "a", "json": REQUEST.encode("utf-16")}, "1-0")
    keep_until(bus, 2000)
    assert blobs(sweep)
    keep_until(bus, 2000)
    assert blobs(retry) and bus.redis.xlen(bus.key("dead")) == 0 and blobs(sweep)


def test_a_blob_that_was_only_set_is_left_to_its_owner(bus, blobs):
    bus.redis.set(bus.key(f"blob:{NAME}"), DATA)
    with Client(bus.url, queue=bus.queue) as client:
        client.submit("?", images=[f"blob:{NAME}"])
    assert blobs(lambda each, _: each.put_for_history({NAME: DATA}, 1))
    assert not bus.redis.exists(bus.key("blobs")) and blobs(sweep)


def test_a_full_redis_is_still_swept_and_its_pictures_answered(own_server, stack):
    server = own_server()
    bus = stack.enter_context(thread_worker(server.url, load=seeing()))
    assert bus.ask(text="?", images=[vision.as_url(vision.picture(40, 40))])["text"] == "40x40"
    spent = bus.key("blob:" + "0" * 64)
    with bus.redis.pipeline() as filling:
        filling.set(spent, b"spent").zadd(bus.key("blobs"), {NAME: 1, "0" * 64: 2})
        filling.config_set("maxmemory", 1).execute()
    reply = bus.ask(text="?", images=[f"blob:{NAME}"])
    assert reply["text"] == "40x40" and "did not keep" in reply["warnings"][0]
    wait_until(lambda: not bus.redis.exists(spent))
    assert bus.redis.exists(bus.key(f"blob:{NAME}"))
    bus.redis.config_set("maxmemory", 0)


@pytest.mark.parametrize("limit", [("HISTORY_BYTES", 2 * len(DATA)), ("HISTORY_FILES", 2)])
def test_only_the_latest_pictures_of_histories_are_kept(bus, blobs, monkeypatch, limit):
    monkeypatch.setattr(f"llmbus.redis.blobs.{limit[0]}", limit[1])

    def is_kept_after(name, seconds):
        blobs(lambda each, _: each.put_for_history({name: DATA}, seconds))
        keep_until(bus, 2000)
        return blobs(sweep)

    assert not is_kept_after(NAME, -1)
    assert is_kept_after(NAME, 100) and is_kept_after("1" * 64, 200)
    assert not is_kept_after("2" * 64, 300)
    assert bus.redis.zcard(bus.key("blobs:history")) == 2


def test_a_published_requests_file_is_kept_while_its_client_waits(bus, monkeypatch):
    monkeypatch.setattr("llmbus.client.links._CHANNEL_SECONDS", 0.15)
    channels = f"llmbus:{bus.queue}:in", bus.channel_out
    with bus.redis.pubsub() as silent, Client(bus.url, channels=channels) as client:
        silent.subscribe(channels[0])
        silent.get_message(timeout=10)
        client.submit("?", images=[DATA])
        first = bus.redis.zscore(bus.key("blobs"), NAME)
        wait_until(lambda: bus.redis.zscore(bus.key("blobs"), NAME) > first + 200)


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    vision.save_idefics3(folder := tmp_path_factory.mktemp("idefics3"))
    return folder


def test_the_clients_bytes_travel_once_on_both_transports_and_are_swept(bus, start, seer):
    own = f"llmbus:{bus.queue}:in", bus.channel_out
    start(seer, *bus.flags, "--redis_in", own[0], load=load_model)
    for where in {"queue": bus.queue}, {"channels": own}:
        with Client(bus.url, **where) as client:
            [reply] = client.map(["?"], images=[DATA], max_tokens=1)
        assert reply.usage.image_tokens == 40
        assert bus.redis.get(bus.key(f"blob:{NAME}")) == DATA
    keep_until(bus, 2000)
    wait_until(lambda: not bus.redis.keys(bus.key("blob*")))


@pytest.mark.extended
def test_a_killed_workers_reply_about_a_picture_is_continued(bus, spawn, start, seer):
    flags = seer, "--torch-dtype", "fp32", "--lease", 0.5
    first = spawn(bus, *flags, command=(*LLMBUS, "serve"))
    request = {"text": "?", "images": [vision.as_url(vision.picture(90, 40))], "stream": True}
    request |= {"max_tokens": 3000, "ignore_eos": True, "temperature": 1, "seed": 1}
    whole = bus.result(bus.submit(request))
    next(bus.follow(bus.submit(id="seen", **request)))
    first.kill()
    assert not is_final(bus.stored("seen")[-1])
    start(*bus.flags, *flags, load=load_model)
    assert checked(list(bus.follow("seen")))[1]["text"] == whole["text"]
