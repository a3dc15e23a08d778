"""Files and batches, through the official client, which checks every answer against its types."""

import asyncio
import json
import signal
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest

from llmbus.client.raw import RawClient
from llmbus.gateway.batches.runner import BatchRunner, TakenOverError
from llmbus.gateway.batches.store import FORMAT, BatchRecord, BatchStore
from llmbus.protocol.requests import BACKGROUND
from tests.support.commands import EAGER, doomed_gateway, gateway
from tests.support.scripted import counted, last_user_text, obey, scripted
from tests.support.servers import wait_until
from tests.support.web import (
    chat_line,
    connect,
    end_lease,
    fetch,
    finished,
    replies,
    results,
    submit_batch,
    under_way,
)
from tests.support.workers import Bus, ProcessWorker, thread_worker

ROOMY = "--max-new-tokens", 15_000


@pytest.fixture(scope="module")
def site(server):
    with (
        thread_worker(server.url, *ROOMY, load=scripted()) as bus,
        gateway(bus=bus, command=EAGER) as address,
    ):
        options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
        with openai.OpenAI(base_url=f"{address}/v1", **options) as client:
            yield SimpleNamespace(bus=bus, address=address, client=client)


def texts(client, batch):
    found = results(client, batch.output_file_id)
    return {
        r["custom_id"]: r["response"]["body"]["choices"][0]["message"]["content"] for r in found
    }


def test_a_file_is_kept_as_it_came_until_it_expires_or_is_deleted(site):
    files, data = site.client.files, bytes(range(256)) * 20_000  # more than any other body may be
    lifetime = {"anchor": "created_at", "seconds": 3600}
    file = files.create(file=("../é.jsonl", data), purpose="batch", expires_after=lifetime)
    assert (file.bytes, file.filename, file.expires_at - file.created_at) == (
        len(data),
        "../é.jsonl",
        3600,
    )
    assert files.content(file.id).content == data
    assert files.retrieve(file.id) == file
    assert file in files.list(purpose="batch").data
    keys = site.bus.redis.keys(site.bus.key(f"*{file.id}"))
    assert [0 < site.bus.redis.ttl(key) <= 3600 for key in keys] == [True, True]
    assert files.delete(file.id).deleted
    assert site.bus.redis.exists(*keys) == 0
    with pytest.raises(openai.NotFoundError):
        files.retrieve(file.id)
    with pytest.raises(openai.BadRequestError, match="purpose"):
        files.create(file=b"a", purpose="fine-tune")
    for kind in "application/json", "multipart/form-data", "multipart/form-data; boundary=b":
        assert fetch(site.address, "/v1/files", b"{}", **{"content-type": kind}).status == 400


def test_a_bad_line_fails_alone(site):
    bad = [
        '{"custom_id": "torn',
        chat_line("first", "again"),
        chat_line(None, "unnamed"),
        chat_line("elsewhere", "a") | {"url": "/v1/embeddings"},
        chat_line("cold", "a", temperature=-1),
        chat_line("streamed", "a", stream=True),
        chat_line("unknown", "a", model="gpt-4"),
        {"custom_id": "bodiless"},
    ]
    client = site.client
    batch = finished(
        client, submit_batch(client, [chat_line("first", "é"), *bad, chat_line("last", "b")])
    )
    assert (batch.status, texts(client, batch)) == ("completed", {"first": "é", "last": "b"})
    assert batch.request_counts.to_dict() == {"total": 10, "completed": 2, "failed": 8}
    assert batch.usage.output_tokens == 3 + 2
    errors = results(client, batch.error_file_id)
    assert [each["error"]["message"][:6] for each in errors[:4]] == [
        f"line {n}" for n in range(2, 6)
    ]
    assert [each["response"]["status_code"] for each in errors[4:]] == [400, 400, 404, 400]


@pytest.mark.parametrize(
    ("first", "cause"),
    [
        (json.dumps([chat_line("a", "a"), chat_line("b", "b")]), "write one object a line"),
        ("[oops", "not JSON"),
    ],
)
def test_a_first_line_that_opens_a_list_fails_alone(site, first, cause):
    batch = finished(site.client, submit_batch(site.client, [first, chat_line("next", "c")]))
    assert texts(site.client, batch) == {"next": "c"}
    [failed] = results(site.client, batch.error_file_id)
    assert cause in failed["error"]["message"]


def test_a_batch_that_is_gone_is_forgotten_and_a_newer_one_is_left_alone(site):
    redis, key, index = site.bus.redis, site.bus.key, site.bus.key("gateway:open-batches")
    newer = json.dumps({"format": FORMAT + 1, "status": "a new one"}).encode()
    redis.hset(key("gateway:batch:newer"), "batch", newer)
    redis.zadd(index, {"newer": 2**32, "gone": 2**32 + 1})
    redis.zadd(key("gateway:batches"), {"newer": 2**32})
    wait_until(lambda: redis.zscore(index, "gone") is None)
    assert redis.zscore(index, "newer") and not redis.exists(key("gateway:lease:newer"))
    assert redis.hget(key("gateway:batch:newer"), "batch") == newer
    assert "newer" not in [batch.id for batch in site.client.batches.list()]
    with pytest.raises(openai.BadRequestError, match="newer llmbus"):
        site.client.batches.retrieve("newer")


