"""From a model's output to events."""

import itertools
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmbus.text.dialects import known
from llmbus.text.dialects.dialect import Call, Dialect
from llmbus.text.dialects.notations import Keywords
from llmbus.text.dialects.tags import Tags
from llmbus.text.output_parser import BadCall, OutputParser, ParserRules, Phase, Reasoning, Text
from llmbus.text.reasoning import KNOWN, ThinkingMarkers, ThinkingPlace

THINK = ThinkingMarkers("<think>", "</think>")
TAGS = Dialect(
    "tags",
    ("<call>",),
    "<call>\n<function={name}>",
    "\n</function>\n</call>",
    "\n</function>\n</call>\n<call>\n<function={name}>",
    Tags("\n<parameter={key}>\n", "\n</parameter>"),
)
GEMMA = Dialect(
    "keywords",
    ("<c>",),
    "<c>call:{name}{",
    "}</c>",
    "}</c><c>call:{name}{",
    Keywords(":", ",", '<|"|>', "}"),
)
DIALECTS = [known.JSON, known.LLAMA3, known.MISTRAL, known.LFM2, known.HARMONY, TAGS, GEMMA]


def read(pieces, rules, place=ThinkingPlace.BEFORE):
    """The events with their neighbours joined, and how the parser ended."""
    parser = OutputParser(rules, place)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish()
    joined = []
    for kind, run in itertools.groupby(events, type):
        same = list(run)
        joined += [kind("".join(e.text for e in same))] if kind in (Text, Reasoning) else same
    return joined, parser.stop_word, parser.paused, parser.kept if parser.paused else parser.length


@st.composite
def outputs(draw):
    thinking, dialect = (
        draw(st.sampled_from([None, *KNOWN])),
        draw(st.sampled_from([None, *DIALECTS])),
    )
    words = ["a", "é", " ", "\n", "<", "STOP", "ST", *(thinking.markers if thinking else ())]
    if dialect:
        words += [*dialect.openers, dialect.write([Call("f", {"x": "1", "y": [2]})])]
    rules = ParserRules(
        draw(st.sampled_from([(), ("STOP",), ("\n", "a a")])),
        thinking,
        inline=draw(st.booleans()),
        dialect=dialect,
        schemas={"f": {}},
        pause_at=draw(st.sets(st.sampled_from([Phase.ANSWER, Phase.CALLS]))),
    )
    places = list(ThinkingPlace) if thinking else [ThinkingPlace.BEFORE, ThinkingPlace.ANSWERING]
    return (
        "".join(draw(st.lists(st.sampled_from(words), max_size=12))),
        rules,
        draw(st.sampled_from(places)),
    )


@pytest.mark.parametrize("examples", [300, pytest.param(3000, marks=pytest.mark.extended)])
def test_events_do_not_depend_on_how_the_text_is_cut(examples):
    @settings(max_examples=examples)
    @given(outputs(), st.sets(st.integers(0, 300)))
    def check(output, cuts):
        text, rules, place = output
        pieces = [text[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]
        assert read(pieces, rules, place) == read([text], rules, place) == read(text, rules, place)

    check()


@given(st.lists(st.sampled_from(["a", " ", "\n", "<think>", "</think>"])).map("".join))
def test_inline_text_is_all_that_the_model_wrote(text):
    assert read(text, ParserRules(thinking=THINK, inline=True))[0] == [Text(text)] * bool(text)


@pytest.mark.parametrize(
    ("text", "events"),
    [
        ("\n<think>\n a\n\n b \n</think>\n\n  x = 1", [Reasoning("a\n\n b"), Text("  x = 1")]),
        ("<think>STOP</think> Yes STOP no", [Reasoning("STOP"), Text("Yes ")]),
        ("<think></think>\n", []),
        ("<think>\n<think>a</think>b", [Reasoning("a"), Text("b")]),
        ("</think>Yes", [Text("Yes")]),
        (" Write <think> and </think>", [Text(" Write <think> and </think>")]),
        ("<think>cut short </thi", [Reasoning("cut short </thi")]),
        ("<thin", [Text("<thin")]),
    ],
)
def test_thinking(text, events):
    assert read(text, ParserRules(("STOP",), THINK))[0] == events


scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False, allow_infinity=False),
    st.text("a1 \n\"'\\,:=(){}[]<>é🦒"),
)  # fmt: skip
keys = st.text("abc_", min_size=1, max_size=3)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=6
)


