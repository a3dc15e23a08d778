"""Messages as people send them. None goes unanswered."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmbus.protocol import Request
from llmbus.protocol.requests import MAX_MESSAGE_BYTES
from tests.support.scripted import scripted
from tests.support.workers import thread_worker

CLEAN = '{"text": "say café\\nau lait", "history": "", "turns": 2}'


@pytest.fixture(scope="module", params=["", "durable"], ids=["no queue", "with a queue"])
def bus(server, request):
    flags = [] if request.param else ["--queue", ""]
    with thread_worker(server.url, *flags, "--max-context", 4096, load=scripted()) as bus:
        yield bus


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        (CLEAN + "\r\n").encode(),
        CLEAN.replace("\\n", "\n").encode(),
        CLEAN.replace("2", '"2"').encode(),
        CLEAN.replace("2", "2.0").encode(),
        CLEAN.replace('""', "null").encode(),
        CLEAN.replace("text", "Text").encode(),
        CLEAN.replace("{", '{"maxTokens": "99", "stop": null, "stream": "false", ').encode(),
    ],
)
def test_ordinary_variations_get_the_same_reply(bus, data):
    clean = bus.ask(CLEAN.encode())
    assert (clean["text"], clean["turns"]) == ("café\nau lait", 3)
    assert bus.ask(data) == clean


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"Hello there", "not JSON"),
        (b"", "not JSON"),
        (b'["text"]', "not a list"),
        (b'{"id": "x", "text": 5}', "text must be a string, got 5"),
        (b'{"id": "x", "text": "\xff\x80"}', "not UTF-8"),
        (b"[" * 10_000, "nested more than 64"),
        (b'{"id": "x", "metadata": ' + b"[" * 64 + b"]" * 64 + b"}", "nested more than 64"),
        (b'{"id": "x", "text": "a",}', "not JSON"),
        (b'{"id": "x", "text": "a", "temperature": -1}', "temperature must be a number from 0"),
        (b'{"text": "a", "temperature": NaN}', "NaN"),
        (b'{"text": "a", "top_p": "nan"}', "top_p must be"),
        (b'{"text": "a", "prompt": "b"}', "only one of text and prompt"),
        (b'{"text": "a", "max_tokens": 1, "max_new_tokens": 2}', "given twice"),
        (b'{"messages": [{"content": "a"}]}', "messages[0]"),
        (b'{"text": "a", "stop": [""]}', "stop[0]"),
        (b'{"text": "a", "n": 33}', "up to 32"),
        (b'{"id": "' + b"x" * 257 + b'"}', "1 to 256 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_names_its_cause_and_harms_no_other(bus, data, cause):
    reply = bus.ask(data)
    assert (reply["text"], reply["error"]["code"]) == ("", "bad_request")
    assert cause in reply["error"]["message"]
    assert '{"text": "Hello"}' in reply["error"]["message"]
    assert reply.get("id") == ("x" if b'"id": "x"' in data else None)
    assert "finish_reason" not in reply
    assert bus.ask(text="say next")["text"] == "next"


def test_half_an_emoji_is_answered(bus):
    assert bus.ask(b'{"text": "say hi \\ud83d", "metadata": "\\udc00"}')["metadata"] == "\ufffd"


def test_an_unknown_field_is_named_with_the_nearest_known_one(bus):
    assert 'field "promt" was ignored; did you mean "prompt"' in bus.ask(promt="hi")["warnings"][0]
    reply = bus.ask(text="say hi", temprature=0)
    assert reply["text"] == "hi" and '"temperature"' in reply["warnings"][0]


def test_an_overflow_gives_both_counts_and_hands_the_conversation_back(bus):
    bus.publish({"text": "word " * 20_000, "history": "kept", "turns": 3, "metadata": [1]})
    bus.publish({"text": "Hi"})
    overflow, answer = bus.receive_all(2)
    assert overflow["error"]["code"] == "context_overflow"
    assert "100023 tokens, and the context holds 4096" in overflow["error"]["message"]
    assert (overflow["history"], overflow["turns"], overflow["metadata"]) == ("kept", 3, [1])
    assert answer["text"] == "Hi"


def test_a_message_over_the_limit_is_refused_with_its_id(bus):
    reply = bus.ask(text="x" * MAX_MESSAGE_BYTES, id="big")
    assert (reply["id"], reply["error"]["code"]) == ("big", "too_large")


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "function", "name", "1"]), inner)
    ),
    max_leaves=6,
)
fields = st.sampled_from([name for name in Request.__struct_fields__ if name != "timeout"])


@settings(max_examples=200)
@given(st.dictionaries(fields, values, max_size=3), st.sampled_from([{}, {"text": "a"}]))
def test_any_fields_with_any_values_get_a_considered_reply(bus, message, base):
    reply = bus.ask(json.dumps(base | message | {"num_beams": None, "echo": None}).encode())
    assert ("error" in reply) != ("finish_reason" in reply)
    assert reply.get("error", {}).get("code") != "internal"


def test_unknown_fields_are_named_inside_messages_and_tools(start):
    messages = [{"role": "user", "contents": "hi", "audio": None}]
    tools = [{"function": {"name": "f", "params": {}}}]
    assert start().ask(messages=messages, tools=tools)["warnings"] == [
        'unknown field "messages[0].contents" was ignored; did you mean "content"?',
        'unknown field "tools[0].function.params" was ignored; did you mean "parameters"?',
    ]
