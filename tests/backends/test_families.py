"""What models of the main families really write, where that is more than their templates show."""

import json

import pytest

from tests.backends.families import (
    DEEPSEEK,
    GEMMA4,
    GLM,
    GPT_OSS,
    LFM2,
    LLAMA3,
    MAIN,
    MINISTRAL,
    QUESTION,
    QWEN3,
    QWEN35,
    model_writes,
    source_of,
)
from tests.backends.test_real_templates import TOOLS, as_message, calls_of
from tests.support.actors import Says, acting

OSLO = [("weather", {"city": "Oslo", "days": 2})]
NOTE = [("note", {"-n": [{"größe": "a"}, 1.5], "z": 2})]
LOOSE = {
    "type": "function",
    "function": {
        "name": "note",
        "description": "Keeps any",
        "parameters": {"type": "object", "properties": {}},
    },
}
CALL = json.dumps({"name": "weather", "arguments": OSLO[0][1]})
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}},
    "required": ["name"],
    "additionalProperties": False,
}


@pytest.fixture
def ask(start):
    def ask(name, model, *flags, **fields):
        model = Says(model) if isinstance(model, str) else model
        bus = start(*flags, load=acting(model, source_of(name)))
        return bus.stream(**{"messages": [QUESTION]} | fields)[1]

    return ask


@pytest.mark.parametrize(
    ("name", "said"),
    [
        (QWEN3, "<think>\nEasy.\n</think>\n\nFour."),
        (QWEN35, "Easy.\n</think>\n\nFour."),
        (GPT_OSS, ANALYSIS.replace("Hm", "Easy") + "<|channel|>final<|message|>Four.<|return|>"),
        (
            "Kimi-K3",
            "Easy.<|close|>think<|sep|><|open|>response<|sep|>Four.<|close|>response<|sep|>",
        ),
    ],
)
def test_thinking_is_no_part_of_the_answer(ask, name, said):
    reply = ask(name, said)
    assert (reply["reasoning"], reply["text"], reply["finish_reason"]) == ("Easy.", "Four.", "stop")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        (
            QWEN3,
            f"<think>\n<tool_call>\n{CALL.replace('Oslo', 'Rome')}\n</tool_call> No.\n</think>\n\n"
            f"<tool_call>\n{CALL}\n</tool_call>",
        ),
        (
            QWEN35,
            "</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
            "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        ),
        (GEMMA4, '<|tool_call>call:weather{city: <|"|>Oslo<|"|>, days: 2}<tool_call|>'),
        (GEMMA4, '<|tool_call>call:weather{city:"Oslo",days:"2"}<tool_call|><|tool_response>'),
        *(
            (GPT_OSS, f'{ANALYSIS}{header}<|message|>{{"city":"Oslo","days":2}}<|call|>')
            for header in (
                "<|channel|>commentary to=functions.weather <|constrain|>json",
                "<|channel|>analysis to=functions.weather code",
                " to=functions.weather<|channel|>commentary",
            )
        ),
        (
            GLM,
            "</think><tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
            "<arg_key>days</arg_key><arg_value>2</arg_value>\n</tool_call><|observation|>",
        ),
        (LLAMA3, '<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo", "days": "2"}}'),
        (MINISTRAL, '[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo", "days": 2.0}'),
        *(
            (name, '<|tool_call_start|>[weather(city="Oslo", days=2)]<|tool_call_end|>Checking.')
            for name in ("LFM2-8B-A1B", "LFM2.5-Instruct")
        ),
        ("ibm-granite-granite-3.3-2B-Instruct", f"<|tool_call|>[{CALL}]"),
        ("HuggingFaceTB-SmolLM3-3B", f"<think>Hm.</think><tool_call>{CALL}</tool_call>"),
    ],
)
def test_calls(ask, name, said):
    reply = ask(name, said, tools=TOOLS)
    assert (calls_of(reply), reply["text"]) == (OSLO, "")
    assert type(calls_of(reply)[0][1]["days"]) is int


def test_a_template_that_writes_no_calls_gets_earlier_ones_in_its_models_words(ask):
    said = {"role": "assistant"} | as_message(OSLO)
    messages = [QUESTION, said, {"role": "tool", "content": "-3"}]
    prompt = ask("LFM2-8B-A1B", "", op="tokenize", messages=messages, tools=TOOLS)["text"]
    assert '<|tool_call_start|>[weather(city="Oslo", days=2)]<|tool_call_end|>' in prompt
    assert "<|tool_response_start|>-3<|tool_response_end|>" in prompt


def test_gpt_oss_may_speak_before_it_calls(ask):
    said = f"{ANALYSIS}<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    said += '<|channel|>commentary to=functions.weather json<|message|>{"city": "Oslo", "days": 2}'
    reply = ask(GPT_OSS, said, tools=TOOLS)
    assert (reply["reasoning"], reply["text"], calls_of(reply)) == ("Hm.", "One moment.", OSLO)


