"""The fused decoder on files that llama.cpp's own converter and quantizer wrote."""

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.quality import WINDOW, as_served, divergence, in_fp32
from llmbus.model_files.gguf.file import read_gguf
from tests.backends.converted import converted, quantized
from tests.backends.prepare import MODELS, ROOT, SMOL
from tests.support.adapters import assert_matches, save_adapter, tokens_of
from tests.support.families import SCALED, TEXT_MODELS, fresh_reference
from tests.support.models import load, logprobs, reference_logprobs

BOTH = "native", "llamacpp"
# llama.cpp cannot convert or run these.
UNCONVERTIBLE = "ministral", "biases", "qwen3-moe-mixed", "gemma4-12b"
FAMILIES = [name for name in TEXT_MODELS if name not in UNCONVERTIBLE]
FAMILIES += ["gemma4-12b-vl", "mistral3", "qwen2.5-vl", "qwen3-vl", "qwen3-moe-vl"]
# llama.cpp lacks these windows, and always rounds the ends of YaRN's ramp.
FOR_LLAMA_CPP = {"mistral": {"sliding_window": None}, "qwen2": {"use_sliding_window": False}}
FOR_LLAMA_CPP["gpt-oss"] = {"rope_parameters": SCALED | {"rope_type": "yarn", "truncate": True}}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
WIDE |= {"initializer_range": 0.05}
LONG_TEXT = tokens_of(90)  # past each window and original context


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("wide"), "llama3-rope", **WIDE, rope_parameters=None)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_converted_family_equals_its_checkpoint_and_llama_cpp(tmp_path, name):
    file = converted(tmp_path, name, **FOR_LLAMA_CPP.get(name, {}))
    found = logprobs(load(file, backend="native", device="cpu").backend, LONG_TEXT)
    expected = reference_logprobs(fresh_reference(tmp_path), LONG_TEXT)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert (found - in_llama_cpp(file)).abs().mean() < 0.01  # it keeps keys and values in fp16


def test_a_file_of_gpt_oss_keeps_the_unrounded_ramp_of_its_checkpoint(tmp_path):
    model = load(converted(tmp_path, "gpt-oss"), backend="native", device="cpu")
    expected = reference_logprobs(fresh_reference(tmp_path), LONG_TEXT)
    torch.testing.assert_close(logprobs(model.backend, LONG_TEXT), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "name", ["qwen3.5-moe", "gemma4-e", "gemma4-moe", "lfm2-moe", "qwen3-next", "nemotron-moe"]
)
def test_a_quantized_family_is_as_near_to_its_values_as_in_llama_cpp(tmp_path, name):
    sizes = WIDE | {"intermediate_size": ...} if name == "qwen3.5-moe" else WIDE
    whole = converted(tmp_path, name, **sizes)
    for file in quantized(whole, "Q8_0"), quantized(whole, "Q4_K_M"):
        exact = in_llama_cpp(quantized(file, "F32"))
        model = load(file, backend="native", device="cpu", torch_dtype=None)
        found = logprobs(model.backend, LONG_TEXT), in_llama_cpp(file)
        # Medians, since rounding gives a few tokens other experts.
        ours, theirs = ((each - exact).abs().median() for each in found)
        assert ours < 2 * theirs < 0.5


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "granite4-micro"])
def test_an_adapter_on_a_file_whose_rows_were_reordered_or_split(tmp_path, name):
    file = converted(tmp_path / "base", name)
    expected = save_adapter(tmp_path / "lora", fresh_reference(tmp_path / "base"))
    model = load(file, backend="native", device="cpu", adapter=(f"a={tmp_path}/lora",))
    assert_matches(model, "a", expected)


def in_llama_cpp(file):
    model = load(file, backend="llamacpp", torch_dtype=None, device="cpu", max_context=256)
    return logprobs(model.backend, LONG_TEXT)


def distances(file):
    """Ours and llama.cpp's, from plain transformers on the file's own values."""
    text = (ROOT / "benchmarks/passages.txt").read_text()
    windows = [AutoTokenizer.from_pretrained(SMOL).encode(2 * text)[:WINDOW]]
    exact = in_fp32(windows, file.parent, gguf_file=file.name)
    found = (as_served(windows, file, backend=name, no_weight_cache=True) for name in BOTH)
    return [divergence(each, exact) for each, _ in found]


@pytest.mark.parametrize(
    ("kind", "types"),
    [
        ("Q4_K_M", {"Q4_K", "Q6_K"}),
        ("Q5_K_M", {"Q5_K"}),
        ("Q2_K", {"Q2_K", "Q3_K"}),
        ("IQ4_XS", {"IQ4_XS"}),
        ("IQ3_M", {"IQ3_S"}),
    ],
)
def test_k_types_are_as_near_to_their_values_as_in_llama_cpp(wide, kind, types):
    file = quantized(wide, kind)
    assert types <= {tensor.type for tensor in read_gguf(file).tensors.values()}
    ours, theirs = distances(file)
    assert ours < theirs < 0.01


def test_a_real_model_is_as_near_to_its_values_as_in_llama_cpp():
    ours, theirs = distances(MODELS / "smol-q8_0.gguf")
    assert ours < 1.15 * theirs < 0.01  # both round activations alike, so chance decides


@pytest.mark.parametrize(
    "flags", [{"gpu_layers": 0}, {"adapter": (f"{MODELS}/lora/adapter.gguf",)}]
)
def test_what_only_llama_cpp_has_chooses_it(flags):
    model = load(MODELS / "smol-q8_0.gguf", torch_dtype=None, max_context=256, **flags)
    assert model.facts["backend"] == "llamacpp"
