import json
import re
import unicodedata
from datetime import date
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from tokenizers import normalizers

from llmbus import Client
from llmbus.backends.choose import load_model
from tests.support.actors import Says, acting, tokenizer_for
from tests.support.models import CHATML, DEVICE, save_tiny, tiny_tokenizer


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SHORT = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(ok={"type": "boolean"}),
    record(label={"enum": ["bug", "feature", "größe", 3, None]}),
    record(größe=DIGIT, 名前=SHORT),
    record(age={"type": "integer", "minimum": -17, "exclusiveMaximum": 120}),
    record(n={"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 500}),
    record(a=record(b=record(c={"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4}))),
    record(home={"$ref": "#/$defs/p"}, work={"$ref": "#/$defs/p"})
    | {"$defs": {"p": record(x=DIGIT)}},
    {"anyOf": [record(kind={"const": "a"}, v=DIGIT), record(kind={"const": "b"}, v=SHORT)]},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    {"type": "array", "prefixItems": [DIGIT, {"type": ["null", "boolean"]}], "items": False},
    record(day={"type": "string", "format": "date"}),
    record(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
]


def test_every_sample_of_a_random_model_passes_the_validator(babbler):
    requests = [
        {"text": "x", "json_schema": schema, "seed": seed, "max_tokens": 600, "temperature": 2}
        for seed in range(17)
        for schema in SCHEMAS
    ]
    replies = babbler.ask_all(requests)
    for request, reply in zip(requests, replies, strict=True):
        assert reply.get("finish_reason") == "stop", (request, reply)
        checker = jsonschema.FormatChecker()
        jsonschema.validate(
            json.loads(reply["text"]), request["json_schema"], format_checker=checker
        )
    assert len(replies) >= 200 and len({reply["text"] for reply in replies}) > 100


def test_every_kind_of_constraint_in_one_batch_on_the_real_model(smol):
    lark = 'start: "I say " WORD "!"\nWORD: /[a-z]{2,5}/'
    gbnf = 'root ::= "(" [0-9] ")"'
    choices = ['a "quoted" one', "b\\n|.*", "鱻"]
    kinds = [{"regex": r"\d{3}-\d\d"}, {"grammar": lark}, {"grammar": gbnf}, {"choices": choices}]
    kinds += [{"json_schema": schema} for schema in SCHEMAS[:9]]
    replies = smol.ask_all({"text": "Describe Ann.", "temperature": 0.8} | kind for kind in kinds)
    texts = [reply["text"] for reply in replies]
    for text, pattern in zip(texts, [r"\d{3}-\d\d", "I say [a-z]{2,5}!", r"\(\d\)"], strict=False):
        assert re.fullmatch(pattern, text)
    assert texts[3] in choices
    for text, schema in zip(texts[4:], SCHEMAS, strict=False):
        jsonschema.validate(json.loads(text), schema)


def test_an_empty_schema_is_any_json(smol):
    reply = smol.ask(text="Give me a JSON object with one key, name. No prose.", json_schema={})
    assert reply["finish_reason"] == "stop"
    json.loads(reply["text"])


@pytest.mark.parametrize(
    ("forced", "fields", "expected"),
    [
        ("the morning train", {"stop": "ning tr"}, "the mor"),
        ("red green blue pink", {"stop": "pink elephant"}, "red green blue pink"),
        ("ok 🦒 鱻 end", {}, "ok 🦒 鱻 end"),
        ("🦒", {"max_tokens": 1}, ""),
    ],
)
def test_stop_words_and_characters_that_cut_real_tokens(smol, forced, fields, expected):
    assert smol.stream(text="Hi", regex=forced, **fields)[1]["text"] == expected


def test_whitespace_is_bounded(babbler):
    bias = dict.fromkeys(tiny_tokenizer().encode(" \n\t\r"), 20)
    schema = SCHEMAS[0] | {
        "x-guidance": {"whitespace_flexible": True, "whitespace_pattern": r"\s+"}
    }
    for each in (SCHEMAS[0], schema):
        reply = babbler.ask(text="x", json_schema=each, logit_bias=bias, max_tokens=40)
        assert reply["text"] in ('{"ok": true}', '{"ok": false}')


def test_output_cut_by_the_limit_says_length(babbler):
    reply = babbler.ask(text="x", json_schema=SCHEMAS[0], max_tokens=4)
    assert (reply["text"], reply["finish_reason"]) == ('{"ok', "length")


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "unsupported", "uniqueItems"),
        ({"json_schema": {"not": {"type": "string"}}}, "unsupported", "not"),
        ({"json_schema": {"oneOf": [DIGIT, {"type": "number"}]}}, "unsupported", "use anyOf"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "bad_request", "missing"),
        ({"json_schema": DIGIT | {"minimum": 10}}, "bad_request", "minimum"),
        ({"regex": "(a"}, "bad_request", "regex"),
        ({"grammar": "start: missing"}, "bad_request", "missing"),
        ({"regex": "a" * 300_000}, "too_large", "regex"),
        ({"regex": "a", "choices": ["b"]}, "bad_request", "only one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_an_error_that_names_it(babbler, fields, code, named):
    error = babbler.ask(text="x", **fields)["error"]
    assert error["code"] == code and named in error["message"], error


def test_tool_choice_constrains_the_call(babbler):
    tools = [
        {"type": "function", "function": {"name": "move", "parameters": SCHEMAS[6]}},
        {"type": "function", "function": {"name": "wait"}},
    ]
    choices = ["required"] * 8 + [{"type": "function", "function": {"name": "move"}}, "wait"]
    request = {"text": "x", "tools": tools, "max_tokens": 200, "temperature": 5}
    replies = babbler.ask_all(
        request | {"tool_choice": c, "seed": i} for i, c in enumerate(choices)
    )
    names = []
    for reply in replies:
        assert (reply["finish_reason"], reply["text"]) == ("tool_calls", ""), reply
        [function] = (call["function"] for call in reply["tool_calls"])
        names.append(function["name"])
        schema = SCHEMAS[6] if function["name"] == "move" else {"const": {}}
        jsonschema.validate(json.loads(function["arguments"]), schema)
    assert set(names[:8]) == {"move", "wait"} and names[8:] == ["move", "wait"]
    assert (
        "one of the tools: move, wait"
        in babbler.ask(tool_choice="x", **request)["error"]["message"]
    )


def test_a_long_chain_of_rules_does_not_overflow_the_stack(babbler):
    rules = "".join(f'r{i}: "a" r{i + 1}\n' for i in range(10_000))
    reply = babbler.ask(text="x", grammar=f'start: r0\n{rules}r10000: "b"', max_tokens=5)
    assert reply["text"] == "aaaaa"
    gbnf = 'root ::= "a"\n' + "".join(f'r{i} ::= "a"\n' for i in range(500))
    assert babbler.ask(text="x", grammar=gbnf)["error"]["code"] == "too_large"


def test_a_tokenizer_larger_than_the_embedding(start, tmp_path):
    folder, tokenizer = save_tiny(tmp_path), tiny_tokenizer()
    tokenizer.add_tokens(["<image>"])
    tokenizer.save_pretrained(folder)
    bus = start(folder, "--device", DEVICE, load=load_model)
    assert bus.ask(prompt="<image>")["error"]["code"] == "bad_request"
    assert bus.ask(text="x", regex="ab")["text"] == "ab"


@pytest.mark.parametrize("dialect", ["mistral", "llama3"])
def test_a_forced_call_in_the_other_dialects(start, tiny_flags, dialect):
    bus = start(*tiny_flags, "--tool-dialect", dialect, load=load_model)
    reply = bus.ask(text="x", tools=[{"function": {"name": "wait"}}], tool_choice="required")
    assert [call["function"] for call in reply["tool_calls"]] == [
        {"name": "wait", "arguments": "{}"}
    ]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Upload(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    id: pydantic.UUID4
    format: Path
    data: bytes
    secret: pydantic.SecretStr


class Day(pydantic.BaseModel):
    day: date


def test_schemas_that_pydantic_writes(start):
    bus = start(load=acting(Says(""), tokenizer_for(CHATML)))
    reply = bus.ask(text="x", json_schema=Upload.model_json_schema(), max_tokens=9000)
    formats = ["path", "binary", "password"]
    assert reply["warnings"] == [f'the format "{name}" is not enforced' for name in formats]
    with Client(bus.url, queue=bus.queue) as client:
        for seed in range(8):
            assert client.parse("x", Upload, seed=seed).id.version == 4


def test_a_class_allows_only_its_own_fields(start):
    bus = start(load=acting(Says('{"day": "2026-01-02"' + ', "a": 1' * 99), tokenizer_for(CHATML)))
    with Client(bus.url, queue=bus.queue) as client:
        assert client.parse("x", Day, max_tokens=50).day == date(2026, 1, 2)


def test_a_constraint_may_spell_added_tokens_and_decomposed_letters(start, tmp_path):
    folder, tokenizer = save_tiny(tmp_path, vocab_size=263), tokenizer_for(CHATML)
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    tokenizer.save_pretrained(folder)
    bus = start(folder, "--device", DEVICE, load=load_model)
    pattern = "<think>[a-z]{3}</think>(yes|no)"
    assert re.fullmatch(pattern, bus.ask(text="x", regex=pattern)["text"])
    for text in (unicodedata.normalize("NFD", "café Ångström"), "a<|im_end|>b"):
        assert bus.ask(text="x", choices=[text])["text"] == text
        assert bus.ask(text="x", regex=text.replace("|", r"\|"))["text"] == text
