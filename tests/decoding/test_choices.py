"""`choices` is decided on whole choices, against plain transformers."""

import math
from collections import Counter

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.actors import Says, acting
from tests.support.models import SMOL, reference, reference_logprobs

LABELS = ["positive", "negative", "neutral"]


def logprob(ids, start):
    return float(reference_logprobs(reference(SMOL), ids)[start - 1 :].sum())


def shares(logprobs):
    total = sum(map(math.exp, logprobs.values()))
    return {choice: math.exp(value) / total for choice, value in logprobs.items()}


@pytest.fixture(scope="module")
def encode():
    return transformers.AutoTokenizer.from_pretrained(SMOL).encode


@pytest.mark.parametrize(
    "review",
    [
        "Loved it",
        pytest.param("It broke in a day", marks=pytest.mark.extended),
        pytest.param("It is a kettle", marks=pytest.mark.extended),
    ],
)
def test_the_label_is_the_likeliest_whole_choice(smol, encode, review):
    request = {"text": f"Classify this review: {review}"}
    prompt = smol.ask(op="tokenize", **request)["tokens"]
    expected = shares({label: logprob(prompt + encode(label), len(prompt)) for label in LABELS})
    deltas, reply = smol.stream(choices=LABELS, **request)
    assert reply["probabilities"] == pytest.approx(expected, abs=1e-4)
    assert list(reply["probabilities"]) == LABELS
    assert deltas == [max(expected, key=expected.get)] and reply["finish_reason"] == "stop"
    assert reply["history"].endswith(f"assistant\n{reply['text']}<|im_end|>\n")


def test_a_choice_does_not_win_by_being_the_beginning_of_another(smol, encode):
    request = {"text": "What is the capital of France?"}
    whole, prompt = "The capital of France is Paris.", smol.ask(op="tokenize", **request)["tokens"]
    reply = smol.ask(choices=["The", whole, "Paris"], **request)
    assert reply["text"] == whole

    begun = shares({c: logprob(prompt + encode(c), len(prompt)) for c in ("The", "Paris")})
    ended = shares(
        {c: logprob(prompt + encode(f"{c}<|im_end|>"), len(prompt)) for c in ("The", whole)}
    )
    expected = {"Paris": begun["Paris"]} | {c: begun["The"] * share for c, share in ended.items()}
    assert reply["probabilities"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("prompt", "choices", "gaps"),
    [
        ("The number of legs on a dog is ", ["four", "4", "or"], [""]),
        ("The largest planet is", ["Jupiter", "Mars", "Earth"], ["", " "]),
        ("f", ["or", "4"], ["", " "]),
    ],
    ids=["some merge with the prompt", "a space is due", "the whole prompt merges"],
)
def test_choices_behind_a_raw_prompt(smol, encode, prompt, choices, gaps):
    before = "<|im_end|>" if prompt == "f" else ""  # which the first token needs before it

    def with_any_gap(choice):
        each = (logprob(encode(f"{before}{prompt}{gap}{choice}"), 1) for gap in gaps)
        return math.log(sum(map(math.exp, each)))

    reply = smol.ask(prompt=prompt, choices=choices)
    expected = shares({choice: with_any_gap(choice) for choice in choices})
    assert reply["probabilities"] == pytest.approx(expected, abs=1e-4)
    assert reply["text"] == max(expected, key=expected.get)


def test_only_the_requests_own_temperature_draws(babbler):
    request = {"text": "x", "choices": ["a", "b", "c", "d"], "n": 32}
    greedy = babbler.ask(**request)  # the worker's own temperature is 1
    expected = greedy["probabilities"]
    first, second, *_ = sorted(expected, key=expected.get, reverse=True)
    assert {output["text"] for output in greedy["outputs"]} == {first}

    replies = babbler.ask_all(request | {"temperature": 2, "seed": seed} for seed in range(20))
    counts = Counter(output["text"] for reply in replies for output in reply["outputs"])
    warmed = shares({choice: math.log(share) / 2 for choice, share in expected.items()})
    assert {c: count / 640 for c, count in counts.items()} == pytest.approx(warmed, abs=0.06)
    assert babbler.ask(temperature=2, seed=0, **request)["outputs"] == replies[0]["outputs"]

    def drawn(**fields):
        return {each["text"] for each in babbler.ask(seed=1, **request | fields)["outputs"]}

    assert drawn(temperature=100, top_k=2) == drawn(temperature=100, top_p=0.4) == {first, second}
    assert drawn(temperature=1, min_p=1) == {first}
    [token] = babbler.ask(op="tokenize", prompt=second)["tokens"]
    assert drawn(logit_bias={token: 100}) == {second}


def test_a_choice_is_never_cut(babbler):
    choice = "a\ufffdb and more"
    reply = babbler.ask(text="x", choices=[choice, choice], max_tokens=1, stop="and", logprobs=0)
    assert (reply["text"], reply["finish_reason"]) == (choice, "stop")
    assert reply["probabilities"] == {choice: 1}
    assert len(reply["logprobs"]) == reply["usage"]["completion_tokens"] == len(choice.encode())
    error = babbler.ask(text="x", choices=["a", "b" * 5000])["error"]
    assert error["code"] == "context_overflow" and "choices[1]" in error["message"]


def test_beams_are_the_likeliest_choices(babbler):
    reply = babbler.ask(text="x", num_beams=2, choices=["ab", "ac", "d"])
    ranked = sorted(reply["probabilities"].items(), key=lambda pair: -pair[1])[:2]
    found = [(each["text"], math.exp(each["beam_score"])) for each in reply["outputs"]]
    assert found == ranked


def test_a_sentencepiece_choice_may_begin_with_its_word_mark(start):
    vocabulary = ["<unk>", "</s>", "▁A:", "▁yes", "▁no", "yes", "no"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in vocabulary], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace()
    source = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="</s>",
        chat_template="{% for m in messages %}{{ m.content }} A:{% endfor %}",
    )
    bus = start(load=acting(Says("no"), source))  # which it writes as "▁no"
    reply = bus.ask(text="yes", choices=["yes", "no"])
    assert reply["text"] == "no" and reply["probabilities"]["no"] > 0.98
