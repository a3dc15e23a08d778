"""The fused decoder under the scheduler, on a tiny random Llama."""

import random

import pytest

from llmbus.engine.jobs import Job, Sampling
from llmbus.host_resources import free_memory, thread_count
from llmbus.kernels.c_kernels import instruction_sets
from llmbus.settings import Settings
from tests.support import models
from tests.support.models import DEVICE, generate, load, run_jobs, save_tiny

KERNELS = ["torch", *(instruction_sets() if DEVICE == "cpu" else ())]


def prompts(*lengths):
    return [random.Random(length).choices(range(3, 259), k=length) for length in lengths]


@pytest.mark.parametrize("kernels", KERNELS[:2])
def test_running_out_of_pages_changes_no_token(tiny, kernels):
    sampling = Sampling(temperature=1, seed=3)
    jobs = [Job(prompt, 60, sampling=sampling) for prompt in prompts(5, 20, 33, 40)]
    roomy = load(tiny, kernels=kernels).backend
    alone = [generate(roomy, [job])[0] for job in jobs]

    tight = load(
        tiny, kernels=kernels, cache_memory=(40 if kernels == "torch" else 80) << 10
    ).backend
    assert tight.scheduler.table.capacity == 10
    outputs = {job: [] for job in jobs}
    for job in jobs:
        tight.add(job)
    preempted = False
    while tight.scheduler.running or tight.scheduler.waiting:
        for output in tight.step():
            outputs[output.job] += output.tokens
        preempted |= any(outputs[sequence.job] for sequence in tight.scheduler.waiting)
    assert preempted
    assert list(outputs.values()) == alone


def test_the_context_defaults_to_the_models_and_shrinks_to_the_cache(tiny):
    assert load(tiny).context == 4096
    assert load(tiny, max_context=100).context == 100
    assert load(tiny, kernels="torch", cache_memory=40 << 10).context == 160


@pytest.mark.parametrize("temperature", [0, 0.2])
def test_speculation_saves_steps_and_changes_no_token(tiny, temperature):
    sampling = Sampling(temperature=temperature, seed=1, logit_bias={40: 6, 41: 6, 42: 6})
    [plain], [drafted] = (
        run_jobs(
            load(tiny, no_speculation=off).backend, [Job([40, 41] * 9, 150, sampling=sampling)]
        )
        for off in (True, False)
    )
    assert [t for out in drafted for t in out.tokens] == [t for out in plain for t in out.tokens]
    assert len(drafted) < len(plain) == 150


def test_ids_beyond_the_tokenizer_are_never_sampled(tmp_path):
    backend = load(save_tiny(tmp_path, vocab_size=2048)).backend
    [tokens] = generate(backend, [Job([5], 200, sampling=Sampling(temperature=50))])
    assert max(tokens) < models.TINY_VOCABULARY < 3 * len(set(tokens))


def test_container_limits_bound_threads_and_memory(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert (thread_count(Settings(), tmp_path), free_memory(tmp_path)) == (1, 0)
    assert thread_count(Settings(threads=7), tmp_path) == 7
    assert thread_count(Settings(), tmp_path / "no limits", weight_bytes=50_000) == 1
    (tmp_path / "memory.max").write_text("max\n")
    assert free_memory(tmp_path) > 0
