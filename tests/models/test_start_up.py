"""Loading from a hub, and the one line that says why a model cannot be loaded."""

import hashlib
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch
import transformers

from llmbus.kernels.in_torch import TorchKernels
from llmbus.protocol import StartupError
from tests.support.adapters import fresh, save_adapter
from tests.support.gguf_models import save_gguf
from tests.support.models import DEVICE, load, save_tiny, tiny_tokenizer
from tests.support.workers import Bus, ProcessWorker

COMMIT = "c" * 40
TOKEN = "hf_test"


class Hub(BaseHTTPRequestHandler):
    """Serves `server.repositories`, gates those of `gated`, and lists no tree of `mirrored`."""

    def do_GET(self):
        path = urlsplit(self.path).path.removeprefix("/api/models")
        _, owner, name, *rest = [*path.split("/"), ""]
        folder = self.server.repositories.get(f"{owner}/{name}")
        if folder is None:
            return self.answer(404, code="RepoNotFound")
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        if rest[0] == "tree" and owner == "mirrored":
            return self.answer(404)
        if rest[0] == "tree":
            listed = [{"type": "file", "path": f, "size": len(files[f]), "oid": f} for f in files]
            return self.answer(200, json.dumps([] if rest[2] else listed).encode())
        if rest[0] != "resolve":
            about = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}
            return self.answer(200, json.dumps(about).encode())
        if owner == "gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(401, code="GatedRepo")
        if rest[2] not in files:
            return self.answer(404, code="EntryNotFound")
        return self.answer(200, files[rest[2]])

    do_HEAD = do_GET

    def answer(self, status, body=b"", code=""):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(server, tiny, tmp_path):
    """Starts worker processes whose hub is on loopback."""
    save_adapter(tmp_path / "lora", tiny)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.repositories = {"gated/llama": tiny, "open/lora": tmp_path / "lora"}
        hub.repositories |= {"mirrored/llama": tiny, "mirrored/lora": tmp_path / "lora"}
        hub.repositories["open/other"] = tmp_path / "other"  # for a test to fill
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        outer = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        command = sys.executable, "-c", "from llmbus.cli import main; exit(main())", "serve"

        def serve(*flags, **variables):
            bus = Bus(server.url)
            environment = outer | own | {"NO_PROXY": "127.0.0.1"} | variables
            flags = [*flags, "--device", DEVICE, *bus.flags]
            return bus, ProcessWorker(*flags, command=command, env=environment)

        yield serve
        hub.shutdown()


@pytest.mark.parametrize(
    ("name", "cure"),
    [("gated/llama", "accept its terms"), ("open/lama", "check the name")],
)
def test_a_refusal_by_the_hub_ends_the_worker_with_one_line(serve, name, cure):
    _, worker = serve(name)
    with worker:
        assert worker.process.wait(300) != 0
        [line] = [line for line in worker.log.splitlines() if "INFO" not in line.upper()]
        assert f"cannot load {name}" in line
        assert cure in line
        assert "HF_TOKEN" in line


def test_a_gated_model_with_a_token_and_an_adapter_from_the_hub(serve):
    bus, worker = serve("gated/llama", "--adapter", "open/lora", HF_TOKEN=TOKEN)
    with worker:
        worker.ready()
        asked = [{"text": "Hi", "score": ["Hello"], "adapter": name} for name in (None, "base")]
        adapted, bare = (reply["scores"][0]["logprob"] for reply in bus.ask_all(asked))
        assert adapted != pytest.approx(bare, abs=0.01)
        assert TOKEN not in worker.log
        assert "%|" not in worker.log, "a progress bar would spoil a log file"


def test_what_transformers_downloaded_is_enough_offline(serve, tmp_path):
    fresh(save_tiny(tmp_path / "other")).save_pretrained(tmp_path / "other", max_shard_size="50KB")
    (tmp_path / "other/model.safetensors").unlink(missing_ok=True)
    (tmp_path / "other/pytorch_model.bin.index.json").write_text("{}")
    for flags, offline in (["--bits", 8, "--quantizer", "bitsandbytes"], "0"), ([], "1"):
        _, worker = serve("open/other", *flags, HF_HUB_OFFLINE=offline)
        with worker:
            assert ("fused decoder in" in worker.ready().log) == (offline == "1")


def test_a_mirror_that_lists_no_tree_is_enough_now_and_offline(serve):
    for offline in "01":
        _, worker = serve("mirrored/llama", "--adapter", "mirrored/lora", HF_HUB_OFFLINE=offline)
        with worker:
            assert "fused decoder in" in worker.ready().log


def test_a_gguf_file_from_the_hub(serve, tiny, tmp_path):
    (tmp_path / "other").mkdir()
    save_gguf(tmp_path / "other/m-F16.gguf", tiny, "F16")
    for offline in "01":
        bus, worker = serve("open/other:F16", HF_HUB_OFFLINE=offline)
        with worker:
            assert "fused decoder in float16" in worker.ready().log
            reply = bus.ask(text="Hi", max_new_tokens=3, ignore_eos=True)
            assert reply["usage"]["completion_tokens"] == 3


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
