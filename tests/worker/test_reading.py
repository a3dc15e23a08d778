"""Reading a message: its limits at their edges, its metadata, and the id of a broken one."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmbus.protocol import Request, parsing, read_request, splitting
from llmbus.protocol.requests import MAX_MESSAGE_BYTES

USER = {"role": "user", "content": "a"}


def read(message):
    return read_request(json.dumps(message).encode())


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


# By name: the limit, the error beyond it, and a message that has so many.
EDGES = {
    "bytes": (4 << 20, "too_large", lambda n: {"text": "x" * (n - len('{"text": ""}'))}),
    "depth": (64, "bad_request", lambda n: {"metadata": nested(n - 1)}),
    "fields": (1000, "too_large", lambda n: dict.fromkeys(map(str, range(n)))),
    "containers": (100_000, "too_large", lambda n: {"x": [[]] * (n - 1), "text": "[{"}),
    "strings": (500_000, "too_large", lambda n: {"x": ['"'] * n}),
    "id": (256, "bad_request", lambda n: {"id": "é" * n}),
    "adapter": (256, "bad_request", lambda n: {"adapter": "a" * n}),
    "reply_to": (1024, "bad_request", lambda n: {"reply_to": "a" * n}),
    "messages": (10_000, "bad_request", lambda n: {"messages": [USER] * n}),
    "stop words": (64, "bad_request", lambda n: {"stop": ["a"] * n}),
    "a stop word": (256, "bad_request", lambda n: {"stop": "a" * n}),
    "n": (32, "bad_request", lambda n: {"n": n}),
    "beams": (32, "bad_request", lambda n: {"num_beams": n}),
    "biases": (4096, "bad_request", lambda n: {"logit_bias": dict.fromkeys(range(n), 1)}),
    "choices": (1024, "bad_request", lambda n: {"choices": ["a"] * n}),
    "score": (1024, "bad_request", lambda n: {"score": ["a"] * n}),
    "tools": (512, "bad_request", lambda n: {"tools": [{"function": {"name": "f"}}] * n}),
    "variables": (
        256 << 10,
        "bad_request",
        lambda n: {"chat_template_kwargs": {"": "a" * (n - 8)}},
    ),
    "priority": (10**6, "bad_request", lambda n: {"priority": -n}),
}


@pytest.mark.parametrize("name", EDGES)
def test_each_limit_at_its_edge(name):
    most, code, message = EDGES[name]
    assert read(message(most)).error is None
    assert read(message(most + 1)).error.code == code


def test_a_message_with_too_much_in_it_is_answered_at_its_own_address():
    message = {"x": [[]] * 60_000, "id": 7, "reply_to": "out:me", "y": [[]] * 60_000}
    incoming = read(message)
    assert "120,002 lists and objects" in incoming.error.message
    assert (incoming.request.id, incoming.request.reply_to) == (7, "out:me")


def test_metadata_stays_bytes_and_counts_against_no_limit_but_the_size():
    brackets = b"[" + b"[[[[]]]]," * (MAX_MESSAGE_BYTES // 9 - 9) + b"0]"
    incoming = read_request(b'{"text": "hi", "metadata": %b}' % brackets)
    assert incoming.error is None and incoming.request.metadata == msgspec.Raw(brackets)


@pytest.mark.parametrize("number", ["1e999", "-1.5E+400", "9" * 5000, "9" * 400 + ".0"], ids=len)
def test_metadata_holds_no_number_that_would_fail_the_replys_readers(number):
    message = '{"id": "a", "metadata": {"k\\"": ["4e1234", {}, true, %s]}}'
    refused = read_request((message % number).encode())
    assert (refused.request.id, refused.request.metadata) == ("a", None)
    assert "a number that cannot be read" in refused.error.message
    for fine in f'"{number}"', "1.7e308", "9" * 400:
        assert read_request((message % fine).encode()).error is None


texts = st.text('"\\[]{}\n\x00é\ud83d a', max_size=6)
values = st.recursive(texts, lambda v: st.lists(v) | st.dictionaries(texts, v), max_leaves=9)


def count(value):
    """Containers and strings."""
    if isinstance(value, str):
        return 0, 1
    parts = [count(v) for v in ([*value, *value.values()] if isinstance(value, dict) else value)]
    return 1 + sum(part[0] for part in parts), sum(part[1] for part in parts)


@given(values, st.integers(1, 9))
def test_what_is_inside_a_string_misleads_no_count_and_no_repair(value, block):
    written = json.dumps(value)
    raw_newlines = written.replace("\\\\", "\\u005c").replace("\\n", "\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splitting, "_BLOCK_BYTES", block)
        assert splitting.count([msgspec.Raw(written)]) == count(value)
        [found] = splitting.split(f'{{"a": {raw_newlines}}}'.encode()).values()
    assert json.loads(bytes(found)) == json.loads(json.dumps(value).replace("\\ud83d", "\\ufffd"))


NESTED = '"metadata":{"id":"user7"}'


@pytest.mark.parametrize("padding", [0, 10_000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ('{NESTED,"text":"PAD","id":"a1",}', "a1"),
        ('{NESTED,"id":"a1","text":"PAD",}', "a1"),
        ('{"id":"a1","text":"PAD",NESTED}}', "a1"),
        ('{NESTED,"id":"a1","text":"PAD', "a1"),
        ('{"text":"5" PAD",NESTED,"id":"a1"}', "a1"),
        ('```json\n{"id":"a1","text":"PAD"}\n```', "a1"),
        ('{"m":[' + '{"id":"call"},' * 20 + '0],"id":"a1","text":"PAD",}', "a1"),
        ('{"text":"PAD",NESTED,}', None),
        ('{"text":"PAD",NESTED', None),
        ('NESTED,"text":"PAD"}', None),
        ('{"text":"PAD"},NESTED}', None),
        ('{"text":"PAD "}" b",NESTED}', None),
        ('{"metadata":"id":"user7"},"text":"PAD"}', None),
    ],
)
def test_a_broken_message_never_gets_a_nested_id(message, expected, encoding, padding):
    text = message.replace("NESTED", NESTED).replace("PAD", "x" * padding)
    incoming = read_request(text.encode(encoding))
    assert (incoming.error.code, incoming.request.id) == ("bad_request", expected)


def test_nor_does_one_that_is_too_large_to_parse():
    text, metadata = {"text": "x" * MAX_MESSAGE_BYTES}, {"metadata": {"id": "user7"}}
    assert read(metadata | text).request.id is None
    assert read(text | metadata).request.id is None
    assert read(metadata | {"id": "a1"} | text).request.id == "a1"
    assert read(text | {"id": "a1"} | metadata).request.id == "a1"


@pytest.mark.parametrize("name", Request.__struct_fields__)
def test_no_odd_value_is_a_fault_of_the_reader(name):
    for value in ("null", "NULL", "nan", "", "{}", "[]", {}, [], [None], {"": None}, -1, True):
        error = read({"text": "hi", name: value}).error
        assert error is None or error.code == "bad_request"


def test_a_fault_of_the_reader_fails_only_its_request(start, monkeypatch):
    bus = start()
    monkeypatch.setattr(parsing, "check_variables", lambda *_: 1 / 0)
    name = bus.submit(id="a", text="hi", chat_template_kwargs={"x": 1})
    assert bus.result(name)["error"]["code"] == "internal"
    assert bus.result(bus.submit(text="say next"))["text"] == "next"
