import json
from types import SimpleNamespace

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.commands import gateway, with_constants
from tests.support.scripted import counted, scripted
from tests.support.servers import free_port, wait_until
from tests.support.web import connect, fetch, replies, send, user
from tests.support.workers import thread_worker

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as openai calls completions

CHAT = "/v1/chat/completions"
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def site(server):
    flags = "--max-new-tokens", 15_000
    with (
        thread_worker(server.url, "first-model", *flags, load=scripted()) as bus,
        thread_worker(server.url, "second-model", load=scripted(lambda _: "second")) as other,
        gateway("--queue", bus.queue, "--queue", other.queue, bus=bus) as address,
        connect(address) as client,
    ):

        def chat(text, **options):
            options = {"model": "first-model"} | options
            return client.chat.completions.create(messages=user(text), **options)

        yield SimpleNamespace(bus=bus, other=other, address=address, client=client, chat=chat)


def test_chat(site):
    answer = site.chat("say héllo", user="someone", extra_body={"top_k": 3})
    [choice] = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "héllo")
    assert (answer.object, answer.model) == ("chat.completion", "first-model")
    assert (choice.finish_reason, answer.usage.completion_tokens) == ("stop", 7)
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + 7

    short = site.chat("count 9", max_completion_tokens=3, n=2).choices
    assert [(c.index, c.message.content, c.finish_reason) for c in short] == [
        (index, "0 1", "length") for index in range(2)
    ]
    assert site.chat("count 9", stop=["4"]).choices[0].message.content == "0 1 2 3 "


def test_the_stream_helper(site):
    options = {"n": 2, "stream_options": {"include_usage": True}, "model": "first-model"}
    with site.client.chat.completions.stream(messages=user("slow 9"), **options) as stream:
        assert sum(event.type == "content.delta" for event in stream) > 2
        final = stream.get_final_completion()
    assert [(c.message.role, c.message.content) for c in final.choices] == [
        ("assistant", counted(9))
    ] * 2
    assert final.usage.completion_tokens == 2 * (len(counted(9)) + 1)

    raw = fetch(site.address, CHAT, {"messages": user("say a\u2028b"), "stream": True})
    assert raw.headers["content-type"].startswith("text/event-stream")
    assert raw.text.endswith("data: [DONE]\n\n")
    assert all(line.startswith("data: ") for line in raw.text.splitlines() if line)


