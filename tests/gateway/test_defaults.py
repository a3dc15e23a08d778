"""Every API refuses to cut unasked, passes warnings on, and keeps callers' caches apart."""

import json
from types import SimpleNamespace

import pytest

from tests.support.commands import EAGER, gateway
from tests.support.scripted import scripted
from tests.support.servers import wait_until
from tests.support.web import chat_line, connect, fetch, finished, results, send, submit_batch, user
from tests.support.workers import Bus, thread_worker

LONG = [*user("x" * 400), {"role": "assistant", "content": "y" * 400}, *user("say hi")]
CHATS = {"chat/completions": "messages", "messages": "messages", "responses": "input"}
MISSPELT = {"type": "function", "name": "weather", "paramters": {}}


@pytest.fixture(scope="module")
def site(server):
    idle = Bus(server.url)  # requests stay in its queue, where they can be read
    with (
        thread_worker(server.url, "--max-context", 800, load=scripted()) as bus,
        gateway(
            "--queue", bus.queue, "--queue", idle.queue, "--wait-for-worker", bus=bus, command=EAGER
        ) as at,
        connect(at) as client,
    ):
        yield SimpleNamespace(idle=idle, address=at, client=client)


def remark(response, name):
    """The field's last value, in a whole answer or in any event of a stream."""
    assert response.status == 200, response.text
    data = [line[6:] for line in response.text.splitlines() if line.startswith("data: {")]
    events = map(json.loads, data or [response.text])
    found = [each[name] for event in events if name in (each := event.get("response", event))]
    return found[-1] if found else None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", [*CHATS, "completions"])
def test_a_long_input_is_cut_only_if_the_request_asks(site, api, stream):
    body = ({CHATS[api]: LONG} if api in CHATS else {"prompt": "x" * 900}) | {"stream": stream}
    refused = fetch(site.address, f"/v1/{api}", body)
    sign = "prompt is too long" if api == "messages" else "context_length_exceeded"
    assert (refused.status, sign in refused.text) == (400, True)
    asks = {"truncation": "auto"} if api == "responses" else {"truncate": True}
    assert remark(fetch(site.address, f"/v1/{api}", body | asks), "truncated") > 100


def test_a_conversation_that_is_too_long_can_be_counted(site):
    counted = fetch(site.address, "/v1/messages/count_tokens", {"messages": LONG})
    assert remark(counted, "input_tokens") > 800


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", CHATS)
def test_warnings_reach_the_caller(site, api, stream):
    body = {CHATS[api]: user("hi"), "stream": stream}
    assert remark(fetch(site.address, f"/v1/{api}", body), "warnings") is None
    [warning] = remark(fetch(site.address, f"/v1/{api}", body | {"tools": [MISSPELT]}), "warnings")
    assert 'paramters" was ignored; did you mean "parameters"?' in warning


def test_warnings_reach_a_batchs_output(site):
    batch = submit_batch(site.client, [chat_line("a", "hi", tools=[MISSPELT])])
    [line] = results(site.client, finished(site.client, batch).output_file_id)
    assert "paramters" in line["response"]["body"]["warnings"][0]


def sent(site, api, body):
    """The request that a body becomes."""
    redis, requests = site.idle.redis, site.idle.key("requests")
    link = send(site.address, f"/v1/{api}", body | {"model": site.idle.queue})
    [(_, fields)] = wait_until(lambda: redis.xrange(requests))
    link.close()
    # With no worker there, the gateway deletes the request's text and leaves only its cancel.
    wait_until(lambda: [b"forget" in each for _, each in redis.xrange(requests)] == [True])
    redis.delete(requests)
    return json.loads(fields[b"json"])


@pytest.mark.parametrize(
    ("api", "body"),
    [
        *((api, {field: user("hi")}) for api, field in CHATS.items()),
        ("completions", {"prompt": "hi"}),
        ("embeddings", {"input": "hi"}),
        ("rerank", {"query": "hi", "documents": ["a"]}),
    ],
)
def test_the_salt_of_the_cache(site, api, body):
    def salt(**fields):
        return sent(site, api, body | fields).get("cache_salt")

    assert salt(prompt_cache_key="") is None
    assert salt(prompt_cache_key="key") == "key"
    assert salt(prompt_cache_key="key", cache_salt="own") == "own"
    assert salt(prompt_cache_key="k" * 300 + "a") != salt(prompt_cache_key="k" * 300 + "b")
