"""With several workers, a request goes to the one that has its prefix cached."""

import asyncio
import random
import uuid
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain

import pytest

from llmbus import AsyncClient
from llmbus.concurrency import cancel_all
from llmbus.protocol import Request
from llmbus.transport import exchange
from llmbus.transport.prefixes import prefix_hashes
from tests.support.fleet import fleet
from tests.support.workers import Bus


def words(seed, length=400):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


@pytest.fixture
def on_fleet(server, monkeypatch):
    """The wait for a holder is long by default, so that a slow machine changes no result."""

    @asynccontextmanager
    async def on_fleet(count, wait_ms=60_000, **settings):
        limits = partial(exchange.QueueLimits, affinity=wait_ms)
        monkeypatch.setattr("llmbus.transport.queue.QueueLimits", limits)
        bus = Bus(server.url)
        async with (
            fleet(server.url, bus.queue, count, **settings) as workers,
            AsyncClient(server.url, queue=bus.queue, timeout=30) as client,
        ):
            client.bus = bus
            yield client, workers

    return on_fleet


async def by_messages(client, seed):
    chat = client.conversation(system=words("shared"))
    return [await chat.ask(words(f"{seed}/{turn}", 60)) for turn in range(6)]


async def by_history(client, seed):
    replies = [await client.ask(words(seed))]
    for turn in range(5):
        replies.append(await client.ask(words(turn, 20), history=replies[-1].history))
    return replies


async def about_a_document(client, seed):
    return [await client.ask(prompt=f"{words(seed, 3000)} Question {n}?") for n in range(6)]


@pytest.mark.parametrize("converse", [by_messages, by_history, about_a_document])
def test_each_conversation_stays_with_its_worker(on_fleet, converse):
    async def run():
        async with on_fleet(4) as (client, _):
            found = await asyncio.gather(*(converse(client, seed) for seed in range(3)))
            assert [len({reply.model for reply in replies}) for replies in found] == [1] * 3
            assert not client.bus.redis.exists(client.bus.key("reserved"))

    asyncio.run(run())


def test_one_hot_prefix_spreads_over_all_workers(on_fleet):
    async def run():
        async with on_fleet(4, wait_ms=100, max_batch=8) as (client, _):
            ask = partial(client.ask, system=words("hot", 2000), metadata=0.05)
            await ask("first")

            async def keep_asking(caller):
                return [(await ask(f"{caller} {number}")).model for number in range(10)]

            served = Counter(chain(*await asyncio.gather(*map(keep_asking, range(24)))))
            assert len(served) == 4 and min(served.values()) >= 20

    asyncio.run(run())


@pytest.mark.parametrize("mishap", ["full", "dead"])
def test_another_worker_serves_it_if_the_holder_cannot(on_fleet, mishap):
    async def run():
        async with on_fleet(2, wait_ms=100, max_batch=1, lease=3600) as (client, workers):
            first = await client.ask(words(0))
            [holder] = [each for each in workers if each.transport.name == first.model]
            if mishap == "dead":
                await cancel_all(holder.tasks)
            while mishap == "full" and not holder.transport._slots.tasks:
                name = await client.submit(words(0), metadata=3600)
                while not (await client.status()).running:
                    await asyncio.sleep(0.01)
                await asyncio.sleep(0.05)
                if not holder.transport._slots.tasks:  # It was slow, and the other has taken it.
                    await client.cancel(name)
            assert (await client.ask("More", history=first.history)).model != first.model

    asyncio.run(run())


def test_a_request_that_waits_for_its_worker_holds_up_no_other_and_can_end(on_fleet):
    async def run():
        async with on_fleet(2, max_batch=1) as (client, _):
            first = await client.ask(words(0))
            await client.submit("Long", history=first.history, metadata=3600)
            waiting = await client.submit("Next", history=first.history)
            assert (await client.ask("Unrelated")).model != first.model
            assert (await client.status()).waiting == 1
            urgent = await client.ask("Urgent", history=first.history, priority=1)
            assert urgent.model == first.model
            await client.cancel(waiting)
            await client.result(waiting)
            assert not client.bus.redis.exists(client.bus.key("reserved"))

    asyncio.run(run())


def test_the_index_is_bounded_and_one_worker_keeps_none(on_fleet):
    async def run():
        async with on_fleet(1) as (client, _):
            await client.ask(words(0))
            assert not client.bus.redis.keys(client.bus.key("prefixes:*"))
        async with on_fleet(2) as (client, _):
            redis, key = client.bus.redis, client.bus.key
            old = await client.ask(words(0))
            redis.hset(key("meta"), "answered", 9_999)
            await client.ask(words(1))
            for _ in range(4):  # The older generation is still read.
                assert (await client.ask("More", history=old.history)).model == old.model
            stale = set(redis.hkeys(key("prefixes:0")))
            redis.hset(key("meta"), "answered", 19_999)
            await client.ask(words(2))
            assert stale and stale.isdisjoint(redis.hkeys(key("prefixes:0")))
            assert 0 < redis.ttl(key("prefixes:0")) <= 3600

    asyncio.run(run())


def test_what_keeps_caches_apart_keeps_hashes_apart():
    def hashes(**fields):
        return set(prefix_hashes(Request(**{"text": words(0)} | fields)))

    assert hashes() and hashes() == hashes(temperature=1, id="a")
    for other in {"cache_salt": "a"}, {"adapter": "a"}, {"system": "Be brief."}, {"op": "tokenize"}:
        assert hashes().isdisjoint(hashes(**other))
    picture = [f"blob:{uuid.uuid4().hex * 2}"]
    assert hashes(images=picture, text="What?") & hashes(images=picture, text="Where?")
    assert not hashes(text="Hello")
