"""The Responses API, with every event checked against the official client's types."""

import json
from itertools import islice
from types import SimpleNamespace

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from llmbus.gateway.responses.store import FORMAT
from tests.support.actors import Says, acting
from tests.support.commands import doomed_gateway, gateway, with_constants
from tests.support.scripted import counted, scripted
from tests.support.servers import wait_until
from tests.support.web import connect, fetch, replies, server_sent
from tests.support.workers import Bus, ProcessWorker, thread_worker

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
CLOSED = "\n</think>\n\n"
CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
CALL += "</function>\n</tool_call>"
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}
RESPONSES = "/v1/responses"
WATCHFUL = with_constants({"responses.stored_events._QUIET_SECONDS": 0.5})


@pytest.fixture(scope="module")
def site(server):
    model = Says("")
    with (
        thread_worker(server.url, "thinker", "--reply-ttl", 500, load=acting(model)) as bus,
        thread_worker(server.url, "counter", "--max-new-tokens", 15_000, load=scripted()) as other,
        gateway("--queue", bus.queue, "--queue", other.queue, bus=bus, command=WATCHFUL) as address,
        connect(address) as client,
    ):
        yield SimpleNamespace(model=model, bus=bus, address=address, api=client.responses)


def test_the_events_of_thinking_text_and_a_call(site):
    site.model.text = f"Hm.{CLOSED}Ok{CALL}"
    raw = fetch(site.address, RESPONSES, {"input": "Go", "tools": [WEATHER], "stream": True})
    events = [EVENT.validate_python(event) for event in server_sent(raw.text)]
    assert [event.sequence_number for event in events] == list(range(len(events)))

    def item(*middle):
        return ["output_item.added", *middle, "output_item.done"]

    def text(kind, pieces):
        middle = [f"{kind}.delta"] * pieces
        return item("content_part.added", *middle, f"{kind}.done", "content_part.done")

    assert [event.type.removeprefix("response.") for event in events] == [
        "created",
        "in_progress",
        *text("reasoning_text", 3),
        *text("output_text", 2),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]
    final = events[-1].response
    thought, _, call = final.output
    assert (thought.content[0].text, final.output_text) == ("Hm.", "Ok")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    assert final.output == [e.item for e in events if e.type == "response.output_item.done"]
    assert final.usage.output_tokens_details.reasoning_tokens > 0
    assert (
        Response.model_validate_json(fetch(site.address, f"{RESPONSES}/{final.id}").text) == final
    )


def test_three_ways_to_go_on_give_the_model_one_prompt(site):
    site.model.text = f"Hm.{CLOSED}{CALL}"
    first = site.api.create(input="Go", instructions="Old rules.", tools=[WEATHER])
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "-3"}
    asked = {"role": "user", "content": [{"type": "input_text", "text": "Go"}]}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    site.model.text, site.model.prompts = f"So.{CLOSED}Cold.", []
    for way in [
        {"previous_response_id": first.id, "input": [result]},
        {"input": [asked, *first.output, result]},
        {"input": [asked, *references, result]},
    ]:
        second = site.api.create(instructions="New rules.", tools=[WEATHER], **way)
        assert second.output_text == "Cold."
    [prompt] = set(site.model.prompts)
    assert all(part in prompt for part in ("New rules.", "Go", "Hm.", "Oslo", "-3"))
    assert "Old rules." not in prompt
    site.api.create(previous_response_id=second.id, input="And now?")
    assert all(part in site.model.prompts[-1] for part in ("Go", "-3", "Cold.", "And now?"))


def test_what_is_kept_and_for_how_long(site):
    site.model.text = f"{CLOSED}Yes."
    kept, unkept = (site.api.create(input="Go", store=store) for store in (True, False))
    assert 400 < site.bus.redis.ttl(site.bus.key(f"gateway:response:{kept.id}")) <= 500
    assert site.api.retrieve(kept.id) == kept
    site.api.delete(kept.id)
    for name in kept.id, unkept.id, "resp_é":
        with pytest.raises(openai.NotFoundError):
            site.api.retrieve(name)
        with pytest.raises(openai.NotFoundError, match="not stored, or has expired"):
            site.api.create(input="Go", previous_response_id=name)


def test_a_response_that_is_cut_short(site):
    response = site.api.create(model="counter", input="count 9", max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (response.output_text, response.output[0].status) == ("0 1", "incomplete")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (
            {"tools": [{"type": "web_search"}], "tool_choice": "required"},
            "the tool web_search is not supported",
        ),
        ({"tool_choice": {"type": "file_search"}}, "the tool file_search is not supported"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"input": []}, "input is required"),
        ({"input": [{}]}, "needs a role, a type or an id"),
        ({"input": [{"type": "computer_call"}]}, "computer_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"type": "function_call", "name": 7}]}, "function.name"),
        ({"input": "x" * 20_000}, "context_length_exceeded"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"background": True, "store": False}, "must be stored"),
        ({"background": True, "temperature": -1}, "temperature"),
    ],
    ids=range(12),
)
def test_refusals(site, body, problem, stream):
    before = site.bus.redis.keys(site.bus.key("gateway:*"))
    response = fetch(site.address, RESPONSES, {"input": "Go", "stream": stream} | body)
    assert (response.status, problem in response.text) == (400, True), response.text
    assert len(site.bus.redis.keys(site.bus.key("gateway:*"))) == len(before)


