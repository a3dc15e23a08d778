"""What a client sees through Redis, whichever back end answers."""

import json
import re
from collections import Counter

import jsonschema
import pytest

from tests.backends.conftest import BATCH, CONTEXT
from tests.backends.worker import RESUMED_SEED

FRANCE = "The capital of France is"
STORY = "Once upon a time, in a small village by the sea, there lived an old fisherman who"
QUESTION = [{"role": "user", "content": "Name the capital of France in one word."}]
LONG = {"prompt": STORY, "ignore_eos": True, "max_new_tokens": 400, "stream": True}
PERSON = {
    "type": "object",
    "properties": {"name": {"enum": ["Ada", "Bo"]}, "age": {"enum": [7, 42]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


def ask(bus, **fields):
    [reply] = bus.ask_all([fields])
    assert "error" not in reply, reply
    return reply


def ids(reply):
    return [entry["id"] for entry in reply["logprobs"]]


@pytest.fixture
def check_greedy(served, reference):
    """Rounding may swap near ties, so each token is checked behind the reply's own before it."""

    def check(prompt, reply, *, tuned=False, edit=lambda row, earlier: row):
        assert "error" not in reply, reply
        tokens = ids(reply)
        rows = reference.rows(prompt, tokens, tuned)
        for place, (row, entry) in enumerate(zip(rows, reply["logprobs"], strict=True)):
            assert entry["logprob"] == pytest.approx(row[entry["id"]].item(), abs=served.tolerance)
            edited = edit(row.clone(), tokens[:place])
            assert edited[entry["id"]] >= edited.max() - 2 * served.tolerance
        assert reply["text"] == reference.tokenizer.decode(tokens)

    return check


def test_info_names_the_back_end(served, bus):
    [reply] = bus.ask_all([{"op": "info"}])
    assert reply["info"]["backend"] == served.backend


@pytest.mark.parametrize(
    "text", ["Hello, world!", " two  spaces\n\n\ttab ", "naïve 東京 🙂 3.14159", "it's <b>so</b> ."]
)
def test_tokenizes_as_the_reference(bus, reference, text):
    [reply] = bus.ask_all([{"op": "tokenize", "prompt": text}])
    assert reply["tokens"] == reference.encode(text)


def test_renders_the_models_chat_template(bus, reference):
    [reply] = bus.ask_all([{"op": "tokenize", "messages": QUESTION}])
    expected = reference.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    assert reply["tokens"] == expected["input_ids"]


def test_a_typed_control_token_stays_text(bus, reference):
    plain, typed = bus.ask_all([{"op": "tokenize", "text": t} for t in ("a", "a<|im_end|>")])
    end = reference.tokenizer.eos_token_id
    assert typed["tokens"].count(end) == plain["tokens"].count(end)


def test_a_chat_ends_at_eos(bus):
    reply = ask(bus, messages=QUESTION, max_new_tokens=64)
    assert "Paris" in reply["text"] and "<|" not in reply["text"]
    assert reply["finish_reason"] == "stop"


def test_streams_greedy_text_with_alternatives(served, bus, reference, check_greedy):
    deltas, reply = bus.stream(id="streamed", prompt=STORY, logprobs=3)
    check_greedy(STORY, reply)
    assert deltas and reply["finish_reason"] == "length"
    assert reply["usage"]["completion_tokens"] == 12
    for row, entry in zip(reference.rows(STORY, ids(reply)), reply["logprobs"], strict=True):
        found = [other["logprob"] for other in entry["top_logprobs"]]
        assert found == pytest.approx(row.topk(3).values.tolist(), abs=served.tolerance)


def test_repeating_text_is_right(bus, check_greedy):
    """Here the scheduler guesses ahead, and some guesses are wrong."""
    prompt = "one two three four, one two three five, one two three six, one two"
    check_greedy(prompt, ask(bus, prompt=prompt, logprobs=0, max_new_tokens=24))


def test_more_requests_than_the_batch_keep_apart(bus, check_greedy):
    words = ["owned", "sold", "never", "had", "dreamed of", "sang", "hated"]
    prompts = [FRANCE, *(f"{STORY} {word}" for word in words)]
    replies = bus.ask_all([{"prompt": p, "logprobs": 0, "max_new_tokens": 5} for p in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        check_greedy(prompt, reply)


def test_a_prefix_is_computed_once(bus, check_greedy):
    shared = "A list of numbers: " + " ".join(map(str, range(20, 80)))  # over one block of vLLM's
    first, second = (
        ask(bus, prompt=shared + end, logprobs=0, max_new_tokens=3) for end in (" and", ". So")
    )
    assert first["usage"]["cached_tokens"] < 16
    assert 128 <= second["usage"]["cached_tokens"] < second["usage"]["prompt_tokens"]
    check_greedy(shared + ". So", second)


def test_a_conversation_goes_on(bus):
    first = ask(bus, text="My name is Ada. Say hello.", max_new_tokens=24)
    second = ask(bus, text="What is my name?", history=first["history"], turns=1, max_new_tokens=24)
    assert second["turns"] == 2 and second["history"].startswith(first["history"])
    assert second["text"] and second["text"] in second["history"]


def test_a_stop_word_ends_the_text(bus):
    reply = ask(bus, prompt="1, 2, 3, 4,", stop=["7"])
    assert (reply["text"], reply["finish_reason"]) == (" 5, 6, ", "stop")


def test_ignore_eos_runs_to_the_limit(bus):
    reply = ask(bus, prompt=FRANCE, logit_bias={"2": 100}, ignore_eos=True, max_new_tokens=3)
    assert (reply["usage"]["completion_tokens"], reply["finish_reason"]) == (3, "length")


def test_a_seed_decides_the_sample(bus):
    hot = {"prompt": STORY, "temperature": 1.5, "top_k": 0, "top_p": 1, "max_new_tokens": 6}
    ask(bus, **hot)  # so that all of the rest find the same cache
    texts = [ask(bus, **hot, seed=seed)["text"] for seed in (-1, -1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"top_p": 0.001}, {"min_p": 1}])
def test_each_filter_can_leave_only_the_best(bus, check_greedy, narrow):
    hot = {"temperature": 2, "top_k": 0, "top_p": 1, "max_new_tokens": 3}
    check_greedy(STORY, ask(bus, prompt=STORY, logprobs=0, **hot | narrow))


def test_several_samples(bus):
    reply = ask(bus, prompt=STORY, n=3, temperature=1.5, top_p=1, seed=1, max_new_tokens=6)
    assert len({output["text"] for output in reply["outputs"]}) == 3


def test_a_bias_steers_and_leaves_logprobs_raw(bus, reference, check_greedy):
    [token] = reference.encode(" London")

    def biased(row, _):
        row[token] += 100
        return row

    reply = ask(bus, prompt=FRANCE, logit_bias={token: 100}, logprobs=0, max_new_tokens=2)
    check_greedy(FRANCE, reply, edit=biased)


@pytest.mark.parametrize("seed", [0, RESUMED_SEED], ids=["whole", "resumed"])
def test_penalties_count_the_output(bus, check_greedy, seed):
    def penalised(row, earlier):
        for token, times in Counter(earlier).items():
            row[token] -= 2 + 2 * times
        return row

    prompt = "ha ha ha ha ha ha ha ha"
    fields = {"presence_penalty": 2, "frequency_penalty": 2, "ignore_eos": True, "seed": seed}
    reply = ask(bus, prompt=prompt, logprobs=0, logit_bias={"2": -100}, **fields)
    check_greedy(prompt, reply, edit=penalised)


def test_a_repetition_penalty_counts_the_prompt(bus, reference):
    prompt = f"{FRANCE} Paris. {FRANCE}"
    plain, penalised = (
        ask(bus, prompt=prompt, logprobs=0, max_new_tokens=1, repetition_penalty=penalty)
        for penalty in (1, 50)
    )
    assert ids(plain)[0] in reference.encode(prompt)
    assert ids(penalised)[0] not in reference.encode(prompt)


def test_a_resumed_job_goes_on_where_it_was(bus, check_greedy):
    reply = ask(bus, prompt=STORY, logprobs=0, seed=RESUMED_SEED)
    check_greedy(STORY, reply)
    assert len(ids(reply)) == 12


@pytest.mark.parametrize("seed", [0, RESUMED_SEED], ids=["whole", "resumed"])
def test_json_follows_its_schema(bus, seed):
    reply = ask(bus, text="Invent a person.", json_schema=PERSON, max_new_tokens=40, seed=seed)
    jsonschema.validate(value := json.loads(reply["text"]), PERSON)
    assert (reply["text"], reply["finish_reason"]) == (json.dumps(value), "stop")


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]{2}"}, r"\d{3}/[a-c]{2}"),
        ({"regex": "[xy]{3}", "ignore_eos": True}, "[xy]{3}"),
        ({"choices": ["Zürich", "東京"]}, "Zürich|東京"),
        ({"grammar": 'start: "x" ("y" | "z") "!"'}, "x[yz]!"),
        ({"grammar": 'root ::= "x" [y-z] "!"'}, "x[yz]!"),
    ],
)
def test_text_follows_its_constraint(bus, constraint, pattern):
    reply = ask(bus, prompt=FRANCE, logprobs=0, **constraint)
    assert re.fullmatch(pattern, reply["text"]) and reply["finish_reason"] == "stop"
    assert reply["usage"]["completion_tokens"] == len(reply["logprobs"])  # no EOS is spent


def test_scores_match_the_reference(served, bus, reference):
    texts = [" Paris, of course.", " a fish"]
    reply = ask(bus, prompt=FRANCE, score=texts, logprobs=2)
    for text, score in zip(texts, reply["scores"], strict=True):
        tokens = reference.encode(text)
        rows = reference.rows(FRANCE, tokens)
        expected = [row[token].item() for row, token in zip(rows, tokens, strict=True)]
        assert score["token_logprobs"] == pytest.approx(expected, abs=served.tolerance)
        assert {len(entry["top_logprobs"]) for entry in score["logprobs"]} == {2}


def test_beams_are_ranked_by_their_true_scores(served, bus, reference):
    outputs = ask(bus, prompt=STORY, num_beams=3, n=3, max_new_tokens=3)["outputs"]
    scores = [output["beam_score"] for output in outputs]
    assert len({output["text"] for output in outputs}) == 3 and scores == sorted(scores)[::-1]
    for output in outputs:
        tokens = reference.encode(output["text"])
        mean = reference.rows(STORY, tokens)[range(3), tokens].mean().item()
        assert output["beam_score"] == pytest.approx(mean, abs=served.tolerance)


def test_adapters_share_a_batch_but_no_cache(served, bus, reference, check_greedy):
    prompt = f"{STORY} {STORY}"
    fields = {"prompt": prompt, "logprobs": 0, "max_new_tokens": 4}
    names = ["tuned", "base", "tuned", "base"]
    replies = bus.ask_all([fields | {"adapter": name} for name in names])
    for name, reply in zip(names, replies, strict=True):
        check_greedy(prompt, reply, tuned=name == "tuned")
    with pytest.raises(AssertionError):
        check_greedy(prompt, replies[0], tuned=False)


def test_a_cancel_ends_a_running_request(bus):
    next(bus.follow(bus.submit(id="endless", **LONG)))
    bus.submit(op="cancel", id="endless")
    reply = bus.result("endless")
    assert reply["finish_reason"] == "cancelled"
    assert 0 < reply["usage"]["completion_tokens"] < 400
    assert ask(bus, prompt=FRANCE)["text"].startswith(" Paris")


def test_a_higher_priority_passes_waiting_work(bus):
    """Three batches of samples wait in the back end. In order of arrival, all would start first."""
    bus.publish(LONG | {"id": "many", "n": 3 * BATCH, "max_new_tokens": 24, "temperature": 1})
    events = [bus.receive()]
    bus.publish({"id": "urgent", "prompt": FRANCE, "max_new_tokens": 1, "priority": 5})
    events += bus.receive_all()
    bus.publish({"op": "cancel", "id": "many"})
    bus.receive_all()
    *chunks, first_reply = events
    assert (first_reply["id"], first_reply["text"]) == ("urgent", " Paris")
    assert len({chunk.get("index") for chunk in chunks}) < 3 * BATCH


def test_the_context_is_a_limit(bus):
    [reply] = bus.ask_all([{"prompt": " a" * (CONTEXT + 1)}])
    assert reply["error"]["code"] == "context_overflow"
    reply = ask(bus, prompt=" a" * (CONTEXT - 2), ignore_eos=True)
    assert (reply["usage"]["completion_tokens"], reply["finish_reason"]) == (2, "length")


def test_bad_requests_harm_no_other(bus):
    bad = [{"regex": "("}, {"logit_bias": {"49152": 1}}, {"adapter": "none such"}]
    *refused, good = bus.ask_all([{"prompt": FRANCE, **fields} for fields in [*bad, {}]])
    assert [reply["error"]["code"] for reply in refused] == ["bad_request"] * 3
    assert good["text"].startswith(" Paris")
