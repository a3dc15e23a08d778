"""Loading by name from a hub that is well, busy, silent or out of reach."""

import json
import logging
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx2
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from huggingface_hub.utils import _http

from llmbus.backends.native import hardware
from llmbus.model_files import hub_outlines, hub_snapshot
from llmbus.model_files.gguf.file import read_gguf
from llmbus.model_files.gguf.paths import choose, find_gguf
from llmbus.model_files.hub_snapshot import _WITH_CACHE, _WITHOUT_CACHE
from llmbus.protocol import StartupError
from llmbus.retrying import retry_delay
from tests.support.adapters import assert_matches, fresh, save_adapter
from tests.support.families import extended_except
from tests.support.gguf_models import save_gguf
from tests.support.mock_hub import TOKEN, MockHub, commit_of
from tests.support.models import load, reference, save_tiny
from tests.support.quantized_checkpoints import (
    GPTQ,
    PACKED,
    PROJECTIONS,
    gptq,
    pack_quantized,
    save_quantized,
    save_variant,
)


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """Every request of the hub's client goes to it, and the cache begins empty."""
    with MockHub() as mock:

        class ToLoopback(httpx2.HTTPTransport):
            def handle_request(self, request):
                url = mock.url + request.url.raw_path.decode()
                given = {"headers": request.headers, "extensions": request.extensions}
                moved = httpx2.Request(request.method, url, **given)
                return super().handle_request(moved)

        hooks = {"request": [_http.hf_request_event_hook]}  # which honours HF_HUB_OFFLINE
        huggingface_hub.set_client_factory(
            partial(httpx2.Client, transport=ToLoopback(), event_hooks=hooks, timeout=None)
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(hub_snapshot, "_resolved", {})
        monkeypatch.setattr(hub_snapshot, "_WITHOUT_CACHE", (60, 2))
        monkeypatch.setattr(hub_snapshot, "_WITH_CACHE", (60, 1))
        monkeypatch.setattr(hub_snapshot, "retry_delay", lambda *_, **__: 0)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        mock.repositories["open/llama"] = tiny
        yield mock
        huggingface_hub.set_client_factory(_http.default_client_factory)


def start(hub, name, **settings):
    """Loads as a new process would."""
    hub_snapshot._resolved.clear()
    hub_snapshot._newer_commits.clear()
    hub.asked.clear()
    hub.sent.clear()
    return load(name, **settings)


def resolutions(hub):
    return [path for path in hub.asked if path.startswith("/api/models") and "/tree/" not in path]


def refusal(hub, name, **settings):
    with pytest.raises(StartupError) as caught:
        start(hub, name, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


WAYS = {"native": {}, "transformers": {"backend": "transformers"}, "pooling": {"task": "embed"}}


@pytest.mark.parametrize("way", WAYS)
def test_a_name_is_resolved_once_and_a_silent_hub_is_asked_once(hub, way, monkeypatch, caplog):
    first = start(hub, "open/llama", **WAYS[way])
    assert resolutions(hub) == ["/api/models/open/llama/revision/main"]

    hub.hangs = True
    monkeypatch.setattr(hub_snapshot, "_WITH_CACHE", (0.05, 1))
    again = start(hub, "open/llama", no_weight_cache=True, **WAYS[way])
    assert len(hub.asked) <= 1
    assert (again.digest, again.facts) == (first.digest, first.facts)
    assert "using the cached files of open/llama" in caplog.text


def test_an_offline_start_uses_the_last_commit_that_loaded(hub, tmp_path, monkeypatch):
    def offline_digest():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return start(hub, "open/llama").digest

    old = start(hub, "open/llama").digest
    hub.repositories["open/llama"] = save_tiny(tmp_path / "v2", initializer_range=0.1)
    hub_snapshot._resolved.clear()
    hub_snapshot.snapshot("open/llama").fetch("config.json")  # and then that start is killed
    assert offline_digest() == old
    assert start(hub, "open/llama").digest == offline_digest() != old


def test_a_busy_hub_is_asked_again_and_then_the_cache_serves(hub, tiny):
    hub.failures = [503, 503, 503]
    assert "503" in refusal(hub, "open/llama")
    hub.failures = [503, 429]
    assert_matches(start(hub, "open/llama"), None, reference(tiny))
    hub.failures = 9 * [503]
    assert_matches(start(hub, "open/llama"), None, reference(tiny))
    assert len(hub.asked) == 2


@pytest.mark.parametrize(
    ("limits", "least", "most"), [(_WITH_CACHE, 0.9, 2), (_WITHOUT_CACHE, 9, 20)]
)
def test_only_a_start_without_a_cache_is_patient_with_a_busy_hub(
    hub, monkeypatch, limits, least, most
):
    pauses, hub.failures = [], 9 * [503]
    monkeypatch.setattr(hub_snapshot, "retry_delay", retry_delay)
    monkeypatch.setattr(hub_snapshot, "time", SimpleNamespace(sleep=pauses.append))
    with pytest.raises(huggingface_hub.errors.HfHubHTTPError):
        hub_snapshot._ask("open/llama", "main", 60, retries=limits[1])
    assert least < sum(pauses) < most


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_revision_decides_every_file(hub, tiny, tmp_path, backend, monkeypatch):
    other = save_tiny(tmp_path / "v2", initializer_range=0.1)
    (tmp_path / "v2/chat_template.jinja").write_text("second")
    (tmp_path / "v2/generation_config.json").write_text('{"top_k": 7, "suppress_tokens": [9]}')
    hub.repositories["open/llama@v2"] = other
    hub.repositories["open/lora"] = tmp_path / "lora"  # which has no such branch
    save_adapter(tmp_path / "lora", other)
    adapter = ("a=open/lora",)
    digest = load(other, adapter=(f"a={tmp_path}/lora",)).digest

    assert_matches(start(hub, "open/llama", backend=backend), None, reference(tiny))
    for offline, revision in (False, "v2"), (True, "v2"), (True, commit_of(other)):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        model = start(hub, "open/llama", revision=revision, backend=backend, adapter=adapter)
        assert_matches(model, None, reference(other))
        assert model.tokenizer.chat_template == model.auto_tokenizer().chat_template == "second"
        assert (model.generation_config()["top_k"], model.suppressed_ids) == (7, {9})
        assert model.digest == digest


def test_a_revision_that_cannot_be(hub, tiny):
    assert "no such branch, tag or commit" in refusal(hub, "open/llama", revision="v9")
    assert "leave out --revision" in refusal(hub, tiny, revision="main")


def test_a_gated_model_needs_a_token_and_an_unknown_one_another_name(hub, tiny, monkeypatch):
    hub.repositories["gated/llama"] = tiny
    assert "check the name, and set HF_TOKEN" in refusal(hub, "open/lama")
    assert "accept its terms on huggingface.co, then set HF_TOKEN" in refusal(hub, "gated/llama")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert_matches(start(hub, "gated/llama"), None, reference(tiny))


def test_shards_that_transformers_fetched_are_enough_offline(hub, tmp_path, monkeypatch, caplog):
    folder = hub.repositories["open/sharded"] = save_tiny(tmp_path / "sharded")
    fresh(folder).save_pretrained(folder, max_shard_size="50KB")
    (tmp_path / "sharded/model.safetensors").unlink(missing_ok=True)
    (tmp_path / "sharded/pytorch_model.bin.index.json").write_text("{}")
    expected = fresh("open/sharded")
    transformers.AutoTokenizer.from_pretrained("open/sharded")
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    caplog.clear()
    for offline in True, False:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert_matches(start(hub, "open/sharded", backend="native"), None, expected)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_mirror_that_lists_no_tree_is_enough_now_and_offline(hub, tiny, tmp_path, monkeypatch):
    expected = save_adapter(tmp_path / "lora", tiny)
    hub.repositories |= {"mirrored/llama": tiny, "mirrored/lora": tmp_path / "lora"}
    for offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        model = start(hub, "mirrored/llama", adapter=("mirrored/lora",), backend="native")
        assert_matches(model, None, expected)


def test_one_gguf_file_that_hf_download_fetched_starts_offline(hub, tiny, tmp_path, monkeypatch):
    (folder := tmp_path / "gguf").mkdir()
    hub.repositories["open/m-GGUF"] = folder
    shutil.copy(save_gguf(folder / "m-F32.gguf", tiny, "F32"), folder / "m-Q4_K_M.gguf")
    huggingface_hub.snapshot_download("open/m-GGUF", allow_patterns="*F32*")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_matches(start(hub, "open/m-GGUF:F32"), None, reference(tiny))


def weights_sent(hub, folder):
    """How many bytes the hub has sent from beyond the headers of a repository's weight files."""
    count = 0
    for name, part in hub.sent:
        file = Path(folder, name)
        if file.suffix == ".safetensors":
            first = 8 + int.from_bytes(file.read_bytes()[:8], "little")
            count += len(range(max(first, part.start), part.stop))
    return count


def gguf_on_hub(hub, tmp_path, checkpoint, **options):
    (folder := tmp_path / "gguf").mkdir()
    hub.repositories["open/m-GGUF"] = folder
    save_gguf(folder / "m.gguf", checkpoint, "F32", **options)
    return sorted(folder.iterdir())


def replacing(old, new):
    return lambda content: content.replace(old, new)


def with_type_99(content):
    at = content.index(b"output_norm.weight") + len(b"output_norm.weight") + 4 + 8
    return content[:at] + bytes([99]) + content[at + 1 :]


CANNOT_RUN = {
    "it lacks the type type 99, .*; and the llamacpp back end needs": with_type_99,
    "it lacks the alpac family; and the llamacpp": replacing(b"llama", b"alpac"),
    "it finds no model.norm.weight; and": replacing(b"output_norm", b"output_form"),
    "gpt-9.*; and the llamacpp": replacing(b"gpt-2", b"gpt-9"),
    "^open/m-GGUF/m.gguf is cut off: its tensors need": lambda content: content[:-100],
    "^open/m-GGUF/m.gguf is not a GGUF file": replacing(b"GGUF", b"GGML"),
}


@pytest.fixture
def small_requests(monkeypatch):
    """A tiny GGUF file's header then takes several requests, and llama.cpp is not installed."""
    monkeypatch.setattr(hub_outlines, "_FIRST_GGUF_BYTES", 1024)
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    monkeypatch.delitem(sys.modules, "llmbus.backends.llamacpp.loading", raising=False)


def test_a_gguf_file_that_cannot_run_is_refused_from_its_header(
    hub, tiny, tmp_path, monkeypatch, small_requests
):
    def assert_refused(cause):
        with pytest.raises(StartupError, match=cause):
            start(hub, "open/m-GGUF", torch_dtype=None)
        assert 0 < sum(len(part) for _, part in hub.sent) < 2 * header < len(content) / 10

    [file] = gguf_on_hub(hub, tmp_path, tiny)
    content, header = file.read_bytes(), min(t.offset for t in read_gguf(file).tensors.values())
    for cause, change in CANNOT_RUN.items():
        file.write_bytes(change(content))
        assert_refused(cause)
    file.write_bytes(content)
    monkeypatch.setattr(hardware, "free_memory", lambda: 1000)
    assert_refused("the file needs 0.0 GiB and 0.0 GiB are free; and the llamacpp")


def test_a_split_gguf_model_with_a_rope_table_passes_its_check(hub, tiny, tmp_path, small_requests):
    def add_table(writer):
        writer.add_tensor("rope_freqs.weight", np.ones(4, np.float32))

    parts = gguf_on_hub(hub, tmp_path, tiny, edit=add_table, split_max_tensors=12)
    table = read_gguf(parts[0]).tensors["rope_freqs.weight"]
    assert_matches(start(hub, "open/m-GGUF"), None, reference(tiny))
    assert (parts[1].name, range(table.offset, table.offset + 16)) in hub.sent
    start(hub, "open/m-GGUF")
    assert hub.asked == resolutions(hub)


@pytest.fixture
def sharded(hub, tiny, tmp_path):
    folder = hub.repositories["open/sharded"] = Path(shutil.copytree(tiny, tmp_path / "sharded"))
    (folder / "model.safetensors").unlink()
    fresh(tiny).save_pretrained(folder, max_shard_size="100KB")
    return folder


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        ({"model_type": "alpaca"}, {}, "transformers does not know its architecture"),
        ({"num_hidden_layers": 3}, {"backend": "native"}, "it finds no model.layers.2"),
        ({"num_hidden_layers": 3}, {}, "lacks model.layers.2.input_layernorm.weight, which"),
        ({"num_hidden_layers": 1}, {}, "has the tensor model.layers.1.input_layernorm.weight"),
        ({}, {"max_context": 10**6}, "--max-context"),
        ({"quantization_config": {"quant_method": "aqlm"}}, {}, "pip install aqlm"),
        ({"quantization_config": {"quant_method": "exl2"}}, {}, "quantized by exl2"),
        ({"quantization_config": GPTQ | {"desc_act": True}}, {}, "it lacks GPTQ with act-order"),
    ],
)
def test_a_checkpoint_that_cannot_run_is_not_downloaded(hub, sharded, config, flags, cause):
    file = sharded / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    assert cause in refusal(hub, "open/sharded", **flags)
    assert weights_sent(hub, sharded) == 0


