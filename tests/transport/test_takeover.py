"""Workers die, stall and leave; every request still ends once, with the same text."""

import json
import signal
import sys
import time

import pytest

from tests.support.scripted import ByteTokenizer, counted, scripted
from tests.support.servers import wait_until
from tests.support.workers import checked, is_final, thread_worker

SHORT_LEASE = ("--lease", 0.5)
LONG_LEASE = ("--lease", 3600)


def has_chunks(bus, name, count):
    return lambda: bus.redis.xlen(bus.key(f"reply:{name}")) >= count


def text_of(bus, name):
    """Checks all that is stored, so that a second final message would show."""
    bus.result(name)
    return checked(bus.stored(name))[1]["text"]


def test_twenty_requests_survive_a_sigkill_mid_batch(bus, spawn):
    first = spawn(bus, *SHORT_LEASE, "--max-batch", 8)
    names = [bus.submit(text=f"slow {60 + n}", stream=n % 4 != 3) for n in range(20)]
    wait_until(has_chunks(bus, names[0], 5))
    first.kill()
    assert not all(is_final((bus.stored(name) or [{}])[-1]) for name in names)
    spawn(bus, *SHORT_LEASE).hurry()
    for n, name in enumerate(names):
        assert bus.result(name)["text"] == counted(60 + n)
        assert len(bus.stored(name)) == 1 if n % 4 == 3 else text_of(bus, name)
    assert bus.leftovers() == []


@pytest.mark.extended
def test_a_worker_that_stalled_past_its_lease_writes_nothing_more(bus, spawn):
    stalled = spawn(bus, *SHORT_LEASE)
    for name, count in (("ends", 150), ("deleted", 150), ("runs", 400)):
        bus.submit(id=name, text=f"slow {count}", stream=True)
    wait_until(has_chunks(bus, "runs", 5))
    stalled.process.send_signal(signal.SIGSTOP)
    other = spawn(bus, "--lease", 2)
    bus.result("ends"), bus.result("deleted")
    bus.redis.delete(bus.key("reply:deleted"))
    stalled.process.send_signal(signal.SIGCONT)
    wait_until(lambda: len(bus.workers()) == 2)  # it has made a call, while "runs" still runs
    other.hurry()

    assert (text_of(bus, "ends"), text_of(bus, "runs")) == (counted(150), counted(400))
    other.kill()
    assert bus.result(bus.submit(text="hi"))["text"] == "hi"
    assert (bus.stored("deleted"), bus.leftovers()) == ([], [])


def test_sigterm_hands_work_back_without_waiting_for_the_lease(bus, spawn):
    first = spawn(bus, *LONG_LEASE)
    name = bus.submit(text="slow 150", stream=True, n=2)
    wait_until(has_chunks(bus, name, 6))
    first.process.terminate()
    assert first.process.wait() == 0
    assert (bus.pending(), is_final(bus.stored(name)[-1])) == (0, False)

    spawn(bus, *LONG_LEASE).hurry()
    assert text_of(bus, name) == counted(150)
    *chunks, reply = bus.stored(name)
    assert "".join(chunk["delta"] for chunk in chunks if chunk["index"] == 1) == counted(150)
    assert reply["usage"]["completion_tokens"] == 2 * (len(counted(150)) + 1)


def test_a_tool_that_has_answered_is_not_called_again(bus):
    def script(prompt):
        if "</tool_call>" not in prompt.rpartition("roll it")[2]:
            return 'I roll. <tool_call>{"name": "roll", "arguments": {}}</tool_call>'
        return prompt.rpartition("<tool_response>")[2].split()[0] + counted(500)

    slow = scripted(script)
    step = slow.backend.step
    slow.backend.step = lambda: time.sleep(0.01) or step()
    flags = [*bus.flags, "--with-plugins", "tests.transport.dice:roll"]
    with thread_worker(bus.url, *flags, load=slow):
        name = bus.submit(text="roll it", stream=True)
        wait_until(has_chunks(bus, name, 30))
    assert not is_final(bus.stored(name)[-1])
    with thread_worker(bus.url, *flags, load=scripted(script)):
        [call] = bus.result(name)["tool_results"]
    assert text_of(bus, name) == f"I roll. {call['result']}{counted(500)}"


@pytest.mark.extended
def test_a_reply_that_its_reader_trimmed_is_written_again(bus, spawn):
    first = spawn(bus, *LONG_LEASE)
    name = bus.submit(text="slow 150", stream=True)
    wait_until(has_chunks(bus, name, 6))
    bus.redis.xtrim(bus.key(f"reply:{name}"), 1, approximate=False)
    first.process.terminate()
    first.process.wait()
    spawn(bus).hurry()
    wait_until(lambda: not bus.leftovers())
    assert text_of(bus, name) == counted(150)


