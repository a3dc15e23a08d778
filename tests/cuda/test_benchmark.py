"""The program behind `make benchmark-gpu`, shrunk to fit a CPU."""

import asyncio
import json
import os
import subprocess
import sys

import psutil
import pytest
import torch

from benchmarks import gpu_gguf, random_models
from benchmarks.gpu import run_python
from benchmarks.gpu_stages import Stage, run_stages
from llmbus.engine.jobs import Job
from tests.support.models import generate, load, logprobs, reference, reference_logprobs
from tests.support.workers import ROOT


def test_the_other_stages_run_after_one_hangs_or_fails():
    hangs = Stage("hangs", 0.01, lambda _: run_python("-c", "import signal; signal.pause()"))
    fails = Stage("fails", 100, lambda _: run_python("-c", "raise SystemExit(3)"))
    works = Stage("works", 100, lambda _: run_python("-c", ""))
    stages = [hangs, fails, Stage("needs it", 1, works.work, needs=fails), works]
    outcomes, saved, before = {}, [], psutil.Process().children()

    def save():
        saved.append([each["outcome"] for each in outcomes.values()])

    asyncio.run(run_stages(stages, 200, outcomes, save))
    ends = ["ran out of time", "failed: its process ended with status 3"]
    ends += ["not run without fails", "done"]
    assert saved == [ends[:count] + ["not reached"] * (4 - count) for count in range(5)]
    assert set(psutil.Process().children()) <= set(before)


def test_the_gguf_files_hold_the_model_and_write_only_words(tmp_path, monkeypatch):
    folder, text = str(tmp_path / "model"), list(range(300, 310))
    monkeypatch.setattr(sys, "argv", ["", "Qwen3-8B", folder, "--offline", "--shrink"])
    random_models.main()
    gpu_gguf.main(folder, "BF16", "Q4_K")
    whole, quantized = (load(f"{folder}.{kind}.gguf") for kind in ("BF16", "Q4_K"))
    expected = reference_logprobs(reference(folder), text)
    torch.testing.assert_close(logprobs(whole.backend, text), expected, atol=1e-3, rtol=0)
    assert quantized.facts["dtype"] == "Q4_K"
    for model in whole, quantized:
        [reply] = generate(model.backend, [Job(text, 100)])
        assert min(reply) >= random_models.WORDS_FROM


@pytest.mark.extended
def test_a_shrunk_run_measures_each_workload_through_redis(tmp_path):
    file = tmp_path / "results.json"
    flags = ["--shrink", "--device", "cpu", "--models", "Qwen3-8B", "--systems", "llmbus"]
    command = [sys.executable, "-m", "benchmarks.gpu", *flags, "--results", file]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    tables = subprocess.check_output(command, cwd=ROOT, env=offline, text=True)
    results = json.loads(file.read_text())
    assert [stage["outcome"] for stage in results["stages"].values()] == ["done"] * 3

    found = results["models"]["Qwen3-8B"]["llmbus"]
    assert found["path"].startswith("fused/") and found["dtype"] == "bfloat16"
    for workload, tokens in {"solo": 3 * 8, "prompts": 4 * 64, "streams": 8 * 16}.items():
        assert found[workload]["tokens"] == tokens * len(found[workload]["repeats"])
        assert f"| {found[workload]['tokens_per_second']} |" in tables