@pytest.mark.parametrize("task", ["generate", "embed"])
def test_nor_is_one_that_is_too_large_or_damaged(hub, sharded, monkeypatch, task):
    monkeypatch.setattr(hardware, "free_memory", lambda: 1000)
    assert refusal(hub, "open/sharded", task=task).startswith("open/sharded needs 0.0 GiB and")
    assert weights_sent(hub, sharded) == 0
    last = max(sharded.glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1])
    assert f"{last.name} is cut short" in refusal(hub, "open/sharded", task=task)
    assert "cut short" in refusal(hub, "open/sharded", task=task, backend="transformers")
    assert weights_sent(hub, sharded) == 0


@pytest.mark.extended
@pytest.mark.parametrize("family", ["mixtral", "gpt2", "bloom"])
def test_a_model_for_transformers_passes_its_check(hub, tmp_path, family):
    folder = hub.repositories["open/other"] = save_tiny(tmp_path / "other", family)
    assert_matches(start(hub, "open/other"), None, fresh(folder))


@pytest.mark.parametrize(
    "ranges", extended_except(["honoured", "ignored", "refused", "shifted"], "ignored")
)
def test_a_model_loads_whatever_the_hub_makes_of_ranges(hub, tiny, sharded, tmp_path, ranges):
    hub.ranges = ranges
    gguf_on_hub(hub, tmp_path, tiny)
    for name in "open/sharded", "open/m-GGUF":
        assert_matches(start(hub, name), None, reference(tiny))
        assert hub.sent
        start(hub, name)
        assert not hub.sent