def test_a_file_of_a_newer_format_is_refused(site):
    file = site.client.files.create(file=b"a", purpose="batch")
    site.bus.redis.set(site.bus.key(f"gateway:file:{file.id}"), '{"format": 2, "bytes": "many"}')
    assert file.id not in [each.id for each in site.client.files.list()]
    for use in site.client.files.content, site.client.files.delete:
        with pytest.raises(openai.BadRequestError, match="newer llmbus wrote this file"):
            use(file.id)


@pytest.mark.parametrize(
    ("endpoint", "body", "text_of"),
    [
        (
            "/v1/responses",
            {"input": "say hi"},
            lambda body: body["output"][0]["content"][0]["text"],
        ),
        (
            "/v1/completions",
            {"prompt": ["a", "<|im_start|>user\nsay hi<|im_end|>"]},
            lambda body: body["choices"][1]["text"],
        ),
    ],
)
def test_the_other_endpoints(site, endpoint, body, text_of):
    batch = submit_batch(site.client, [{"custom_id": "a", "url": endpoint, "body": body}], endpoint)
    [line] = results(site.client, finished(site.client, batch).output_file_id)
    assert text_of(line["response"]["body"]) == "hi"


def test_an_unusable_file_fails_its_batch_and_batches_are_listed(site):
    made = [submit_batch(site.client, lines) for lines in ([], ["PK\x03\x04" + "\0" * 30])]
    problems = [finished(site.client, batch).errors.data[0].message for batch in made]
    assert ("1 to 200,000 lines" in problems[0], "zip" in problems[1]) == (True, True)
    listed = [batch.id for batch in site.client.batches.list(limit=1)]  # which turns the pages
    assert len(listed) == len(set(listed)) and {batch.id for batch in made} <= set(listed)


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
@pytest.mark.extended
def test_a_batch_that_ends_early_keeps_its_results_and_stops_its_work(server, start, ending):
    bus = start(*ROOMY)
    lines = [chat_line("quick", "hi"), *(chat_line(str(n), "slow 3000") for n in range(300))]
    kept = {"quick": "hi"}
    if ending == "cancelled":  # it is answered, but waits for the line before it
        lines.insert(2, chat_line("early", ""))
        kept["early"] = ""
    with doomed_gateway(bus=bus, command=EAGER) as first, connect(first.address) as client:
        batch = submit_batch(client, lines)
        under_way(client, batch)
        [(_, request), *_] = bus.redis.xrange(bus.key("requests"))
        assert json.loads(request[b"json"])["priority"] == BACKGROUND
        with pytest.raises(openai.BadRequestError, match="still reads this file"):
            client.files.delete(batch.input_file_id)
        if ending == "cancelled":
            assert client.batches.cancel(batch.id).status == "cancelling"
            finished(client, batch)
            wait_until(lambda: not bus.redis.xlen(bus.key("requests")), 20)
    if ending == "expired":
        key = bus.key(f"gateway:batch:{batch.id}")
        state = json.loads(bus.redis.hget(key, "batch"))
        bus.redis.hset(key, "batch", json.dumps(state | {"expires_at": state["created_at"]}))
        end_lease(bus, batch)
    with gateway(bus=bus, command=EAGER) as address, connect(address) as client:
        batch = finished(client, batch)
        assert (batch.status, texts(client, batch)) == (ending, kept)
        codes = Counter(each["error"]["code"] for each in results(client, batch.error_file_id))
        assert codes == {f"batch_{ending}": 300}
    wait_until(lambda: not bus.leftovers() and not replies(bus), 30)


@pytest.mark.extended
def test_a_batch_that_is_cancelled_after_its_gateway_was_killed_computes_no_more(server, start):
    bus, model = Bus(server.url), scripted()
    with (
        doomed_gateway("--wait-for-worker", bus=bus, command=EAGER) as first,
        connect(first.address) as client,
    ):
        prompts = [{"custom_id": str(n), "body": {"prompt": ["a", "b"]}} for n in range(100)]
        batch = submit_batch(client, prompts, "/v1/completions")
        wait_until(lambda: bus.redis.xlen(bus.key("requests")) == 2 * 64)
        first.send_signal(signal.SIGSTOP)
    with gateway(bus=bus, command=EAGER) as address, connect(address) as client:
        client.batches.cancel(batch.id)
        end_lease(bus, batch)
        batch = finished(client, batch)
    assert (batch.status, batch.request_counts.failed) == ("cancelled", 100)
    start(*bus.flags, load=model)
    wait_until(lambda: not bus.leftovers())
    assert (model.backend.jobs, replies(bus)) == ([], [])


