"""`purge`, `dead`, `status` and `--wait-for-worker`."""

import asyncio
import json
import signal
import subprocess
from argparse import Namespace
from contextlib import suppress

import pytest

from llmbus.cli.queue_connection import run_on_queue
from tests.support.commands import llmbus as llmbus_process
from tests.support.commands import llmbus_here as llmbus
from tests.support.commands import running
from tests.support.scripted import counted, scripted
from tests.support.servers import RedisServer, free_port, wait_until
from tests.support.workers import ROOT, Bus, ProcessWorker, checked, thread_worker

LONG = "--max-new-tokens", 15_000  # with "slow 3000": over a minute
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture
def bus(server):
    """It has no worker."""
    return Bus(server.url)


def status(bus):
    return json.loads(llmbus("status", "--json", bus=bus).stdout)


def serving(bus, *flags, **options):
    return thread_worker(bus.url, *bus.flags, *flags, load=scripted(**options))


def kill_a_worker_mid_stream(bus, name):
    with ProcessWorker(*bus.flags, *LONG, "--lease", 1).ready():
        next(bus.follow(bus.submit(text="slow 3000", id=name, stream=True)))
    wait_until(lambda: not status(bus)["workers"])


def bury(bus, *requests):
    """Has workers crash on the requests until they are given up on. Returns their ids."""
    flags = "--max-deliveries", 3
    names = [bus.submit(**request) for request in requests]
    while bus.redis.xlen(bus.key("dead")) < len(names):
        with ProcessWorker(*bus.flags, *flags) as worker:
            assert worker.process.wait() == 1
    with serving(bus, *flags):
        assert all("dead-letter" in bus.result(name)["error"]["message"] for name in names)
    return names


def add_letter(bus, name, request, channel=""):
    fields = {"id": name, "json": json.dumps(request), "v": 1, "channel": channel}
    bus.redis.xadd(bus.key("dead"), fields)


def test_purge_needs_no_worker(bus):
    names = [bus.submit(text=f"say {number}") for number in range(600)]
    names += [bus.submit(text="hi", id="named", metadata={"row": 7}), bus.submit(b"not JSON")]
    done = llmbus("purge", "--reply-ttl", 500, bus=bus)
    assert (done.returncode, done.stdout) == (0, f"queue {bus.queue}: 602 cancelled\n")
    assert {bus.result(name)["finish_reason"] for name in names} == {"cancelled"}
    assert bus.result("named")["metadata"] == {"row": 7}
    assert 0 < bus.redis.ttl(bus.key("reply:named")) <= 500
    assert bus.leftovers() == bus.redis.xinfo_consumers(bus.key("requests"), "workers") == []
    with serving(bus):
        assert bus.result(bus.submit(text="say next"))["text"] == "next"


def test_purging_a_mistyped_name_creates_nothing(bus):
    assert llmbus("purge", bus=bus).stdout == f"queue {bus.queue}: 0 cancelled\n"
    assert bus.redis.keys(bus.key("*")) == []


def test_purge_leaves_running_requests_unless_told(start):
    bus = start("--max-batch", 1, *LONG)
    next(bus.follow(bus.submit(text="slow 3000", id="running", stream=True)))
    waiting = bus.submit(text="hi")
    bus.publish({"text": "hi", "id": "published"})
    wait_until(lambda: bus.redis.zcard(bus.key("waiting")) == 2)

    assert "2 cancelled, 1 still running" in llmbus("purge", bus=bus).stdout
    assert bus.result(waiting)["finish_reason"] == bus.receive()["finish_reason"] == "cancelled"
    assert "finish_reason" not in bus.stored("running")[-1]

    assert llmbus("purge", "--all", bus=bus).stdout.endswith(": 1 cancelled\n")
    assert bus.result(bus.submit(text="say free"))["text"] == "free"
    _, reply = checked(bus.stored("running"))
    assert (reply["finish_reason"], reply["text"][0]) == ("cancelled", "0")
    assert bus.leftovers() == []


@pytest.mark.extended
def test_purging_all_lets_no_worker_refill_from_a_long_backlog(start):
    bus = start("--max-batch", 4, *LONG)
    names = [bus.submit(text="slow 3000") for _ in range(1500)]
    wait_until(lambda: bus.redis.zcard(bus.key("waiting")) == 1496)
    assert llmbus_process("purge", "--all", bus=bus).stdout.endswith(": 1,500 cancelled\n")
    assert bus.leftovers() == []
    assert {bus.result(name)["finish_reason"] for name in names} == {"cancelled"}


