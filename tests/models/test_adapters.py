"""Adapters named at start-up, against PEFT itself."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from llmbus.engine.jobs import Job
from llmbus.protocol import RequestError, StartupError
from tests.support.adapters import (
    TEXT,
    adapter_named,
    assert_matches,
    fresh,
    lora,
    save_adapter,
    tokens_of,
)
from tests.support.models import (
    DEVICE,
    generate,
    load,
    logprobs,
    reference,
    reference_greedy,
    save_tiny,
    tiny_tokenizer,
)

KERNELS = ["torch", "auto"] if DEVICE == "cpu" else ["torch"]
PLAIN = {
    "every layer": {},
    "two projections": {"target_modules": ["k_proj", "up_proj"], "lora_dropout": 0.5},
    "a regex": {"target_modules": r".*\.1\..*(v|o|down)_proj"},
    "rslora": {"use_rslora": True, "r": 7},
    "patterns": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\.gate_proj": 30}},
    "some layers": {"target_modules": ["q_proj", "o_proj"], "layers_to_transform": [0]},
    "exclusions": {"exclude_modules": ["v_proj"], "init_lora_weights": "gaussian"},
}
THROUGH_PEFT = {
    "dora": lora(use_dora=True),
    "lora bias": lora(lora_bias=True),
    "embeddings": lora(target_modules=["embed_tokens", "lm_head", "q_proj"]),
    "whole modules": lora(modules_to_save=["lm_head", "input_layernorm"]),
    "some tokens": lora(trainable_token_indices=TEXT[:5]),
    "ia3": peft.IA3Config(task_type="CAUSAL_LM"),
    "lokr": peft.LoKrConfig(target_modules=["q_proj", "up_proj"]),
}
WHOLE_INPUT = {
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5),
    "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5),
    "activated": lora(alora_invocation_tokens=TEXT[20:22]),
}
CHANGING_THE_BASE = {
    "biases": lora(bias="all"),
    "pissa": lora(init_lora_weights="pissa"),
    "more layers": lora(layer_replication=[(0, 2), (1, 2)]),
}


@pytest.mark.parametrize("options", PLAIN)
def test_a_plain_lora_is_fused(tiny, tmp_path, options):
    default = save_adapter(tmp_path / "a", tiny, lora(**PLAIN[options]))
    other = save_adapter(tmp_path / "b", tiny, lora(target_modules=["v_proj", "up_proj"]), seed=2)
    for kernels in KERNELS:
        model = load(tiny, kernels=kernels, adapter=(f"{tmp_path}/a", f"b={tmp_path}/b"))
        assert model.facts["path"].startswith("fused")
        assert adapter_named(model, None) is None  # merged, so a step does no more work
        assert_matches(model, None, default)
        assert_matches(model, "b", other)
        assert_matches(model, "base", reference(tiny))
        assert_matches(load(tiny, kernels=kernels, adapter=(f"a={tmp_path}/a",)), "a", default)


@pytest.mark.parametrize("kind", THROUGH_PEFT)
def test_other_adapters_run_through_peft(tiny, tmp_path, kind):
    expected = save_adapter(tmp_path, tiny, THROUGH_PEFT[kind])
    model = load(tiny, adapter=(str(tmp_path),))
    assert model.facts["path"] == "paged"
    for name, wanted in (None, expected), ("base", reference(tiny)), (None, expected):
        assert_matches(model, name, wanted)


@pytest.mark.parametrize("kind", WHOLE_INPUT)
def test_adapters_that_read_the_whole_input(tiny, tmp_path, kind):
    expected = save_adapter(tmp_path, tiny, WHOLE_INPUT[kind], noise=0.5)
    model = load(tiny, adapter=(f"a={tmp_path}",))
    assert model.context == 4096 - (0 if kind == "activated" else 5)
    jobs = [Job(TEXT, 10, adapter=adapter_named(model, name)) for name in ("a", None)]
    wanted = [reference_greedy(each, TEXT, 10) for each in (expected, reference(tiny))]
    assert wanted[0] != wanted[1]
    assert generate(model.backend, jobs) == wanted


@pytest.mark.parametrize("kind", CHANGING_THE_BASE)
def test_an_adapter_that_changes_the_base_gets_the_worker_to_itself(tmp_path, kind):
    base = save_tiny(tmp_path / "base", attention_bias=True)
    expected = save_adapter(tmp_path / "a", base, CHANGING_THE_BASE[kind])
    model = load(base, adapter=(f"{tmp_path}/a",))
    assert_matches(model, None, expected)
    with pytest.raises(RequestError, match='no adapter "base"'):
        adapter_named(model, "base")
    with pytest.raises(StartupError, match="needs a worker of its own"):
        load(base, adapter=(f"a={tmp_path}/a",))


@pytest.mark.parametrize(
    ("family", "second", "path"),
    [
        ("llama", {}, "fused"),
        ("llama", {"use_dora": True, "modules_to_save": ["lm_head"]}, "paged"),
        pytest.param("gpt2", {"target_modules": ["c_attn"]}, "paged", marks=pytest.mark.extended),
        ("mamba", {"target_modules": ["in_proj"]}, "own cache"),
    ],
)
def test_a_mixed_batch(tmp_path, family, second, path):
    base = save_tiny(tmp_path / "base", family)
    first = {"target_modules": ["in_proj", "x_proj"]} if family == "mamba" else {}
    expected = {
        "a": save_adapter(tmp_path / "a", base, lora(**first), noise=0.2),
        "b": save_adapter(tmp_path / "b", base, lora(**second), seed=2, noise=0.2),
        None: reference(base),
    }
    model = load(base, adapter=(f"a={tmp_path}/a", f"b={tmp_path}/b"))
    assert model.facts["path"].startswith(path)
    asked = [(name, prompt) for prompt in (TEXT, tokens_of(5)) for name in ("b", None, "a")]
    wanted = [reference_greedy(expected[name], prompt, 12) for name, prompt in asked]
    assert len({tuple(tokens) for tokens in wanted}) == len(asked)
    jobs = [Job(prompt, 12, adapter=adapter_named(model, name)) for name, prompt in asked]
    assert generate(model.backend, jobs) == wanted


@pytest.mark.parametrize("kind", [peft.LoraConfig, peft.PromptTuningConfig])
def test_an_adapter_on_an_encoder_decoder(tmp_path, kind):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0}
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=259, **sizes))
    t5.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    options = {} if kind is peft.LoraConfig else {"num_virtual_tokens": 3}
    expected = save_adapter(tmp_path / "a", t5, kind(task_type="SEQ_2_SEQ_LM", **options), noise=1)
    model = load(tmp_path, adapter=(f"{tmp_path}/a",))
    ids = torch.tensor([TEXT])
    logits = expected(input_ids=ids[:, :1], labels=ids[:, 1:]).logits[0].detach()
    wanted = logits.log_softmax(1).gather(1, ids.T[1:])[:, 0]
    found = logprobs(model.backend, TEXT, adapter=adapter_named(model, None))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, 263),
        ({"target_modules": ["embed_tokens", "lm_head", "q_proj"]}, 263),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, 320),
        ({"trainable_token_indices": [259, 260, 261, 262]}, 263),
    ],
)
def test_an_adapter_with_four_added_tokens(tmp_path, options, rows, tied):
    base = save_tiny(tmp_path / "base", tie_word_embeddings=tied)
    tokenizer, grown = tiny_tokenizer(), fresh(base)
    tokenizer.add_tokens(["<north>", "<south>", "<east>", "<west>"])
    tokenizer.save_pretrained(tmp_path / "a")
    grown.resize_token_embeddings(rows, mean_resizing=False)
    expected = save_adapter(tmp_path / "a", grown, lora(**options))

    model = load(base, adapter=(f"{tmp_path}/a",))
    assert model.tokenizer.encode("<south><west>") == [260, 262]
    assert model.tokenizer.size == 263
    assert_matches(model, None, expected, [*TEXT, 260, 262, 5])
    with pytest.raises(StartupError, match=r"tokens that this worker lacks.*without a name"):
        load(base, adapter=(f"a={tmp_path}/a",))


def edit_weights(folder, edit):
    file = folder / "adapter_model.safetensors"
    save_file(edit({key: weight.clone() for key, weight in load_file(file).items()}), file)


def edit_config(folder, **options):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | options))


def renamed(old, new):
    return lambda weights: {key.replace(old, new): weight for key, weight in weights.items()}


MISFITS = {
    "another module": lambda a: edit_weights(a, renamed("q_proj", "query")),
    "another layer": lambda a: edit_weights(a, renamed("layers.1", "layers.7")),
    "another prefix": lambda a: edit_weights(a, renamed("base_model.model.", "transformer.")),
    "too few": lambda a: edit_weights(a, lambda w: {k: w[k] for k in w if "q_proj" not in k}),
    "one half": lambda a: edit_weights(a, lambda w: {k: w[k] for k in w if "lora_B" not in k}),
    "another rank": lambda a: edit_config(a, r=5),
    "untargeted": lambda a: edit_config(a, target_modules=["q_proj"]),
}


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("damage", MISFITS)
def test_weights_that_match_nothing_are_an_error(tiny, tmp_path, damage, use_dora):
    save_adapter(tmp_path, tiny, lora(use_dora=use_dora))
    MISFITS[damage](tmp_path)
    with pytest.raises(StartupError, match=f"does not fit this model: .*trained on \\({tiny}\\)$"):
        load(tiny, adapter=(str(tmp_path),))


DAMAGE = {
    "lacks adapter_config.json": lambda a: (a / "adapter_config.json").unlink(),
    "not JSON": lambda a: (a / "adapter_config.json").write_text("{"),
    "known peft_type": lambda a: edit_config(a, peft_type="NEW"),
    "lacks its option use_magic": lambda a: edit_config(a, use_magic=True),
    "lora_alpha .* must be a number": lambda a: edit_config(a, lora_alpha="8"),
    "cut short": lambda a: (a / "adapter_model.safetensors").write_bytes(b"\x40"),
    "holds no weights": lambda a: edit_weights(a, lambda w: {}),
    "NaN": lambda a: edit_weights(a, lambda w: {k: w[k] * torch.nan for k in w}),
    "no such folder": shutil.rmtree,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_files_are_named(tiny, tmp_path, message):
    save_adapter(tmp_path, tiny)
    DAMAGE[message](tmp_path)
    with pytest.raises(StartupError, match=f"cannot load adapter {tmp_path}: .*{message}"):
        load(tiny, adapter=(str(tmp_path),))


def test_files_of_an_old_peft_and_options_of_a_newer_one(tiny, tmp_path):
    expected = save_adapter(tmp_path, tiny)
    file = tmp_path / "adapter_model.safetensors"
    torch.save(load_file(file), tmp_path / "adapter_model.bin")
    file.unlink()
    edit_config(tmp_path, merge_weights=True, enable_lora=None, use_magic=False)
    assert_matches(load(tiny, adapter=(str(tmp_path),)), None, expected)


def test_two_kinds_of_adapter_cannot_share_a_worker(tiny, tmp_path):
    save_adapter(tmp_path / "a", tiny)
    save_adapter(tmp_path / "b", tiny, peft.IA3Config(task_type="CAUSAL_LM"))
    with pytest.raises(StartupError, match="cannot run IA3 beside LORA; use two workers"):
        load(tiny, adapter=(f"a={tmp_path}/a", f"b={tmp_path}/b"))


@pytest.mark.parametrize("flags", [("x", "y"), ("a=x", "a=y"), ("base=x",)])
def test_each_adapter_needs_its_own_name(tiny, flags):
    with pytest.raises(StartupError, match="write --adapter OTHER_NAME="):
        load(tiny, adapter=flags)
