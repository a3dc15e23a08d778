"""Types, quantization and placement."""

import sys

import peft
import pytest
import torch
import transformers

from llmbus.backends.transformers import placement
from llmbus.engine.jobs import Job
from llmbus.execution import devices
from llmbus.model_files.offline_import import import_bitsandbytes
from llmbus.protocol import StartupError
from llmbus.settings import Settings
from tests.support.adapters import TEXT, adapter_named, assert_matches, lora, save_adapter
from tests.support.models import (
    DEVICE,
    SMOL,
    generate,
    load,
    logprobs,
    reference,
    reference_greedy,
    reference_logprobs,
    save_tiny,
    tiny_tokenizer,
)

GIB = 1 << 30


def quantized(name, bits):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float32,
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, quantization_config=config, device_map={"": DEVICE}
    )


@torch.no_grad()
def scores(model, tokens):
    """Without the last token, as a worker runs it: 8-bit rounding depends on every row."""
    ids = torch.tensor([tokens], device=DEVICE)
    logits = model(input_ids=ids[:, :-1]).logits[0].float()
    return logits.log_softmax(1).gather(1, ids.T[1:])[:, 0].cpu()


@pytest.mark.extended
@pytest.mark.parametrize("bits", [4, 8])
def test_the_real_model_quantized_with_an_adapter_on_top(tmp_path, bits):
    config = lora(target_modules=["q_proj", "down_proj"])
    expected = save_adapter(tmp_path, quantized(SMOL, bits), config, noise=0.1)
    model = load(SMOL, bits=bits, quantizer="bitsandbytes", adapter=(f"a={tmp_path}",))
    assert model.facts["path"] == "paged"
    embedding, layers = 49152 * 576, 106e6  # weights of each
    assert model.facts["weight_bytes"] == pytest.approx(4 * embedding + layers * bits / 8, rel=0.02)

    tokens = model.tokenizer.encode("The capital of France is Paris, which lies on the Seine.")
    with expected.disable_adapter():
        bare = scores(expected, tokens)
    adapted = scores(expected, tokens)
    limit = {4: 0.05, 8: 0.25}[bits]  # activations are rounded too, so tiny differences grow
    assert (adapted - bare).abs().mean() > 2 * limit
    for name, wanted in (None, bare), ("a", adapted):
        found = logprobs(model.backend, tokens, adapter=adapter_named(model, name))
        assert (found - wanted).abs().mean() < limit
    [reply] = generate(model.backend, [Job(model.tokenizer.encode("one, two, three,"), 3)])
    assert model.tokenizer.decode(reply) == " four, five"


@pytest.mark.parametrize("bits", [4, 8])
def test_a_checkpoint_that_is_quantized_already(tmp_path, bits):
    # Sizes that the reference can run on every CPU: one 4-bit kernel needs multiples of 64.
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    dense = save_tiny(tmp_path / "dense", **sizes)
    expected = quantized(dense, bits)
    expected.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    found = logprobs(load(tmp_path).backend, TEXT)
    torch.testing.assert_close(
        found, logprobs(load(dense, bits=bits, quantizer="bitsandbytes").backend, TEXT)
    )
    assert (found - scores(expected, TEXT)).abs().mean() < 0.05
    with pytest.raises(StartupError, match="quantized already; leave out --bits"):
        load(tmp_path, bits=4)


def test_importing_bitsandbytes_cannot_fetch_a_kernel(tmp_path, monkeypatch):
    """The real one tries only on a CPU with AVX-512 BF16, so a stand-in tries here."""
    (tmp_path / "kernels.py").write_text("")
    (tmp_path / "bitsandbytes.py").write_text("import kernels")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "bitsandbytes", raising=False)
    before = sys.modules.get("kernels")
    with pytest.raises(ImportError, match="kernels"):
        import_bitsandbytes()
    assert sys.modules.get("kernels") is before


@pytest.mark.parametrize(
    ("family", "saved", "flag", "on_cpu"),
    [
        ("llama", "float32", None, "float32"),
        ("llama", "bfloat16", None, "bfloat16"),
        ("llama", "float16", None, "bfloat16"),
        ("llama", "float16", "auto", "float16"),
        ("llama", "float32", "fp16", "float16"),
        ("phi", "float32", "bf16", "bfloat16"),
        ("mamba", "bfloat16", "auto", "bfloat16"),
    ],
)
def test_types(tmp_path, caplog, family, saved, flag, on_cpu):
    folder = save_tiny(tmp_path, family, dtype=saved)
    model = load(folder, torch_dtype=flag)
    assert model.facts["dtype"] == (on_cpu if flag or DEVICE == "cpu" else "float16")
    assert (model.facts["path"] == "own cache") == (family == "mamba")
    assert "no usable cache" not in caplog.text
    error = logprobs(model.backend, TEXT) - reference_logprobs(reference(folder), TEXT)
    assert error.abs().mean() < 0.05


@pytest.mark.parametrize("family", ["llama", "mamba"])
@pytest.mark.parametrize("size", [pytest.param("1KB", marks=pytest.mark.extended), "300KB"])
def test_weights_beyond_max_memory_stay_on_disk(tmp_path, family, size):
    base = save_tiny(tmp_path / "base", family, num_hidden_layers=6)
    targets = "all-linear" if family == "llama" else ["in_proj"]
    expected = save_adapter(tmp_path / "a", base, lora(target_modules=targets))
    limits = {"max_memory": (size, f"cpu={size}"), "offload_folder": str(tmp_path / "disk")}
    model = load(base, adapter=(f"a={tmp_path}/a",), **limits)
    assert "disk" in model.facts["device"]
    assert_matches(model, "a", expected)
    assert generate(model.backend, [Job(TEXT, 6)]) == [reference_greedy(reference(base), TEXT, 6)]


@pytest.mark.parametrize("config", [lora(use_dora=True), peft.IA3Config()], ids=["dora", "ia3"])
def test_other_adapters_on_offloaded_weights_are_refused(tiny, tmp_path, config):
    save_adapter(tmp_path, tiny, config)
    with pytest.raises(StartupError, match="raise --max-memory"):
        load(tiny, adapter=(str(tmp_path),), max_memory=("1KB", "cpu=1KB"))


def test_a_limit_that_the_model_fits_costs_nothing(tiny):
    model = load(tiny, max_memory=("1GiB",))
    assert model.facts["path"].startswith("fused")
    assert_matches(model, None, reference(tiny))
    assert load(tiny, max_memory=("1GiB",), bits=4).facts["weight_bytes"] < 150_000


@pytest.mark.parametrize(
    ("device", "flags", "limits"),
    [
        ("auto", (), {0: 8, 1: 8, "cpu": 80}),
        ("auto", ("1=2GiB", "5GiB"), {0: 5, 1: 2, "cpu": 80}),
        ("auto", ("cuda:0=1GiB,cpu=3GiB",), {0: 1, 1: 8, "cpu": 3}),
        ("cuda:1", ("4GiB",), {1: 4, "cpu": 80}),
        ("cpu", ("4GiB",), {"cpu": 4}),
    ],
)
def test_limits_on_a_machine_with_two_gpus(monkeypatch, device, flags, limits):
    monkeypatch.setattr(devices, "why_unusable", lambda gpu: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (10 * GIB, 12 * GIB))
    monkeypatch.setattr(devices, "free_memory", lambda: 100 * GIB)
    settings = Settings(device=device, max_memory=flags)
    found = placement.placement(settings, devices.choose_device(settings))
    assert found["max_memory"] == {place: size * GIB for place, size in limits.items()}