@pytest.mark.extended
def test_what_a_killed_worker_held_is_waiting(bus):
    kill_a_worker_mid_stream(bus, "stranded")
    assert "no workers, 0 running, 1 waiting" in llmbus("status", bus=bus).stdout
    assert llmbus("purge", bus=bus).stdout.endswith(": 1 cancelled\n")
    deltas, reply = checked(bus.stored("stranded"))
    assert (reply["finish_reason"], bool(deltas), bus.leftovers()) == ("cancelled", True, [])


def test_purge_ends_what_a_dead_worker_had_read_but_not_filed(bus):
    names = [bus.submit(text="hi") for _ in range(300)]
    bus.redis.xgroup_create(bus.key("requests"), "workers", 0)
    bus.redis.xreadgroup("workers", "dead", {bus.key("requests"): ">"}, count=280)
    assert llmbus("purge", bus=bus).stdout.endswith(": 300 cancelled\n")
    assert {bus.result(name)["finish_reason"] for name in names} == {"cancelled"}


def test_ctrl_c_ends_a_command_even_if_redis_py_swallows_a_cancel(bus):
    went_on = []

    async def work(redis, keys):
        signal.raise_signal(signal.SIGINT)
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(10)
        await asyncio.sleep(10)
        went_on.append(True)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_on_queue(Namespace(redis_url=bus.url, queue=bus.queue), work)
    finally:
        signal.signal(signal.SIGINT, before)
    assert not went_on


def test_purge_relieves_a_full_redis(tmp_path):
    with RedisServer(tmp_path) as server:
        bus = Bus(server.url)
        for _ in range(40):
            bus.submit(text="x" * 100_000)
        add_letter(bus, "a", {"id": "a", "text": "hi"})
        bus.redis.config_set("maxmemory", "4mb")
        assert "out of memory" in llmbus("dead", "retry", "a", bus=bus).stderr
        assert llmbus("purge", bus=bus).stdout.endswith(": 40 cancelled\n")
        assert llmbus("dead", "retry", "a", bus=bus).stdout == "retried a\n"


@pytest.mark.extended
def test_purging_replies_spares_the_running_and_works_on_a_full_redis(tmp_path):
    with RedisServer(tmp_path) as server, serving(bus := Bus(server.url), *LONG):
        bus.ask_all([{"text": "hi"}] * 1100)
        next(bus.follow(bus.submit(text="slow 3000", id="running", stream=True)))
        bus.redis.set(other := "llmbus:{other}:reply:a", "kept")
        bus.redis.config_set("maxmemory", 1)
        done = llmbus("purge", "--replies", bus=bus)
        assert done.stdout == f"queue {bus.queue}: 1,100 replies deleted\n"
        assert set(bus.redis.keys("*:reply:*")) == {
            other.encode(),
            bus.key("reply:running").encode(),
        }
        assert bus.stored("running")[0]["seq"] == 0


def test_purging_replies_spares_the_only_result_of_a_stored_response(start):
    bus = start()
    bus.redis.set(bus.key("gateway:response:resp_a"), "{}")
    bus.ask_all({"text": "hi", "id": name} for name in ("resp_a", "resp_a.1", "resp_b"))
    assert llmbus("purge", "--replies", bus=bus).stdout.endswith(": 1 replies deleted\n")
    assert [len(bus.stored(name)) for name in ("resp_a", "resp_a.1", "resp_b")] == [1, 1, 0]


def test_status_shows_adapter_versions_and_durability(bus):
    description = {"name": "w", "adapter_versions": {"legal": "3f2a (its files are damaged)"}}
    bus.redis.zadd(bus.key("leases"), {"w": 1 << 50})
    bus.redis.hset(bus.key("workers"), "w", json.dumps(description))
    assert [line.strip() for line in llmbus("status", bus=bus).stdout.splitlines()[-2:]] == [
        "w: adapter legal: 3f2a (its files are damaged)",
        "Redis's durability: a restart loses everything (no persistence)",
    ]
    assert status(bus)["durability"] == "a restart loses everything (no persistence)"


