"""What the gateway of a release stored opens whole."""

import sys
from collections import Counter
from types import SimpleNamespace

import openai
import pytest

from tests.support import releases
from tests.support.commands import doomed_gateway, gateway
from tests.support.scripted import counted, last_user_text, obey, scripted
from tests.support.servers import wait_until
from tests.support.web import (
    chat_line,
    connect,
    end_lease,
    finished,
    holding,
    results,
    submit_batch,
    under_way,
)
from tests.support.workers import Bus, ProcessWorker, thread_worker

pytestmark = pytest.mark.extended

ASKED = {str(n): f"slow 20{' ' * n}" for n in range(400)}


@pytest.fixture(scope="module")
def old(server, tmp_path_factory):
    """All that the release's own worker and gateway left when they stopped."""
    release, bus = releases.Release("1d43226", tmp_path_factory.mktemp("release")), Bus(server.url)
    command, path = (sys.executable, "-P", "-m", "llmbus.cli"), release.worker["env"]["PYTHONPATH"]
    old = SimpleNamespace(bus=bus, computed=Counter())
    with (
        ProcessWorker("old-model", *bus.flags, **release.worker) as worker,
        doomed_gateway(bus=bus, command=command, PYTHONPATH=path) as first,
        connect(first.address) as client,
    ):
        worker.ready()
        old.plain = client.responses.create(input="say a plain secret")
        old.events = list(client.responses.create(input="say later", background=True, stream=True))
        old.done = finished(client, submit_batch(client, [chat_line("a", "say hi")]))
        old.output, old.files = results(client, old.done.output_file_id), client.files.list().data
        lines = [chat_line(*each, model="old-model") for each in ASKED.items()]
        old.batch = submit_batch(client, lines)
        old.settled = under_way(client, old.batch)
        old.running = client.responses.create(input="slow 200", background=True)
        first.kill()
        worker.process.terminate()
        worker.process.wait()
    assert b'"format":1' in bus.redis.hget(bus.key(f"gateway:batch:{old.batch.id}"), "batch")
    assert old.settled < len(ASKED)
    return old


@pytest.fixture(scope="module")
def client(server, old):
    def counting(prompt):
        old.computed[last_user_text(prompt)] += 1
        return obey(prompt)

    end_lease(old.bus, old.batch)
    with (
        thread_worker(
            server.url, "old-model", *old.bus.flags, load=scripted(counting, hurried=True)
        ),
        gateway(bus=old.bus) as address,
        connect(address) as client,
    ):
        yield client


def test_its_responses(old, client):
    assert client.responses.retrieve(old.plain.id) == old.plain
    for _ in "from its reply", "from its record":
        assert list(client.responses.retrieve(old.events[0].response.id, stream=True)) == old.events
    assert wait_until(lambda: client.responses.retrieve(old.running.id).status == "completed")
    assert client.responses.retrieve(old.running.id).output_text == counted(200)

    options = {"previous_response_id": old.plain.id, "store": False}
    later = client.responses.create(input="say more", **options)
    assert later.usage.input_tokens > old.plain.usage.total_tokens
    client.responses.delete(old.plain.id)
    assert holding(old.bus.redis, "a plain secret") == []
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(old.plain.id)


def test_its_files_and_its_finished_batch(old, client):
    assert [client.files.retrieve(file.id) for file in old.files] == old.files
    assert client.batches.retrieve(old.done.id) == old.done
    assert results(client, old.done.output_file_id) == old.output


def test_its_unfinished_batch(old, client):
    output = results(client, finished(client, old.batch).output_file_id)
    said = [line["response"]["body"]["choices"][0]["message"]["content"] for line in output]
    assert ([line["custom_id"] for line in output], set(said)) == (list(ASKED), {counted(20)})
    computed = [old.computed[text] for text in ASKED.values()]
    assert (max(computed[: old.settled]), max(computed)) == (0, 1)
