"""Launching a step before the last one's tokens are read changes no output.

The CPU's kernels are made to count as asynchronous here. tests/cuda has the order of the waits.
"""

import random
from dataclasses import replace

import pytest
import torch

from llmbus.backends.choose import load_model
from llmbus.engine.jobs import Job, Sampling
from tests.support.families import save_family
from tests.support.models import load, run_jobs, save_tiny
from tests.support.workers import checked

SAMPLINGS = [
    Sampling(),
    Sampling(temperature=1, top_k=40, top_p=0.9),
    Sampling(temperature=1, repetition_penalty=1.5, frequency_penalty=0.5),
    Sampling(logit_bias={7: 100}),  # This repeats itself, and so gets drafts.
]


@pytest.fixture
def run_ahead(monkeypatch):
    return lambda: monkeypatch.setattr(
        "llmbus.execution.step_loop._is_asynchronous", lambda _: True
    )


def random_job(chance):
    prompt = [5] * chance.choice([0, 16, 33]) + chance.choices(
        range(3, 250), k=chance.randint(2, 20)
    )
    if chance.random() < 0.1:
        return Job(prompt, 0, score_from=1)
    return Job(
        prompt,
        chance.randint(1, 40),
        sampling=replace(chance.choice(SAMPLINGS), seed=chance.getrandbits(32)),
        stop_ids=frozenset(chance.sample(range(250), 8)),
        priority=chance.choice([0, 0, 5]),
        logprobs=chance.choice([None, 2]),
    )


def summary(outputs):
    tokens = [token for each in outputs for token in each.tokens]
    return tokens, [score.logprob for each in outputs for score in each.scores], outputs[-1].finish


def run_with_mishaps(backend, jobs, chance):
    """Jobs arrive late, others are cancelled, and now and then a step runs out of memory."""
    forward, ahead = backend.runner.forward_ahead, []

    def failing(batch, unread):
        result = forward(batch, unread)
        ahead.append(unread is not None)
        if len(backend.scheduler.running) > 2 and chance.random() < 0.05:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    backend.runner.forward_ahead = failing
    outputs, left, doomed = {job: [] for job in jobs}, list(jobs), None
    while not all(found and found[-1].last for found in outputs.values()):
        if left and chance.random() < 0.4:
            backend.add(left.pop())
        if chance.random() < 0.2:
            doomed = backend.abort(doomed) if doomed else Job([9, 8], 200)
            if doomed:
                backend.add(doomed)
        for output in backend.step():
            assert not output.error
            if output.job is not doomed:
                outputs[output.job].append(output)
    assert sum(ahead) > 20
    return list(outputs.values())


@pytest.mark.parametrize(
    "family",
    [
        "qwen3",
        "qwen3.5",
        *(
            pytest.param(name, marks=pytest.mark.extended)
            for name in ("gemma4-e", "phi4-mini", "paged")
        ),
    ],
)
def test_jobs_get_the_outputs_that_they_get_step_by_step(tmp_path, run_ahead, family):
    folder = (
        save_tiny(tmp_path, "starcoder2") if family == "paged" else save_family(tmp_path, family)
    )
    chance = random.Random(0)
    jobs = [random_job(chance) for _ in range(40)]
    wanted = run_jobs(load(folder).backend, jobs)
    run_ahead()
    backend = load(folder, max_batch=6).backend
    for found, expected in zip(run_with_mishaps(backend, jobs, chance), wanted, strict=True):
        tokens, logprobs, finish = summary(expected)
        assert summary(found) == (tokens, pytest.approx(logprobs, abs=1e-3), finish)


def test_requests_with_stop_words_constraints_and_beams_get_the_same_replies(
    start, tiny, run_ahead
):
    letters = dict.fromkeys(map(str, range(67, 72)), 30)
    usual = {"text": "Go", "seed": 1, "temperature": 1, "max_tokens": 60, "logit_bias": letters}
    varied = [
        {},
        {"stop": "ab"},
        {"n": 3},
        {"regex": "[a-c]{9}x"},
        {"num_beams": 2, "max_tokens": 5, "temperature": None, "seed": None},
    ]

    def replies():
        bus = start(tiny, load=load_model)
        found = bus.ask_all([usual | each for each in varied])
        assert [r["error"] for r in found if "error" in r] == []
        return [(r["text"], r["finish_reason"], r["usage"]["completion_tokens"]) for r in found]

    wanted = replies()
    assert wanted[1][1] == "stop" and len(wanted[1][0]) < len(wanted[0][0])
    run_ahead()
    assert replies() == wanted


def test_many_fast_streams_get_several_tokens_in_a_chunk_and_one_gets_each(start, tiny):
    bus = start(tiny, "--max-batch", 128, "--no-speculation", load=load_model)
    letters = dict.fromkeys(map(str, range(67, 93)), 30)
    request = {"text": "Go", "seed": 1, "max_tokens": 200, "logit_bias": letters, "stream": True}
    *chunks, alone = bus.follow(bus.submit(request))
    assert [chunk["delta"] for chunk in chunks] == list(alone["text"])

    stop = alone["text"][150:156]
    names = [bus.submit(request | {"stop": stop}) for _ in range(100)]
    streams = [list(bus.follow(name)) for name in names]
    for events in streams:
        reply = checked(events)[1]
        assert reply["text"] == alone["text"].partition(stop)[0]
        assert reply["usage"]["completion_tokens"] == len(reply["text"]) + len(stop)
    assert sum(map(len, streams)) < 100 * len(reply["text"]) * 0.8
