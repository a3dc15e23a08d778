"""What a step launches and how often it waits, on each path."""

import pytest
import torch

from llmbus.engine.jobs import Job, Sampling
from tests.support.adapters import tokens_of
from tests.support.families import save_family
from tests.support.models import generate, load, reference, reference_greedy, save_tiny
from tests.support.stand_in import StandIn

FLAGS = {"device": "cuda:0", "cache_memory": 1 << 20}
PATHS = {
    "fused/triton": ("llama", {}),
    "fused/torch": ("llama", {"kernels": "torch"}),
    "paged": ("starcoder2", {}),
    "own cache": ("bloom", {}),
}


def counted_step(gpus, backend):
    launches, syncs = gpus.launches, gpus.syncs
    outputs = backend.step()
    assert not any(output.error for output in outputs)
    return gpus.launches - launches, gpus.syncs - syncs


def decoding_step(gpus, backend, jobs):
    """After the prompts, and after any graph has been captured."""
    for job in jobs:
        backend.add(job)
    for _ in range(2):
        backend.step()
    counts = counted_step(gpus, backend)
    for job in jobs:
        backend.abort(job)
    return counts


def test_the_stand_in_refuses_and_counts_as_cuda_does():
    with StandIn(gpus=2, memory=1000) as gpus:
        there = torch.ones(3, device="cuda:0")
        for other in torch.ones(3), torch.ones(3, device="cuda:1"):
            with pytest.raises(AssertionError, match="several devices"):
                there + other
        with pytest.raises(torch.OutOfMemoryError):
            there.repeat(100)
        assert (gpus.launches, gpus.syncs) == (2, 0)
        early = there.to("cpu", non_blocking=True)
        assert early.isnan().all()
        assert (there[[0]].item(), early.tolist(), gpus.syncs) == (1, [1, 1, 1], 2)


@pytest.mark.parametrize("path", PATHS)
def test_each_path_is_right_and_waits_once_a_step(stand_in, tmp_path, path):
    family, flags = PATHS[path]
    folder, prompts = save_tiny(tmp_path, family), [tokens_of(2), tokens_of(18)]
    expected = [reference_greedy(reference(folder), prompt, 3) for prompt in prompts]

    def place(model):
        """What a model with its own cache waits for inside its forward is not ours to count."""
        before = []
        if path == "own cache":
            model.register_forward_pre_hook(lambda *_: before.append(gpus.syncs))
            model.register_forward_hook(lambda *_: setattr(gpus, "syncs", before.pop()))
        return model.to("cuda:0")

    gpus = stand_in(place)
    model = load(folder, **FLAGS, **flags)
    assert (model.facts["path"], model.facts["device"]) == (path, "cuda:0")
    assert generate(model.backend, [Job(prompt, 3) for prompt in prompts]) == expected

    warm = Sampling(temperature=1, top_p=0.9, repetition_penalty=1.1, presence_penalty=0.1)
    for job in [
        Job(tokens_of(19), 1),
        Job(tokens_of(3), 1, sampling=warm, logprobs=5),
        Job(tokens_of(4), 1, sampling=Sampling(temperature=1, top_k=5, logit_bias={3: 1})),
        Job(tokens_of(5), 0, score_from=1),
        Job(tokens_of(6), 1, branches=4),
    ]:
        model.backend.add(job)
    assert counted_step(gpus, model.backend)[1] == 1
    jobs = [Job(tokens_of(n), 9, sampling=warm, logprobs=2) for n in (2, 3, 4)]
    assert decoding_step(gpus, model.backend, jobs)[1] == 1


@pytest.mark.extended
@pytest.mark.parametrize("name", ["qwen3", "lfm2-moe"])
def test_a_graph_makes_a_step_a_few_launches_whatever_its_size(stand_in, tmp_path, name):
    folder, gpus = save_family(tmp_path, name), stand_in()
    backend = load(folder, **FLAGS, bits=4, quantizer="native", no_speculation=True).backend
    alone = decoding_step(gpus, backend, [Job([5], 9)])
    assert alone <= (30, 1) and alone[1] == 1
    assert decoding_step(gpus, backend, [Job([token], 9) for token in (5, 6, 7)]) == alone
    captures = gpus.captures
    assert decoding_step(gpus, backend, [Job([token], 9) for token in (5, 6, 7, 8)]) == alone
    assert gpus.captures == captures, "three rows were padded to four"


@pytest.mark.parametrize("path", ["fused/triton", "fused/torch", "paged"])
def test_the_gpu_has_the_next_step_while_the_host_reads_the_last(stand_in, tmp_path, path):
    family, flags = PATHS[path]
    folder = save_tiny(tmp_path, family)
    replies = (([5, n], reference_greedy(reference(folder), [5, n], 3)) for n in range(5, 99))
    prompt, expected = next(each for each in replies if len(set(each[1])) == 3)
    gpus = stand_in()
    backend = load(folder, **FLAGS, **flags, no_speculation=True).backend
    stopped, cancelled = Job(prompt, 9, stop_ids=frozenset(expected[2:])), Job(tokens_of(2), 9)
    backend.add(stopped)
    backend.add(cancelled)
    assert backend.step() == []
    outputs = []
    for step in range(3):
        outputs += [each for each in backend.step() if each.job is stopped]
        assert gpus.queued_at_sync > 0
        if not step:
            backend.abort(cancelled)
    assert [each.tokens for each in outputs] == [[token] for token in expected]
    assert outputs[-1].finish == "stop" and not backend.scheduler.sequences


def test_a_draft_costs_no_further_wait(stand_in, tiny):
    gpus = stand_in()
    backend = load(tiny, **FLAGS, kernels="torch").backend
    backend.add(Job([7] * 20, 20, sampling=Sampling(logit_bias={7: 100}, frequency_penalty=0.01)))
    backend.step()
    syncs = gpus.syncs
    assert len(backend.step()[0].tokens) > 1
    assert gpus.syncs == syncs + 1


@pytest.mark.extended
def test_a_gpu_other_than_the_first(stand_in, tiny):
    expected, gpus = reference_greedy(reference(tiny), [5, 6], 3), stand_in(gpus=2)
    model = load(tiny, **FLAGS | {"device": "cuda:1"}, bits=8, quantizer="native")
    assert (model.facts["path"], model.facts["device"]) == ("fused/triton", "cuda:1")
    assert generate(model.backend, [Job([5, 6], 3)]) == [expected]
    assert gpus.used[1] > gpus.used[0] == 0
