"""A reply that is too large, or that Redis will not take, fails alone."""

import pytest

from llmbus.transport import delivery, entries
from tests.support.scripted import ByteTokenizer, counted, obey, scripted
from tests.support.servers import wait_until
from tests.support.workers import Bus, checked


def ask(bus, way, request):
    if way == "queue":
        return bus.result(bus.submit(**request))
    return bus.ask(request | ({"id": "a"} if way == "channel with an id" else {}))


WAYS = pytest.mark.parametrize("way", ["queue", "channel", "channel with an id"])


@WAYS
def test_a_reply_over_the_limit_is_an_error(start, monkeypatch, way):
    monkeypatch.setattr(entries, "MAX_REPLY_BYTES", 2000)
    monkeypatch.setattr(delivery.Delivery, "most_bytes", 1000)
    bus = start()
    reply = ask(bus, way, {"text": "count 700", "metadata": 7})
    limit = "2,000" if way == "queue" else "1,000"
    assert (reply["error"]["code"], reply["metadata"]) == ("too_large", 7)
    assert f"the limit is {limit}" in reply["error"]["message"]
    assert ask(bus, way, {"text": "hi"})["text"] == "hi"


@WAYS
def test_a_reply_over_what_redis_takes_is_an_error(own_server, start, way):
    bus = Bus(own_server("--proto-max-bulk-len", "1mb").url)
    tokenizer = ByteTokenizer()
    tokenizer.spellings[ord("#")] = b"x" * 100_000
    load = scripted(lambda prompt: obey(prompt).replace("!", "#"), tokenizer)
    start(*bus.flags, load=load)
    neighbour = bus.submit(text="slow 100", stream=True)
    reply = ask(bus, way, {"text": "say " + "!" * 12, "metadata": 7})
    assert (reply["error"]["code"], reply["metadata"]) == ("too_large", 7)
    assert "proto-max-bulk-len" in reply["error"]["message"]
    load.backend.hurried = True
    assert checked(list(bus.follow(neighbour)))[1]["text"] == counted(100)
    assert ask(bus, way, {"text": "hi"})["text"] == "hi"
    assert bus.leftovers() == []


@pytest.mark.parametrize("harm", ["another type", "a later entry"])
def test_a_reply_key_that_someone_else_wrote_to_fails_that_request(start, harm):
    bus = start(load=(load := scripted()))
    neighbour = bus.submit(text="slow 100", stream=True)
    next(bus.follow(bus.submit(id="a", text="slow 3000", max_new_tokens=15_000, stream=True)))
    if harm == "another type":
        bus.redis.set(bus.key("reply:a"), "x")
    else:
        bus.redis.xadd(bus.key("reply:a"), {"json": "{}"})
    wait_until(lambda: bus.pending() < 2)
    load.backend.hurried = True
    assert checked(list(bus.follow(neighbour)))[1]["text"] == counted(100)
    wait_until(lambda: not bus.leftovers())
    assert "Redis refuses its reply" in bus.result("a")["error"]["message"]


def test_too_many_log_probabilities_are_refused_before_any_token(start):
    load = scripted()
    bus = start(load=load)
    request = {"text": "hi", "n": 32, "logprobs": 20, "max_new_tokens": 2048, "ignore_eos": True}
    error = bus.result(bus.submit(**request))["error"]
    assert (error["code"], load.backend.jobs) == ("too_large", [])
    assert "lower n, logprobs or max_new_tokens" in error["message"]


def test_log_probabilities_end_a_request_when_they_pass_the_limit(tiny, start, monkeypatch):
    from llmbus.backends.choose import load_model
    from llmbus.worker.generate import progress

    monkeypatch.setattr(progress, "MAX_GENERATED_LOGPROBS", 210)
    bus = start(tiny, "--temperature", 0, load=load_model)
    request = {"text": "hi", "logprobs": 20, "logit_bias": {"2": -100}}  # it never ends by itself
    assert len(bus.result(bus.submit(**request, max_new_tokens=10))["logprobs"]) == 10
    assert bus.result(bus.submit(**request, max_new_tokens=11))["error"]["code"] == "too_large"
