"""Tiny random models on a GPU, against plain transformers and PEFT on a CPU."""

import logging
from functools import cache

import pytest

from llmbus.engine.jobs import Job, Sampling
from llmbus.kernels.triton import attention, graphs, matmul, rowwise
from llmbus.protocol import StartupError
from tests.support.adapters import adapter_named, assert_matches, save_adapter, tokens_of
from tests.support.families import (
    TEXT_MODELS,
    extended_except,
    family_reference,
    fresh_reference,
    save_family,
)
from tests.support.models import (
    DEVICE,
    generate,
    load,
    logprobs,
    reference_greedy,
    reference_logprobs,
    run_jobs,
)

# The interpreter is slow, so it gets only as many as have every operation between them.
VARIED = ["qwen3.5-moe", "gemma4-e", "gemma4-moe", "lfm2-moe", "phi4-mini", "biases"]
VARIED += ["gpt-oss", "nemotron-latent"]
FAMILIES = VARIED if DEVICE == "cpu" else list(TEXT_MODELS)
TEXT = tokens_of(18)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_family(tmp_path_factory.mktemp("family"), name))


@pytest.fixture
def on_gpu(gpu):
    return lambda folder, **flags: load(folder, **{"device": gpu, "cache_memory": 4 << 20} | flags)


@pytest.mark.parametrize("name", extended_except(FAMILIES, "lfm2-moe"))
def test_equals_generate_in_a_batch_and_from_the_cache(on_gpu, saved, name):
    model, expected = on_gpu(saved(name)), family_reference(saved(name))
    assert model.facts["path"] == "fused/triton"
    prompts = [tokens_of(length) for length in (1, 5, 31)]
    wanted = [reference_greedy(expected, prompt, 4) for prompt in prompts]
    assert generate(model.backend, [Job(prompt, 4) for prompt in prompts]) == wanted
    next_turn = [*prompts[2], *wanted[2], 7]
    [outputs] = run_jobs(model.backend, [Job(next_turn, 2)])
    assert outputs[0].cached_tokens >= 32
    assert [t for out in outputs for t in out.tokens] == reference_greedy(expected, next_turn, 2)


@pytest.mark.extended
@pytest.mark.parametrize(("name", "bits"), [("qwen3-moe", None), ("qwen3", 8), ("qwen3.5-moe", 4)])
def test_fewer_bits_give_what_their_values_give_in_fp32(on_gpu, saved, name, bits):
    flags = {"bits": bits, "quantizer": "native"} if bits else {}
    model = on_gpu(saved(name), torch_dtype=None, **flags)
    assert model.facts["path"] == "fused/triton"
    assert model.facts["dtype"] == {None: "float16", 8: "Q8_0", 4: "Q4_K"}[bits]
    expected = logprobs(on_gpu(saved(name), kernels="torch", **flags).backend, TEXT)
    assert (logprobs(model.backend, TEXT) - expected).abs().median() < 0.02


@pytest.mark.extended
def test_loras_equal_peft_alone_and_side_by_side(on_gpu, saved, tmp_path):
    base = saved("qwen3-moe")
    expected = {"a": save_adapter(tmp_path, fresh_reference(base)), "base": family_reference(base)}
    model = on_gpu(base, adapter=(f"a={tmp_path}",))
    assert_matches(model, "a", expected["a"], TEXT)
    jobs = [Job(TEXT[:3], 3, adapter=adapter_named(model, key)) for key in expected]
    replies = [reference_greedy(wanted, TEXT[:3], 3) for wanted in expected.values()]
    assert [generate(model.backend, [job])[0] for job in jobs] == replies
    assert generate(model.backend, jobs) == replies


def test_samples_penalties_drafts_and_logprobs_are_those_of_a_cpu(on_gpu, saved):
    samplings = [
        Sampling(logit_bias={7: 5.0, 8: 5.0}, frequency_penalty=0.1, repetition_penalty=1.05),
        Sampling(temperature=0.8, top_k=20, top_p=0.7, seed=1),
        Sampling(temperature=1.5, top_p=0.9, seed=2),
        Sampling(temperature=1, min_p=0.3, seed=3),
    ]
    jobs = [Job([7, 8] * 9, 30, sampling=each, logprobs=3) for each in samplings]
    models = on_gpu(saved("qwen3"), kernels="torch"), load(saved("qwen3"), device="cpu")
    found, expected = (run_jobs(model.backend, jobs) for model in models)
    assert max(len(output.tokens) for output in found[0]) > 1, "no draft was accepted"

    def flat(results):
        outputs = [output for each in results for output in each]
        scores = [score for output in outputs for score in output.scores]
        ids = [token for output in outputs for token in output.tokens]
        ids += [token for score in scores for token, _ in score.alternatives]
        return ids, [score.logprob for score in scores]

    assert flat(found)[0] == flat(expected)[0]
    assert flat(found)[1] == pytest.approx(flat(expected)[1], abs=1e-3)


def scaled(function):
    return lambda *arguments, **options: 1.1 * function(*arguments, **options)


def evenly_weighted(route):
    def spoilt(op, metadata, logits):
        routing = route(op, metadata, logits)
        routing[:, op.top_k :] = 1 / op.top_k
        return routing

    return spoilt


def broken(_):
    def fail(*_, **__):
        raise RuntimeError("Failed to find C compiler.\nPlease specify one")

    return fail


def stale(run):
    """As if a graph read the first batch's numbers for ever."""
    first = {}
    return lambda self, batch, *rest: run(self, first.setdefault(self, batch), *rest)


@pytest.mark.parametrize(
    ("owner", "name", "spoil", "cause"),
    [
        (attention, "attend", scaled, "Attention differs"),
        (matmul, "multiply", scaled, "Linear differs"),
        (matmul, "look_up", scaled, "a look-up differs"),
        (rowwise, "route", evenly_weighted, "Router differs"),
        (rowwise, "norm_and_gate", broken, "Failed to find C compiler. Please"),
        pytest.param(
            graphs.CudaGraphs, "run", stale, "a CUDA graph differs", marks=pytest.mark.extended
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_kernel_that_differs_or_fails_gives_way_to_torch(
    on_gpu, saved, monkeypatch, caplog, owner, name, spoil, cause
):
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    folder, flags = (
        saved("qwen3-moe" if name == "route" else "qwen3"),
        {"bits": 8, "quantizer": "native"},
    )
    with caplog.at_level(logging.WARNING):
        model = on_gpu(folder, **flags)
    assert model.facts["path"] == "fused/torch"
    assert cause in caplog.text
    expected = reference_logprobs(family_reference(folder), TEXT)
    assert (logprobs(model.backend, TEXT) - expected).abs().median() < 0.05


def test_the_flag_insists_on_triton(on_gpu, saved, monkeypatch):
    monkeypatch.setattr(rowwise, "norm_and_gate", broken(None))
    with pytest.raises(StartupError, match=r"Failed to find C compiler.*use --kernels torch"):
        on_gpu(saved("qwen3"), kernels="triton")
    with pytest.raises(StartupError, match="needs --device cuda"):
        load(saved("qwen3"), device="cpu", kernels="triton")
