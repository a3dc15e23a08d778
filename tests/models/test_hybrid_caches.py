"""Recurrent states, sliding windows and LongRoPE keep the promises that plain pages do."""

from dataclasses import replace

import pytest
import torch

from llmbus.engine.jobs import Job, Sampling
from llmbus.protocol import StartupError
from tests.support.adapters import tokens_of
from tests.support.families import extended_except, family_reference, save_family
from tests.support.models import generate, load, reference_greedy, reference_logprobs, run_jobs

SAMPLED = Sampling(temperature=1, seed=3)
END_OF_MESSAGE = 2
KERNELS = extended_except(["auto", "torch"], "auto")
QUICK = "qwen3.5", "lfm2", "gemma4-e", "mistral", "phi4-mini"


@pytest.fixture(scope="module", params=extended_except([*QUICK, "granite4"], *QUICK))
def folder(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("hybrid"), request.param)


def tokens_in(outputs):
    return [token for output in outputs for token in output.tokens]


@pytest.mark.parametrize("kernels", KERNELS)
def test_preemption_and_takeover_change_no_token(folder, kernels):
    jobs = [Job(tokens_of(length), 60, sampling=SAMPLED) for length in (5, 20, 33, 40)]
    alone = [generate(load(folder, kernels=kernels).backend, [job])[0] for job in jobs]

    backend = load(folder, kernels=kernels, max_batch=2, time_slice=1e-9).backend
    outputs, preempted = {job: [] for job in jobs}, False
    for job in jobs:
        backend.add(job)
    while backend.scheduler.sequences:
        for output in backend.step():
            outputs[output.job] += output.tokens
        preempted |= any(outputs[sequence.job] for sequence in backend.scheduler.waiting)
    assert preempted
    assert list(outputs.values()) == alone

    taken_over = replace(jobs[1], generated=alone[1][:25], max_new_tokens=35)
    assert generate(load(folder, kernels=kernels).backend, [taken_over]) == [alone[1][25:]]


def test_several_samples_read_their_prompt_once(folder):
    jobs = [Job(tokens_of(100), 9, sampling=replace(SAMPLED, seed=seed)) for seed in range(4)]
    together = run_jobs(load(folder).backend, jobs)
    assert [outputs[0].cached_tokens for outputs in together] == [0, 96, 96, 96]
    assert list(map(tokens_in, together)) == [generate(load(folder).backend, [j])[0] for j in jobs]


def test_a_next_turn_that_rewrites_the_reply_is_served_from_the_cache(folder):
    backend, question = load(folder).backend, [*tokens_of(70), END_OF_MESSAGE]
    generate(backend, [Job([*question, *tokens_of(12)], 60)])
    next_turn = [*question, *tokens_of(30)]
    [outputs] = run_jobs(backend, [Job(next_turn, 9)])
    assert outputs[0].cached_tokens == 64
    assert tokens_in(outputs) == reference_greedy(family_reference(folder), next_turn, 9)


@pytest.mark.parametrize("max_batch", [1, 8])
def test_many_conversations_stay_cached_however_small_the_batch(folder, max_batch):
    backend, end = load(folder, max_batch=max_batch).backend, [END_OF_MESSAGE]
    questions = [tokens_of(40, seed) + end + tokens_of(200, seed) + end for seed in range(16)]
    generate(backend, [Job(question + tokens_of(20), 60) for question in questions])
    next_turns = run_jobs(backend, [Job(question + tokens_of(30), 1) for question in questions])
    assert {outputs[0].cached_tokens for outputs in next_turns} == {240}


def test_scores_that_share_a_prompt(folder):
    texts = [[*tokens_of(50), *tokens_of(length, seed=1)] for length in (3, 20)]
    scored = run_jobs(load(folder).backend, [Job(text, 0, score_from=50) for text in texts])
    assert scored[1][0].cached_tokens == 48
    for text, outputs in zip(texts, scored, strict=True):
        found = torch.tensor([score.logprob for output in outputs for score in output.scores])
        expected = reference_logprobs(family_reference(folder), text)[49:]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernels", KERNELS)
def test_speculation_saves_steps_and_changes_no_token(folder, kernels):
    sampling = Sampling(temperature=0.2, seed=1, logit_bias={40: 8, 41: 8, 42: 8})
    job = Job([40, 41] * 9, 150, sampling=sampling)
    [plain], [drafted] = (
        run_jobs(load(folder, kernels=kernels, no_speculation=off).backend, [job])
        for off in (True, False)
    )
    assert tokens_in(drafted) == tokens_in(plain)
    assert len(drafted) < len(plain) == 150


@pytest.mark.parametrize("kibibytes", [140, 200, 1000])
def test_all_of_the_cache_fits_its_memory_and_changes_no_token(folder, kibibytes):
    model = load(folder, cache_memory=kibibytes << 10)
    cache, needs = model.backend.runner.cache, model.backend.runner._decoder.needs
    sizes = (
        cache.pages * needs.page,
        cache.window_pages * needs.window_page,
        cache.states * needs.state,
    )
    assert 0.8 * (kibibytes << 10) < sum(sizes) <= kibibytes << 10
    jobs = [Job(tokens_of(length), 20, sampling=SAMPLED) for length in (5, 20, 25, 27)]
    assert generate(model.backend, jobs) == generate(load(folder).backend, jobs)


def test_a_windows_memory_stops_growing_at_its_length(tmp_path):
    folder = save_family(tmp_path, "mistral")
    model = load(folder, cache_memory=4 * load(folder).backend.runner._decoder.needs.window_page)
    assert (model.backend.runner.cache.window_pages, model.context) == (4, 4096)
    assert model.backend.runner.cache.tokens < 5 * 4096, "the page table itself is unbounded"
    prompt = tokens_of(500)
    wanted = reference_greedy(family_reference(folder), prompt, 40)
    assert generate(model.backend, [Job(prompt, 40)]) == [wanted]


def test_a_cache_too_small_for_a_window_cuts_the_context_and_for_a_state_is_refused(tmp_path):
    model = load(save_family(tmp_path / "a", "mistral"), kernels="torch", cache_memory=21 << 10)
    assert model.context == 32
    assert len(generate(model.backend, [Job(tokens_of(20), 12)])[0]) == 12
    with pytest.raises(StartupError, match="--cache-memory must be at least 124,928 bytes"):
        load(save_family(tmp_path / "b", "qwen3.5"), cache_memory=100 << 10)
