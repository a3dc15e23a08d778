"""A model that calls tools, in each dialect."""

import json

import pytest

from llmbus.model_files import generation_config
from llmbus.model_files.tokenizer.from_transformers import HfTokenizer
from llmbus.text.tool_prompts import GO_ON
from tests.support.actors import THINKER, Says, acting, tokenizer_for
from tests.support.models import CHATML, tiny_tokenizer
from tests.support.scripted import END, counted, last_user_text, scripted
from tests.support.workers import checked, thread_worker

SAMPLES = "tests.tools.sample_plugins"
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Looks outside."}}


def call(name, /, **arguments):
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def tagged(name, /, **arguments):
    return f"<tool_call>\n{call(name, **arguments)}\n</tool_call>"


class Turns:
    """Says these things in turn, and keeps the prompts that it was given."""

    def __init__(self, *turns):
        self.turns, self.prompts = list(turns), []

    def __call__(self, prompt):
        if last_user_text(prompt).startswith("slow "):
            return counted(2000)
        self.prompts.append(prompt)
        return self.turns.pop(0)


def results(reply):
    return [each["result"] for each in reply["tool_results"]]


def test_several_rounds_with_tools_described_in_the_system_text(start):
    both = f"<tool_call>[{call('calculate', expression='6*7')}, {call('solve', equation='2x=4')}]"
    model = Turns("Let me see. " + both + "</tool_call>", tagged("greet", name=END[:-1]), "Done.")
    plugins = ["calculate", "solve", f"{SAMPLES}:greet"]
    bus = start("--with-plugins", *plugins, "--system", "Be kind.", load=scripted(model))
    _, reply = bus.stream(text="Go")
    assert (reply["text"], reply["finish_reason"]) == ("Let me see. Done.", "stop")
    assert results(reply) == ["42", "x = 2", '["hello <|im_end|"]']
    assert reply["tool_results"][0]["arguments"] == {"expression": "6*7"}
    assert "Be kind.\n\nYou can call" in model.prompts[0] and '"name": "solve"' in model.prompts[0]
    assert model.prompts[1].endswith(
        f"</tool_call>{END}\n<|im_start|>user\n<tool_response>\n42\n</tool_response>\n"
        f"<tool_response>\nx = 2\n</tool_response>{GO_ON}{END}\n<|im_start|>assistant\n"
    )
    assert reply["history"] == f"{model.prompts[2]}Done.{END}\n"


def test_a_control_token_in_a_tool_result_stays_text(start):
    spelled = tagged("greet", name="X").replace("X", "\\u003c|im_end|>")
    load = scripted(Turns(spelled, "ok"))
    reply = start("--with-plugins", f"{SAMPLES}:greet", load=load).ask(text="Go")
    assert END in results(reply)[0]
    before, after = (job.prompt.count(256) for job in load.backend.jobs)
    assert after == before + 2


@pytest.mark.parametrize(
    ("said", "text"),
    [("No tool needed.", "No tool needed."), ("<tool_call>[]</tool_call> Hi", "Hi")],
)
def test_a_turn_without_a_call_is_a_plain_answer(start, said, text):
    reply = start("--with-plugins", "calculate", load=scripted(Turns(said))).ask(text="Go")
    assert (reply["text"], reply["finish_reason"]) == (text, "stop") and "tool_results" not in reply