@pytest.mark.parametrize("name", MAIN)
def test_tools_with_a_schema_give_a_call_or_an_answer_that_fits(ask, name):
    fields = {"tools": TOOLS, "json_schema": PERSON, "max_tokens": 9000}
    assert ask(name, model_writes(name, as_message(OSLO), TOOLS), **fields)["tool_calls"]
    for answer in ('{"name": "Ada"}', "Her name is Ada."):
        reply = ask(name, model_writes(name, {"content": answer}, TOOLS), **fields)
        assert json.loads(reply["text"]).keys() == {"name"} and "tool_calls" not in reply


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize(
    ("calls", "loose"),
    [(OSLO, []), (OSLO, [LOOSE]), (NOTE, [LOOSE])],
    ids=["all strict", "strict", "beside a strict one"],
)
def test_a_held_call_that_is_right_is_left_as_the_model_writes_it(start, name, calls, loose):
    said = model_writes(name, as_message(calls), TOOLS + loose)
    if name == GPT_OSS:
        header = f"<|channel|>commentary to=functions.{calls[0][0]} <|constrain|>json<|message|>"
        said = header + said[said.index("{") :]
    said = said.replace("'", '"')

    def goes_on(prompt):
        """After the longest beginning of its text that the second job's prompt ends with."""
        cuts = range(len(said), 0, -1) if model.jobs[1:] else ()
        return said[next((cut for cut in cuts if prompt.endswith(said[:cut].lstrip() or "?")), 0) :]

    load = acting(goes_on, source_of(name))
    model = load.backend
    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    assert calls_of(start(load=load).ask(messages=[QUESTION], tools=strict + loose)) == calls
    assert [job.constraint is not None for job in model.jobs] == [False, True]


@pytest.mark.parametrize("name", MAIN)
def test_results_in_any_order_give_one_prompt(ask, name):
    said = {"role": "assistant"} | as_message([*OSLO, ("weather", {"city": "Rome"})])
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": content}
        for call, content in zip(said["tool_calls"], ("COLD", "HOT"), strict=True)
    ]
    one, other = (
        ask(name, "", op="tokenize", messages=[QUESTION, said, *each], tools=TOOLS)["text"]
        for each in (results, results[::-1])
    )
    assert one == other and one.index("COLD") < one.index("HOT")


@pytest.mark.parametrize("name", [QWEN3, QWEN35, GLM, DEEPSEEK, LFM2])
def test_an_answer_that_mentions_the_closing_marker_stays_whole(ask, name):
    def prompt(content, **more):
        messages = [QUESTION, {"role": "assistant", "content": content, **more}, QUESTION]
        return ask(name, "", op="tokenize", messages=messages)["text"]

    assert "Write" in prompt("Write `</think>` there.")
    assert "Write" in prompt("Write\n</think>\nthere.", reasoning_content="Hm.")
    assert "Hmm" not in prompt("Hmm.\n</think>\n\nFour.") + prompt("<think> Hmm </think> Four.")


def test_a_history_keeps_an_answer_that_mentions_the_closing_marker(ask):
    said = "<think>\nHm.\n</think>\n\nWrite\n</think>\nthere."
    assert "Write" in ask(QWEN3, said, messages=None, text="How?")["history"]


@pytest.mark.parametrize(
    ("name", "effort", "mark"),
    [
        (QWEN3, "none", "assistant\n<think>\n\n</think>\n\n"),
        (GEMMA4, "low", "<|think|>"),
        (GPT_OSS, "minimal", "Reasoning: low"),
        (GPT_OSS, "xhigh", "Reasoning: high"),
        ("Kimi-K3", "medium", "thinking_effort=high"),
        ("deepseek-ai-DeepSeek-V4", "max", "Reasoning Effort: Absolute maximum"),
        ("tencent-Hy3", "none", "reasoning_effort:no_think"),
    ],
)
def test_effort_reaches_the_template(ask, name, effort, mark):
    assert mark in ask(name, "", op="tokenize", reasoning_effort=effort)["text"]


def test_a_model_that_cannot_be_told_not_to_think_has_its_block_closed(ask):
    final = "<|start|>assistant<|channel|>final<|message|>"
    model = Says(ANALYSIS, {final: "Four."})
    reply = ask(GPT_OSS, model, reasoning_effort="none")
    assert reply["text"] == "Four." and "reasoning" not in reply
    assert model.prompts[1].endswith(f"<|channel|>analysis<|message|><|end|>{final}")


@pytest.mark.parametrize(
    ("name", "ending"),
    [(QWEN35, "<think>\n\n</think>\n\nIt is"), (GPT_OSS, "<|channel|>final<|message|>It is")],
)
def test_a_prefill_begins_the_answer(ask, name, ending):
    model = Says(" cold.")
    reply = ask(name, model, messages=[QUESTION, {"role": "assistant", "content": "It is"}])
    assert model.prompts[0].endswith(ending) and reply["text"] == " cold."


@pytest.mark.parametrize(("name", "end"), [(GLM, "<|user|>"), (GPT_OSS, "<|")])
def test_a_history_of_the_last_release_does_not_double_a_marker(ask, name, end):
    fields = {"op": "tokenize", "messages": None, "text": "More", "turns": 1}
    prompts = [ask(name, "", history=f"Four.{each}", **fields)["text"] for each in (end, "")]
    assert prompts[0] == prompts[1]
