"""Every real template, behind a model that writes what the template writes."""

import json
import re
from contextlib import contextmanager

import jsonschema
import pytest

from llmbus.protocol import StartupError
from tests.backends.families import (
    APRIEL,
    COHERE,
    COMMAND_R,
    CONTROL,
    FUNCTIONARY,
    GIGACHAT,
    MAIN,
    QUESTION,
    THINKING_ON,
    model_writes,
    names,
    render,
    source_of,
)
from tests.support.actors import Says, acting
from tests.support.workers import thread_worker

TRIP = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where.", "maxLength": 40},
        "code": {"type": "string", "description": "Postal.", "pattern": "^[0-9]{4}$"},
        "days": {"type": "integer", "description": "How long.", "minimum": 1, "maximum": 9},
        "exact": {"type": "boolean", "description": "Or about."},
        "stops": {"type": "array", "description": "On the way.", "items": {"enum": ["a", "b"]}},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": schema}}
    for name, schema in (("weather", TRIP), ("clock", NOTHING))
]
ARGUMENTS = {"city": "Tromsø & <Bodø>", "code": "9008", "days": 2, "exact": False, "stops": ["b"]}
CALLS = [("weather", ARGUMENTS), ("clock", {})]
THOUGHT, ANSWER = "It lies far north.", "Yes, very."
# Its call stands behind the token that ends a turn. It is given our described format.
DESCRIBED = {GIGACHAT}
# What these write before an answer is no marker that we know, and stays in the text.
WRITES_MORE = {FUNCTIONARY}
# These write thoughts of their own only beside a call, or never. This is how their models do.
THINKS_SO = {
    **dict.fromkeys(
        [
            *("HuggingFaceTB-SmolLM3-3B", "Kimi-K2-Thinking", "LFM2.5-Instruct", "Qwen-QwQ-32B"),
            *("NVIDIA-Nemotron-Nano-v2", "deepseek-ai-DeepSeek-V3.1", "llama-cpp-deepseek-r1"),
            *("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "llama-cpp-rwkv-world"),
            "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        ],
        "<think>\n{}\n</think>\n\n{}",
    ),
    "google-gemma-4-31B-it": "<|channel>thought\n{}\n<channel|>{}",
    "mistralai-Ministral-3-14B-Reasoning-2512": "[THINK]{}[/THINK]{}",
    "ibm-granite-granite-3.3-2B-Instruct": "<think>{}</think><response>{}</response>",
    APRIEL: "{}\n[BEGIN FINAL RESPONSE]\n{}\n[END FINAL RESPONSE]",
    "Apertus-8B-Instruct": "<|inner_prefix|>{}<|inner_suffix|>{}",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": (
        "<|START_THINKING|>{}<|END_THINKING|><|START_RESPONSE|>{}<|END_RESPONSE|>"
    ),
}


def as_message(calls):
    made = [
        {"id": f"abcd0000{i}", "type": "function", "function": {"name": n, "arguments": a}}
        for i, (n, a) in enumerate(calls)
    ]
    return {"tool_calls": made}


def written_calls(name):
    """The most calls that the template writes in one turn, and its text for them."""
    for calls in CALLS, CALLS[:1]:
        text = model_writes(name, as_message(calls), TOOLS) or ""
        if all(function in text for function, _ in calls):
            return calls, text
    return None


def written_thought(name):
    if name in THINKS_SO:
        text = THINKS_SO[name].format(THOUGHT, ANSWER)
        is_open = render(name, [QUESTION], prompt=True, **THINKING_ON).rstrip().endswith("<think>")
        return text.removeprefix("<think>") if is_open else text
    text = model_writes(name, {"content": ANSWER, "reasoning_content": THOUGHT}, **THINKING_ON)
    return text if text and THOUGHT in text and name != "Qwen3-ASR" else None  # a language, there


CHATS = [name for name in names() if render(name, [QUESTION], prompt=True)]
CALLERS = [name for name in CHATS if written_calls(name)]
THINKERS = [name for name in CHATS if written_thought(name)]


@contextmanager
def serving(server, name, script, *flags):
    with thread_worker(server.url, *flags, load=acting(script, source_of(name), stride=3)) as bus:
        yield bus


class GoesOn(Says):
    """Goes on from what the prompt has of `text`, as after a marker that the worker wrote."""

    def __call__(self, prompt):
        self.prompts.append(prompt)
        written = prompt.rpartition(QUESTION["content"])[2]
        # The worker may write a call's opening marker without the white space before it.
        for end in range(min(len(self.text), 200), 2, -1):
            said = "".join(self.text[:end].split())
            if (
                said
                and self.text[end - 1] == written[-1]
                and "".join(written.split()).endswith(said)
            ):
                return self.text[end:]
        return self.text.lstrip(" ")


def calls_of(reply):
    made = [call["function"] for call in reply.get("tool_calls", ())]
    return [(each["name"], json.loads(each["arguments"])) for each in made]


def test_how_many_are_read():
    assert set(MAIN) <= set(CALLERS) - DESCRIBED
    assert len(set(CALLERS) - DESCRIBED) >= 63 and len(THINKERS) >= 40


def test_a_template_that_is_no_chat_is_refused_at_start_up(server):
    for name in set(names()) - set(CHATS):
        with (
            pytest.raises(StartupError, match="--prompt-template"),
            serving(server, name, Says("")),
        ):
            pass


@pytest.mark.parametrize("name", CALLERS)
def test_calls(server, name):
    calls, text = written_calls(name)
    model = Says(text)
    with serving(server, name, model) as bus:
        is_described = bus.ask(op="info")["info"]["tool_dialect"] == "described"
        assert is_described == (name in DESCRIBED)
        if is_described:
            array = json.dumps([{"name": n, "arguments": a} for n, a in calls])
            model.text = f"<tool_call>{array}</tool_call>"
        _, reply = bus.stream(messages=[QUESTION], tools=TOOLS)
        assert (calls_of(reply), reply["text"].strip()) == (calls, "")
        assert "weather" in model.prompts[0] and "reasoning" not in reply

        said = {"role": "assistant", "content": "One moment.", "tool_calls": reply["tool_calls"]}
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": f"Result {number}."}
            for number, call in enumerate(reply["tool_calls"])
        ]
        prompt = bus.ask(op="tokenize", messages=[QUESTION, said, *results], tools=TOOLS)["text"]
        wanted = ["One moment.", "9008", *(result["content"] for result in results)]
        assert [text for text in wanted if text not in prompt] == []