def test_what_only_a_header_shows_of_a_quantization_is_refused_too(hub, tiny, tmp_path):
    in_fp32 = {PROJECTIONS: partial(pack_quantized, group=-1, dtype=torch.float32)}
    stated = PACKED({"strategy": "channel"})
    folder, _ = save_quantized(
        tmp_path, save_tiny(tmp_path / "t", intermediate_size=96), stated, in_fp32
    )
    hub.repositories["open/w4"] = folder
    assert "it lacks 4-bit weights with float32 scales" in refusal(hub, "open/w4")
    assert weights_sent(hub, folder) == 0


@pytest.mark.extended
def test_quantized_checkpoints_pass_their_check_though_it_sees_only_zeros(hub, tmp_path, unrounded):
    source = save_tiny(tmp_path / "source", hidden_size=192, intermediate_size=256)
    rows = {"strategy": "channel"}
    mixed = {r".*mlp.*": partial(pack_quantized, bits=8, group=-1)}
    mixed[PROJECTIONS] = partial(pack_quantized, group=-1)
    with_head = save_quantized(tmp_path / "a", source, GPTQ, {"lm_head.weight": gptq})
    for folder in with_head:
        file = Path(folder, "config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": True}))
    for number, (quantized, floats) in enumerate(
        [
            with_head,
            save_quantized(tmp_path / "b", source, PACKED(rows, rows | {"num_bits": 8}), mixed),
            save_variant(tmp_path / "c", source, "modelopt"),
        ]
    ):
        hub.repositories[f"open/q{number}"] = quantized
        assert_matches(start(hub, f"open/q{number}", kernels="torch"), None, fresh(floats))


