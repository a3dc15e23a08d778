"""A step that runs out of memory costs a retry or one request, and never the worker."""

import errno
import random
from collections import defaultdict

import pytest
import torch

from llmbus.backends.choose import load_model
from llmbus.backends.native.runner import FusedRunner
from llmbus.engine.jobs import Job, Sampling
from llmbus.grammars.trial_process import to_grammar
from tests.support.adapters import tokens_of
from tests.support.families import save_family
from tests.support.models import load, save_tiny

FLAGS = {"device": "cuda:0", "cache_memory": 4 << 20}


def finish(backend, jobs):
    """Each job's tokens, or its error."""
    tokens, results = defaultdict(list), {}
    for job in jobs:
        backend.add(job)
    while not results.keys() >= set(jobs):
        for output in backend.step():
            tokens[output.job] += output.tokens
            if output.last:
                results[output.job] = output.error or tokens[output.job]
    return [results[job] for job in jobs]


@pytest.mark.parametrize("name", ["lfm2", "mistral", "phi", "bloom"])
@pytest.mark.extended
def test_a_failure_anywhere_in_a_step_changes_no_token(stand_in, tmp_path, caplog, name):
    folder = (save_family if name in ("lfm2", "mistral") else save_tiny)(tmp_path, name)
    gpus, dice = stand_in(), random.Random(0)
    backend = (model := load(folder, **FLAGS, kernels="torch")).backend
    grammar = model.compile("regex", to_grammar("regex", "[a-z]{3}hello[0-9]{4}"))
    jobs = [
        Job(tokens_of(40), 12),
        Job(tokens_of(3), 12, sampling=Sampling(temperature=1, seed=1), logprobs=2),
        Job(tokens_of(4), 12, constraint=grammar, logprobs=0),
        Job(tokens_of(30), 0, score_from=1),
    ]
    sizes = []
    gpus.on_allocation = sizes.append
    expected = finish(backend, jobs)

    for _ in range(12):
        countdown = iter(range(dice.randrange(len(sizes) // 5), -1, -1))

        def fail_once(size, countdown=countdown):
            if next(countdown, None) == 0:
                raise torch.OutOfMemoryError("CUDA out of memory")

        gpus.on_allocation = fail_once
        backend.scheduler.budget = backend.scheduler._full_budget
        assert finish(backend, jobs) == expected
    assert caplog.text.count("ran out of memory") == 12


@pytest.mark.extended
def test_steps_shrink_until_they_fit_and_grow_again(stand_in, tiny):
    gpus = stand_in()
    backend = load(tiny, **FLAGS, kernels="torch").backend
    jobs, full = [Job(tokens_of(400, seed), 3) for seed in range(3)], backend.scheduler.budget
    expected = finish(load(tiny, device="cpu").backend, jobs)
    gpus.memory = gpus.used[0] + 400_000
    assert finish(backend, jobs) == expected
    assert backend.scheduler.budget.tokens < 400
    gpus.memory *= 100
    finish(backend, [Job([5], 250, sampling=Sampling(temperature=2))])
    assert backend.scheduler.budget == full


def test_a_prompt_that_cannot_be_split_fails_alone(stand_in, tmp_path):
    folder, gpus = save_tiny(tmp_path, "mamba"), stand_in()
    backend = load(folder, **FLAGS).backend
    small = [Job(tokens_of(3), 4), Job(tokens_of(4), 4)]
    expected = finish(backend, small)
    gpus.memory = gpus.used[0] + 1_000_000
    stream, forward, starts = Job(tokens_of(5), 80), backend.runner._forward, []
    backend.runner._forward = lambda state, *a, **k: (
        starts.append(state.seen) or forward(state, *a, **k)
    )
    backend.add(stream)
    backend.step()
    [error] = finish(backend, [Job(tokens_of(900), 4)])
    assert [seen for seen in starts if seen] == list(range(5, 84)), "the stream began again"
    first, error, last = finish(backend, [small[0], Job(tokens_of(900), 4), small[1]])
    assert [first, last] == expected
    assert "memory ran out with this request alone" in error.message


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"),
        OSError(errno.ENOMEM, "No room"),
    ],
    ids=["torch", "cuBLAS", "system"],
)
def test_a_worker_answers_the_others_and_goes_on(start, tiny, monkeypatch, error):
    forward = FusedRunner.forward

    def fail_on_99(runner, batch):
        if any(99 in span.tokens_from(0)[:1] for span in batch.spans):
            raise error
        return forward(runner, batch)

    monkeypatch.setattr(FusedRunner, "forward", fail_on_99)
    bus = start(tiny, "--device", "cpu", "--temperature", 0, "--max-new-tokens", 8, load=load_model)
    expected = bus.ask(prompt=[5] * 9)["text"]
    before, failed, after = bus.ask_all({"prompt": [token] * 9} for token in (5, 99, 5))
    assert before["text"] == after["text"] == bus.ask(prompt=[5] * 9)["text"] == expected
    assert "lower --cache-memory" in failed["error"]["message"]


@pytest.mark.extended
def test_a_capture_that_fails_costs_only_its_graph(stand_in, tiny, caplog):
    def fail_in_a_capture(size):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("CUDA out of memory")

    gpus, jobs = stand_in(), [Job([5], 4)]
    backend = load(tiny, **FLAGS).backend
    gpus.on_allocation, captures = fail_in_a_capture, gpus.captures
    assert finish(backend, jobs) == finish(load(tiny, device="cpu").backend, jobs)
    assert "without a CUDA graph" in caplog.text and "ran out of memory" not in caplog.text
    assert gpus.captures == captures + 1