@pytest.mark.parametrize("name", [name for name in CALLERS if name not in DESCRIBED])
def test_a_plugins_result_follows_the_call_as_the_template_has_it(server, name):
    call = as_message([("calculate", {"expression": "6*7"})])
    text = model_writes(name, call, TOOLS)
    script = Says(text)
    with serving(
        server, name, script, "--with-plugins", "calculate", "--max-tool-rounds", 1
    ) as bus:
        reply = bus.ask(messages=[QUESTION])
    assert [each["result"] for each in reply["tool_results"]] == ["42"]
    call["tool_calls"][0]["id"] = "call00000"
    result = {"role": "tool", "name": "calculate", "tool_call_id": "call00000", "content": "42"}
    if name == FUNCTIONARY:
        call["tool_calls"][0]["function"]["arguments"] = '{"expression": "6*7"}'
    said = {"role": "assistant", "content": "", "reasoning_content": ""} | call
    expected = render(name, [QUESTION, said, result], TOOLS, prompt=True).rpartition("6*7")[2]
    found = script.prompts[1].rpartition("6*7")[2].replace("abcd00000", "call00000")
    expected = expected.replace(', "id": "call00000"}]</', "}]</")  # Apriel adds it afterwards
    assert "".join(found.split()) == "".join(expected.split())


