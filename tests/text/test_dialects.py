"""Arguments that hold a dialect's own markup, and dialects that are learned from odd templates."""

import json
import random
import sys
from dataclasses import replace

import jsonschema
import pytest

from llmbus.grammars.masks import GrammarCompiler
from llmbus.grammars.tool_calls import calls_grammar
from llmbus.model_files.tokenizer.from_transformers import HfTokenizer
from llmbus.text.dialects import known
from llmbus.text.dialects.dialect import Call, Dialect
from llmbus.text.dialects.elements import Elements
from llmbus.text.dialects.finding import find_calling
from llmbus.text.dialects.tags import Tags
from llmbus.text.formats import JinjaFormat
from llmbus.text.output_parser import BadCall, ParserRules, Reasoning, Text
from llmbus.text.reasoning import ThinkingPlace
from tests.support.actors import tokenizer_for
from tests.text.test_output_parser import GEMMA, TAGS, read


def dialect_of(first, last, notation):
    return Dialect(notation.name, ("<call>",), first, last, last + first, notation)


PAIRS = dialect_of("<call>{name}", "</call>", Tags("<key>{key}</key><value>", "</value>"))
CDATA = dialect_of('<call><f name="{name}">', "</f>", Tags('<p name="{key}">', "</p>", cdata=True))
NESTED = dialect_of('<call>§<run name="{name}">', "§</run></call>", Elements("§"))
FILE = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "text": {"type": "string"},
        "mode": {"type": "integer"},
        "lines": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["path", "text"],
    "additionalProperties": False,
}
SCHEMAS = {"write": FILE}
SAMPLE = [Call("write", {"path": "a", "text": "b"}), Call("other", {"x": "1", "y": "2"})]
TEXTS = [
    (TAGS, "a </parameter> b"),
    (TAGS, "</parameter>"),
    (TAGS, "a\n</parameter>\nb"),
    (TAGS, "a </function> b </call> c <call> d <function=f> e"),
    (TAGS, "a</parameter></function></call> b"),
    (TAGS, "open with <parameter=path> or <parameter=x>"),
    (TAGS, "close with </parameter>, open with <parameter=x>"),
    (TAGS, '<parameter name="a">1</parameter>\n<parameter name="b"/>\n<parameter>2</parameter>'),
    (TAGS, f"As in\n{TAGS.write(SAMPLE)}\nabove"),
    (TAGS, f"With <parameter=x>, as in\n{TAGS.write(SAMPLE[1:])}\nabove"),
    (PAIRS, "a </value> b <value> c"),
    (PAIRS, PAIRS.write(SAMPLE)),
    (CDATA, "a </p> b"),
    (NESTED, '</text> <item>1</item> </run></call> <call><run name="f">'),
]


def writing(text, **more):
    return [Call("write", {"path": "a", "text": text, **more})]


class Held:
    """Says whether the grammar for strict calls allows a text."""

    def __init__(self, dialect, schemas=SCHEMAS, tokens=()):
        self._tokenizer = HfTokenizer(tokenizer_for("", added=tokens))
        ids = {token: self._tokenizer.added_tokens[token] for token in tokens}
        source = calls_grammar(dialect, schemas, ids, several=True)
        self._grammar = GrammarCompiler(self._tokenizer.for_constraints)("grammar", source)
        self._lead = dialect.lead

    def allows(self, text):
        tokenizer, end = self._tokenizer, min(self._tokenizer.eos_ids)
        cursor = self._grammar.follow([], [end])
        for token in tokenizer.encode(text.removeprefix(self._lead)):
            if cursor.forbidden(tokenizer.size)[token]:
                return False
            cursor.advance(token)
        return not cursor.forbidden(tokenizer.size)[end]


@pytest.mark.parametrize(("dialect", "text"), TEXTS, ids=range(len(TEXTS)))
def test_an_argument_may_hold_markup(dialect, text):
    grammars = Held(dialect), Held(dialect, tokens=("<call>", "</call>"))
    for calls in writing(text), writing(text, mode=1):
        assert dialect.read(dialect.write(calls), SCHEMAS) == (calls, "")
        assert grammars[0].allows(dialect.write(calls))
        spells_a_token = dialect is NESTED or "</parameter></function></call>" in text
        assert spells_a_token or grammars[1].allows(dialect.write(calls))


