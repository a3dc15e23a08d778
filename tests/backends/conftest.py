import os
import shutil
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from tests.backends.prepare import MODELS, ROOT, SMOL, VLLM_PYTHON, VLLM_VENV
from tests.support.workers import Bus, ProcessWorker

CONTEXT = 512
BATCH = 4


@dataclass(frozen=True)
class Served:
    backend: str
    bus: Bus
    worker: ProcessWorker
    tolerance: float  # of one token's log-probability, against fp32 transformers
    adapter_dir: Path | None


@contextmanager
def serving(server, backend, *flags, tolerance, adapter_dir=None, python=sys.executable, env=None):
    assert MODELS.is_dir(), "run `make test-backends`, which builds what these tests need"
    bus = Bus(server.url)
    flags = [*flags, *bus.flags, "--temperature", 0, "--max-new-tokens", 12]
    flags += ["--max-context", CONTEXT, "--max-batch", BATCH]
    flags += ["--adapter-dir", adapter_dir] if adapter_dir else []
    command = python, "-m", "tests.backends.worker"
    with ProcessWorker(*flags, command=command, env=os.environ | (env or {})) as worker:
        yield Served(backend, bus, worker.ready(), tolerance, adapter_dir)


def on_llamacpp(server, kind, tolerance):
    flags = [MODELS / f"smol-{kind}.gguf", "--adapter", f"tuned={MODELS}/lora/adapter.gguf"]
    return serving(server, "llamacpp", *flags, tolerance=tolerance)


def on_native_gguf(server, scratch):
    # A GGUF adapter in the folder would ask for llama.cpp.
    shutil.copytree(MODELS / "lora", scratch / "lora", ignore=shutil.ignore_patterns("*.gguf"))
    flags = [MODELS / "smol-q8_0.gguf", "--adapter", f"tuned={scratch}/lora"]
    return serving(server, "native", *flags, tolerance=0.8)


def on_native(server):
    flags = [SMOL, "--torch-dtype", "fp32", "--adapter", f"tuned={MODELS}/lora"]
    return serving(server, "native", *flags, tolerance=0.02)


def on_vllm(server, scratch):
    shutil.copytree(MODELS / "lora", scratch / "adapters/tuned")
    flags = [SMOL, "--backend", "vllm", "--torch-dtype", "fp32", "--cache-memory", "256MiB"]
    own = "--enforce-eager --lora-target-modules qkv_proj o_proj"
    flags += ["--engine-args", f"{own} --scheduler-cls tests.backends.vllm_fault.Fragile"]
    return in_vllm_venv(server, scratch, *flags, adapter_dir=scratch / "adapters")


def in_vllm_venv(server, scratch, *flags, adapter_dir=None):
    sources = [ROOT / folder for folder in ("harness", "templates", "plugins")]
    env = {
        "PYTHONPATH": os.pathsep.join(map(str, sources)),
        "LD_PRELOAD": " ".join(map(str, VLLM_VENV.glob("lib/libiomp5.so"))),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_COMPILE_DISABLE": "1",  # or the first score waits a minute for a compiler
        "TMPDIR": str(scratch),
    }
    options = {"adapter_dir": adapter_dir, "python": VLLM_PYTHON, "env": env}
    return serving(server, "vllm", *flags, tolerance=0.02, **options)


@pytest.fixture(scope="session")
def vllm(server, tmp_path_factory):
    """Started once, since that is slow. The last test of test_vllm.py ends it."""
    with on_vllm(server, tmp_path_factory.mktemp("vllm")) as served:
        yield served


@pytest.fixture(
    scope="module", params=["native", "native-q8_0", "llamacpp-bf16", "llamacpp-q8_0", "vllm"]
)
def served(request, server, tmp_path_factory):
    if request.param == "vllm":
        yield request.getfixturevalue("vllm")
        return
    start = {
        "native": lambda: on_native(server),
        "native-q8_0": lambda: on_native_gguf(server, tmp_path_factory.mktemp("native")),
        "llamacpp-bf16": lambda: on_llamacpp(server, "bf16", 0.15),
        "llamacpp-q8_0": lambda: on_llamacpp(server, "q8_0", 0.8),
    }
    with start[request.param]() as served:
        yield served


@pytest.fixture
def bus(served):
    assert served.worker.process.poll() is None, served.worker.log[-4000:]
    return served.bus


class Reference:
    """Plain transformers and PEFT in fp32."""

    def __init__(self):
        import peft
        import torch
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        self._model = peft.PeftModel.from_pretrained(base, MODELS / "lora").requires_grad_(False)
        self._rows = cache(self._compute)

    def encode(self, text):
        return self.tokenizer.encode(text)

    def rows(self, prompt, tokens, tuned=False):
        """All log-probabilities at the place of each of `tokens`, which follow `prompt`."""
        return self._rows((*self.encode(prompt), *tokens[:-1]), len(tokens), tuned)

    def _compute(self, ids, last, tuned):
        import torch

        names = ["default" if tuned else "__base__"]
        output = self._model(torch.tensor([ids]), logits_to_keep=last, adapter_names=names)
        return output.logits[0].log_softmax(1)


@pytest.fixture(scope="session")
def reference():
    return Reference()
