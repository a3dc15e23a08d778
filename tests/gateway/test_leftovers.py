"""What is passed on or deleted leaves none of its text in Redis."""

import json
import uuid
from types import SimpleNamespace

import openai
import pytest

from tests.support.commands import EAGER, gateway
from tests.support.scripted import scripted
from tests.support.servers import RedisServer, wait_until
from tests.support.web import (
    chat_line,
    connect,
    fetch,
    finished,
    holding,
    replies,
    results,
    submit_batch,
    user,
)
from tests.support.workers import thread_worker


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """It has a server of its own, so that every key can be read quickly."""
    flags = "--max-new-tokens", 15_000, "--max-batch", 2, "--max-waiting", 2
    with (
        RedisServer(tmp_path_factory.mktemp("redis")) as server,
        thread_worker(server.url, *flags, load=scripted()) as bus,
        gateway(bus=bus, command=EAGER) as address,
        connect(address) as client,
    ):
        yield SimpleNamespace(bus=bus, address=address, client=client)


@pytest.fixture
def secret():
    return uuid.uuid4().hex


def assert_gone(site, secret):
    wait_until(lambda: not (site.bus.leftovers() or replies(site.bus)), 30)
    assert holding(site.bus.redis, secret) == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat/completions", "completions", "messages", "responses"])
def test_an_answer_that_was_passed_on(site, secret, api, stream):
    body = {
        "completions": {"prompt": [secret, secret], "echo": True},
        "responses": {"input": secret, "store": False},
    }.get(api, {"messages": user(secret)})
    assert fetch(site.address, f"/v1/{api}", body | {"stream": stream}).status == 200
    assert_gone(site, secret)


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"background": True}], ids=str)
def test_a_deleted_response(site, secret, options):
    found = site.client.responses.create(input=secret, **options)
    name = list(found)[-1].response.id if options.get("stream") else found.id
    wait_until(lambda: site.client.responses.retrieve(name).output_text == secret)
    assert holding(site.bus.redis, secret)
    site.client.responses.delete(name)
    assert_gone(site, secret)


@pytest.mark.parametrize("background", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_a_response_that_is_deleted_while_it_runs(site, secret, background):
    options = {"instructions": secret, "background": background, "stream": True}
    with site.client.responses.create(input="slow 3000", **options) as stream:
        site.client.responses.delete(next(stream).response.id)
        if background:
            with pytest.raises(openai.APIError, match="there is no response"):
                list(stream)
        else:
            assert list(stream)[-1].response.status == "cancelled"
    assert_gone(site, secret)


def test_a_refused_response(site, secret):
    with pytest.raises(openai.BadRequestError):
        site.client.responses.create(input=secret * 1000)
    assert_gone(site, secret)


@pytest.mark.parametrize("endpoint", ["/v1/chat/completions", "/v1/responses"])
def test_a_batch_whose_lines_met_a_full_queue_and_whose_files_are_deleted(site, secret, endpoint):
    body = {"input": secret} if "responses" in endpoint else chat_line("", secret)["body"]
    lines = [{"custom_id": str(n), "body": body} for n in range(16)]
    batch = finished(site.client, submit_batch(site.client, lines, endpoint))
    output = results(site.client, batch.output_file_id)
    assert [secret in json.dumps(line) for line in output] == [True] * 16
    site.client.files.delete(batch.input_file_id)
    site.client.files.delete(batch.output_file_id)
    assert_gone(site, secret)


def test_a_gateway_that_may_not_delete_loses_no_line_to_a_full_queue(site, secret):
    site.bus.redis.execute_command("ACL SETUSER sender on >pw ~* &* +@all -del")
    url = site.bus.url.replace("//", "//sender:pw@")
    flags = "--max-batch", 2, "--max-waiting", 2
    with (
        thread_worker(site.bus.url, *flags, load=scripted()) as bus,
        gateway("--redis-url", url, bus=bus, command=EAGER) as address,
        connect(address) as client,
    ):
        batch = finished(
            client, submit_batch(client, [chat_line(str(n), secret) for n in range(16)])
        )
        assert (batch.request_counts.completed, batch.request_counts.failed) == (16, 0)
        wait_until(lambda: not bus.redis.keys(bus.key("reply:*")))
