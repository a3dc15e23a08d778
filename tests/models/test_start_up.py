"""What a worker's process says as it starts, and the one line that says why it cannot."""

import os
import sys
from pathlib import Path

import pytest
import torch
import transformers

from llmbus.kernels.torch_kernels import TorchKernels
from llmbus.protocol import StartupError
from tests.support.adapters import save_adapter
from tests.support.mock_hub import TOKEN, MockHub
from tests.support.models import DEVICE, load, save_tiny, tiny_tokenizer
from tests.support.workers import Bus, ProcessWorker


@pytest.fixture
def serve(server, tiny, tmp_path):
    """Starts worker processes whose hub is on loopback."""
    save_adapter(tmp_path / "lora", tiny)
    with MockHub() as hub:
        hub.repositories = {"gated/llama": tiny, "open/lora": tmp_path / "lora"}
        outer = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}
        command = sys.executable, "-c", "from llmbus.cli import main; exit(main())", "serve"

        def serve(*flags, **variables):
            bus = Bus(server.url)
            environment = outer | own | {"NO_PROXY": "127.0.0.1"} | variables
            flags = [*flags, "--device", DEVICE, *bus.flags]
            return bus, ProcessWorker(*flags, command=command, env=environment)

        yield serve


def test_a_refusal_by_the_hub_ends_the_worker_with_one_line(serve):
    _, worker = serve("gated/llama")
    with worker:
        assert worker.process.wait(300) != 0
        [line] = [line for line in worker.log.splitlines() if "INFO" not in line.upper()]
        assert "cannot load gated/llama: it is gated" in line


@pytest.mark.extended
def test_the_cause_is_the_last_line_of_a_load_that_fails_late(serve, tiny, tmp_path):
    transformers.AutoModel.from_pretrained(tiny).save_pretrained(tmp_path / "headless")
    tiny_tokenizer().save_pretrained(tmp_path / "headless")
    _, worker = serve(tmp_path / "headless")
    with worker:
        assert worker.process.wait(300) != 0
        assert "lacks lm_head.weight" in worker.log.splitlines()[-1]


@pytest.mark.extended
def test_a_gated_model_with_a_token_and_an_adapter_from_the_hub(serve):
    bus, worker = serve("gated/llama", "--adapter", "open/lora", HF_TOKEN=TOKEN)
    with worker:
        worker.ready()
        asked = [{"text": "Hi", "score": ["Hello"], "adapter": name} for name in (None, "base")]
        adapted, bare = (reply["scores"][0]["logprob"] for reply in bus.ask_all(asked))
        assert adapted != pytest.approx(bare, abs=0.01)
        assert TOKEN not in worker.log
        assert "%|" not in worker.log, "a progress bar would spoil a log file"


def refusal(name, **settings):
    with pytest.raises(StartupError) as caught:
        load(name, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"device": "gpu"}, "use auto, cpu, cuda"),
        ({"device": "cuda:99"}, "--device cpu"),
        ({"max_memory": ("lots",)}, "write 20GiB"),
        ({"max_memory": ("99=1GiB",)}, "GPU 99 is not in use"),
        ({"max_memory": ("1KB", "cpu=1KB"), "bits": 4}, "leave out --bits"),
        ({"max_context": 5000}, "at most 4096"),
        ({"cache_memory": 10}, "--cache-memory must be at least"),
    ],
)
def test_flags_that_cannot_be_met(tiny, settings, cure):
    assert cure in refusal(tiny, **settings)


def test_folders_that_hold_no_language_model(tiny, tmp_path):
    assert "no such folder" in refusal(tmp_path / "absent")
    assert "no config.json" in refusal(tmp_path)
    save_adapter(tmp_path, tiny)
    assert f"add --adapter {tmp_path}" in refusal(tmp_path)

    folder = tmp_path / "model"
    tiny_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama9"}')
    assert "upgrade transformers" in refusal(folder)
    transformers.ViTConfig().save_pretrained(folder)
    assert "not a model that generates text" in refusal(folder)
    transformers.AutoModel.from_pretrained(tiny).save_pretrained(folder)
    assert "lacks lm_head.weight" in refusal(folder)


def test_a_misspelt_value_in_a_config(tmp_path):
    config = Path(save_tiny(tmp_path)) / "config.json"
    config.write_text(config.read_text().replace("silu", "SILU"))
    assert "'SILU', which is unknown; check config.json" in refusal(tmp_path)


def test_a_model_without_its_tokenizer(tmp_path):
    save_tiny(tmp_path, "gpt2")
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in refusal(tmp_path)


def test_a_model_that_is_too_large_is_refused_before_its_weights_are_read(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    transformers.LlamaConfig(num_hidden_layers=2, hidden_size=1 << 20).save_pretrained(tmp_path)
    for bits in None, 4:
        assert "GiB are free; try --bits 4" in refusal(tmp_path, device="cpu", bits=bits)


def test_a_gpu_that_runs_out_of_memory(tiny, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nGPU 0 has")

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", fail)
    monkeypatch.setattr(TorchKernels, "prepare", fail)
    for folder in tiny, save_tiny(tmp_path, "gpt2"):
        assert "too little memory; try --bits 4" in refusal(folder, kernels="torch")
