"""GGUF files on the fused decoder, against transformers on their dequantized weights."""

import sys

import gguf
import numpy as np
import pytest
import torch

from llmbus.backends.native import hardware
from llmbus.engine.jobs import Job
from llmbus.model_files.gguf.tensors import FORMAT_OF_TYPE
from llmbus.protocol import StartupError
from tests.support.adapters import TEXT, adapter_named, assert_matches, save_adapter
from tests.support.families import extended_except
from tests.support.gguf_models import dequantized, save_gguf
from tests.support.models import (
    generate,
    load,
    logprobs,
    reference,
    reference_greedy,
    reference_logprobs,
    save_tiny,
    tiny_tokenizer,
)

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows are whole blocks of any type."""
    return save_tiny(tmp_path_factory.mktemp("wide"), **WIDE, initializer_range=0.05)


@pytest.fixture
def without_llamacpp(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    monkeypatch.delitem(sys.modules, "llmbus.backends.llamacpp.loading", raising=False)


def load_file(path, **settings):
    return load(path, **{"torch_dtype": None, "device": "cpu"} | settings)


def distance(model, expected, adapter=None):
    found = logprobs(model.backend, TEXT, adapter=adapter_named(model, adapter))
    return (found - reference_logprobs(expected, TEXT)).abs().mean()


@pytest.mark.usefixtures("without_llamacpp")
@pytest.mark.parametrize(
    "kind", extended_except(FORMAT_OF_TYPE, "F16", "Q8_0", "Q4_K", "IQ4_XS", "IQ3_S", "IQ2_S")
)
def test_each_type_runs_with_its_own_values(wide, tmp_path, kind):
    path = save_gguf(tmp_path / "model.gguf", wide, kind)
    model, expected = load_file(path), dequantized(path)
    assert (model.facts["backend"], model.facts["path"][:5]) == ("native", "fused")
    assert distance(model, expected) < (0.01 if kind in ("F32", "F16", "BF16") else 0.02)
    assert distance(load_file(path, kernels="torch"), expected) < 0.03
    if "Q4" in kind:  # so the bound above can tell these weights from the checkpoint's
        assert distance(model, reference(wide)) > 0.06


def test_types_mixed_within_a_projection(wide, tmp_path):
    kinds = {"attn_q": "Q4_K", "attn_k": "F16", "attn_v": "Q6_K", "ffn_up": "Q5_0"}
    path = save_gguf(tmp_path / "m.gguf", wide, lambda n: kinds.get(n.split(".")[-2], "Q8_0"))
    assert distance(load_file(path), dequantized(path)) < 0.02


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
    ],
)
def test_each_family_in_fp32_equals_its_checkpoint(tmp_path, family, options):
    folder = save_tiny(tmp_path, family, **options)
    model = load_file(save_gguf(tmp_path / "m.gguf", folder, "F32"), torch_dtype="fp32")
    assert_matches(model, None, reference(folder))
    assert generate(model.backend, [Job(TEXT, 9)]) == [reference_greedy(reference(folder), TEXT, 9)]


def test_a_split_file_equals_the_whole_one(wide, tmp_path):
    (tmp_path / "parts").mkdir()
    save_gguf(tmp_path / "parts/m.gguf", wide, "Q4_0", split_max_tensors=8)
    assert len(list((tmp_path / "parts").iterdir())) == 3
    whole = load_file(save_gguf(tmp_path / "m.gguf", wide, "Q4_0"))
    parts = load_file(tmp_path / "parts")
    assert torch.equal(logprobs(parts.backend, TEXT), logprobs(whole.backend, TEXT))


def test_peft_adapters_share_a_batch(wide, tmp_path):
    path = save_gguf(tmp_path / "m.gguf", wide, "Q4_0")
    expected = {
        None: save_adapter(tmp_path / "a", dequantized(path)),
        "b": save_adapter(tmp_path / "b", dequantized(path), seed=2),
        "base": dequantized(path),
    }
    model = load_file(path, adapter=(f"{tmp_path}/a", f"b={tmp_path}/b"))
    for name in expected:
        for other, wanted in expected.items():
            assert (distance(model, wanted, name) < 0.03) == (name == other)
    jobs = [Job(TEXT[:9], 12, adapter=adapter_named(model, name)) for name in expected]
    assert generate(model.backend, jobs) == [generate(model.backend, [job])[0] for job in jobs]


def test_the_default_adapter_brings_its_template_and_its_end_token(wide, tmp_path):
    save_adapter(tmp_path / "a", wide)
    tokenizer = tiny_tokenizer("{{ messages[0].content }}{{ eos_token }}")
    tokenizer.eos_token = "<|im_start|>"
    tokenizer.save_pretrained(tmp_path / "a")
    path = save_gguf(tmp_path / "m.gguf", wide, "Q8_0")
    ours = load_file(path, adapter=(f"{tmp_path}/a",)).tokenizer
    chat = [{"role": "user", "content": "Hi"}]
    assert ours.render_chat(chat, None, prompt=True) == "Hi<|im_start|>"
    assert ours.eos_ids == load_file(path).tokenizer.eos_ids | {1}


@pytest.mark.usefixtures("without_llamacpp")
def test_another_adapter_or_too_little_memory_is_left_to_llamacpp(wide, tmp_path, monkeypatch):
    path = save_gguf(tmp_path / "m.gguf", wide, "Q8_0")
    (tmp_path / "lora").mkdir()
    monkeypatch.setattr(hardware, "free_memory", iter([1 << 40, 1000]).__next__)
    causes = {"PEFT": {"adapter": (f"{tmp_path}/lora",)}}
    for cause, settings in (causes | {"GiB are free": {}}).items():
        with pytest.raises(StartupError, match=rf"{cause}.*pip install '\.\[llamacpp\]'"):
            load_file(path, **settings)


def test_a_file_of_floats_can_be_quantized_and_one_of_integers_cannot(wide, tmp_path):
    model = load_file(save_gguf(tmp_path / "a.gguf", wide, "F32"), bits=8)
    same = load_file(wide, bits=8)
    assert torch.equal(logprobs(model.backend, TEXT), logprobs(same.backend, TEXT))
    with pytest.raises(StartupError, match="quantized already; leave out --bits"):
        load_file(save_gguf(tmp_path / "b.gguf", wide, "Q8_0"), bits=4)


UNKNOWN = {
    "the type I8": ("F32", lambda writer: writer.add_tensor("cls.weight", np.ones(4, "i1"))),
    "llama.attention.sliding_window": ("F32", lambda writer: writer.add_sliding_window(8)),
    "llama.expert_count": ("F32", lambda writer: writer.add_expert_count(8)),
    "is_causal": ("F32", lambda writer: writer.add_causal_attention(False)),
    "the tensor cls.weight": ("F32", lambda w: w.add_tensor("cls.weight", np.ones(4, "f4"))),
}


@pytest.mark.usefixtures("without_llamacpp")
@pytest.mark.parametrize("cause", UNKNOWN)
def test_what_it_does_not_know_needs_llamacpp(wide, tmp_path, cause):
    kind, edit = UNKNOWN[cause]
    path = save_gguf(tmp_path / "m.gguf", wide, kind, edit=edit)
    with pytest.raises(StartupError, match=rf"{cause}.*pip install '\.\[llamacpp\]'"):
        load_file(path)
    with pytest.raises(StartupError, match=f"{cause}.*leave out --backend"):
        load_file(path, backend="native")


def test_damaged_weights_are_named(wide, tmp_path):
    path = save_gguf(tmp_path / "m.gguf", wide, "Q8_0")
    content = bytearray(path.read_bytes())
    start = next(t for t in gguf.GGUFReader(path).tensors if "1.ffn_up" in t.name).data_offset
    content[start : start + 2] = np.float16("nan").tobytes()
    path.write_bytes(content)
    with pytest.raises(StartupError, match=r"layers\.1\.mlp\.up_proj holds NaN.*download"):
        load_file(path)
    path.write_bytes(content[:-100])
    with pytest.raises(StartupError, match=r"m\.gguf.*cut.*download"):
        load_file(path)