def test_dead_letters_are_listed_retried_and_dropped(bus):
    requests = [{"text": "raise é", "id": "a"}, {"text": "raise"}]
    _, unnamed = bury(bus, *requests)
    add_letter(bus, "b", {"id": "b", "text": "two\nlines"})
    listed = llmbus("dead", "list", bus=bus).stdout.splitlines()
    assert sorted(line.split()[1] for line in listed) == [unnamed, "a", "b"]
    whole = json.loads(llmbus("dead", "list", "a", "--json", bus=bus).stdout)
    assert (whole["id"], json.loads(whole["request"])) == ("a", requests[0])

    done = llmbus("dead", "drop", "b", "absent", bus=bus)
    assert (done.returncode, done.stdout) == (1, "dropped b\n")
    assert "no dead letter absent" in done.stderr

    assert llmbus("dead", "retry", "a", bus=bus).stdout == "retried a\n"
    renamed = llmbus("dead", "retry", "--all", bus=bus).stdout.split(f"{unnamed} as ")[1].strip()
    assert (status(bus)["waiting"], status(bus)["dead"]) == (2, 0)
    assert "has no dead letters" in llmbus("dead", "list", bus=bus).stderr
    bus.submit(op="cancel", id="a")  # or they would end the next worker too
    bus.submit(op="cancel", id=renamed)
    with serving(bus):
        assert {bus.result(name)["finish_reason"] for name in ("a", renamed)} == {"cancelled"}
    assert "error" in bus.stored(unnamed)[-1]  # whoever reads under the old id is not left waiting


def test_a_live_worker_answers_retried_letters_where_they_were_asked(start):
    bus = start()
    assert bus.result(bus.submit(text="say queued", id="1"))["text"] == "queued"
    bus.listen()
    add_letter(bus, "1", {"id": "1", "text": "say published"}, bus.channel_out)
    for number in range(2, 40):  # more than a page
        add_letter(bus, number, {"id": number, "text": f"count {number}"})
    assert len(llmbus("dead", "retry", "--all", bus=bus).stdout.splitlines()) == 39
    assert bus.receive()["text"] == "published"
    assert bus.stored("1")[-1]["text"] == "queued"
    assert all(bus.result(number)["text"] == counted(number) for number in range(2, 40))


def test_a_retry_takes_no_id_from_another_request(start):
    bus = start(*LONG)
    bus.result(bus.submit(text="say other", id="done"))
    next(bus.follow(bus.submit(text="slow 3000", id="busy", stream=True)))
    for name in ("done", "busy"):
        add_letter(bus, name, {"id": name, "text": "say old"})
    done = llmbus("dead", "retry", "--all", bus=bus)
    assert (done.returncode, done.stdout) == (1, "")
    assert "done now belongs to another" in done.stderr and "holds a request busy" in done.stderr
    assert (bus.stored("done")[-1]["text"], status(bus)["dead"]) == ("other", 2)


def test_a_retry_keeps_the_answer_of_a_request_that_was_sent_again(start):
    bus, request = start(), {"id": "a", "text": "say fine"}
    add_letter(bus, "a", request)
    answer = bus.result(bus.submit(**request))
    done = llmbus("dead", "retry", "a", bus=bus)
    assert (done.returncode, bus.stored("a")) == (1, [answer])
    assert "answered since" in done.stderr


def test_a_workers_rights_are_enough_for_an_operator(tmp_path):
    manual = (ROOT / "docs" / "deployment.md").read_text()
    rule = manual.partition("ACL SETUSER llmbus-worker ")[2].partition("\n\n")[0]
    commands = [word for word in rule.split() if word.startswith("+")]
    with RedisServer(tmp_path) as server:
        bus = Bus(server.url)
        rights = f"~{bus.key('*')}", "resetchannels", f"&{bus.channel_out}", *commands
        bus.redis.execute_command("ACL", "SETUSER", "operator", "on", ">pw", *rights)
        url = "--redis-url", server.url.replace("//", "//operator:pw@")
        bus.submit(text="hi", timeout=500)
        bus.submit(op="cancel", id=bus.submit(text="hi", id="a"))
        assert llmbus("purge", *url, bus=bus).stdout.endswith(": 2 cancelled\n")
        with serving(bus, "--max-batch", 1, *LONG):
            next(bus.follow(bus.submit(text="slow 3000", stream=True)))
            bus.publish({"text": "hi", "id": "published"})
            wait_until(lambda: bus.redis.zcard(bus.key("waiting")))
            assert llmbus("purge", "--all", *url, bus=bus).stdout.endswith(": 2 cancelled\n")
            assert bus.receive()["finish_reason"] == "cancelled"
        for name, channel in [("b", ""), ("c", bus.channel_out), ("d", "")]:
            add_letter(bus, name, {"id": name, "text": "hi"}, channel)
        for action in (["list"], ["retry", "b", "c"], ["drop", "d"]):
            assert llmbus("dead", *action, *url, bus=bus).returncode == 0
        assert llmbus("purge", "--replies", *url, bus=bus).stdout.endswith(": 3 replies deleted\n")
        # From Redis 7.2 on, redis-py introduces itself, and does not mind a refusal.
        assert {entry["object"] for entry in bus.redis.acl_log()} <= {"client|setinfo"}

        bus.redis.execute_command("ACL", "SETUSER", "operator", "-evalsha")
        assert "has the ACL that is needed" in llmbus("purge", *url, bus=bus).stderr


