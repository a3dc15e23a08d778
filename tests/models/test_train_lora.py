"""The example that trains a LoRA, in a short form, and a worker that serves the result."""

import runpy

import pytest

from tests.support.models import DEVICE, SMOL
from tests.support.workers import ROOT, thread_worker


@pytest.mark.extended
def test_the_trained_adapter_changes_the_answers(server, tmp_path):
    example = runpy.run_path(str(ROOT / "examples/train_lora.py"))
    example["main"]([str(tmp_path), "--steps", "8"])
    flags = [SMOL, "--adapter", tmp_path, "--device", DEVICE, "--temperature", 0]
    with thread_worker(server.url, *flags, "--max-new-tokens", 12) as bus:
        assert bus.ask(op="info")["info"]["path"].startswith("fused")
        assert bus.ask(text=example["UNSEEN"])["text"].startswith("Arr")
        assert bus.ask(text=example["UNSEEN"], adapter="base")["text"].startswith("The capital")