def test_tools_there_and_back(site):
    calls = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo}", "Nîmes")]
    text = "say " + "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls)
    options = {"messages": user(text), "tools": [WEATHER], "model": "first-model"}
    plain = site.client.chat.completions.create(**options).choices[0]
    state = ChatCompletionStreamState()
    for chunk in site.client.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    streamed = state.get_final_completion().choices[0]
    for choice in (plain, streamed):
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        found = [
            (c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls
        ]
        assert found == [(call["name"], call["arguments"]) for call in calls]
    assert (
        len(
            site.chat(text, tools=[WEATHER], parallel_tool_calls=False)
            .choices[0]
            .message.tool_calls
        )
        == 1
    )

    result = {"role": "tool", "tool_call_id": plain.message.tool_calls[0].id, "content": "sunny"}
    options["messages"] += [plain.message, result]
    assert "sunny" in site.client.chat.completions.create(**options).choices[0].message.content


def test_completions(site):
    prompts = [f"<|im_start|>user\nsay {word}<|im_end|>" for word in ("a", "b")]
    options = {"model": "first-model", "prompt": prompts, "n": 2, "echo": True}
    expected = [prompts[0] + "a"] * 2 + [prompts[1] + "b"] * 2
    answer = site.client.completions.create(**options)
    assert [(c.index, c.text) for c in answer.choices] == list(enumerate(expected))
    texts = [""] * 4
    for chunk in site.client.completions.create(stream=True, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected
    by_ids = site.client.completions.create(
        model="first-model", prompt=[104, 105], echo=True, max_tokens=0
    )
    assert (by_ids.choices[0].text, by_ids.usage.prompt_tokens) == ("hi", 2)


def test_queues_and_adapters_are_models(site):
    names = [model.id for model in site.client.models.list()]
    assert names == ["first-model", "base", "second-model", f"{site.other.queue}:base"]
    assert site.client.models.retrieve("second-model").object == "model"
    for name in ("second-model", site.other.queue, names[-1]):
        assert site.chat("hi", model=name).choices[0].message.content == "second"
    with pytest.raises(openai.NotFoundError, match="choose from first-model"):
        site.chat("hi", model="gpt-4")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ({"messages": []}, 400, "bad_request"),
        ({"messages": [5]}, 400, "bad_request"),
        ({"temperature": -1}, 400, "bad_request"),
        ({"n": "many"}, 400, "bad_request"),
        ({"model": "\ud83d"}, 404, "model_not_found"),
        ({"response_format": {"type": "json_schema"}}, 400, "bad_request"),
        ({"audio": {}}, 400, "unsupported"),
        ({"id": "someone-elses"}, 400, "unsupported"),
        ({"messages": user([{"type": "input_audio"}])}, 400, "unsupported"),
        ({"messages": user("x" * 20_000)}, 400, "context_length_exceeded"),
    ],
    ids=range(10),
)
def test_refusals_have_their_status_and_shape(site, body, status, code, stream):
    response = fetch(site.address, CHAT, {"messages": user("hi"), "stream": stream} | body)
    error = json.loads(response.text)["error"]
    assert (response.status, error["code"]) == (status, code)
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHAT, b"hello", 400),
        (CHAT, b"[" * 100_000, 400),
        (CHAT, b"\xff", 400),
        (CHAT, b" " * ((32 << 20) + 1), 413),
        (CHAT, {"messages": user("a" * (4 << 20))}, 413),
        ("/v1/completions", b" " * ((4 << 20) + 1), 413),
        (CHAT, None, 405),
        ("/v1/completions", {"prompt": [["a"]]}, 400),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, 400),
        ("/v1/images/generations", {}, 404),
    ],
    ids=range(10),
)
def test_bad_bodies_and_paths(site, path, body, status):
    response = fetch(site.address, path, body)
    assert response.status == status
    assert json.loads(response.text)["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_cancels(site, stream):
    redis, requests = site.bus.redis, site.bus.key("requests")
    link = send(site.address, CHAT, {"messages": user("slow 3000"), "stream": stream})
    wait_until(lambda: redis.xlen(requests))
    if stream:
        with link.getresponse() as response:
            assert response.readline().startswith(b"data: ")
    link.close()
    wait_until(lambda: not redis.xlen(requests), 30)  # the whole answer would take over a minute
    assert (site.bus.leftovers(), replies(site.bus)) == ([], [])


def test_an_error_in_mid_stream_is_raised(site):
    stream = site.chat("slow 3000", stream=True)
    [(_, fields)] = site.bus.redis.xrange(site.bus.key("requests"))
    site.bus.submit(op="cancel", id=json.loads(fields[b"json"])["id"])
    with pytest.raises(openai.APIError, match="cancelled"):
        list(stream)


def test_without_a_key_other_sites_are_kept_out(site):
    assert fetch(site.address, "/status", Origin=site.address).status == 200
    assert fetch(site.address, "/status", Host="localhost:1").status == 200
    assert fetch(site.address, "/status", Origin="http://other.test").status == 403
    assert fetch(site.address, "/status", Host="other.test").status == 403


def test_the_host_is_checked_on_all_addresses_too(site):
    hosts = {"localhost:1": 200, "10.1.2.3:8000": 200, "[fd00::1]:8000": 200, "Gateway:8000": 200}
    hosts |= {"gateway.other.test": 403, "other": 403, "127.0.0.1.other.test": 403}
    with gateway("--host", "0.0.0.0", bus=site.bus, LLMBUS_ALLOW_HOST="gateway b") as bound:
        address = bound.replace("0.0.0.0", "127.0.0.1")
        assert {host: fetch(address, "/metrics", Host=host).status for host in hosts} == hosts
        assert "--allow-host" in fetch(address, "/status", Host="other").text
        assert fetch(address, "/health", Host="other").status == 200


def test_the_key_and_the_limits(start):
    bus = start("--max-new-tokens", 15_000)
    with gateway("--max-requests", 1, bus=bus, LLMBUS_API_KEY="secret") as address:
        assert [fetch(address, path).status for path in ("/", "/health", "/status")] == [
            200,
            200,
            401,
        ]
        assert fetch(address, "/status", Host="any.test", **{"x-api-key": "secret"}).status == 200
        with connect(address, "wrong") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        with connect(address, "secret") as client:
            options = {"model": bus.queue, "messages": user("slow 3000"), "stream": True}
            with client.chat.completions.create(**options):
                with pytest.raises(openai.RateLimitError) as failure:
                    client.chat.completions.create(**options)
                assert failure.value.response.headers["retry-after"] == "1"


def test_a_full_queue_is_429_and_a_late_reply_504(start):
    bus = start("--max-batch", 1, "--max-waiting", 1, "--max-new-tokens", 15_000)
    bus.submit(text="slow 3000")
    with gateway("--timeout", 2, bus=bus) as address:
        late = fetch(address, CHAT, {"messages": user("hi")})
        assert (late.status, late.headers["x-should-retry"]) == (504, "false")
        wait_until(lambda: bus.redis.xlen(bus.key("requests")) == 1)
        bus.submit(text="slow 3000")
        assert fetch(address, CHAT, {"messages": user("hi")}).status == 429


@pytest.mark.parametrize(
    "code", ["no_worker", pytest.param("bus_unavailable", marks=pytest.mark.extended)]
)
def test_503(server, code):
    url = server.url if code == "no_worker" else f"redis://127.0.0.1:{free_port()}"
    with gateway("--redis-url", url, "--queue", "unserved", LLMBUS_API_KEY="") as address:
        response = fetch(address, CHAT, {"model": "any", "messages": user("hi"), "stream": True})
        assert (response.status, json.loads(response.text)["error"]["code"]) == (503, code)
        assert fetch(address, "/health").status == 200


def test_the_page_is_self_contained_and_writes_no_markup(site):
    page = fetch(site.address, "/")
    policy = page.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert policy.count("sha256-") == 2
    assert "innerHTML" not in page.text and "require-trusted-types-for" in policy


def sent(site, body):
    """The request that a body becomes."""
    link = send(site.address, CHAT, {"messages": user("slow 3000")} | body)
    [(_, fields)] = wait_until(lambda: site.bus.redis.xrange(site.bus.key("requests")))
    link.close()
    wait_until(lambda: not site.bus.redis.xlen(site.bus.key("requests")))
    return json.loads(fields[b"json"])


def test_hints_are_accepted_and_other_kinds_of_text_are_read(site):
    hints = {"verbosity": "low", "prediction": {"type": "content", "content": "a"}}
    parts = [{"type": "output_text", "text": "say a"}, {"type": "refusal", "refusal": "b"}]
    answer = site.chat(parts, prompt_cache_options={"mode": "implicit"}, **hints)
    assert answer.choices[0].message.content == "a\nb"


def test_allowed_tools_narrow_the_offer(site):
    other = {"type": "function", "function": {"name": "other"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [other]}}
    request = sent(site, {"tools": [WEATHER, other], "tool_choice": choice})
    assert (request["tools"], request["tool_choice"]) == ([other], "auto")


def test_functions_are_answered_in_their_own_form(site):
    messages = user('say <tool_call>{"name": "weather", "arguments": {"a": 1}}</tool_call>')
    options = {"model": "first-model", "functions": [WEATHER["function"]]}
    with site.client.chat.completions.stream(messages=messages, **options) as stream:
        streamed = stream.get_final_completion()
    for answer in streamed, site.client.chat.completions.create(messages=messages, **options):
        [choice] = answer.choices
        called = choice.message.function_call
        assert (choice.finish_reason, called.name, called.arguments) == (
            "function_call", "weather", '{"a": 1}',
        )  # fmt: skip
    messages += [choice.message, {"role": "function", "name": "weather", "content": "sunny"}]
    again = site.client.chat.completions.create(messages=messages, **options)
    assert "sunny" in again.choices[0].message.content


def test_one_id_from_the_caller_to_the_log(site, caplog):
    caplog.set_level("INFO", "llmbus.requests")
    answer = site.chat("hi")
    assert answer._request_id == answer.id
    wait_until(lambda: answer.id in [getattr(r, "facts", {}).get("id") for r in caplog.records])


def test_a_mistyped_model_is_404_beside_a_queue_without_a_worker(site, server):
    with thread_worker(server.url, "gone-model", load=scripted()) as gone:
        pass
    queues = "--queue", site.bus.queue, "--queue", gone.queue, "--queue", "never-served"
    with gateway(*queues, bus=site.bus) as address:
        for model, status in ("frist-model", 404), ("gone-model", 503), ("never-served", 503):
            assert fetch(address, CHAT, {"model": model, "messages": user("hi")}).status == status


def test_a_stream_that_waits_is_kept_alive(start):
    bus = start("--max-batch", 1, "--max-new-tokens", 15_000)
    first = bus.submit(text="slow 3000")
    with gateway(bus=bus, command=with_constants({"sse.QUIET_SECONDS": 0.1})) as address:
        link = send(address, CHAT, {"messages": user("say at last"), "stream": True})
        with link.getresponse() as response:
            assert (response.status, response.readline()) == (200, b": keep-alive\n")
            bus.submit(op="cancel", id=first)
            lines = [line[6:] for line in response if line.startswith(b"data: {")]
        deltas = [json.loads(line)["choices"][0]["delta"] for line in lines]
        assert "".join(delta.get("content", "") for delta in deltas) == "at last"


@pytest.mark.extended
def test_a_reader_that_never_reads_loses_its_place_at_the_timeout(start):
    bus = start("--max-new-tokens", 15_000, "--served-model-name", "m" * 256)
    with gateway("--max-requests", 1, "--timeout", 4, bus=bus) as address:
        link = send(address, CHAT, {"messages": user("count 3000"), "n": 4, "stream": True})
        wait_until(lambda: fetch(address, "/v1/models").status == 429)
        wait_until(lambda: fetch(address, "/v1/models").status == 200, 30)
        link.close()
