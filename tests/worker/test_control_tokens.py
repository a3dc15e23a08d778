"""What a model's control tokens mean in its output, and what their mere spelling does not."""

import json

import pytest

from llmbus.text.reasoning import ENOUGH_AFTER_RESULTS, ENOUGH_THOUGHT
from tests.support.actors import THINKER, Says, acting, spelled, tokenizer_for
from tests.support.models import CHATML
from tests.support.web import user
from tests.support.workers import Bus
from tests.worker.test_reasoning import CLOSED, WEATHER, call, left_by_a_dead_worker, take_over

# Like SmolLM3's, it leaves the block to the model, and writes an empty one if thinking is off.
SWITCHED = CHATML + "{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}"
OPENED = "assistant\n<think>\n"
EMPTY_BLOCK = {"<think>": "\n\n</think>Four."}


@pytest.mark.parametrize("stride", [1, 4])
def test_a_token_that_opens_a_turn_ends_the_reply(start, stride):
    bus = start(load=acting(Says(f"Hm.{CLOSED}Four.<|im_start|>user:\nThanks!"), stride=stride))
    reply = bus.stream(text="Go")[1]
    assert (reply["text"], reply["finish_reason"]) == ("Four.", "stop")
    assert "Thanks" not in reply["history"]
    assert bus.ask(prompt="Go")["text"].endswith("<|im_start|>user:\nThanks!")


def test_no_control_token_reaches_the_text_or_the_reasoning(start):
    model = Says(f"A<|pad|>B{CLOSED}C</think>D<|pad|>E<think>F</tool_call>G")
    bus = start(load=acting(model, tokenizer_for(THINKER, ["<|pad|>"])))
    reply = bus.stream(messages=user("Go"), tools=[WEATHER])[1]
    assert (reply["reasoning"], reply["text"]) == ("AB", "CDEFG")
    assert bus.ask(text="Go")["text"] == "CDEF</tool_call>G"  # It has no tools.
    kept = bus.ask(text="Go", skip_special_tokens=False)
    assert (kept["reasoning"], kept["text"]) == ("A<|pad|>B", model.text.partition(CLOSED)[2])
    assert [bus.ask(text="Go", stop=word)["text"] for word in ("<|pad|>", "<|")] == ["CD", "CD"]


@pytest.mark.parametrize("stride", [1, 4])
def test_a_marker_that_is_only_spelled_is_text(start, stride):
    quoted = ["</think>", "<think>", "<tool_call>", "<|im_start|>", "<|im_end|>"]
    words = " ".join(map(spelled, quoted))
    bus = start(load=acting(Says(f"It says {words}.{CLOSED}So {words}."), stride=stride))
    reply = bus.stream(messages=user("Go"), tools=[WEATHER])[1]
    assert reply["reasoning"] == f"It says {' '.join(quoted)}."
    assert reply["text"] == f"So {' '.join(quoted)}."


def test_an_argument_keeps_control_tokens_and_their_spellings(start):
    value = f"a<think>b{spelled('</tool_call>')}c<|pad|>d"
    model = Says(f"Hm.{CLOSED}{call('weather', 'city', value)}")
    bus = start(load=acting(model, tokenizer_for(THINKER, ["<|pad|>"])))
    [made] = bus.ask(messages=user("Go"), tools=[WEATHER])["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == {"city": "a<think>b</tool_call>c<|pad|>d"}


def test_a_journal_of_format_2_keeps_the_tokens_that_it_streamed(server, start):
    said = f"Hm.{CLOSED}A<|im_start|>B"
    chunks = [{"delta": "", "reasoning": "Hm."}, {"delta": "A<|im_start|>B"}]
    events = take_over(server, start, Says(f"{said}C"), {}, [said], chunks, [2])
    assert events[-1]["text"] == "A<|im_start|>BC"


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"reasoning_effort": "high"}, True),
        ({"reasoning_effort": "minimal", "choices": ["Four."]}, True),
        ({}, False),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "high", "reasoning_budget": 0}, False),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
    ids=range(6),
)
def test_an_effort_opens_the_block_for_a_model_that_would_skip_it(start, fields, thinks):
    model = Says("Four.", EMPTY_BLOCK | {OPENED: "Easy.\n</think>\nFour."})
    reply = start(load=acting(model, tokenizer_for(SWITCHED))).ask(text="Go", **fields)
    assert (reply.get("reasoning"), reply["text"]) == ("Easy." if thinks else None, "Four.")