@pytest.mark.parametrize("format", [1, FORMAT])
@pytest.mark.extended
def test_a_batch_is_left_for_a_gateway_that_has_its_queue(start, format):
    bus, unused = start(load=scripted(lambda _: "wrong")), start()
    other = start("other-model", load=(model := scripted()))
    both = "--queue", bus.queue, "--queue", other.queue
    lines = [chat_line(str(n), "slow 20", model="other-model") for n in range(300)]
    with (
        doomed_gateway(*both, "--queue", unused.queue, bus=bus, command=EAGER) as first,
        connect(first.address) as client,
    ):
        under_way(client, batch := submit_batch(client, lines))
    if format == 1:  # which did not name its queues
        key = bus.key(f"gateway:batch:{batch.id}")
        state = json.loads(bus.redis.hget(key, "batch")) | {"format": 1, "queues": None}
        bus.redis.hset(key, "batch", json.dumps(state))
    end_lease(bus, batch)
    with doomed_gateway(bus=bus, command=EAGER) as lacking, connect(lacking.address) as client:
        assert any("for a gateway that has its queues" in line for line in lacking.stderr)
        end_lease(bus, batch)
        model.backend.hurried = True
        with gateway(*both, bus=bus, command=EAGER):
            batch = finished(client, batch)
        assert texts(client, batch) == {str(n): counted(20) for n in range(300)}


def test_killing_a_gateway_and_a_worker_loses_and_doubles_nothing(server, start):
    bus, computed = Bus(server.url), Counter()
    asked = {str(n): f"slow 20{' ' * n}" for n in range(400)}

    def counting(prompt):
        computed[last_user_text(prompt)] += 1
        return obey(prompt)

    with (
        ProcessWorker(*bus.flags, "--lease", 1) as worker,
        doomed_gateway(bus=bus, command=EAGER) as first,
        connect(first.address) as client,
    ):
        batch = submit_batch(client, [chat_line(*each) for each in asked.items()])
        settled = under_way(client, batch)
        worker.kill()
    assert settled < len(asked)
    end_lease(bus, batch)

    with (
        gateway(bus=bus, command=EAGER) as address,
        gateway(bus=bus, command=EAGER),
        connect(address) as client,
    ):
        start(*bus.flags, "--lease", 3, load=scripted(counting, hurried=True))
        batch = finished(client, batch)
        assert [each["custom_id"] for each in results(client, batch.output_file_id)] == list(asked)
        assert set(texts(client, batch).values()) == {counted(20)}
    assert (batch.request_counts.completed, batch.error_file_id) == (len(asked), None)
    assert set(computed.values()) == {1}
    assert computed.keys().isdisjoint(list(asked.values())[:settled])
    wait_until(lambda: not bus.leftovers() and not replies(bus), 30)


@pytest.mark.extended
def test_a_gateway_that_was_frozen_cannot_write_over_its_successor(start):
    bus = start(load=(model := scripted()))
    lines = [chat_line(str(n), "slow 20") for n in range(400)]
    with doomed_gateway(bus=bus, command=EAGER) as first, connect(first.address) as client:
        batch = submit_batch(client, lines)
        under_way(client, batch)
        first.send_signal(signal.SIGSTOP)
        model.backend.hurried = True
        end_lease(bus, batch)
        with gateway(bus=bus, command=EAGER) as address, connect(address) as other:
            batch = finished(other, batch)
        first.send_signal(signal.SIGCONT)
        assert any("another gateway has it" in line for line in first.stderr)
        wait_until(lambda: not bus.leftovers() and not replies(bus), 30)
        stored = bus.redis.lrange(bus.key(f"gateway:content:{batch.output_file_id}"), 0, -1)
        assert b"".join(stored).count(b"\n") == len(lines)
        assert client.batches.retrieve(batch.id) == batch


def test_after_a_refused_commit_none_is_made(server):
    """The second would have the right number again, and counts of lines that were never stored."""

    async def commit_twice():
        async with RawClient(server.url, queue=Bus(server.url).queue) as client:
            batches = BatchStore(client.records)
            times = {"created_at": 0, "expires_at": 2**32, "kept_seconds": 1}
            await batches.add(
                BatchRecord(id="b", endpoint="", input_file_id="", metadata=None, **times)
            )
            stale = BatchRunner(await batches.get("b"), None, None, batches, None)
            assert await batches.commit(await batches.get("b"))
            for _ in range(2):
                with pytest.raises(TakenOverError):
                    await stale._commit()

    asyncio.run(commit_twice())


def test_a_full_disk_leaves_the_batch_for_another_try():
    async def content(_):
        yield b"{}"

    times = {"created_at": 0, "expires_at": 2**32, "kept_seconds": 1}
    batch = BatchRecord(id="b", endpoint="", input_file_id="", metadata=None, **times)
    files = SimpleNamespace(get=lambda _: asyncio.sleep(0), content=content)
    with Path("/dev/full").open("wb", buffering=0) as full, pytest.raises(OSError, match="space"):
        asyncio.run(BatchRunner(batch, None, None, None, files)._work(full))
    assert (batch.status, batch.problem) == ("validating", None)