@pytest.mark.extended
def test_operating_on_a_cluster(tmp_path):
    options = "--cluster-enabled", "yes", "--cluster-port", free_port()
    with RedisServer(tmp_path, *options, "--cluster-announce-ip", "127.0.0.1") as server:
        bus, url = Bus(server.url), ("--redis-url", f"redis+cluster://127.0.0.1:{server.port}")
        bus.redis.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        wait_until(lambda: b"cluster_state:ok" in bus.redis.execute_command("CLUSTER", "INFO"))
        add_letter(bus, "a", {"id": "a", "text": "hi"})
        assert llmbus("dead", "retry", "a", *url, bus=bus).stdout == "retried a\n"
        assert llmbus("purge", *url, bus=bus).stdout.endswith(": 1 cancelled\n")
        assert llmbus("purge", "--replies", *url, bus=bus).stdout.endswith(": 1 replies deleted\n")
        assert "no persistence" in llmbus("status", *url, bus=bus).stdout


@pytest.mark.parametrize(
    ("arguments", "code", "problem"),
    [
        (["dead", "drop"], 2, "either the ids to drop, or --all"),
        (["dead", "retry", "a", "--all"], 2, "either the ids to retry, or --all"),
        (["dead", "retry", "a", "--json"], 2, "--json goes with list"),
        (["purge", "--queue", "two words"], 1, "a queue's name is"),
        (["purge", "--redis-url", f"redis://127.0.0.1:{free_port()}"], 1, "does not answer"),
        (["ask", "hi", "--wait-for-worker", "--channels", "in", "out"], 1, "needs a queue"),
        (["ask", "hi", "--wait-for-worker", "--timeout", 0.1], 1, "within 0.1 s"),
    ],
)
def test_mistakes_are_one_line(bus, arguments, code, problem):
    done = llmbus(*arguments, bus=bus)
    assert (done.returncode, done.stdout) == (code, "")
    assert problem in done.stderr.splitlines()[-1]


def test_status_shows_who_serves_what(bus):
    name = "--served-model-name", "chat"
    with serving(bus, "run-a/final", *name), serving(bus, "run-b/final", *name, "--system", "Hi"):
        table, workers = llmbus("status", bus=bus).stdout, status(bus)["workers"]
    assert {(worker["model"], worker["source"]) for worker in workers} == {
        ("chat", "run-a/final"),
        ("chat", "run-b/final"),
    }
    assert len({worker["fingerprint"] for worker in workers}) == 2
    rows = [line.split()[:4] for line in table.splitlines()[2:4]]
    assert rows == [[w["name"], "chat", f"({w['source']})", w["fingerprint"]] for w in workers]
    assert "The last one served chat (run-" in llmbus("status", bus=bus).stdout


def test_ask_and_batch_wait_for_a_worker(bus, tmp_path):
    source, out = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("say a\nsay b\n")
    assert "no worker serves" in llmbus("batch", source, "-o", out, bus=bus).stderr
    with (
        running("ask", "-n", "say hi", "--wait-for-worker", bus=bus, **PIPES) as ask,
        running("batch", source, "-o", out, "--wait-for-worker", bus=bus, **PIPES) as batch,
    ):
        wait_until(lambda: bus.redis.xlen(bus.key("requests")) == 3)  # what a scaler looks at
        with serving(bus):
            notice = f"queue {bus.queue} has no worker; waiting for one\n"
            assert ask.communicate() == ("hi\n", notice)
            assert batch.communicate() == ("", f"{notice}2 rows answered, 0 failed\n")
    assert [json.loads(line)["text"] for line in out.read_text().splitlines()] == ["a", "b"]


def test_purged_commands_say_so(bus, tmp_path):
    (source := tmp_path / "in.txt").write_text("a\nb\n")
    with (
        running("ask", "-n", "hi", "--wait-for-worker", bus=bus, **PIPES) as ask,
        running("batch", source, "--wait-for-worker", bus=bus, **PIPES) as batch,
    ):
        wait_until(lambda: bus.redis.xlen(bus.key("requests")) == 3)
        llmbus("purge", bus=bus)
        assert ("was purged" in ask.communicate()[1], ask.returncode) == (True, 1)
        assert "0 rows answered, 0 failed, 2 cancelled" in batch.communicate()[1]
