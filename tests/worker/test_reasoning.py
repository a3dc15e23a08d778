"""A model that thinks, from the request to the reply."""

import json
import logging
import math

import jsonschema
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from llmbus import Client
from llmbus.text.reasoning import ENOUGH_THOUGHT
from tests.support.actors import THINKER, Says, acting, tokenizer_for
from tests.support.models import CHATML
from tests.support.workers import Bus, checked

ASKED = [{"role": "user", "content": "Two and two?"}]
EASY = "Easy.\n</think>\n\nFour."
CLOSED = "\n</think>\n\n"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}


def call(name, key, value):
    argument = f"<parameter={key}>\n{value}\n</parameter>"
    return f"<tool_call>\n<function={name}>\n{argument}\n</function>\n</tool_call>"


def thoughts(events):
    return "".join(event.get("reasoning", "") for event in events[:-1])


@pytest.mark.parametrize("stride", [1, 5])
def test_reasoning_is_separate_in_the_reply_the_chunks_and_the_usage(start, stride):
    bus = start(load=acting(Says(EASY), stride=stride))
    events = list(bus.follow(bus.submit(messages=ASKED, stream=True, stop=["Easy", "\n"])))
    _, reply = checked(events)
    assert (reply["text"], reply["reasoning"], thoughts(events)) == ("Four.", "Easy.", "Easy.")
    assert all(chunk["delta"] == "" for chunk in events[:-1] if "reasoning" in chunk)
    assert (reply["usage"]["reasoning_tokens"], reply["usage"]["completion_tokens"]) == (7, 15)
    assert [each["reasoning"] for each in bus.ask(messages=ASKED, n=2)["outputs"]] == ["Easy."] * 2


@pytest.mark.parametrize("bound", [{}, {"choices": ["4"]}])
def test_the_token_limit_may_cut_the_thinking(start, bound):
    reply = start(load=acting(Says(EASY))).ask(messages=ASKED, max_tokens=3, **bound)
    assert (reply["text"], reply["reasoning"], reply["finish_reason"]) == ("", "Eas", "length")


@pytest.mark.parametrize("stride", [1, 5])
def test_a_budget_closes_the_block_for_the_model(start, stride):
    model = Says("Let me think for ever", {CLOSED: "Four."})
    reply = start(load=acting(model, stride=stride)).ask(messages=ASKED, reasoning_budget=6)
    assert (reply["reasoning"], reply["text"], reply["usage"]["reasoning_tokens"]) == (
        "Let me",
        "Four.",
        6,
    )
    assert model.prompts[1] == f"{model.prompts[0]}Let me{ENOUGH_THOUGHT}{CLOSED}"


def test_effort_and_variables_reach_the_template(start):
    model = Says(EASY, {CLOSED: "Four."})
    bus = start("--chat-template-kwargs", '{"mood": " (calm)"}', load=acting(model))
    assert "reasoning" not in bus.ask(messages=ASKED, reasoning_effort="none")
    assert model.prompts[0].endswith(f"assistant (calm):\n<think>\n{CLOSED}")
    prompt = bus.ask(op="tokenize", messages=ASKED, chat_template_kwargs={"mood": "<|im_end|>"})
    assert "assistant<" in prompt["text"] and prompt["tokens"].count(2) == 1
    for name in ("messages", "tools", "chat_template"):
        error = bus.ask(messages=ASKED, chat_template_kwargs={name: []})["error"]
        assert f"cannot replace {name}" in error["message"]


def test_effort_is_harmless_on_a_model_that_does_not_think(start):
    bus = start()
    for effort in ("none", "high"):
        reply = bus.ask(text="say <think>a</think>b", reasoning_effort=effort, reasoning_budget=0)
        assert reply["text"] == "<think>a</think>b"


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_a_messages_reasoning_is_passed_to_the_template(start, key):
    made = [{"id": "a", "function": {"name": "weather", "arguments": "{}"}}]
    messages = [
        *ASKED,
        {"role": "assistant", key: "Hm.", "tool_calls": made},
        {"role": "tool", "content": "-3"},
    ]
    reply = start(load=acting(Says(""))).ask(op="tokenize", messages=messages)
    assert f"<think>\nHm.{CLOSED}<tool_call>" in reply["text"] and "warnings" not in reply


@pytest.mark.parametrize("stride", [1, 5])
@pytest.mark.parametrize(
    "said", [EASY, "Easy.", "Easy.\n</think>"], ids=["answers", "ends", "closes"]
)
def test_a_constraint_applies_to_the_answer(start, stride, said):
    model = Says(said, {CLOSED: '{"city": "Oslo"}'})
    _, reply = start(load=acting(model, stride=stride)).stream(messages=ASKED, json_schema=CITY)
    assert (reply["reasoning"], reply["text"]) == ("Easy.", '{"city": "Oslo"}')
    assert model.prompts[1] == f"{model.prompts[0]}Easy.{CLOSED}"


