"""Scores, log-probabilities and beams, against plain transformers."""

from functools import cache

import pytest
import torch
import transformers

from llmbus.engine.jobs import Job
from llmbus.worker.generate import scoring
from tests.support.models import SMOL, load, reference, reference_logprobs, run_jobs


@cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


def test_scores_cold_and_cached_and_across_a_token_boundary(smol):
    prompt = "Geography is the study of places, and every child learns its basics at school. "
    prompt += "The capital of France is Par"
    texts = ["is", "is, on the Seine", " London"]
    cold, warm = (smol.ask(prompt=prompt, score=texts) for _ in range(2))
    assert (cold["usage"]["cached_tokens"], warm["usage"]["cached_tokens"]) == (0, 16)

    length = len(tokenizer().encode(prompt))
    for index, first in enumerate([length - 1, length - 1, length]):  # " Par" + "is" is one token
        ids = tokenizer().encode(prompt + texts[index])
        expected = reference_logprobs(reference(SMOL), ids)[first - 1 :].tolist()
        for score in (cold["scores"][index], warm["scores"][index]):
            assert score["text"] == texts[index]
            assert score["token_logprobs"] == pytest.approx(expected, abs=1e-4)
            assert score["logprob"] == pytest.approx(sum(expected), abs=1e-4)


def test_scoring_a_chat_adds_no_turn(smol):
    reply = smol.ask(text="Is the sun hot? Say yes or no.", score=["Yes", "Banana"], turns=0)
    assert reply["scores"][0]["logprob"] > reply["scores"][1]["logprob"]
    assert (reply["text"], reply["history"], reply["turns"]) == ("", "", 0)


def test_a_long_text_is_scored_in_bounded_steps_and_its_prompt_once(tiny):
    tokens = [3 + i * i % 251 for i in range(3000)]
    jobs = [Job(tokens, 0, score_from=1000), Job([*tokens[:1000], 7], 0, score_from=1000)]
    long, short = run_jobs(load(tiny).backend, jobs)
    assert max(len(output.scores) for output in long) <= 2048 and len(long) > 1
    assert short[0].cached_tokens >= 992
    expected = reference_logprobs(reference(tiny), tokens)[999:].tolist()
    assert [s.logprob for out in long for s in out.scores] == pytest.approx(expected, abs=1e-4)


def test_echo_scores_the_prompt_itself(babbler, tiny):
    [score] = babbler.ask(prompt=[5, 9, 77, 30], echo=True, logprobs=1)["scores"]
    expected = reference_logprobs(reference(tiny), [5, 9, 77, 30]).tolist()
    assert score["token_logprobs"] == pytest.approx(expected, abs=1e-4)
    assert [token["id"] for token in score["logprobs"]] == [9, 77, 30]
    assert babbler.ask(prompt=[5], echo=True)["scores"][0]["token_logprobs"] == []
    assert babbler.ask(prompt=[259])["error"]["code"] == "bad_request"


@torch.no_grad()
def test_logprobs_are_the_models_own_whatever_the_sampling(smol):
    ids = tokenizer().encode("Once upon a")
    reply = smol.ask(prompt="Once upon a", logprobs=3, max_tokens=4, temperature=1.5, seed=1)
    assert "".join(token["token"] for token in reply["logprobs"]) == reply["text"]
    for token in reply["logprobs"]:
        expected = reference(SMOL)(torch.tensor([ids])).logits[0, -1].log_softmax(0)
        assert token["logprob"] == pytest.approx(float(expected[token["id"]]), abs=1e-4)
        assert [other["id"] for other in token["top_logprobs"]] == expected.topk(3).indices.tolist()
        ids.append(token["id"])


@pytest.mark.parametrize(
    ("limit", "penalty"),
    [(6, 1.0), *(pytest.param(14, penalty, marks=pytest.mark.extended) for penalty in (0.0, 2.0))],
)
def test_beams_equal_transformers(smol, limit, penalty):
    request = {"text": "What is the capital of France?", "max_tokens": limit}
    ids = smol.ask(op="tokenize", **request)["tokens"]
    expected = reference(SMOL).generate(
        torch.tensor([ids]),
        **{"num_beams": 3, "num_return_sequences": 3, "length_penalty": penalty},
        **{"max_new_tokens": limit, "output_scores": True, "return_dict_in_generate": True},
    )
    _, reply = smol.stream(num_beams=3, length_penalty=penalty, **request)
    texts = tokenizer().batch_decode(expected.sequences[:, len(ids) :], skip_special_tokens=True)
    assert [output["text"] for output in reply["outputs"]] == texts
    assert reply["text"] == texts[0]
    scores = [output["beam_score"] for output in reply["outputs"]]
    assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=1e-4)


def test_no_beam_holds_the_stop_word(smol):
    reply = smol.ask(
        text="What is the capital of France?", num_beams=3, stop="apital", max_tokens=8
    )
    assert len(reply["outputs"]) == 3 and reply["text"] == "The c"
    assert not any("apital" in output["text"] for output in reply["outputs"])


def test_beams_under_a_constraint_rank_the_choices(babbler):
    reply = babbler.ask(text="x", num_beams=3, choices=["ab", "ac", "d"])
    assert sorted(output["text"] for output in reply["outputs"]) == ["ab", "ac", "d"]


def test_the_size_of_a_reply_with_scores_is_limited(babbler):
    reply = babbler.ask(prompt="a", score=["b" * 1000] * 13, logprobs=20)
    assert reply["error"]["code"] == "too_large"


@pytest.mark.parametrize(("limit", "edge"), [("MAX_SCORED_TOKENS", 10), ("MAX_LOGPROBS", 12)])
def test_the_limits_of_scoring_at_their_edges(babbler, monkeypatch, limit, edge):
    request = {"prompt": "abc", "score": ["de", "fg"], "logprobs": 2}
    monkeypatch.setattr(scoring, limit, edge)
    assert len(babbler.ask(**request)["scores"]) == 2
    monkeypatch.setattr(scoring, limit, edge - 1)
    assert babbler.ask(**request)["error"]["code"] == "too_large"
