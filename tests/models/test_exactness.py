"""A checkpoint is served as it is, or refused."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from llmbus.backends.native import packing
from llmbus.engine.jobs import Job
from llmbus.model_files import digests, generation_config
from llmbus.model_files.tokenizer import without_weights
from llmbus.protocol import StartupError
from tests.support.adapters import TEXT, assert_matches, fresh
from tests.support.families import fresh_reference, save_family
from tests.support.gguf_models import save_gguf
from tests.support.gguf_vocabulary import random_texts
from tests.support.models import SMOL, generate, load, reference, save_random, save_tiny

STEPS = "Steps:\n\n1. Count   42 crates"
GENERATING = {"native": {"backend": "native"}, "transformers": {"backend": "transformers"}}
POOLING = {f"{name} pooling": flags | {"task": "embed"} for name, flags in GENERATING.items()}
WAYS = GENERATING | POOLING


@pytest.fixture
def copy(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


def edit_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def edit_tensors(folder, change):
    file = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | change(tensors), file, {"format": "pt"})


@pytest.fixture(scope="module")
def with_smols_tokenizer(tmp_path_factory):
    folder = Path(save_tiny(tmp_path_factory.mktemp("smol"), vocab_size=49152))
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(hf_hub_download(SMOL, name), folder / name)
    return folder


@pytest.mark.parametrize("way", WAYS)
def test_the_ids_are_those_of_tokenizer_json(with_smols_tokenizer, way):
    expected = tokenizers.Tokenizer.from_file(str(with_smols_tokenizer / "tokenizer.json"))
    model = load(with_smols_tokenizer, **WAYS[way])
    assert len(model.tokenizer.encode(STEPS)) == 11
    for text in STEPS, *random_texts(200, ["<|im_start|>", "<|im_end|>"]):
        assert model.tokenizer.encode(text) == expected.encode(text).ids
    if way in GENERATING:
        earlier = transformers.AutoTokenizer.from_pretrained(with_smols_tokenizer).encode(STEPS)
        assert model.auto_tokenizer().encode(STEPS) == earlier
        assert len(earlier) == 13


def test_an_encoders_rules_are_the_files_and_the_config_may_add_tokens(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "cat", "Cat"]
    cased = transformers.BertTokenizer({w: i for i, w in enumerate(words)}, do_lower_case=False)
    cased.save_pretrained(tmp_path)
    transformers.BertConfig().save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", do_lower_case=True, extra_special_tokens=["<x>"])
    tokenizer = without_weights.load_tokenizer(str(tmp_path))
    assert tokenizer.encode("Cat cat<x>") == [8, 7, 9]
    assert (tokenizer.prefix, tokenizer.suffix, tokenizer.special_tokens["<x>"]) == ([2], [3], 9)


def test_an_added_word_outside_ascii_keeps_its_letters(copy):
    source = transformers.AutoTokenizer.from_pretrained(copy)
    source.add_tokens(["für"])
    source.save_pretrained(copy)
    tokenizer = without_weights.load_tokenizer(str(copy))
    assert tokenizer.encode("für") == [259]
    assert tokenizer.decode(tokenizer.encode("süß für 東")) == "süß für 東"


@pytest.mark.parametrize("way", GENERATING)
def test_every_end_token_counts_wherever_it_is_stated(tmp_path, way):
    save_family(tmp_path, "qwen3-vl", eos_token_id=[1, 70])
    generation = tmp_path / "generation_config.json"
    generation.unlink()
    assert load(tmp_path, **WAYS[way]).tokenizer.eos_ids == {1, 2, 70}
    generation.write_text('{"top_k": 20}')
    assert load(tmp_path, **WAYS[way]).tokenizer.eos_ids == {1, 2, 70}
    generation.write_text('{"eos_token_id": 0}')  # which overrules a letter, but no special token
    assert load(tmp_path, **WAYS[way]).tokenizer.eos_ids == {0, 1, 2}


@pytest.mark.parametrize("way", GENERATING)
def test_suppressed_tokens_of_a_checkpoint(copy, way):
    assert load(copy, **WAYS[way]).suppressed_ids == set()
    edit_json(copy / "generation_config.json", suppress_tokens=[5, 258, 9999])
    assert load(copy, **WAYS[way]).suppressed_ids == {5, 258}
    edit_json(copy / "generation_config.json", suppress_tokens="5")
    with pytest.raises(StartupError, match="suppress_tokens is not a list of token ids"):
        load(copy, **WAYS[way])


def test_suppressed_tokens_of_a_gguf_file_beside_a_config(tiny, tmp_path):
    def suppress(writer):
        writer.add_array("tokenizer.ggml.suppress_tokens", [7, -1, 40])

    path = save_gguf(tmp_path / "m.gguf", tiny, "F32", edit=suppress)
    shutil.copy(Path(tiny, "config.json"), tmp_path)
    model = load(tmp_path)
    assert model.suppressed_ids == generation_config.suppressed_in_gguf(path, 259) == {7, 40}
    assert model.auto_tokenizer is None
    assert model.digest == load(path).digest
    assert_matches(model, None, reference(tiny))


def in_fp8(tensors):
    name = "model.layers.0.mlp.up_proj.weight"
    scale = tensors[name].abs().max() / 448
    return {name: (tensors[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}


@pytest.mark.parametrize("task", ["generate", "embed"])
def test_what_transformers_would_misread_is_refused_by_name(copy, task):
    edit_tensors(copy, in_fp8)
    with pytest.raises(StartupError, match=r"tensor \S*layers.0.mlp.up_proj.weight_scale"):
        load(copy, task=task)
    (copy / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    with pytest.raises(StartupError, match="quantized by modelopt, as its hf_quant_config"):
        load(copy, task=task, backend="transformers")
    stated = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    edit_json(copy / "config.json", quantization_config=stated)
    with pytest.raises(StartupError, match="quantized by modelopt, which transformers cannot run"):
        load(copy, task=task)


@pytest.mark.parametrize(
    ("family", "name", "dtype"),
    [
        ("llama", "model.layers.1.self_attn.o_proj.bias", torch.float32),
        ("llama", "model.layers.2.input_layernorm.weight", torch.float32),
        ("llama", "lm_head.weight_scale", torch.int8),
        ("bloom", "transformer.h.0.mlp.smoothing", torch.float32),
    ],
)
def test_an_unknown_tensor_is_refused(tmp_path, family, name, dtype):
    save_tiny(tmp_path, family, tie_word_embeddings=True)
    edit_tensors(tmp_path, lambda _: {name: torch.ones(48, dtype=dtype)})
    with pytest.raises(StartupError, match=f"has the tensor {name}, which"):
        load(tmp_path)


@pytest.mark.parametrize("backend", GENERATING)
def test_an_encoder_leaves_out_another_tasks_head_and_nothing_else(tmp_path, backend):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=259, num_hidden_layers=1, **sizes)
    save_random(tmp_path, transformers.AutoModelForPreTraining, config)
    assert load(tmp_path, backend=backend).facts["backend"] == backend
    name = "encoder.layer.0.output.dense.input_scale"
    edit_tensors(tmp_path, lambda _: {f"bert.{name}": torch.ones(1)})
    with pytest.raises(StartupError, match=name):
        load(tmp_path, backend=backend)


@pytest.mark.parametrize("way", GENERATING)
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("biases", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("biases", "v_head.summary.weight"),
        ("qwen3.5-vl", "mtp.layers.0.mlp.up_proj.weight"),
        ("gemma4-e", "model.layers.3.self_attn.k_proj.weight"),
    ],
)
def test_a_tensor_that_changes_nothing_is_left_out(tmp_path, family, name, way):
    save_family(tmp_path, family)
    edit_tensors(tmp_path, lambda _: {name: torch.ones(4)})
    assert_matches(load(tmp_path, **WAYS[way]), None, fresh_reference(tmp_path))


def test_a_checkpoint_that_bitsandbytes_saved_loses_no_tensor(tiny, copy):
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True)
    load(tiny, bits=4, quantizer="bitsandbytes")  # which imports it without the hub
    loader = transformers.AutoModelForCausalLM
    loader.from_pretrained(tiny, quantization_config=bits).save_pretrained(copy)
    assert load(copy).facts["path"] == "paged"


def test_lfm2_is_fused_whatever_it_calls_its_mlp(tmp_path):
    save_family(tmp_path, "lfm2", block__name_mlp="parallel_mlp_merged")
    assert_matches(load(tmp_path, backend="native"), None, fresh(tmp_path))


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return Path(save_tiny(tmp_path_factory.mktemp("newer"), initializer_range=0.1))


def interrupt(monkeypatch, module, name, change, calls):
    """Makes the change ahead of each of these calls of a function."""
    function, numbers = getattr(module, name), iter(range(1, 10**6))

    def interrupted(*arguments):
        if next(numbers) in calls:
            change()
        return function(*arguments)

    monkeypatch.setattr(module, name, interrupted)


def rename_into_place(source, target):
    shutil.copyfile(source, target.with_name("incoming")).replace(target)


@pytest.mark.parametrize(
    ("way", "module", "function", "call"),
    [
        ("native", packing, "pack", 2),
        ("native", digests, "file_digest", 1),
        ("transformers", digests, "file_digest", 1),
    ],
)
def test_weights_that_are_replaced_during_a_start_are_not_mixed(
    copy, newer, monkeypatch, way, module, function, call
):
    def change():
        rename_into_place(newer / "model.safetensors", copy / "model.safetensors")

    interrupt(monkeypatch, module, function, change, [call])
    for _ in "first", "from the weight cache":
        model = load(copy, **WAYS[way])
        assert_matches(model, None, reference(str(newer)))
        assert model.digest == load(copy, no_weight_cache=True).digest


def test_a_link_that_moves_while_packing_leaves_no_mix_in_the_cache(
    tiny, newer, tmp_path, monkeypatch
):
    folders = {"old": tiny, "new": str(newer)}
    files = {name: save_gguf(tmp_path / name, folders[name], "F32") for name in folders}
    link = tmp_path / "current.gguf"

    def point_to(name):
        (tmp_path / "next").symlink_to(files[name])
        (tmp_path / "next").replace(link)

    point_to("old")
    interrupt(monkeypatch, packing, "pack", lambda: point_to("new"), [2])
    assert_matches(load(link), None, reference(folders["new"]))
    point_to("old")
    assert_matches(load(link), None, reference(tiny))


def test_files_that_keep_changing_end_the_start(copy, monkeypatch):
    file = copy / "model.safetensors"
    interrupt(monkeypatch, digests, "file_digest", lambda: rename_into_place(file, file), range(99))
    with pytest.raises(StartupError, match=r"model\.safetensors changed while it was being read"):
        load(copy)


@pytest.mark.parametrize("way", GENERATING)
def test_a_file_that_is_overwritten_leaves_the_loaded_weights_alone(tiny, copy, newer, way):
    model = load(copy, **WAYS[way])
    shutil.copyfile(newer / "model.safetensors", copy / "model.safetensors")
    assert_matches(model, None, reference(tiny))


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("part", ["k_proj", "v_proj"])
def test_keys_and_values_beyond_fp16_fail_their_request(copy, kernels, part):
    name = f"model.layers.1.self_attn.{part}.weight"
    edit_tensors(copy, lambda tensors: {name: tensors[name] * 6e4})
    flags = {"bits": 8, "quantizer": "native", "kernels": kernels, "device": "cpu"}
    backend = load(copy, torch_dtype="fp16", **flags).backend
    backend.add(Job(TEXT, 1))
    [output] = backend.step()
    assert "--torch-dtype bf16" in output.error.message
    [tokens] = generate(load(copy, torch_dtype="bf16", **flags).backend, [Job(TEXT, 1)])
    assert len(tokens) == 1