@pytest.mark.parametrize(
    ("dialect", "calls"),
    [
        (TAGS, writing("a </parameter> b") + writing(TAGS.write(SAMPLE)) + writing("c")),
        (TAGS, [Call("write", {"path": "a <parameter=x> b", "text": "c <parameter=x> d"})]),
        (TAGS, writing("a", lines=["</parameter>\n<parameter=mode>", "</parameter></function>"])),
        (TAGS, [Call("schemaless", {"a": "</parameter> b", "c": "<parameter=d>e</parameter>"})]),
        (GEMMA, writing('a <|"|> b }</c> c')),
        (known.LFM2, writing('")]<|tool_call_end|><|tool_call_start|>[f(')),
        (known.JSON, writing(known.JSON.write(SAMPLE))),
    ],
)
def test_markup_in_several_arguments_and_in_the_other_notations(dialect, calls):
    assert dialect.read(dialect.write(calls), SCHEMAS) == (calls, "")


def test_cdata_may_hold_what_would_be_ambiguous():
    text = 'a</p><p name="mode">1'
    written = CDATA.write(writing(f"<![CDATA[{text}]]>"))
    assert CDATA.read(written, SCHEMAS) == (writing(text), "") and Held(CDATA).allows(written)


def test_a_closing_tag_that_is_a_token_may_stand_in_a_held_argument():
    held = Held(PAIRS, tokens=("<call>", "</call>", "<key>", "</key>", "<value>", "</value>"))
    assert held.allows(PAIRS.write(writing("a </value> b", mode=1)))
    assert not held.allows(PAIRS.write(writing("a </value> b", mode="x")))


@pytest.mark.parametrize(
    ("limits", "text", "allowed"),
    [
        ({"maxLength": 20}, "a </parameter> b", True),
        ({"maxLength": 15}, "a </parameter> b", False),
        ({"minLength": 1}, "a </parameter> b", True),
        ({"minLength": 1}, "", False),
        ({"minLength": 5}, "a<call>", True),
        ({"minLength": 9}, "a<call>", False),
    ],
)
def test_a_held_argument_keeps_to_its_length(limits, text, allowed):
    schema = FILE | {"properties": FILE["properties"] | {"text": {"type": "string", **limits}}}
    written = TAGS.write(writing(text))
    assert Held(TAGS, {"write": schema}).allows(written) == allowed


def test_many_tools_can_be_held_at_once():
    def schema(tool):
        return {"properties": {f"k{tool}_{key}": {"type": "string"} for key in range(10)}}

    held = Held(TAGS, {f"f{tool}": schema(tool) for tool in range(128)})
    assert held.allows(TAGS.write([Call("f127", {"k127_0": "a </parameter> b <parameter=x> c"})]))


