"""Drafts under constraints, penalties and processors save steps and change no token."""

import random
from dataclasses import replace

import numpy as np
import pytest

from llmbus.engine.jobs import Job, Sampling
from llmbus.grammars.trial_process import to_grammar
from tests.decoding.test_constraints import DIGIT, SCHEMAS, SHORT, record
from tests.support.models import SMOL, load, run_jobs, tiny_tokenizer

PERSON = record(first_name=SHORT, year_of_birth=DIGIT, has_driving_licence={"type": "boolean"})
EOS = frozenset({2})


@pytest.fixture(scope="module")
def pair(tiny):
    return [load(tiny, no_speculation=off) for off in (True, False)]


def steps_of_equal_runs(pair, jobs):
    """The steps that the jobs take together, without drafts and with them."""
    plain, drafted = (run_jobs(model.backend, jobs) for model in pair)
    for expected, found in zip(plain, drafted, strict=True):
        assert all(len(output.tokens) == 1 for output in expected)
        assert [t for out in found for t in out.tokens] == [out.tokens[0] for out in expected]
        assert found[-1].finish == expected[-1].finish
        logprobs = [score.logprob for out in expected for score in out.scores]
        assert [s.logprob for out in found for s in out.scores] == pytest.approx(logprobs, abs=1e-4)
    return max(map(len, plain)), max(map(len, drafted))


def constrained(pair, kind, value, limit=200, **fields):
    return Job(
        [5, 6, 7], limit, constraint=pair[0].compile(kind, to_grammar(kind, value)), **fields
    )


@pytest.mark.parametrize("temperature", [0, 1.5])
@pytest.mark.parametrize("penalty", [0, 0.7])
def test_forced_tokens_change_nothing(pair, temperature, penalty):
    for seed, schema in enumerate(SCHEMAS):
        sampling = Sampling(temperature, frequency_penalty=penalty, seed=seed)
        job = constrained(pair, "json_schema", schema, sampling=sampling, stop_ids=EOS, logprobs=1)
        plain, drafted = steps_of_equal_runs(pair, [job])
        assert drafted < plain


def test_a_busy_batch_takes_forced_tokens_too(pair):
    job = constrained(pair, "json_schema", PERSON, stop_ids=EOS)
    jobs = [replace(job, sampling=Sampling(temperature=1, seed=seed)) for seed in range(12)]
    plain, drafted = steps_of_equal_runs(pair, jobs)
    assert drafted < plain


@pytest.mark.parametrize("limit", [1, 2, 5, 9, 10, 11])
def test_the_token_limit_cuts_forced_tokens(pair, limit):
    job = constrained(pair, "regex", "abcdefghij", limit)
    assert steps_of_equal_runs(pair, [job]) == (min(limit, 10), 1)


def test_a_stop_id_ends_a_draft_where_the_grammar_allows_it(pair):
    [stop] = tiny_tokenizer().encode("!")
    sampling = Sampling(logit_bias={stop: 50})
    job = constrained(pair, "regex", "abc(def)?", sampling=sampling, stop_ids=frozenset({stop}))
    assert steps_of_equal_runs(pair, [job]) == (4, 1)


def test_a_resumed_job_drafts_from_where_it_was(pair):
    job = constrained(pair, "regex", "abcdefg", generated=tiny_tokenizer().encode("abc"))
    assert steps_of_equal_runs(pair, [job]) == (4, 1)


def test_guesses_from_the_text_are_verified_under_each_positions_mask(pair):
    plain, drafted = steps_of_equal_runs(pair, [constrained(pair, "regex", "([ab]{5}[cd]){20}")])
    assert drafted < plain == 120


def by_position(tokens, logits):
    logits[40 + len(tokens) // 9 % 3] += 8


def test_penalties_and_processors_see_the_tokens_accepted_in_the_same_step(tiny):
    processors = (f"{__name__}:by_position",)
    pair = [load(tiny, no_speculation=off, logits_processors=processors) for off in (True, False)]
    job = Job([5], 150, sampling=Sampling(frequency_penalty=0.2))
    plain, drafted = steps_of_equal_runs(pair, [job])
    assert drafted < plain


@pytest.fixture(scope="module")
def real():
    return load(SMOL)


@pytest.mark.parametrize("schema", [PERSON, *SCHEMAS])
def test_asking_for_forced_tokens_changes_no_mask(real, schema):
    """On a real vocabulary, where forced text can end in the middle of a token."""
    grammar = real.compile("json_schema", to_grammar("json_schema", schema))
    chance, width = random.Random(0), real.tokenizer.size
    for _ in range(3):
        plain, asked = grammar.follow([], EOS), grammar.follow([], EOS)
        while not plain.complete:
            forced = asked.forced()
            forbidden = plain.forbidden(width)
            assert (asked.forbidden(width) == forbidden).all()
            token = int(chance.choice(np.flatnonzero(~forbidden)))
            assert forced[:1] in ([], [token])
            if token in EOS:
                break
            plain.advance(token)
            asked.advance(token)
            assert asked.complete == plain.complete


@pytest.mark.extended
def test_json_takes_fewer_steps_on_the_real_model(real):
    pair = [load(SMOL, no_speculation=True), real]
    prompt = pair[0].tokenizer.encode("Ann, born in 1993, drives a bus. As JSON:\n")
    job = replace(constrained(pair, "json_schema", PERSON, stop_ids=EOS, logprobs=0), prompt=prompt)
    for sampling in Sampling(), Sampling(temperature=1, seed=4):
        plain, drafted = steps_of_equal_runs(pair, [replace(job, sampling=sampling)])
        assert drafted <= plain / 2