def test_a_background_response_is_cancelled_or_fails(site):
    slow = site.api.create(model="counter", input="slow 3000", background=True)
    assert slow.status == "queued"
    wait_until(lambda: site.api.retrieve(slow.id).output_text)
    with pytest.raises(openai.BadRequestError, match="has not ended"):
        site.api.create(input="Go", previous_response_id=slow.id)
    cancelled = site.api.cancel(slow.id)
    assert cancelled.status == "cancelled"
    assert counted(3000).startswith(cancelled.output_text)

    long = site.api.create(model="counter", input="x" * 20_000, background=True)
    *_, last = server_sent(fetch(site.address, f"{RESPONSES}/{long.id}?stream=true").text)
    failed = EVENT.validate_python(last).response
    assert (failed.status, failed.error.code) == ("failed", "invalid_prompt")


@pytest.mark.extended
def test_a_background_response_outlives_its_worker_and_its_gateway(server):
    bus = Bus(server.url)
    flags = *bus.flags, "--lease", 1
    with (
        ProcessWorker(*flags) as worker,
        doomed_gateway(bus=bus) as first,
        connect(first.address) as client,
    ):
        worker.ready()
        stream = client.responses.create(input="slow 300", background=True, stream=True)
        seen = list(islice(stream, 20))
    name = seen[0].response.id
    assert "finish_reason" not in bus.stored(name)[-1]

    with (
        ProcessWorker(*flags) as successor,
        gateway(bus=bus) as address,
        connect(address) as client,
    ):
        successor.ready().hurry()
        seen += client.responses.retrieve(name, stream=True, starting_after=19)
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        deltas = [event.delta for event in seen if event.type == "response.output_text.delta"]
        assert "".join(deltas) == client.responses.retrieve(name).output_text == counted(300)
        with client.responses.stream(response_id=name, starting_after=19) as helper:
            assert helper.get_final_response().output_text == counted(300)


def test_a_result_moves_to_its_record_without_a_reader(site):
    site.model.text = f"{CLOSED}Yes."
    streamed = list(site.api.create(input="Go", stream=True))
    unread = site.api.create(input="Go", background=True)
    wait_until(lambda: not site.bus.redis.exists(site.bus.key("gateway:open-responses")))
    wait_until(lambda: not replies(site.bus))  # so nothing that deletes replies can harm these
    assert site.api.retrieve(unread.id).output_text == "Yes."
    assert list(site.api.retrieve(streamed[0].response.id, stream=True)) == streamed


def test_a_response_whose_reply_has_gone_is_not_waited_for(server):
    bus = Bus(server.url)
    with gateway("--wait-for-worker", bus=bus) as address, connect(address) as client:
        gone = client.responses.create(input="Go", background=True)
        assert client.responses.retrieve(gone.id).status == "queued"
        [(entry, _)] = bus.redis.xrange(bus.key("requests"))
        bus.submit(text="someone else's, which keeps the queue from being empty")
        bus.redis.xdel(bus.key("requests"), entry)
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone.id)
        with pytest.raises(openai.APIError, match="has expired"):
            list(client.responses.retrieve(gone.id, stream=True))


def test_another_model_begins_a_response_again_unless_it_was_streamed(server):
    bus = Bus(server.url)
    flags = *bus.flags, "--max-new-tokens", 15_000
    with gateway(bus=bus) as address, connect(address) as client:
        with thread_worker(server.url, *flags, load=scripted(digest="old")):
            unread = client.responses.create(input="slow 3000", background=True)
            with client.responses.create(input="slow 3000", background=True, stream=True) as stream:
                read = next(stream).response
                assert any(event.type == "response.output_text.delta" for event in stream)
            wait_until(lambda: bus.stored(unread.id))
        with thread_worker(server.url, *flags, load=scripted(lambda _: "anew", digest="new")):
            wait_until(lambda: not bus.redis.exists(bus.key("gateway:open-responses")))
        assert client.responses.retrieve(unread.id).output_text == "anew"
        failed = client.responses.retrieve(read.id)
        assert (failed.status, failed.error.code) == ("failed", "server_error")
        assert counted(3000).startswith(failed.output_text)
    assert replies(bus) == []


def test_a_response_whose_caller_has_left_is_stored_as_cancelled(site):
    with site.api.create(model="counter", input="slow 3000", stream=True) as stream:
        name = next(stream).response.id
        follower = site.api.retrieve(name, stream=True)
    final = list(follower)[-1].response
    assert (final.status, counted(3000).startswith(final.output_text)) == ("cancelled", True)
    stored = site.api.retrieve(name)
    assert (stored.status, final.output_text.startswith(stored.output_text)) == ("cancelled", True)


def test_a_response_of_a_newer_format_is_refused(site):
    newer = json.dumps({"format": FORMAT + 1, "head": "of another shape"})
    site.bus.redis.set(site.bus.key("gateway:response:resp_newer"), newer)
    for use in site.api.retrieve, site.api.cancel, site.api.delete:
        with pytest.raises(openai.BadRequestError, match="newer llmbus wrote this response"):
            use("resp_newer")


def test_a_small_request_cannot_stand_for_a_huge_one(site):
    reference = {"id": site.api.create(input="Go").output[-1].id}
    with pytest.raises(openai.NotFoundError, match="names it twice"):
        site.api.create(input=[reference, reference])
    parts = [{"role": "user", "content": ["a"] * 600_000}]
    assert fetch(site.address, RESPONSES, {"input": parts}).status == 413