def test_a_model_that_begins_its_thought_with_a_word_gets_no_white_space_before_it(start):
    model = Says("Four.", {"<think>": "Brief.</think>Four.", OPENED: "Long.</think>Four."})
    bus = start(load=acting(model, tokenizer_for(SWITCHED)))
    reply = bus.ask(text="Go", reasoning_effort="high")
    assert (reply["reasoning"], reply["usage"]["completion_tokens"]) == ("Brief.", 13)


@pytest.mark.parametrize(("second_try", "text"), [("Four.", "Four."), ("<think>Hm", "")])
def test_a_model_that_ends_in_its_thinking_gets_one_chance_to_answer(start, second_try, text):
    model = Says("<think>Easy.", {"</think>\n": second_try})
    reply = start(load=acting(model, tokenizer_for(SWITCHED))).ask(text="Go")
    assert (reply["text"], reply["finish_reason"], len(model.prompts)) == (text, "stop", 2)


def test_inline_thinking_shows_the_marker_that_was_written_for_the_model(start):
    model = Says("Four.", EMPTY_BLOCK | {OPENED: "Easy.</think>Four."})
    bus = start("--reasoning", "inline", load=acting(model, tokenizer_for(SWITCHED)))
    first, *_, reply = bus.follow(bus.submit(text="Go", reasoning_effort="low", stream=True))
    assert reply["text"] == "<think>\nEasy.</think>Four."
    assert first["usage"]["prompt_tokens"] == reply["usage"]["prompt_tokens"]


def test_the_tags_of_a_models_own_markup_language_are_text(start):
    tags = [f"<{side}part{number}>" for number in range(8) for side in ("", "/")]
    source = tokenizer_for(CHATML, [*tags, "<|pad|>"])
    bus = start(load=acting(Says("<part1>A<|pad|></part1>"), source))
    assert bus.ask(text="Go")["text"] == "<part1>A</part1>"


def test_a_stop_word_that_spells_a_marker_only_stops(start):
    bus = start(load=acting(Says(f"Hm.{CLOSED}A{spelled('<tool_call>')}B")))
    reply = bus.ask(messages=user("Go"), tools=[WEATHER], stop="<tool_call>")
    assert (reply["text"], reply["stop_word"]) == ("A", "<tool_call>")


def test_a_call_that_the_journals_release_could_not_read_is_not_run(server, start):
    bus, source = Bus(server.url), tokenizer_for(THINKER)
    said = f"Hm.{CLOSED}{call('calculate', 'expression', '1</parameter>2')}<|im_end|>"
    journal = [["s", 0, source.encode(said), 0, "stop", [], 2], ["t", 0, []]]
    left_by_a_dead_worker(bus, {"messages": user("Go")}, journal, [])
    load = acting(Says(f"Hm.{CLOSED}Sorry."))
    start("--queue", bus.queue, "--with-plugins", "calculate", load=load)
    reply = bus.result("r")
    assert (reply["text"], reply.get("tool_results")) == ("Sorry.", None)


def test_a_template_without_a_switch_is_not_made_to_think(start):
    model = Says("Four.")
    bus = start(load=acting(model, tokenizer_for(CHATML + "{# </think> #}")))
    assert bus.ask(text="Go", reasoning_effort="high")["text"] == "Four."
    assert model.prompts[0].endswith("assistant\n")


def test_cut_thinking_gets_last_words_and_the_templates_own_ending(start):
    model = Says("Four.", EMPTY_BLOCK | {OPENED: "On and on"})
    bus = start(load=acting(model, tokenizer_for(SWITCHED)))
    made = [{"function": {"name": "weather", "arguments": "{}"}}]
    answered = [{"role": "assistant", "tool_calls": made}, {"role": "tool", "content": "-3"}]
    for later, words in ([], ENOUGH_THOUGHT), (answered, ENOUGH_AFTER_RESULTS):
        reply = bus.ask(messages=user("Go") + later, reasoning_effort="low", reasoning_budget=2)
        assert (reply["reasoning"], reply["text"]) == ("On", "Four.")
        assert model.prompts[-1].endswith(f"{OPENED}On{words}\n</think>\n")
