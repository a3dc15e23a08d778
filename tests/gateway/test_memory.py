"""A gateway and the memory of its Redis: eviction, durability, and the room that files take."""

import openai
import pytest

from tests.support.commands import EAGER, doomed_gateway, gateway, llmbus
from tests.support.relay import Relay
from tests.support.scripted import scripted
from tests.support.servers import RedisServer, wait_until
from tests.support.web import connect, finished, replies, results, submit_batch, user
from tests.support.workers import Bus, thread_worker

MB = 1_000_000
EVICTING = "--maxmemory", "25mb", "--maxmemory-policy", "allkeys-lru"


@pytest.fixture
def small(tmp_path):
    with RedisServer(tmp_path, "--maxmemory", "25mb") as server:
        yield server


def pieces(bus):
    return bus.redis.keys(bus.key("gateway:content:*"))


def test_a_redis_that_evicts_is_refused_unless_that_is_allowed(tmp_path):
    with RedisServer(tmp_path, *EVICTING) as server:
        refused = llmbus("gateway", "--port", 0, bus=(bus := Bus(server.url)))
        assert (refused.returncode, "--allow-eviction" in refused.stderr) == (1, True)
        assert "serving" not in refused.stderr
        with doomed_gateway("--allow-eviction", bus=bus) as allowed:
            assert "durability: a restart loses everything" in allowed.stderr.readline()


@pytest.mark.extended
def test_a_redis_that_comes_up_later_is_checked_then(tmp_path):
    server = RedisServer(tmp_path, *EVICTING)
    with doomed_gateway(bus=Bus(server.url)) as early, server:
        assert (early.wait(), "allkeys-lru" in early.stderr.read()) == (1, True)


def test_an_upload_leaves_room_for_requests(small):
    with (
        thread_worker(small.url, load=scripted()) as bus,
        gateway(bus=bus) as address,
        connect(address) as client,
    ):
        kept = client.files.create(file=bytes(6 * MB), purpose="batch")
        for size in 30 * MB, 10 * MB:  # the second would fit, and leave too little
            with pytest.raises(openai.APIStatusError, match="raise Redis's maxmemory") as refusal:
                client.files.create(file=bytes(size), purpose="batch")
            assert refusal.value.status_code == 413
        assert pieces(bus) == [bus.key(f"gateway:content:{kept.id}").encode()]
        answer = client.chat.completions.create(model=bus.queue, messages=user("hi"))
        assert answer.choices[0].message.content == "hi"


@pytest.mark.extended
def test_where_info_is_denied_an_upload_that_fills_redis_is_taken_out_again(small):
    bus = Bus(small.url)
    bus.redis.execute_command("ACL", "SETUSER", "default", "-info")
    with gateway(bus=bus) as address, connect(address) as client:
        with pytest.raises(openai.InternalServerError):
            client.files.create(file=bytes(30 * MB), purpose="batch")
        assert pieces(bus) == []
        assert client.files.create(file=b"a", purpose="batch").bytes == 1


@pytest.mark.extended
def test_the_pieces_of_a_killed_gateway_expire_within_seconds(server):
    bus = Bus(server.url)
    with (
        Relay(server.port) as network,
        doomed_gateway("--redis-url", network.url, bus=bus) as killed,
        connect(killed.address).with_options(timeout=1) as client,
    ):
        network.held_back = b"the last piece"
        with pytest.raises(openai.APITimeoutError):
            client.files.create(file=bytes(MB) + b"the last piece", purpose="batch")
        [key] = wait_until(lambda: pieces(bus))
        killed.kill()
    assert 0 < bus.redis.ttl(key) <= 15
    assert not bus.redis.exists(bus.key("gateway:files"))


@pytest.mark.extended
def test_a_batch_ends_before_its_output_takes_the_room_of_requests(small):
    padded = {"prompt": "x" * 15_000, "echo": True, "n": 4, "max_tokens": 1}  # 60 KB of output
    lines = [{"custom_id": str(n), "body": padded} for n in range(400)]
    with (
        thread_worker(small.url, load=scripted()) as bus,
        gateway(bus=bus, command=EAGER) as address,
        connect(address) as client,
    ):
        batch = finished(client, submit_batch(client, lines, "/v1/completions"))
        done = [line["custom_id"] for line in results(client, batch.output_file_id)]
        assert (batch.status, done) == ("failed", list(map(str, range(len(done)))))
        assert f"from line {len(done) + 1} on" in batch.errors.data[0].message
        wait_until(lambda: not (bus.leftovers() or replies(bus)))
        assert bus.redis.info("memory")["used_memory"] < 22 * MB
        answer = client.chat.completions.create(model=bus.queue, messages=user("hi"))
        assert answer.choices[0].message.content == "hi"