@pytest.mark.parametrize("name", CALLERS)
def test_forced_and_strict_calls_fit_their_schemas(server, name):
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    wrong = model_writes(name, as_message([("weather", {"town": 3})]), TOOLS)
    model = Says(wrong)
    with serving(server, name, model) as bus:
        asked = [{"tools": TOOLS, "tool_choice": "required"}]
        asked += [{"tools": strict}] * (name not in DESCRIBED)
        for fields in asked:
            for seed in range(4):
                reply = bus.ask(messages=[QUESTION], seed=seed, max_tokens=9000, **fields)
                assert reply.get("finish_reason") == "tool_calls", reply
                for function, arguments in calls_of(reply):
                    jsonschema.validate(arguments, TRIP if function == "weather" else NOTHING)


FILE = {
    "type": "object",
    "properties": {
        key: {"type": kind, "description": "Of the file."}
        for key, kind in (("content", "string"), ("mode", "integer"))
    },
    "required": ["content", "mode"],
    "additionalProperties": False,
}
WRITE = {"name": "write", "description": "Writes.", "parameters": FILE}


@pytest.mark.parametrize("name", [name for name in CALLERS if name not in DESCRIBED])
def test_a_file_may_hold_the_tags_of_calls(server, name):
    tools = [{"type": "function", "function": WRITE}]
    strict = [{"type": "function", "function": WRITE | {"strict": True}}]
    held = [{"tools": strict}, {"tools": tools, "tool_choice": "required"}]
    sample = model_writes(name, as_message([("weather", {"city": "Oslo", "days": 2})]), TOOLS)
    sample = re.sub(f"{CONTROL}|<EOS>", "", sample)  # These would end the turn or the thinking.
    if name.startswith("LFM2.5"):  # These templates fail to escape a string's quotes.
        sample = re.sub("['\"]", "", sample)
    model = GoesOn("")
    with serving(server, name, model, "--max-tool-rounds", 1) as bus:
        # The grammar spells the other notations in a way of its own, which the script would miss.
        if bus.ask(op="info")["info"]["tool_dialect"] not in ("tags", "elements"):
            held = []
        for content, asked in (
            ("a </parameter> b </arg_value> c </param> d </function> e", [{"tools": tools}, *held]),
            ("a <parameter=x> b <arg_value> c </tool_call> d", [{"tools": tools}]),
            (f"As in\n{sample}\nand\n{sample}\nabove", [{"tools": tools}]),
        ):
            calls = [("write", {"content": content, "mode": 644})]
            text = model_writes(name, as_message(calls), tools)
            for fields in asked:
                model.text, model.prompts = text, []
                reply = bus.ask(messages=[QUESTION], max_tokens=3000, **fields)
                assert calls_of(reply) == calls, reply