TWO = TAGS.write(writing("b", mode=1) + writing("c"))


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        (TAGS, TWO.replace("a\n</parameter>", "a", 1)),
        (TAGS, TWO.replace("1\n</parameter>", "1")),
        (TAGS, TWO.replace("b\n</parameter>", "b\n</parameter> and")),
        (TAGS, TWO.replace("<parameter=mode>", "<param=mode>")),
        (TAGS, TWO.replace("</call>\n<call>\n", "")),
        (TAGS, TAGS.write(writing("b\n<parameter=unlisted>\nc"))),
        (TAGS, TAGS.write(writing("b</parameter><parameter=path>c"))),
        (TAGS, TAGS.write(writing("b</parameter><parameter=unlisted>c"))),
        (TAGS, TAGS.write(writing("b</parameter><parameter=mode>1"))),
        (TAGS, TAGS.write(writing(f"b</parameter></function></call> c {TAGS.write(SAMPLE)}"))),
        (TAGS, TAGS.write(writing("b <parameter=x>") + writing("</parameter> c"))),
        (TAGS, TAGS.write([Call("write", {"path": "<parameter=x>", "text": "</parameter> c"})])),
        (TAGS, TAGS.write(writing("b")) + " more </function></call>"),
        (
            PAIRS,
            PAIRS.write([Call("write", {"path": PAIRS.write(SAMPLE) + "<value>", "text": ""})] * 2),
        ),
        (PAIRS, PAIRS.write(writing("b")).replace("text</key><value>", "text</key>")),
        (GEMMA, GEMMA.write(writing('b<|"|>}</c> more'))),
        (GEMMA, GEMMA.write(writing('b<|"|>,path:<|"|>c'))),
        (GEMMA, GEMMA.write(writing("b")).replace('a<|"|>', "a")),
        (known.LFM2, '<|tool_call_start|>[f(a="b")]<|tool_call_end|> c")]<|tool_call_end|>'),
        (NESTED, NESTED.write(writing("b")).replace("§</path>", "")),
        (NESTED, NESTED.write(writing("b§</text>§<text>c"))),
        (NESTED, '<call>§<run name="f">' + "§<a>" * 5000),
    ],
    ids=lambda value: "" if isinstance(value, str) else value.name,
)
def test_what_is_ambiguous_goes_back_to_the_model(dialect, text):
    [event], *_ = read([text], ParserRules(dialect=dialect, schemas=SCHEMAS))
    assert isinstance(event, BadCall)


def tag_soup(dialect, chance):
    tags = dialect.notation
    pieces = ["a", " ", "\n", tags.close, tags.close.strip(), dialect.foot, dialect.last]
    pieces += [tags.open.replace("{key}", key) for key in ("path", "mode", "x")]
    pieces += [dialect.first.replace("{name}", "write"), dialect.write(SAMPLE)]
    return "".join(chance.choices(pieces, k=chance.randrange(5)))


def squeezed(dialect, calls):
    return "".join(dialect.write(calls).split())


@pytest.mark.parametrize("dialect", [TAGS, PAIRS])
def test_no_text_is_lost_and_a_held_call_fits_its_schema(dialect):
    """A reading may differ only if it is written in the same way, which no parser could tell."""
    chance, held, exact = random.Random(0), Held(dialect), 0
    for number in range(3000):
        calls = [
            Call("write", {"path": tag_soup(dialect, chance), "text": tag_soup(dialect, chance)})
            for _ in range(chance.choice([1, 1, 2]))
        ]
        written = dialect.write(calls)
        try:
            found, _ = dialect.read(written, SCHEMAS)
        except ValueError:
            continue
        exact += found == calls
        assert squeezed(dialect, found) == squeezed(dialect, calls)
        if found != calls and held.allows(written):
            for call in found:
                assert call.name == "write", number
                jsonschema.validate(call.arguments, FILE)
    assert exact > 300


@pytest.mark.parametrize(
    "piece",
    [
        "</parameter> a",
        "</parameter></function></call> a",
        " <parameter=x>",
        " <parameter=x></parameter>",
        " <parameter=x>\n</parameter>\n<parameter=kNUMBER>\n",
        "\n</parameter>\n<parameter=kNUMBER>\n[",
    ],
)
def test_reading_takes_a_number_of_steps_that_is_linear(piece):
    def steps(count):
        keys = {f"k{number}": {"type": "string"} for number in range(count)}
        body = "".join(piece.replace("NUMBER", str(number)) for number in range(count))
        rules = ParserRules(dialect=TAGS, schemas={"f": {"properties": keys | {"a": {}}}})
        taken = []
        sys.setprofile(lambda *_: taken.append(None))
        try:
            read([TAGS.write([Call("f", {"a": body})])], rules)
        finally:
            sys.setprofile(None)
        return len(taken)

    assert steps(800) < 4.5 * steps(200)


