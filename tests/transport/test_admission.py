"""Which workers a queue, a channel and a Redis are fit for."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmbus import Client
from llmbus.protocol import StartupError
from llmbus.redis.connections import connect
from llmbus.redis.safety import durability
from llmbus.transport import admission, channel_conflicts
from llmbus.worker.generate.tasks import GenerationTasks
from tests.support.scripted import scripted
from tests.support.servers import RedisServer, wait_until
from tests.support.workers import Bus, thread_worker

EVICTING = ("--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru")
LONG = ("--max-new-tokens", 15_000)


def serving(bus, *flags, digest=""):
    return thread_worker(bus.url, *bus.flags, *flags, load=scripted(digest=digest))


def refusal(bus, *flags, **options):
    with pytest.raises(StartupError) as refused, serving(bus, *flags, **options):
        pass
    return str(refused.value)


def pretend_worker(bus, **description):
    """It has a lease for years, and neither a subscription nor a heartbeat, as if killed."""
    bus.redis.zadd(bus.key("leases"), {"other": 1 << 45})
    bus.redis.hset(bus.key("workers"), "other", json.dumps({"name": "other"} | description))
    bus.redis.hset(bus.key("worker:other"), "fingerprint", description["fingerprint"])


@pytest.fixture
def embeds(monkeypatch):
    """Has the scripted model describe itself as an embedder, in the space that its list ends in."""
    spaces, describe = [], GenerationTasks.describe

    def as_embedder(self):
        self.space = getattr(self, "space", spaces[-1])
        return describe(self) | {"vector_space": self.space, "tasks": ["embed"]}

    monkeypatch.setattr(GenerationTasks, "describe", as_embedder)
    return spaces


def test_other_weights_join_live_workers_only_under_a_given_name(bus):
    with serving(bus, "a/final", digest="a"):
        problem = refusal(bus, "b/final", digest="b")
        assert f"queue {bus.queue} serves a/final with the fingerprint" in problem
        assert "--served-model-name 'final'" in problem
        with (
            serving(bus, "elsewhere/final", digest="a"),
            serving(bus, "b/final", "--served-model-name", "final", digest="b"),
        ):
            assert len(bus.workers()) == 3
    with serving(bus, "b/final", digest="b"):
        assert [each["source"] for each in bus.workers()] == ["b/final"]


def test_both_sides_of_a_replacement_come_back_from_an_outage(bus):
    named = "--served-model-name", "final"
    with serving(bus, "a/final", digest="a"):
        [old] = bus.workers()
        with serving(bus, "b/final", *named, digest="b"):
            bus.redis.zadd(bus.key("leases"), {old["name"]: 0})
            bus.redis.xadd(bus.key("signals"), {"kind": "joined"})
            wait_until(lambda: bus.redis.zscore(bus.key("leases"), old["name"]))


@pytest.mark.parametrize("name", ["final", "another"])
def test_a_killed_workers_lease_does_not_keep_its_successor_out(bus, monkeypatch, name):
    monkeypatch.setattr(admission, "_DEAD_SECONDS", 0.1)
    pretend_worker(bus, identity=name, fingerprint="old")
    with serving(bus, "b/final"), Client(bus.url, queue=bus.queue) as client:
        assert [each.source for each in client.status().workers] == ["b/final"]


def test_a_worker_whose_subscription_cannot_be_seen_is_known_by_its_heartbeat(bus, caplog):
    caplog.set_level("INFO")
    pretend_worker(bus, identity="final", source="a/final", fingerprint="old")
    with ThreadPoolExecutor() as pool:
        problem = pool.submit(refusal, bus, "b/final")
        wait_until(lambda: "still alive" in caplog.text)
        bus.redis.zincrby(bus.key("leases"), 1000, "other")
        assert "serves a/final" in problem.result()


def test_a_queue_has_one_vector_space_even_under_a_given_name(bus, embeds):
    named = "--served-model-name", "emb"
    embeds.append("one")
    with serving(bus, "a", *named, digest="fp32"), serving(bus, "a", *named, digest="bf16"):
        embeds.append("two")
        assert "serves a, whose embeddings cannot be compared" in refusal(bus, "b", *named)


def test_an_embedder_of_1d43226_is_known_by_its_fingerprint(bus, embeds):
    named = "--served-model-name", "emb"
    embeds.append("one")
    with serving(bus, *named):
        [own] = bus.workers()
    pretend_worker(bus, identity="emb", tasks=["embed"], fingerprint=own["fingerprint"])
    with bus.redis.pubsub() as alive:
        alive.subscribe(bus.key("worker:other"))
        assert alive.get_message(timeout=60)
        assert "cannot be compared" in refusal(bus, *named, digest="other")
        with serving(bus, *named):
            assert len(bus.workers()) == 2


def test_cancelled_requests_wait_for_nothing_and_keep_no_model_out(bus):
    with serving(bus, "one", *LONG):
        next(bus.follow(bus.submit(id="begun", text="slow 3000", stream=True)))
    names = ["begun"] + [bus.submit(text="hi") for _ in range(100)]
    late = bus.submit(text="hi", timeout=0.001)
    with Client(bus.url, queue=bus.queue) as client:
        for name in names[1:]:
            client.cancel(name)
        assert client.status().waiting == 1
        assert f"queue {bus.queue} serves one;" in refusal(bus, "two")
        client.cancel("begun")
        assert (client.status().waiting, client.oldest_waiting()) == (0, 0)
    with serving(bus, "two", digest="two"):
        assert {bus.result(name)["finish_reason"] for name in names} == {"cancelled"}
        assert bus.result(late)["error"]["code"] == "timeout"
        assert bus.leftovers() == []


def test_a_second_queue_on_a_channel_is_refused(bus):
    with serving(bus):
        for pattern in (bus.channel_in, f"{bus.queue}:i*"):
            problem = refusal(bus, "--queue", "second", "--redis_in", pattern)
            assert f"queue {bus.queue} listens on {bus.channel_in} already" in problem
        assert bus.publish({"text": "hi"}) == len(bus.receive_all()) == 1
    with serving(bus, "--queue", f"after-{bus.queue}"):
        assert bus.ask(text="say free")["text"] == "free"


def test_a_queue_of_the_same_name_in_another_database_is_refused(bus, monkeypatch):
    monkeypatch.setattr(channel_conflicts, "_POLL_SECONDS", 0)
    elsewhere = "--redis-url", bus.url.removesuffix("0") + "1"
    with serving(bus):
        assert "in another database" in refusal(bus, *elsewhere)
        with serving(bus, *elsewhere, "--redis_in", f"{bus.queue}:other"):
            assert bus.publish({"text": "hi"}) == 1


def test_a_redis_that_evicts_is_refused(own_server):
    server = own_server(*EVICTING)
    bus = Bus(server.url)
    problem = refusal(bus)
    assert "`maxmemory-policy noeviction`" in problem and "--allow-eviction" in problem
    assert bus.redis.keys() == []
    bus.redis.execute_command("ACL SETUSER blind on >pw ~* &* +@all -info")
    blind = "--redis-url", server.url.replace("//", "//blind:pw@")
    for flags in (["--allow-eviction"], ["--queue", ""], blind):
        with serving(bus, *flags):
            assert bus.ask(text="hi")["text"] == "hi"
    bus.redis.config_set("maxmemory", 0)
    with serving(bus):
        assert bus.ask(text="hi")["text"] == "hi"


def test_a_redis_that_comes_up_after_the_worker_is_checked_too(tmp_path, caplog):
    server = RedisServer(tmp_path, *EVICTING)
    with ThreadPoolExecutor() as pool:
        problem = pool.submit(refusal, Bus(server.url))
        wait_until(lambda: "waiting for Redis" in caplog.text)
        with server:
            assert "--allow-eviction" in problem.result()


def test_durability_is_told(own_server, caplog):
    caplog.set_level("INFO")
    server = own_server()
    bus = Bus(server.url)

    async def told():
        async with connect(server.url) as redis:
            return await durability(redis)

    with serving(bus):
        assert "Redis's durability: a restart loses everything" in caplog.text
    for command, phrase in [
        (("CONFIG SET", "save", "60 1"), "all since the last snapshot"),
        (("CONFIG SET", "appendonly", "yes"), "the last writes (appendfsync everysec)"),
        (("CONFIG SET", "appendfsync", "always"), "loses nothing"),
        (("ACL SETUSER", "default", "-config"), "unless appendfsync is always"),
        (("ACL SETUSER", "default", "-info"), "unknown"),
    ]:
        bus.redis.execute_command(*command)
        assert phrase in asyncio.run(told())