INKLING, MINIMAX = "thinkingmachines-Inkling", "MiniMax-M3"
OSLO = [("weather", {"city": "Oslo", "days": 2})]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("name", "effort", "before", "after"),
    [
        (APRIEL, "high", f"{THOUGHT}\n[BEGIN FINAL RESPONSE]\n{ANSWER}", "\n[END FINAL RESPONSE]"),
        (APRIEL, "high", "", ""),
        (APRIEL, "none", ANSWER, "\n<|end|>"),
        (COHERE, "high", f"{THOUGHT}<|END_THINKING|>", ""),
        (COHERE, "high", "", ""),
        (COHERE, "none", f"<|START_TEXT|>{ANSWER}<|END_TEXT|>", ""),
        (COMMAND_R, None, ANSWER, "<|END_OF_TURN_TOKEN|>"),
        (FUNCTIONARY, None, f"all\n{ANSWER}>>>", ""),
        (FUNCTIONARY, None, "", ""),
        (MINIMAX, "high", f"{THOUGHT}</mm:think>{ANSWER}", ""),
        (MINIMAX, "none", ANSWER, ""),
        (INKLING, "high", f"<|content_thinking|>{THOUGHT}<|end_message|><|message_model|>", ""),
        (INKLING, "none", f"<|content_text|>{ANSWER}<|end_message|><|message_model|>", ""),
        (f"{INKLING}-2-Small", "none", "", ""),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_call_amid_thinking_and_words(server, name, effort, before, after, strict):
    tools = [tool | {"function": tool["function"] | {"strict": strict}} for tool in TOOLS]
    call = model_writes(name, as_message(OSLO), TOOLS)
    call = call.removeprefix("</mm:think>").rpartition("<|content_text|><|end_message|>")[2]
    call = call.removeprefix("<|message_model|>") if before else call
    if strict:  # The grammar has its own white space in JSON.
        call = re.sub(r'\{\s*"city"[^}]*\}', json.dumps(OSLO[0][1]), call)
    with serving(server, name, GoesOn(before + call + after)) as bus:
        _, reply = bus.stream(messages=[QUESTION], tools=tools, reasoning_effort=effort)
    assert calls_of(reply) == OSLO
    assert reply["text"].strip() == ANSWER * (ANSWER in before)
    assert reply.get("reasoning", "") == THOUGHT * (THOUGHT in before)


@pytest.mark.parametrize(
    ("name", "text", "result"),
    [
        (GIGACHAT, 'function call<|role_sep|>\n{"name": "calculate", "arguments": SUM}', "42"),
        ("Kimi-K2-Instruct", "<|tool_calls_section_begin|><|tool_call_begin|>calculate", "JSON"),
        ("llama-cpp-deepseek-r1", "</think><｜tool▁calls▁begin｜>function", "JSON"),
    ],
    ids=lambda value: value[:12],
)
def test_a_described_model_that_keeps_to_its_own_form_is_heard(server, name, text, result):
    model = Says(text.replace("SUM", '{"expression": "6*7"}'))
    with serving(server, name, model, "--with-plugins", "calculate", "--max-tool-rounds", 1) as bus:
        assert bus.ask(op="info")["info"]["tool_dialect"] == "described"
        bus.ask(messages=[QUESTION])
    assert result in model.prompts[1].rpartition("<tool_response>")[2]


@pytest.mark.parametrize("name", THINKERS)
def test_reasoning(server, name):
    with serving(server, name, Says(written_thought(name))) as bus:
        request = {"messages": [QUESTION], "reasoning_effort": "high"}
        _, reply = bus.stream(**request)
        assert (reply.get("reasoning"), reply["text"].rstrip("\n")) == (THOUGHT, ANSWER)
        bound = bus.ask(choices=["yes", "no"], **request)
        assert bound["reasoning"] == THOUGHT and bound["text"] in ("yes", "no")
        for effort in ("none", "minimal", "low", "medium", "xhigh", "max"):
            assert "error" not in bus.ask(request | {"op": "tokenize", "reasoning_effort": effort})


@pytest.mark.parametrize("name", CHATS)
def test_history_gives_the_prompt_that_messages_give(server, name):
    thinks = name in THINKERS
    text = written_thought(name) if thinks else model_writes(name, {"content": ANSWER})
    solar = {"<|think|>": f"{THOUGHT}<|end|><|begin|>assistant{text}"} if "Solar" in name else {}
    model, steering = Says(text, solar), {"reasoning_effort": "high"}
    with serving(server, name, model) as bus:
        reply, messages = {"history": "", "turns": 0}, []
        markers = bus.ask(op="info")["info"]["reasoning_markers"]
        for question in ("One?", " Two?\n", "Three?"):
            reply = bus.ask(
                text=question, history=reply["history"], turns=reply["turns"], **steering
            )
            messages.append({"role": "user", "content": question})
            tokens = bus.ask(op="tokenize", messages=messages, **steering)["tokens"]
            opened = model.prompts[-1].removeprefix(source_of(name).decode(tokens))
            # The effort opens the block, unless the template has no switch for thinking.
            assert opened.strip() in ("", markers[0] if markers and "LFM" not in name else "")
            assert reply["text"].strip() == ANSWER or name in WRITES_MORE
            messages.append({"role": "assistant", "content": reply["text"]})


def say(role, number, **fields):
    return {"role": role, "content": f"Text {number}.", **fields}


def called(*numbers):
    arguments = [json.dumps({"city": f"Text {number}."}) for number in numbers]
    return [
        {"id": f"call_{n:024}", "function": {"name": "weather", "arguments": text}}
        for n, text in zip(numbers, arguments, strict=True)
    ]


def result(number, call):
    return say("tool", number, tool_call_id=f"call_{call:024}")


CONVERSATIONS = [
    [say("user", 1), say("user", 2)],
    [say("assistant", 1), say("user", 2)],
    [say("system", 1), say("assistant", 2), say("assistant", 3), say("user", 4)],
    [say("system", 1), say("user", 2), say("assistant", 3), say("developer", 4), say("user", 5)],
    [say("user", 1), say("system", 2)],
    [say("system", 1)],
    [say("user", 1), {"role": "assistant", "content": ""}, say("user", 2)],
    [
        *(say("system", 1), say("user", 2)),
        say("assistant", 3, tool_calls=called(4, 5), reasoning_content="Hm."),
        *(result(6, 4), result(7, 5), say("assistant", 8), say("user", 9)),
    ],
    [say("system", 1), say("user", 2), say("assistant", 3, tool_calls=called(4)), result(5, 4)],
    [say("user", 1), say("assistant", 2, tool_calls=called(3)), result(4, 3), say("user", 5)],
]
OPTIONAL = {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}], "default": None}
BARE_TOOLS = [
    {"function": {"name": "clock"}},
    {
        "function": {
            "name": "weather",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": ["string", "null"]}, "near": OPTIONAL},
                "$defs": {"Place": {"type": "object", "properties": {"x": {"type": "number"}}}},
            },
        }
    },
]


