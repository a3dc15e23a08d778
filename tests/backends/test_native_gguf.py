"""The fused decoder on files that llama.cpp's own converter and quantizer wrote."""

import ctypes

import llama_cpp
import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.quality import WINDOW, as_served, divergence, in_fp32
from llmbus.backends.native.gguf_file import read_gguf
from tests.backends.prepare import MODELS, ROOT, SMOL, convert
from tests.support.adapters import TEXT
from tests.support.models import load, logprobs, reference, reference_logprobs, save_tiny

BOTH = "native", "llamacpp"
ORIGINAL = {"original_max_position_embeddings": 32, "factor": 8.0, "rope_theta": 10_000.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ORIGINAL
FAMILIES = {
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "mistral": ("mistral", {"sliding_window": None}),
    "yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn"} | ORIGINAL}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


def converted(folder, family, **options):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)  # the converter knows only real tokenizers
    save_tiny(folder, family, vocab_size=len(tokenizer), **options)
    tokenizer.save_pretrained(folder)
    convert("hf", folder, "f32", folder / "f32.gguf")
    return folder / "f32.gguf"


def quantized(source, kind):
    options, target = llama_cpp.llama_model_quantize_default_params(), source.with_stem(kind)
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)) == 0
    return target


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    sizes |= {"initializer_range": 0.05, "tie_word_embeddings": True}
    return converted(tmp_path_factory.mktemp("wide"), "llama", **sizes)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_converted_family_equals_its_checkpoint(tmp_path, name):
    family, options = FAMILIES[name]
    model = load(converted(tmp_path, family, **options), backend="native", device="cpu")
    expected = reference_logprobs(reference(str(tmp_path)), TEXT)
    torch.testing.assert_close(logprobs(model.backend, TEXT), expected, atol=1e-3, rtol=0)


def distances(file):
    """Ours and llama.cpp's, from plain transformers on the file's own values."""
    text = (ROOT / "benchmarks/passages.txt").read_text()
    windows = [AutoTokenizer.from_pretrained(SMOL).encode(2 * text)[:WINDOW]]
    exact = in_fp32(windows, file.parent, gguf_file=file.name)
    found = (as_served(windows, file, backend=name, no_weight_cache=True) for name in BOTH)
    return [divergence(each, exact) for each, _ in found]


@pytest.mark.parametrize(("kind", "types"), [("Q4_K_M", {"Q4_K", "Q6_K"}), ("Q5_K_M", {"Q5_K"})])
def test_k_types_are_as_near_to_their_values_as_in_llama_cpp(wide, kind, types):
    file = quantized(wide, kind)
    assert types <= {tensor.type for tensor in read_gguf(file).tensors.values()}
    ours, theirs = distances(file)
    assert ours < theirs < 0.01


def test_a_real_model_is_as_near_to_its_values_as_in_llama_cpp():
    ours, theirs = distances(MODELS / "smol-q8_0.gguf")
    assert ours < 1.15 * theirs < 0.01  # both round activations alike, so chance decides


def test_another_type_goes_to_llama_cpp(wide):
    model = load(quantized(wide, "Q2_K"), torch_dtype=None, device="cpu", max_context=256)
    assert model.facts["backend"] == "llamacpp"
    assert logprobs(model.backend, TEXT).isfinite().all()


@pytest.mark.parametrize(
    "flags", [{"gpu_layers": 0}, {"adapter": (f"{MODELS}/lora/adapter.gguf",)}]
)
def test_what_only_llama_cpp_has_chooses_it(flags):
    model = load(MODELS / "smol-q8_0.gguf", torch_dtype=None, max_context=256, **flags)
    assert model.facts["backend"] == "llamacpp"
