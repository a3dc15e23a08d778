"""A gateway and `llmbus status` that are given no queue find them all."""

import json

import openai
import pytest

from tests.support import web
from tests.support.commands import EAGER, gateway, llmbus_here
from tests.support.scripted import scripted
from tests.support.servers import RedisServer, wait_until
from tests.support.workers import thread_worker


@pytest.fixture
def own(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


def worker(server, queue):
    return thread_worker(server.url, f"org/{queue}-model", "--queue", queue, load=scripted())


def listed(client):
    return [model.id for model in client.models.list() if "base" not in model.id]


def test_a_queue_that_appears_is_served_unless_the_gateway_was_given_others(own):
    with (
        gateway("--redis-url", own.url, command=EAGER) as finding,
        gateway("--redis-url", own.url, "--queue", "a") as limited,
        worker(own, "a"),
        worker(own, "b") as bus,
    ):
        client, other = web.connect(finding), web.connect(limited)
        wait_until(lambda: listed(client) == ["org/a-model", "org/b-model"])
        response = client.responses.create(model="b", input="say hello", background=True)
        wait_until(lambda: not bus.redis.exists(bus.key("gateway:open-responses")))
        assert client.responses.retrieve(response.id).output_text == "hello"
        batch = web.submit_batch(client, [web.chat_line("x", "say row", model="org/b-model")])
        assert web.finished(client, batch).request_counts.completed == 1
        assert 'llmbus_queue_workers{queue="b"} 1' in web.fetch(finding, "/metrics").text

        assert listed(other) == ["org/a-model"]
        with pytest.raises(openai.NotFoundError):
            other.responses.create(model="b", input="Hi")
        with pytest.raises(openai.NotFoundError):
            other.responses.retrieve(response.id)
        assert '"b"' not in web.fetch(limited, "/status").text + web.fetch(limited, "/metrics").text


@pytest.mark.extended
def test_commands_find_queues_and_skip_those_that_an_acl_hides(own):
    rights = "~llmbus:queues", "~llmbus:{default}:*", "~llmbus:{a}:*", "+@all"
    own.client().execute_command("ACL SETUSER few on >secret", *rights)
    few = own.url.replace("//", "//few:secret@")
    with worker(own, "a"), worker(own, "b"), gateway("--redis-url", few) as address:
        wait_until(lambda: own.client().zcard("llmbus:queues") == 2)
        shown = llmbus_here("status", "--redis-url", own.url).stdout
        assert "queue a: 1 worker" in shown and "queue b: 1 worker" in shown
        assert "queue default" not in shown
        assert "queue b" not in llmbus_here("status", "--redis-url", own.url, "--queue", "a").stdout
        status = json.loads(llmbus_here("status", "--redis-url", few, "--json").stdout)
        assert [each["queue"] for each in [status, *status["queues"]]] == ["default"] * 2 + ["a"]
        assert listed(web.connect(address)) == ["org/a-model"]
        reply = llmbus_here("ask", "--redis-url", own.url, "--model", "b-model", "--json", "Hi")
        assert json.loads(reply.stdout)["model"] == "org/b-model"


@pytest.mark.parametrize("flags", [[], ["--wait-for-worker"]])
@pytest.mark.extended
def test_a_queue_that_is_abandoned_or_damaged_takes_nothing_from_a_served_one(own, flags):
    def named(queue, name):
        return thread_worker(
            own.url, "--queue", queue, "--served-model-name", name, load=scripted()
        )

    for queue, name in ("chat", "old"), ("v1", "moved"), ("damaged", "other"):
        with named(queue, name):
            wait_until(lambda: own.client().zscore("llmbus:queues", queue))  # noqa: B023
    with (
        named("default", "chat"),
        named("v2", "moved"),
        gateway("--redis-url", own.url, "--timeout", 20, *flags) as address,
    ):
        wait_until(lambda: '"v2"' in web.fetch(address, "/status").text)
        own.client().set("llmbus:{damaged}:workers", "not a hash")
        assert '"damaged"' not in web.fetch(address, "/status").text
        for name in "chat", "moved":
            answer = web.connect(address).chat.completions.create(
                model=name, messages=web.user("Hi")
            )
            assert answer.model == name