# Qwen3-ASR transcribes, and writes no user's text.
@pytest.mark.parametrize("name", [name for name in CHATS if name != "Qwen3-ASR"])
def test_no_message_is_refused_or_lost(server, name):
    with serving(server, name, Says("")) as bus:
        for messages in CONVERSATIONS:
            for tools in None, BARE_TOOLS:
                reply = bus.ask(op="tokenize", messages=messages, tools=tools)
                texts = [f"Text {n}." for n in range(10) if f"Text {n}." in json.dumps(messages)]
                texts += ["clock"] * bool(tools)
                assert [t for t in texts if t not in reply["text"]] == [], (reply, messages, tools)


@pytest.mark.parametrize("name", CALLERS)
def test_a_history_does_not_describe_its_tools_again(server, name):
    with serving(server, name, model := Says(model_writes(name, {"content": ANSWER}))) as bus:
        history = bus.ask(text="One?", tools=TOOLS)["history"]
        bus.ask(text="Two?", history=history, turns=1, tools=TOOLS)
    assert "weather" in history and "weather" not in model.prompts[-1].rpartition("One?")[2]


@pytest.mark.parametrize("name", CALLERS)
def test_the_model_sees_every_parameter(server, name):
    inner = {"type": "object", "properties": {"inner_one": {"type": "string"}}}
    properties = {"type": {"type": "string"}, "description": {"type": "string"}, "outer": inner}
    shapes = [{k: v for k, v in properties.items() if k != gone} for gone in (None, *properties)]
    with serving(server, name, Says("")) as bus:
        texts = [
            bus.ask(op="tokenize", text="Go", tools=[{"function": function}])["text"]
            for shape in shapes
            for function in [{"name": "f", "parameters": NOTHING | {"properties": shape}}]
        ]
    for key, without in zip(("type", "description", "inner_one"), texts[1:], strict=True):
        assert texts[0].count(key) > without.count(key), key