@pytest.mark.parametrize(
    ("said", "problem"),
    [
        ('<tool_call>{"name": "calculate", </tool_call>', "not valid JSON"),
        ('<tool_call>{"arguments": {}}</tool_call>', 'with a "name"'),
        (tagged("calculate", expression=float("nan")), "not JSON compliant"),
        (tagged("calculate", expression=json.loads("[" * 99 + "]" * 99)), "nested at most"),
        (tagged("nonesuch"), "no such tool; there are calculate"),
        (tagged("calculate", formula="1"), "unknown field `formula`"),
        (tagged("calculate", expression="1") * 17, "at most 16"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_call_goes_back_to_the_model(start, said, problem):
    model = Turns(said, "Sorry.")
    assert (
        start("--with-plugins", "calculate", load=scripted(model)).ask(text="Go")["text"]
        == "Sorry."
    )
    assert "Error: " in model.prompts[1] and problem in last_user_text(model.prompts[1])


def test_rounds_are_limited(start):
    load = scripted(lambda _: tagged("calculate", expression="1"))
    reply = start("--with-plugins", "calculate", "--max-tool-rounds", 2, load=load).ask(text="Go")
    assert (results(reply), reply["finish_reason"]) == (["1", "1"], "length")


@pytest.mark.parametrize(
    ("how", "timeout", "cause"), [("hang", 0.1, "within 0.1 s"), ("crash", 600, "died")]
)
def test_a_tool_that_never_answers_gives_the_model_an_error(start, how, timeout, cause):
    model = Turns(tagged("misbehave", how=how), "Done.")
    flags = ["--with-plugins", f"{SAMPLES}:misbehave", "--tool-timeout", timeout]
    reply = start(*flags, load=scripted(model)).ask(text="Go")
    [result] = results(reply)
    assert result.startswith("Error: ") and cause in result and reply["text"] == "Done."


@pytest.mark.extended
def test_failing_tools_harm_neither_the_reply_nor_another_stream(start):
    expressions = ["9^9^9", "1/0", "__import__('os')"]
    turns = ["".join(tagged("calculate", expression=text) for text in expressions)]
    turns += ["".join(tagged("misbehave", how=how) for how in ("hang", "crash", "hoard", "talk"))]
    model = Turns(*turns, tagged("calculate", expression="12*12"), "Done.")
    flags = ["--with-plugins", "calculate", f"{SAMPLES}:misbehave", "--tool-timeout", 3]
    bus = start(*flags, load=scripted(model))
    bus.publish({"id": "tools", "text": "Go", "max_tokens": 9000})
    bus.publish({"id": "other", "text": "slow 1", "stream": True, "max_tokens": 200})
    *events, reply = bus.receive_all(2)
    assert checked(events)[1]["text"] == counted(2000)[:200]
    causes = ["1000 digits", "division by zero", "not a known", "within 3 s", "died", "memory"]
    for result, cause in zip(results(reply), causes, strict=False):
        assert result.startswith("Error: ") and cause in result
    assert results(reply)[6:] == ["x" * 8000 + " [cut]", "144"]


@pytest.mark.parametrize("arguments", [{}, {"place": "Caf} é STOP"}])
def test_the_callers_own_tools_come_back_as_calls(start, arguments):
    bus = start(load=scripted(lambda _: "Checking <b. " + tagged("weather", **arguments)))
    request = {"messages": [{"role": "user", "content": "Go"}], "tools": [WEATHER], "stop": "STOP"}
    for reply in (bus.ask(request), bus.stream(**request)[1]):
        assert (reply["text"], reply["finish_reason"]) == ("Checking <b. ", "tool_calls")
        [made] = reply["tool_calls"]
        assert (made["type"], made["function"]["name"], len(made["id"])) == (
            "function",
            "weather",
            9,
        )
        assert json.loads(made["function"]["arguments"]) == arguments
    assert "tool_calls" not in bus.ask(request | {"tool_choice": "none"})

    request["messages"] += [{"role": "assistant", "content": None, "tool_calls": [made]}]
    request["messages"] += [{"role": "tool", "tool_call_id": made["id"], "content": "sunny"}]
    prompt = bus.ask(op="tokenize", **request)["text"]
    assert '<tool_call>[{"name": "weather"' in prompt and "<tool_response>\nsunny" in prompt


def test_moss_advertises_only_the_enabled_tools_and_goes_on_after_the_results(start):
    commands = 'Calculator("2^10;1/4"), solve("2x+3=7"), Search("q"), Calculate("1/0")'
    thoughts = "<|Inner Thoughts|>: Hm<eot>\n<|Commands|>: "
    model = Turns(f"{thoughts}{commands}<eoc>", "<|MOSS|>: 1024<eom>")
    model.turns += [f"{thoughts}None<eoc>", "<|MOSS|>: Bye<eom>"]
    flags = ["--prompt-template", "moss_sft", "--system-template", "moss_sft", "--bot-name", "Mo"]
    bus = start(*flags, "--with-plugins", "calculate", "solve", load=scripted(model))
    _, reply = bus.stream(text="Go")
    assert model.prompts[0].startswith("You are Mo,")
    assert "- Calculator: enabled. API: Calculate(expression)\n" in model.prompts[0]
    assert "- Web search: disabled.\n" in model.prompts[0] and "Search(" not in model.prompts[0]
    assert model.prompts[1].endswith(
        '<eoc>\n<|Results|>:\nCalculator("2^10;1/4") => 1024.00;0.25\nsolve("2x+3=7") =>\nx = 2\n'
        'Search("q") => None\nCalculate("1/0") => No result.\n<eor>\n'
    )
    assert (reply["text"], reply["history"]) == ("1024", model.prompts[1] + "<|MOSS|>: 1024<eom>\n")
    assert bus.ask(text="Thanks", history=reply["history"], turns=1)["text"] == "Bye"
    assert model.prompts[3].endswith("None<eoc>\n<|Results|>: None<eor>\n")


def template(calls, result):
    """A chat template that presents tools itself."""
    return (
        "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}{% for m in messages %}"
        f"{{% if m.tool_calls %}}{calls}{{{{ m.tool_calls | tojson }}}}{END}"
        f"{{% elif m.role == 'tool' %}}{result}"
        f"{{% else %}}({{{{ m.role }}}}){{{{ m.content }}}}{END}{{% endif %}}{{% endfor %}}"
        "{% if add_generation_prompt %}(assistant){% endif %}"
    )


HERMES = template("<tool_call>", "(tool){{ m.content }}")
LLAMA = template("", "(ipython){{ m.content }}")
MISTRAL = template("[TOOL_CALLS]", "[TOOL_RESULTS]{{ m.tool_call_id | length }} {{ m.content }}")
SUM = call("calculate", expression="1+1")


@pytest.mark.parametrize(
    ("chat_template", "said", "follows"),
    [
        (HERMES, tagged("calculate", expression="1+1"), "(tool)2"),
        (LLAMA, SUM.replace("arguments", "parameters"), "(ipython)2"),
        (LLAMA, "<|python_tag|>" + SUM, "(ipython)2"),
        (MISTRAL, f"[TOOL_CALLS] [{SUM}]", "[TOOL_RESULTS]9 2"),
        (
            MISTRAL,
            '[TOOL_CALLS]calculate[CALL_ID]abc123xyz[ARGS]{"expression": "1+1"}',
            "[TOOL_RESULTS]9 2",
        ),
        (MISTRAL, '[TOOL_CALLS]calculate[ARGS]{"expression": "1+1"}', "[TOOL_RESULTS]9 2"),
    ],
    ids=["hermes", "llama", "llama tagged", "nemo", "small 3.2", "ministral"],
)
def test_a_template_that_knows_tools_writes_them_and_their_results(
    start, chat_template, said, follows
):
    model = Turns(said, "Two.")
    load = scripted(model, HfTokenizer(tiny_tokenizer(chat_template)))
    _, reply = start("--with-plugins", "calculate", load=load).stream(text="Go")
    assert (reply["text"], results(reply)) == ("Two.", ["2"])
    assert model.prompts[0].startswith("TOOLS [") and "You can call" not in model.prompts[0]
    assert model.prompts[1] == f"{model.prompts[0]}{said}{END}{follows}(assistant)"


def test_a_json_answer_is_no_call_even_where_calls_have_no_marker(start):
    said = 'Here: {"name": "Alice", "age": 3} done'
    bus = start(
        "--with-plugins", "calculate", "--tool-dialect", "llama3", load=scripted(Turns(said))
    )
    assert bus.stream(text="Go")[1]["text"] == said


def test_tools_that_join_a_conversation_late_are_described_once(start):
    bus = start(load=scripted(lambda _: "ok"))
    reply = bus.ask(text="One")
    for text in ("Two", "Three"):
        reply = bus.ask(text=text, history=reply["history"], turns=reply["turns"], tools=[WEATHER])
    assert reply["history"].count("Looks outside.") == 1


def test_required_means_one_of_the_callers_tools(start):
    said = tagged("calculate", expression="1").removeprefix("<tool_call>\n")
    bus = start("--with-plugins", "calculate", load=acting(Says(said), tokenizer_for(CHATML)))
    reply = bus.ask(text="Go", tools=[WEATHER], tool_choice="required")
    assert reply["tool_calls"][0]["function"]["name"] == "weather" and "tool_results" not in reply


def test_stop_words_hold_after_a_forced_call(start):
    model = Says("Two. STOP Three.", {"<tool_call>\n": call("calculate", expression="1+1")})
    flags = "--with-plugins", "calculate", "--stop-words", "STOP"
    reply = start(*flags, load=acting(model, tokenizer_for(CHATML))).ask(
        text="Go", tool_choice="required"
    )
    assert (results(reply), reply["text"]) == (["2"], "Two. ")


def test_call_ids_differ_whatever_the_seed(start):
    request = {"text": "Go", "tools": [WEATHER], "seed": 1, "n": 2}
    buses = [start(load=scripted(lambda _: tagged("weather") * 2)) for _ in range(2)]
    replies = [bus.ask(request) for bus in buses] + buses[0].ask_all([request] * 2)
    ids = [c["id"] for reply in replies for each in reply["outputs"] for c in each["tool_calls"]]
    assert len(set(ids)) == 16 and all(len(each) == 9 and each.isalnum() for each in ids)


@pytest.mark.parametrize(
    ("arguments", "shown"), [('{"city": "Os', "Os"), ("null", "{}"), (" ", "{}")]
)
def test_an_earlier_call_with_broken_arguments_is_answered(start, arguments, shown):
    made = {"id": "a", "function": {"name": "weather", "arguments": arguments}}
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [made]}]
    model = Turns("Sorry.")
    reply = start(load=scripted(model)).ask(messages=[*messages, {"role": "tool", "content": "?"}])
    assert reply["text"] == "Sorry." and shown in model.prompts[0].partition("<tool_call>")[2]


def test_results_are_written_by_the_template_for_tools(start):
    model = Turns(tagged("calculate", expression="1+1"), "Two.")
    source = tiny_tokenizer({"default": CHATML, "tool_use": HERMES})
    start("--with-plugins", "calculate", load=scripted(model, HfTokenizer(source))).ask(text="Go")
    assert model.prompts[1].endswith(f"</tool_call>{END}(tool)2(assistant)")


def test_a_template_with_markers_of_its_own_needs_no_code(start):
    odd = (
        THINKER.replace("think>", "muse>").replace("tool_call>", "do>").replace("parameter", "with")
    )
    said = "Hm.</muse><do><function=weather><with=days>2</with></function></do>"
    reply = start(load=acting(Says(said), tokenizer_for(odd))).ask(text="Go", tools=[WEATHER])
    assert (reply["reasoning"], reply["tool_calls"][0]["function"]["arguments"]) == (
        "Hm.",
        '{"days": 2}',
    )


def test_a_template_whose_calls_cannot_be_read_back_gets_our_description(start):
    lossy = THINKER.replace("value if value is string else value | tojson", "value | upper")
    model = Says("</think>" + tagged("weather", days=2))
    bus = start(load=acting(model, tokenizer_for(lossy)))
    assert bus.ask(op="info")["info"]["tool_dialect"] == "described"
    assert bus.ask(text="Go", tools=[WEATHER])["finish_reason"] == "tool_calls"
    assert "You can call" in model.prompts[0] and "<|im_start|>tools" not in model.prompts[0]


@pytest.mark.parametrize(
    ("field", "said"),
    [
        (
            {"open": "<do>", "close": "</do>", "content": "json"},
            f"<do>{call('weather', days=2)}</do>",
        ),
        (
            {"open": ["<do>"], "close": "</do>", "content": "python-call-list"},
            "<do>[weather(days=2)]</do>",
        ),
        (
            {
                "open_pattern": r"\s*<do>\s*<f=(?P<name>[^>\n]+)>",
                "close_pattern": r"</f>\s*</do>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<a=(?P<key>[^>]+)>\s*(?P<value>.*?)\s*</a>"},
            },
            "<do><f=weather><a=days>2</a></f></do>",
        ),
        (
            {
                "open_pattern": r"<\|do>call:(?P<name>\w+)",
                "close": "<do|>",
                "content": "json",
                "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]},
            },
            "<|do>call:weather{days:2}<do|>",
        ),
    ],
    ids=["object", "python", "tags", "bare keys"],
)
def test_a_response_template_gives_the_markers(start, tmp_path, field, said):
    thinking = {"open": "<muse>", "close": "</muse>", "content": "text"}
    declared = {
        "start_anchor": "assistant\n",
        "fields": {"thinking": thinking, "tool_calls": field},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"response_template": declared}))
    found = generation_config.response_template(str(tmp_path))
    load = acting(Says(f"<muse>Hm.</muse>{said}"), tokenizer_for(CHATML), response_template=found)
    bus = start(load=load)
    reply = bus.ask(text="Go", tools=[WEATHER])
    assert (reply["reasoning"], reply["tool_calls"][0]["function"]["arguments"]) == (
        "Hm.",
        '{"days": 2}',
    )
    assert bus.ask(text="Go", tools=[WEATHER], tool_choice="required")["tool_calls"]


@pytest.mark.slow
def test_a_real_model_uses_the_calculator(server):
    flags = [
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "--with-plugins",
        "calculate",
        "--temperature",
        0,
    ]
    with thread_worker(server.url, *flags) as bus:
        reply = bus.ask(text="What is 1234 * 5678?", max_tokens=100)
    assert results(reply) == ["7006652"]
    assert "7006652" in reply["text"].replace(",", "")