ON_HUB = ["README.md", "m-Q4_K_M.gguf", "m-IQ4_K_M.gguf", "m.f16.gguf", "m-bf16.gguf"]
ON_HUB += ["mmproj-f16.gguf", "MTP/mtp-m-Q8_0.gguf", "mtp-m-Q4_K_M.gguf", "imatrix-Q8_0.gguf"]
ON_HUB += ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("source", "revision", "fetched"),
    [
        ("open/m-GGUF", None, ["m-Q4_K_M.gguf"]),
        ("open/m-GGUF:F16", None, ["m.f16.gguf"]),
        ("open/m-GGUF/m-bf16.gguf", None, ["m-bf16.gguf"]),
        ("open/m-GGUF:q8_0", None, ON_HUB[-2:]),
        ("open/m-GGUF", "old", ["old-Q2_K.gguf"]),
    ],
)
def test_a_name_fetches_one_gguf_model(hub, tmp_path, source, revision, fetched):
    for branch, names in ("", ON_HUB), ("@old", ["old-Q2_K.gguf"]):
        folder = hub.repositories[f"open/m-GGUF{branch}"] = tmp_path / f"files{branch}"
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(name)
    assert find_gguf(source, revision).read_text() == fetched[0]
    assert sorted(file.read_text() for file in (tmp_path / "hub").rglob("*.gguf")) == fetched


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (["m-Q8_0.gguf", "imatrix.gguf", "m.imatrix.gguf", "mtp-m-Q8_0.gguf"], ""),
        (["m-Q8_0.gguf", "m-MTP-Q8_0.gguf"], "Q8_0"),
        (["m-MTP-Q8_0.gguf", "m-MTP-Q4_K_M.gguf", "imatrix.gguf"], "Q8_0"),
        (["m-imatrix-Q4_K_M.gguf", "m-F16.gguf"], ""),
    ],
)
def test_the_models_own_file_is_told_from_its_companions(names, wanted):
    assert choose("folder", names, wanted) == names[0]


def test_a_quantization_that_only_a_companion_has_lists_the_models():
    with pytest.raises(StartupError, match=r"name one of m-F16\.gguf$"):
        choose("folder:Q8_0", ["m-F16.gguf", "MTP/mtp-m-Q8_0.gguf"], "Q8_0")