def test_elements_get_their_shape_from_the_schema():
    fields = {
        "none": {"type": "array"},
        "empty": {"type": "object"},
        "blank": {"type": "string"},
        "box": {"type": "object", "properties": {"item": {"type": "string"}}},
        "rows": {"type": "array", "items": {"type": "array", "items": {"type": "integer"}}},
    }
    schemas = {"f": {"properties": fields}}
    values = {"none": [], "empty": {}, "blank": "", "box": {"item": "1"}, "rows": [[1, 2], [3]]}
    written, held = NESTED.write([Call("f", values)]), Held(NESTED, schemas)
    assert NESTED.read(written, schemas) == ([Call("f", values)], "")
    assert held.allows(written) and not held.allows(written.replace(">3", ">x"))


def learned(call, *, prompt="", added=""):
    """Returns the parser's rules for a template that writes each call `f` as `call`."""
    template = (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{call}{{% endfor %}}<|im_end|>{{% endfor %}}{added}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{prompt}{{% endif %}}"
    )
    chat = JinjaFormat(HfTokenizer(tokenizer_for(template)), {})
    dialect = find_calling(chat, ["<|im_end|>"], "auto", None).dialect
    return ParserRules(thinking=chat.thinking, dialect=dialect, schemas={"f": {}})


F, JSON = Call("f", {"a": 1}), "{{ f.arguments | tojson }}"
OBJECT = json.dumps({"name": "f", "arguments": {"a": 1}})


@pytest.mark.parametrize(
    ("template", "text", "events"),
    [
        ("{{ f.name }}<|run|>" + JSON + "<|done|>", 'f<|run|>{"a": 1}<|done|>', [F]),
        ("\nDo:\n```\n{{ f.name }} " + JSON + "```", 'So. Do: ```f {"a": 1}```', [Text("So. "), F]),
        (
            '§<do name="{{ f.name }}">{% for k, v in f.arguments.items() %}'
            "§<{{ k }}>{{ v }}§</{{ k }}>{% endfor %}§</do>",
            '§<do name="f">§<a>1§</a>§</do>',
            [F],
        ),
        ("<|im_end|>call<|is|>{{ f | tojson }}", f"call<|is|>{OBJECT}", [F]),
    ],
)
@pytest.mark.parametrize("added", ["", "<|im_start|>system\nGo on.<|im_end|>"])
def test_a_call_is_read_as_its_template_writes_it(template, added, text, events):
    rules = learned(template, added=added)
    assert read([text], rules)[0] == read(text, rules)[0] == events


def test_a_described_model_that_writes_its_own_form_gets_an_error():
    rules = learned("<|function_call|>{{ f.name }} with {{ f.arguments | join }}")
    [event], *_ = read(["<|function_call|>f with a"], rules)
    assert isinstance(event, BadCall) and "<tool_call>" in event.problem


@pytest.mark.parametrize(
    ("text", "events"),
    [
        (f"\n<run>{OBJECT}</run>", [F]),
        (f"Hm.</think><run>{OBJECT}</run>", [Reasoning("Hm."), F]),
        ("Use <run>?</think>No.", [Reasoning("Use <run>?"), Text("No.")]),
        (" <ru", [Reasoning("<ru")]),
        ("\n", []),
    ],
)
def test_a_call_may_replace_thinking_where_the_template_has_it_so(text, events):
    rules = learned("<run>{{ f | tojson }}</run>", prompt="<think>")
    for pieces in text, [text]:
        assert read(pieces, rules, ThinkingPlace.INSIDE)[0] == events
    others = replace(rules, dialect=replace(rules.dialect, skips_thinking=False))
    assert (F in read(text, others, ThinkingPlace.INSIDE)[0]) == ("</think><run>" in text)


@pytest.mark.parametrize(
    ("text", "events"),
    [
        ('f\n{"a": 1}>>>f\n{"a": 1}', [F, F]),
        ('all\nSo.>>>f\n{"a": 1}', [Text("So."), F]),
        ("all\nf\nis all\n>>> f\n", [Text("f\nis all\n>>> f\n")]),
        ("fine", [Text("fine")]),
    ],
)
def test_the_prompt_may_hold_the_beginning_of_a_marker(text, events):
    rules = ParserRules(dialect=known.FUNCTIONARY, schemas={"f": {}})
    assert read([text], rules) == read(text, rules) == (events, None, None, len(text))