def test_a_request_that_kills_workers_is_failed_and_its_neighbours_are_not(bus, spawn):
    names = [bus.submit(text="count 20", stream=True) for _ in range(2)]
    bus.submit(id="poison", text="die")
    names += [bus.submit(text="count 20", stream=True) for _ in range(2)]
    deaths = 0
    while not bus.stored("poison"):
        worker = spawn(bus, *SHORT_LEASE, "--max-deliveries", 3, wait=False)
        wait_until(lambda: worker.process.poll() or bus.stored("poison"))  # noqa: B023
        deaths += worker.process.poll() == 9

    assert deaths == 3
    assert "dead-letter" in bus.result("poison")["error"]["message"]
    [(_, dead)] = bus.redis.xrange(bus.key("dead"))
    assert (dead[b"id"], json.loads(dead[b"json"])["text"]) == (b"poison", "die")
    assert [text_of(bus, name) for name in names] == [counted(20)] * 4
    assert bus.leftovers() == []


@pytest.mark.extended
def test_a_request_that_gets_further_outlives_more_workers_than_the_limit(bus, spawn):
    name = bus.submit(text="slow 250", stream=True)
    for _ in range(4):
        stored = len(bus.stored(name))
        worker = spawn(bus, *SHORT_LEASE, "--max-deliveries", 3, wait=False)
        wait_until(has_chunks(bus, name, stored + 3))
        worker.kill()
    spawn(bus, *SHORT_LEASE, "--max-deliveries", 3).hurry()
    assert text_of(bus, name) == counted(250)


def test_the_real_model_goes_on_mid_sentence_with_the_same_text(bus, spawn, start):
    from llmbus.backends.choose import load_model
    from tests.support.models import DEVICE, SMOL

    flags = [SMOL, "--torch-dtype", "fp32", "--device", DEVICE, "--lease", 2]
    request = {"text": "Tell a story about a fox.", "temperature": 0.9, "seed": 7}
    request |= {"top_k": 40, "top_p": 1}  # the two workers have different defaults
    request |= {"n": 2, "max_new_tokens": 48, "ignore_eos": True, "stream": True}
    name = bus.submit(**request)
    first = spawn(
        bus, *flags, command=(sys.executable, "predict_redis.py", "--prompt-template=auto")
    )
    wait_until(has_chunks(bus, name, 10))
    first.kill()
    assert not is_final(bus.stored(name)[-1])

    start(*bus.flags, *flags, load=load_model)
    assert text_of(bus, name)
    resumed, whole = bus.result(name), bus.result(bus.submit(**request))
    assert resumed["outputs"] == whole["outputs"]
    assert resumed["outputs"][0] != resumed["outputs"][1]
    assert resumed["history"] == whole["history"]


def begun_and_left(bus, load, *flags, **request):
    """A streamed request and an unstreamed one, which a worker has begun and handed back."""
    step = load.backend.step
    load.backend.step = lambda: time.sleep(0.005) or step()
    with thread_worker(bus.url, *bus.flags, *flags, load=load):
        bus.submit(id="unseen", **request)
        wait_until(has_chunks(bus, bus.submit(id="seen", stream=True, **request), 5))
    assert len(bus.redis.keys(bus.key("journal:*"))) == 2


class Dated(ByteTokenizer):
    def __init__(self, date):
        super().__init__()
        self.date = date

    def render_chat(self, messages, tools, *, prompt):
        return self.date + super().render_chat(messages, tools, prompt=prompt)


@pytest.mark.parametrize(("date", "context"), [("31 Dec", 2000), ("1 Jan", 4000)])
def test_a_reply_never_goes_on_from_another_prompt(bus, start, date, context):
    messages = [{"role": role, "content": "x" * 1000} for role in ("user", "assistant")]
    request = {"messages": [*messages, {"role": "user", "content": "Go"}], "truncate": True}
    begun_and_left(
        bus, scripted(lambda _: "a" * 900, Dated("31 Dec")), "--max-context", 4000, **request
    )
    start(*bus.flags, "--max-context", context, load=scripted(lambda _: "b" * 900, Dated(date)))
    assert bus.result("unseen")["text"] == "b" * 900
    error = bus.result("seen")["error"]
    assert error["code"] == "overloaded" and "another prompt" in error["message"]


def test_a_journal_of_a_newer_format_is_not_read(bus, start):
    begun_and_left(bus, scripted(lambda _: "a" * 900), text="Go")
    for key in bus.redis.keys(bus.key("journal:*")):
        first, *others = bus.redis.get(key).splitlines(keepends=True)
        step = json.loads(first)
        step[6] += 1
        bus.redis.set(key, b"".join([json.dumps(step).encode(), b"\n", *others]))
    start(*bus.flags, load=scripted(lambda _: "b" * 9))
    assert bus.result("unseen")["text"] == "b" * 9
    assert "a newer llmbus began this reply" in bus.result("seen")["error"]["message"]


def test_chunks_are_never_continued_by_a_text_that_differs_from_them(bus, start):
    begun_and_left(bus, scripted(lambda _: "a" * 900), text="Go")
    bus.redis.delete(*bus.redis.keys(bus.key("journal:*")))
    start(*bus.flags, load=scripted(lambda _: "b" * 900))
    assert bus.result("seen")["error"]["code"] == "overloaded"
