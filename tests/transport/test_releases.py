"""What earlier releases stored is finished, and their workers and clients mix with these."""

import csv
import json

import pytest

from llmbus import Client
from tests.support import releases
from tests.support.commands import LLMBUS, llmbus
from tests.support.scripted import counted, obey, scripted
from tests.support.servers import wait_until
from tests.support.workers import Bus, ProcessWorker, checked, is_final

SHORT_LEASE = ("--lease", 0.5)
OLD_CLIENT = """
import json, sys
from llmbus import Client, RequestError

with Client(sys.argv[1], queue=sys.argv[2]) as client:
    seen = {"short": client.ask("say hi").text, "stream": "".join(client.stream("count 30"))}
    seen["later"] = client.result(client.submit("count 3", n=2)).outputs[1].text
    seen["workers"] = len(client.status().workers)
    try:
        client.ask("x" * 20_000)
    except RequestError as error:
        seen["error"] = error.code
print(json.dumps(seen))
"""
RELEASES = [
    pytest.param(name, marks=() if name == releases.LATEST else pytest.mark.extended)
    for name in releases.NAMES
]


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return releases.Release(request.param, tmp_path_factory.mktemp("release"))


def test_a_dump_of_an_earlier_release_is_finished_whole(release, own_server, spawn, start):
    server = own_server()
    bus = Bus(server.url)
    old = spawn(bus, *SHORT_LEASE, "--max-batch", 3, **release.worker)
    finished = bus.result(bus.submit(id="finished", text="count 9", stream=True))
    long = {"text": "slow 500", "metadata": {"row": [1, 2.5]}}
    bus.submit(id="unseen", **long)
    bus.publish({"id": "published"} | long)
    next(bus.follow(bus.submit(id="seen", stream=True, **long)))
    bus.submit(id="waiting", text="say waited", timeout=3600)
    wait_until(lambda: len(bus.redis.keys(bus.key("journal:*"))) == 3)
    wait_until(lambda: bus.redis.zcard(bus.key("waiting")))
    old.kill()
    bus.submit(id="unread", text="say unread")
    bus.redis.save()
    server.stop()
    server.start()
    wait_until(lambda: not server.client().info("persistence")["loading"])
    bus.listen()

    # This model would begin otherwise, so each first token must have come from a journal.
    load = scripted(lambda prompt: obey(prompt).replace("0", "?", 1), hurried=True)
    start(*bus.flags, *SHORT_LEASE, load=load)
    assert checked(list(bus.follow("seen")))[1]["text"] == counted(500)
    for reply in (bus.result("seen"), bus.result("unseen"), bus.receive()):
        assert (reply["text"], reply["metadata"]) == (counted(500), long["metadata"])
    assert [bus.result(name)["text"] for name in ("waiting", "unread")] == ["waited", "unread"]
    assert bus.result("finished") == finished
    with Client(bus.url, queue=bus.queue) as client:
        assert client.result("finished").text == counted(9)
    assert bus.leftovers() == []


def test_an_earlier_client_reads_these_replies(release, start):
    bus = start()
    assert json.loads(release.run(OLD_CLIENT, bus.url, bus.queue)) == {
        "short": "hi",
        "stream": counted(30),
        "later": counted(3),
        "workers": 1,
        "error": "context_overflow",
    }


def test_this_client_reads_an_earlier_workers_replies(release, bus, spawn):
    spawn(bus, **release.worker)
    with Client(bus.url, queue=bus.queue) as client:
        assert client.ask("say hi").text == "hi"
        assert "".join(client.stream("count 30")) == counted(30)
        assert len(client.status().workers) == 1


@pytest.mark.parametrize("dying", ["old", "new"])
@pytest.mark.extended
def test_old_and_new_workers_share_a_queue_and_take_over(release, bus, spawn, dying):
    flags = (*SHORT_LEASE, "--max-batch", 4)
    workers = {"old": spawn(bus, *flags, **release.worker), "new": spawn(bus, *flags)}
    for n in range(10):
        bus.publish({"text": f"say {n}"} | ({"id": n} if n % 2 else {}))
    assert sorted(reply["text"] for reply in bus.receive_all(10)) == list(map(str, range(10)))

    names = [bus.submit(text="slow 150", stream=True) for _ in range(8)]
    for name in names:  # all at once, so each worker has four
        next(bus.follow(name))
    workers[dying].kill()
    assert not any(is_final(bus.stored(name)[-1]) for name in names)
    if dying == "old":  # an earlier release cannot be hurried
        workers["new"].hurry()
    assert [checked(list(bus.follow(name)))[1]["text"] for name in names] == [counted(150)] * 8
    assert (bus.leftovers(), bus.receive(0.3)) == ([], None)


def test_a_batch_that_an_earlier_release_left_unfinished_goes_on(release, start, tmp_path):
    bus = start("--max-new-tokens", 15_000, load=(load := scripted()))
    source, out = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_bytes("text,error\nsay café crème,a\nslow 150,b\nsay 3,c\n".encode("cp1252"))
    command = "batch", source, "-o", out, "--prompt", "{text}", "--seed", 1, "--system", "S"
    command += "--redis-url", bus.url, "--queue", bus.queue
    with ProcessWorker(*command, **release.worker | {"command": LLMBUS}):
        wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") == 2)
    load.backend.hurried = True
    assert "--encoding" in llmbus(*command).stderr  # the release guessed one
    assert "going on after row" in llmbus(*command, "--encoding", "cp1252").stderr
    assert list(csv.reader(out.read_text("utf-8-sig").splitlines())) == [
        ["line", "text", "input_error", "reply", "finish_reason", "error"],
        ["2", "say café crème", "a", "café crème", "stop", ""],
        ["3", "slow 150", "b", counted(150), "stop", ""],
        ["4", "say 3", "c", "3", "stop", ""],
    ]


@pytest.mark.extended
def test_a_reply_begun_with_other_token_ids_is_finished_as_it_was_begun(release, bus, spawn, start):
    from llmbus.backends.choose import load_model
    from tests.support.models import SMOL

    flags = [SMOL, "--torch-dtype", "fp32", "--device", "cpu"]
    old = spawn(bus, *flags, **release.worker | {"command": (*LLMBUS, "serve")})
    request = {"prompt": "Steps:\n\n1. Count   42 crates", "temperature": 1, "seed": 3}
    request |= {"max_tokens": 24, "ignore_eos": True, "stream": True}
    whole = bus.result(bus.submit(**request))
    next(bus.follow(bus.submit(id="seen", **request)))
    old.process.terminate()
    old.process.wait()
    assert not is_final(bus.stored("seen")[-1])

    start(*bus.flags, *flags, load=load_model)
    reply = checked(list(bus.follow("seen")))[1]
    assert (reply["text"], reply["usage"]["prompt_tokens"]) == (whole["text"], 13)
    assert bus.result(bus.submit(**request))["usage"]["prompt_tokens"] == 11
