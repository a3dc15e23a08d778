"""`--bits` on our own kernels."""

import json
import logging

import jsonschema
import pytest
import torch
from safetensors.torch import load_file, save_file

from llmbus.backends.native import packing
from llmbus.engine.jobs import Job, Sampling
from llmbus.kernels.c_kernels import instruction_sets
from llmbus.protocol import StartupError
from tests.support.adapters import TEXT, adapter_named, save_adapter, tokens_of
from tests.support.families import extended_except
from tests.support.models import (
    SMOL,
    generate,
    load,
    logprobs,
    reference,
    reference_logprobs,
    run_jobs,
    save_tiny,
)
from tests.support.workers import ROOT, thread_worker


def quantized(name, bits, **settings):
    return load(name, **{"bits": bits, "torch_dtype": None, "device": "cpu"} | settings)


@pytest.mark.parametrize("family", extended_except(["llama", "mistral", "qwen2", "qwen3"], "qwen3"))
def test_every_kernel_agrees_with_torch_and_stays_near_fp32(tmp_path, family):
    folder = save_tiny(tmp_path, family, initializer_range=0.08)
    exact = reference_logprobs(reference(folder), TEXT)
    for bits, limit in (8, 0.02), (4, 0.15):
        specified = logprobs(quantized(folder, bits, kernels="torch").backend, TEXT)
        assert limit / 10 < (specified - exact).abs().mean() < limit
        for kernels in instruction_sets():
            model = quantized(folder, bits, kernels=kernels)
            assert model.facts["path"] == f"fused/{kernels}"
            assert (logprobs(model.backend, TEXT) - specified).abs().mean() < 0.01


@pytest.mark.parametrize("bits", [4, 8])
def test_batching_caching_resuming_and_drafts_change_no_bit(tiny, bits):
    def scored(outputs):
        return [(t, s.logprob) for o in outputs for t, s in zip(o.tokens, o.scores, strict=True)]

    sampling = Sampling(temperature=0.3, seed=5, logit_bias={40: 7, 41: 7})
    prompts = [[40, 41] * 9, *(tokens_of(length) for length in (1, 33, 150))]
    jobs = [Job(prompt, 40, sampling=sampling, logprobs=0) for prompt in prompts]
    plain = quantized(tiny, bits, no_speculation=True).backend
    alone = [scored(run_jobs(plain, [job])[0]) for job in jobs]

    backend = quantized(tiny, bits).backend
    for _ in "cold", "cached":
        assert [scored(outputs) for outputs in run_jobs(backend, jobs)] == alone
    [drafted] = run_jobs(backend, jobs[:1])
    assert scored(drafted) == alone[0] and len(drafted) < 40
    earlier = [token for token, _ in alone[3][:17]]
    resumed = Job(prompts[3], 23, earlier, sampling, logprobs=0)
    assert scored(run_jobs(quantized(tiny, bits).backend, [resumed])[0]) == alone[3][17:]


def test_adapters_are_added_to_the_weights_and_never_rounded_into_them(tmp_path):
    base = save_tiny(tmp_path / "base", initializer_range=0.08)
    expected = {
        None: save_adapter(tmp_path / "a", base),
        "b": save_adapter(tmp_path / "b", base, seed=2),
    }
    model = quantized(base, 8, adapter=(f"{tmp_path}/a", f"b={tmp_path}/b"))
    bare = logprobs(quantized(base, 8).backend, TEXT)
    assert torch.equal(logprobs(model.backend, TEXT, adapter=adapter_named(model, "base")), bare)
    for name, wanted in expected.items():
        found = logprobs(model.backend, TEXT, adapter=adapter_named(model, name))
        assert (found - reference_logprobs(wanted, TEXT)).abs().mean() < 0.02
        assert (found - bare).abs().mean() > 0.1
    jobs = [Job(TEXT[:9], 12, adapter=adapter_named(model, name)) for name in (None, "base", "b")]
    assert generate(model.backend, jobs) == [generate(model.backend, [job])[0] for job in jobs]


def test_packing_reports_its_progress_and_goes_a_few_rows_at_a_time(tiny, monkeypatch, caplog):
    whole = logprobs(quantized(tiny, 4).backend, TEXT)
    monkeypatch.setattr(packing, "_REPORT_SECONDS", 0)
    monkeypatch.setattr(packing, "_WEIGHTS_AT_ONCE", 1)
    with caplog.at_level(logging.INFO, "llmbus"):
        model = quantized(tiny, 4, no_weight_cache=True)
    shares = [record.args[0] for record in caplog.records if "packing" in record.msg]
    assert len(shares) > 30 and shares == sorted(shares) and shares[-1] == 100
    assert torch.equal(logprobs(model.backend, TEXT), whole)


def test_weights_that_diverged_are_named(tmp_path):
    save_tiny(tmp_path)
    weights = {key: w.clone() for key, w in load_file(tmp_path / "model.safetensors").items()}
    weights["model.layers.1.mlp.down_proj.weight"][3, 4] = torch.inf
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"layers\.1\.mlp\.down_proj holds NaN or infinity"):
        quantized(tmp_path, 8)


@pytest.mark.parametrize(("bits", "limit"), [(8, 0.1), (4, 0.6)])
@pytest.mark.extended
def test_the_real_model_through_redis(server, bits, limit):
    with thread_worker(server.url, SMOL, "--bits", bits, "--device", "cpu") as bus:
        info = bus.ask(op="info")["info"]
        assert (info["backend"], info["path"][:5]) == ("native", "fused")
        assert info["weight_bytes"] < 135e6 * (bits + 1.2) / 8

        question = {"text": "What is the capital of France?", "temperature": 0, "max_tokens": 20}
        assert "Paris" in bus.ask(**question)["text"]
        assert "Paris" in bus.ask(**question, num_beams=3)["text"]
        paris, rome = bus.ask(prompt="The capital of France is", score=[" Paris", " Rome"])[
            "scores"
        ]
        assert paris["logprob"] > rome["logprob"] + 2
        schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}}
        schema |= {"required": ["city"], "additionalProperties": False}
        jsonschema.validate(json.loads(bus.ask(**question, json_schema=schema)["text"]), schema)

        text = (ROOT / "benchmarks/passages.txt").read_text()[:1000]
        tokens = bus.ask(op="tokenize", prompt=text)["tokens"]
    error = logprobs(quantized(SMOL, bits).backend, tokens) - reference_logprobs(
        reference(SMOL), tokens
    )
    assert error.abs().mean() < limit