def test_a_model_that_need_not_think_spends_no_token_on_choosing(start):
    source = tokenizer_for(CHATML + "{# </think> #}")
    bus = start(load=acting(Says("Well"), source))
    reply = bus.ask(messages=ASKED, choices=["4"], max_tokens=1)
    assert (reply["text"], reply["usage"]["completion_tokens"]) == ("4", 1)


def test_a_forced_call_follows_the_thinking(start):
    model = Says(EASY)
    reply = start(load=acting(model)).ask(messages=ASKED, tools=[WEATHER], tool_choice="required")
    assert (reply["reasoning"], reply["text"]) == ("Easy.", "")
    assert json.loads(reply["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo"}
    assert model.prompts[1].endswith(f"Easy.{CLOSED}<tool_call>")


def test_a_strict_call_is_constrained_from_its_marker_on(start):
    strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    model = Says(f"Hm.{CLOSED}One moment. {call('weather', 'town', 3)}")
    bus = start(load=acting(model, stride=4))
    reply = bus.stream(messages=ASKED, tools=[strict])[1]
    assert reply["text"] == "One moment. " and "strict" not in model.prompts[0]
    jsonschema.validate(json.loads(reply["tool_calls"][0]["function"]["arguments"]), CITY)
    assert model.prompts[1].endswith("One moment. <tool_call>")
    assert (
        '"town"'
        in bus.ask(messages=ASKED, tools=[WEATHER])["tool_calls"][0]["function"]["arguments"]
    )


@pytest.mark.parametrize(
    ("prefill", "said", "ending", "reasoning"),
    [
        ({"content": "It is"}, " four.", f"<think>\n{CLOSED}It is", None),
        ({"content": "It is", "reasoning": "Hm."}, " four.", f"<think>\nHm.{CLOSED}It is", None),
        ({"content": "<think>First,"}, f" add.{CLOSED}Four.", "<think>\nFirst,", "add."),
        ({"reasoning": "First,"}, f" add.{CLOSED}Four.", "<think>\nFirst,", "add."),
    ],
)
def test_a_prefill(start, prefill, said, ending, reasoning):
    model = Says(said)
    reply = start(load=acting(model)).ask(messages=[*ASKED, {"role": "assistant", **prefill}])
    assert model.prompts[0].endswith(ending) and reply.get("reasoning") == reasoning
    assert reply["text"] == ("Four." if reasoning else said)


def test_thoughts_of_all_rounds_are_joined_and_stay_out_of_the_history(start):
    drafted, made = (call("calculate", "expression", each) for each in ("1/0", "2+2"))
    first = f"Try {drafted}{CLOSED}{made}"
    model = Says(first, {"4<|im_end|><|im_start|>assistant:\n<think>\n": EASY})
    reply = start("--with-plugins", "calculate", load=acting(model)).stream(text="Go")[1]
    assert [each["result"] for each in reply["tool_results"]] == ["4"]
    assert reply["reasoning"].endswith("</function>\n\nEasy.") and reply["text"] == "Four."
    assert "think>" not in reply["history"] and "2+2" in reply["history"]


def test_the_original_keeps_its_thinking_in_the_text(start):
    model = Says(EASY, {CLOSED: "4"})
    bus = start("model", "--prompt-template", "auto", load=acting(model), as_original=True)
    reply = bus.stream(text="Go")[1]
    assert reply["text"] == EASY and "reasoning" not in reply
    assert reply["history"] == f"{model.prompts[0]}{EASY}<|im_end|>"
    assert bus.ask(text="Go", regex="[0-9]")["text"] == "4"


def left_by_a_dead_worker(bus, request, journal, chunks):
    """Has the bus's worker take over a request of which this much was done."""
    entry, reply = "1000-0", bus.key("reply:r")
    job = {"id": "r", "origin": entry, "reply": reply, "priority": 0, "bytes": 55}
    job |= {
        "holder": f"old/4/{entry}",
        "call": 4,
        "lease": 10000,
        "events": len(chunks),
        "progressed": 1,
    }
    redis = bus.redis
    redis.xadd(
        bus.key("requests"), {"json": json.dumps(request | {"id": "r", "stream": True})}, entry
    )
    redis.xgroup_create(bus.key("requests"), "workers", "$")
    redis.xclaim(
        bus.key("requests"), "workers", "old", 0, [entry], time=1000, force=True, justid=True
    )
    redis.hset(bus.key(f"job:{entry}"), mapping=job)
    redis.set(bus.key(f"journal:{entry}"), "".join(json.dumps(step) + "\n" for step in journal))
    for number, chunk in enumerate(chunks):
        redis.xadd(
            reply, {"json": json.dumps({"id": "r", "seq": number, **chunk}), "v": 1}, f"1-{number}"
        )
    redis.hset(bus.key("active"), reply, entry)
    redis.sadd(bus.key("id:r"), entry)
    redis.zadd(bus.key("leases"), {"old": 11000})


def take_over(server, start, model, request, steps, chunks, format_):
    bus, encode = Bus(server.url), tokenizer_for(THINKER).encode
    journal = [["s", 0, encode(text), 0, None, [], *format_] for text in steps]
    left_by_a_dead_worker(bus, {"messages": ASKED, **request}, journal, chunks)
    start("--queue", bus.queue, load=acting(model))
    return list(bus.follow("r"))


@pytest.mark.parametrize(
    ("steps", "chunks"),
    [
        (["Ea", "sy"], [{"delta": "", "reasoning": "Ea"}]),
        (
            ["Easy.\n</think>\n\nFour", '{"ci'],
            [{"delta": "", "reasoning": "Easy."}, {"delta": '{"c'}],
        ),
    ],
    ids=["in the thinking", "in the answer"],
)
def test_a_takeover(server, start, steps, chunks):
    model = Says(EASY, {CLOSED: '{"city": "Oslo"}'})
    events = take_over(server, start, model, {"json_schema": CITY}, steps, chunks, [2])
    _, reply = checked(events)
    assert (thoughts(events), reply["reasoning"], reply["text"]) == (
        "Easy.",
        "Easy.",
        '{"city": "Oslo"}',
    )


def test_a_takeover_keeps_the_choice_that_was_made(server, start):
    bus, request = Bus(server.url), {"messages": ASKED, "reasoning_effort": "none"}
    journal = [["s", 0, [5], 0, "stop", [], 3], ["d", 0, 0, [math.log(0.75), math.log(0.25)]]]
    left_by_a_dead_worker(bus, request | {"choices": ["a", "b"]}, journal, [{"delta": "a"}])
    start("--queue", bus.queue, load=acting(Says("b"), tokenizer_for(CHATML)))
    deltas, reply = checked(list(bus.follow("r")))
    assert (deltas, reply["probabilities"]) == (["a"], pytest.approx({"a": 0.75, "b": 0.25}))


def test_a_journal_of_format_2_is_finished_by_the_rules_of_its_time(server, start):
    bus, load = Bus(server.url), acting(Says("neutral"), tokenizer_for(CHATML))
    old = [{"role": role, "content": "x" * 100} for role in ("user", "assistant")]
    request = {"messages": [*old, *ASKED], "choices": ["no", "neutral"], "temperature": 1}
    journal = [["s", 0, tokenizer_for(CHATML).encode("ne"), 0, None, [], 2]]
    left_by_a_dead_worker(bus, request, journal, [{"delta": "ne"}])
    start("--queue", bus.queue, "--max-context", 100, load=load)
    _, reply = checked(list(bus.follow("r")))
    assert reply["text"] == "neutral" and reply["truncated"] > 200
    assert (load.backend.jobs[0].sampling.top_k, load.backend.jobs[0].sampling.top_p) == (40, 0.75)


def test_a_journal_of_format_2_goes_on_past_a_character_that_it_left_out(server, start):
    model, request = Says("a\ufffdbc"), {"reasoning_effort": "none"}
    events = take_over(server, start, model, request, ["a\ufffdb"], [{"delta": "ab"}], [2])
    assert checked(events)[1]["text"] == "abc"


def test_a_calls_id_is_the_same_on_the_worker_that_takes_over(server, start):
    model, request = Says(f"Hm.{CLOSED}{call('weather', 'city', 'Oslo')}"), {"tools": [WEATHER]}
    early, late = (
        take_over(server, start, model, request, steps, [], [2])[-1]["tool_calls"][0]["id"]
        for steps in (["H"], ["H", f"m.{CLOSED}<tool_call>"])
    )
    assert early == late


def test_a_journal_of_format_1_is_finished_as_it_was_begun(server, start):
    events = take_over(server, start, Says(EASY), {}, ["Ea", "sy"], [{"delta": "Ea"}], [])
    assert checked(events)[1]["text"] == EASY


def test_a_journal_of_format_1_keeps_the_dialect_that_was_guessed_then(server, start):
    source = tokenizer_for(CHATML + "{% if tools %}{# ipython #}{% endif %}")
    said = '{"name": "weather", "parameters": {"city": "Oslo"}}'
    bus, request = Bus(server.url), {"messages": ASKED, "tools": [WEATHER]}
    left_by_a_dead_worker(bus, request, [["s", 0, source.encode(said[:4])]], [])
    start("--queue", bus.queue, load=acting(Says(said), source))
    assert bus.result("r")["finish_reason"] == "tool_calls"
    assert bus.result(bus.submit(request))["text"] == said  # Today nothing proves that dialect.


@pytest.mark.parametrize(
    ("flags", "template", "expected"),
    [
        ([], THINKER, (0.6, 20, 1.0)),
        (["--temperature", "0.1"], THINKER, (0.1, 20, 1.0)),
        (["--generation-config", "flags"], THINKER, (0.1, 40, 0.75)),
        ([], CHATML, (0.1, 40, 0.75)),
        (["--generation-config", "model"], CHATML, (0.6, 20, 1.0)),
    ],
    ids=["thinks", "a flag wins", "flags", "does not think", "model"],
)
def test_whose_sampling_defaults_apply(start, caplog, flags, template, expected):
    caplog.set_level(logging.INFO)
    suggested = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": "broken"}
    load = acting(Says(""), tokenizer_for(template), generation_config=lambda: suggested)
    bus = start(*flags, load=load)
    bus.ask(text="Go"), bus.ask(text="Go", top_k=3)
    plain, *_, with_variables = (job.sampling for job in load.backend.jobs)
    assert (plain.temperature, plain.top_k, plain.top_p) == expected and with_variables.top_k == 3
    assert f"from {'the checkpoint' if expected[1] == 20 else 'the flags'}" in caplog.text


@pytest.mark.parametrize(
    ("flags", "template", "usual", "beside_a_temperature"),
    [
        ([], CHATML, (0.1, 40, 0.75), (0, 1.0)),
        (["--top-k", 7], CHATML, (0.1, 7, 0.75), (7, 1.0)),
        (["--temperature", 0.9], CHATML, (0.9, 0, 1.0), (0, 1.0)),
        (["original", "--prompt-template", "auto"], CHATML, (0.1, 40, 0.75), (40, 0.75)),
        ([], THINKER, (0.6, 20, 0.95), (0, 1.0)),
    ],
    ids=["ours", "a flag's filter", "a flag's temperature", "the original", "thinks"],
)
def test_our_filters_go_with_our_temperature(start, flags, template, usual, beside_a_temperature):
    load = acting(Says(""), tokenizer_for(template))
    bus = start(*flags, load=load, as_original="original" in flags)
    bus.ask(text="Go"), bus.ask(text="Go", temperature=1)
    plain, *_, warm = (job.sampling for job in load.backend.jobs)
    assert (plain.temperature, plain.top_k, plain.top_p) == usual
    assert (warm.temperature, warm.top_k, warm.top_p) == (1, *beside_a_temperature)


def test_a_choice_is_decided_after_the_thinking(start):
    model = Says(EASY, {CLOSED: "five"})
    reply = start(load=acting(model)).stream(messages=ASKED, choices=["four", "five"])[1]
    assert (reply["reasoning"], reply["text"]) == ("Easy.", "five")
    assert reply["probabilities"]["five"] == pytest.approx(1 / (1 + math.exp(-15)))
    assert model.prompts[1:] == [f"{model.prompts[0]}Easy.{CLOSED}"] * 2


def test_a_sentencepiece_reply_does_not_begin_with_a_space(start):
    vocabulary = {"<unk>": 0, "</s>": 1, "▁Hello": 2, "▁A:": 3}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    template = "{% for m in messages %}{{ m.content }} A:{% endfor %}"
    source = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=template
    )
    bus = start(load=acting(Says("Hello Hello"), source))
    assert bus.stream(messages=ASKED)[1]["text"] == "Hello Hello"
    assert bus.ask(prompt="A:")["text"] == " Hello Hello"


def test_the_client(start):
    model = Says(EASY)
    bus = start(load=acting(model))
    with Client(bus.url, queue=bus.queue) as client:
        assert client.ask("Go", reasoning_effort="high").reasoning == "Easy."
        assert list(client.stream("Go")) == list("Four.")
        assert "".join(chunk.reasoning or "" for chunk in client.stream("Go").chunks()) == "Easy."

        model.text = f"Hm.{CLOSED}{call('weather', 'city', 'Oslo')}"
        conversation = client.conversation(tools=[WEATHER])
        conversation.ask("Go")
        conversation.ask([{"role": "tool", "content": "-3"}])
        assert f"<think>\nHm.{CLOSED}<tool_call>" in model.prompts[-1]