@pytest.mark.parametrize("examples", [60, pytest.param(400, marks=pytest.mark.extended)])
def test_calls_are_read_as_they_were_written(examples):
    @settings(max_examples=examples)
    @given(
        st.sampled_from(DIALECTS), st.lists(st.dictionaries(keys, values), min_size=1, max_size=3)
    )
    def check(dialect, arguments):
        calls = [Call(f"f.{number}", each) for number, each in enumerate(arguments)]
        kinds = {str: "string", list: "array", dict: "object", bool: "boolean", type(None): "null"}
        schemas = {
            call.name: {
                "properties": {
                    k: {"type": kinds.get(type(v), "number")} for k, v in call.arguments.items()
                }
            }
            for call in calls
        }
        assert dialect.read(dialect.write(calls), schemas) == (calls, "")

    check()


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "2", "2"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "  indented\n", "  indented\n"),
        ({"type": "integer"}, " 2.0 ", 2),
        ({"type": "integer"}, "two", "two"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"anyOf": [{"$ref": "#/$defs/ids"}, {"type": "null"}]}, "['1', 2]", [1, 2]),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
        ({"type": "string", "format": "date"}, '"2026-01-02"', "2026-01-02"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"anyOf": [{"enum": ["5"]}, {"type": "integer", "minimum": 7}]}, "5", "5"),
        ({"const": "'q'"}, "'q'", "'q'"),
        ({"type": "string", "oneOf": [{"maxLength": 4}, {"minLength": 9}]}, "1.10", "1.10"),
        ({"allOf": [{"type": "string"}, {"minLength": 1}]}, "1.10", "1.10"),
        ({"anyOf": [{"type": "string"}, {}]}, "9", 9),
        ({"prefixItems": [{"type": "integer"}], "items": {"type": "string"}}, "[9, 9]", [9, "9"]),
        ({}, "{'a': None}", {"a": None}),
        ({}, "__import__('os')", "__import__('os')"),
    ],
)
def test_an_argument_gets_its_schemas_type(schema, text, value):
    ids = {"type": "array", "items": {"type": "integer"}}
    schemas = {"f": {"properties": {"x": schema}, "$defs": {"ids": ids}}}
    [call], _ = TAGS.read(TAGS.write([Call("f", {"x": text})]), schemas)
    assert json.dumps(call.arguments) == json.dumps({"x": value})


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"n": {"type": "number"}}, "additionalProperties": {"type": "string"}},
        {"allOf": [{"properties": {"v": {"type": "string"}}}, {"properties": {"n": {}}}]},
    ],
)
def test_a_type_counts_wherever_the_schema_gives_it(schema):
    calls = [Call("f", {"v": "1.10", "n": 1.5})]
    assert TAGS.read(TAGS.write(calls), {"f": schema}) == (calls, "")


@pytest.mark.parametrize(
    ("dialect", "text", "kept"),
    [
        (known.LLAMA3, 'Here: {"name": "Ada", "a', 'Here: {"name": "Ada", "a'),
        (known.LLAMA3, 'Here: {"name": "weather", "p', "Here: "),
        (known.LLAMA3, '{"name": "wea', ""),
        (known.JSON, '<tool_call>{"name": "Ada', ""),
        (known.HARMONY, "<|channel|>", ""),
        (known.HARMONY, "<|channel|>comm", ""),
        (known.HARMONY, "to", "to"),
        (known.HARMONY, "<b>", "<b>"),
    ],
)
def test_a_limit_keeps_the_answer_and_no_piece_of_markup(dialect, text, kept):
    rules = ParserRules(thinking=THINK, dialect=dialect, schemas={"weather": {}})
    parser = OutputParser(rules, ThinkingPlace.BEFORE)
    assert "".join(event.text for event in parser.feed(text) + parser.finish(whole=False)) == kept


@pytest.mark.parametrize(
    ("dialect", "text", "problem"),
    [
        (
            TAGS,
            "<call><function=f><parameter=a>1<parameter=b>2</parameter></function></call>",
            "a lacks",
        ),
        (TAGS, "<call><function=f><parameter=a>1</parameter>", "must look like"),
        (TAGS, "<call><function=f><param=a>1</param></function></call>", "must look like"),
        (TAGS, "<call><function=f></function></call> and <call>f()", "must look like"),
        (known.LFM2, "<|tool_call_start|>[f(Oslo)]<|tool_call_end|>", "name of an argument"),
        (known.LFM2, "<|tool_call_start|>[f(a=open('x'))]<|tool_call_end|>", "needs quotes"),
        (known.LFM2, "<|tool_call_start|>[f(a=1e999)]<|tool_call_end|>", "not JSON compliant"),
        (GEMMA, "<c>call:f{a:" + "[" * 5000, "nested at most"),
        (GEMMA, "<c>call:f{}</c>" * 17, "at most 16"),
        (known.JSON, '<tool_call>{"name": "f", "city": "Oslo"}</tool_call>', 'under "arguments"'),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else value.name,
)
def test_a_call_that_cannot_be_read_is_never_guessed_at(dialect, text, problem):
    [event], *_ = read([text], ParserRules(dialect=dialect))
    assert isinstance(event, BadCall) and problem in event.problem


@pytest.mark.parametrize(
    ("opening", "piece", "closing"),
    [
        ("", " ", "a"),
        ("<think>", "a </th", "</think>"),
        ("<think>a", " ", "b</think>"),
        ("", "a <cal", ""),
        ("<call><function=f><parameter=a>", "</p <", "</parameter></function></call>"),
    ],
)
def test_a_piece_costs_the_same_however_much_came_before(opening, piece, closing):
    """Counts the characters of all the strings that functions are handed, or called on."""

    def work(count):
        total = 0

        def measure(frame, event, argument):
            nonlocal total
            seen = [getattr(argument, "__self__", None), *frame.f_locals.values()]
            total += 1 + sum(len(each) for each in seen if isinstance(each, str))

        pieces = [opening, *[piece] * count, closing]
        sys.setprofile(measure)
        try:
            read(pieces, ParserRules(("STOP",), THINK, dialect=TAGS))
        finally:
            sys.setprofile(None)
        return total

    assert work(4000) < 4.5 * work(1000)


@pytest.mark.parametrize("whole", [True, False])
def test_stop_words_apply_to_an_answer_that_began_like_a_call(whole):
    parser = OutputParser(
        ParserRules(["STOP"], dialect=known.LLAMA3, schemas={"f": {}}), ThinkingPlace.BEFORE
    )
    events = parser.feed('{"name": "Ann STOP", "age": 31}') + parser.finish(whole=whole)
    assert (events, parser.stop_word) == ([Text('{"name": "Ann ')], "STOP")
    assert parser.length == len('{"name": "Ann STOP')
    call = '{"name": "f", "parameters": {"x": "STOP"}}'
    rules = ParserRules(["STOP"], dialect=known.LLAMA3, schemas={"f": {}})
    assert read([call], rules)[:2] == ([Call("f", {"x": "STOP"})], None)
