"""Which checkpoints the fused decoder takes, and which it leaves to a model's own forward."""

import json
import logging
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from llmbus.engine.jobs import Job
from llmbus.protocol import StartupError
from tests.support.adapters import assert_matches, fresh, tokens_of
from tests.support.models import load, reference, run_jobs, save_tiny, tiny_tokenizer


def edit_config(folder, without=(), **fields):
    file = Path(folder, "config.json")
    config = {k: v for k, v in json.loads(file.read_text()).items() if k not in without}
    file.write_text(json.dumps(config | fields))


def is_fused(model):
    return model.facts["path"].startswith("fused")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"novel_scale": 2}, "novel_scale"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "default", "novel_base": 2}}, "novel_base"),
    ],
)
def test_a_field_that_the_family_does_not_know_moves_the_model_on(tmp_path, caplog, fields, cause):
    edit_config(save_tiny(tmp_path), **fields)
    with caplog.at_level(logging.INFO, "llmbus"):
        model = load(tmp_path)
    assert (model.facts["backend"], model.facts["path"]) == ("transformers", "paged")
    assert cause in caplog.text
    assert_matches(model, None, fresh(tmp_path))


def test_attention_that_is_not_causal_is_not_taken_for_causal(tiny, tmp_path):
    edit_config(save_tiny(tmp_path), is_causal=False)
    model, ids = load(tmp_path), torch.tensor([tokens_of(9)])
    assert model.facts["path"] == "own cache"
    expected = fresh(tmp_path)(ids).logits[0, -1]
    assert not torch.allclose(expected, reference(tiny)(ids).logits[0, -1], atol=0.01)
    [[output]] = run_jobs(model.backend, [Job(ids[0].tolist(), 1, logprobs=0)])
    assert output.scores[0].logprob == pytest.approx(expected.log_softmax(0).max().item(), abs=1e-4)


def test_a_config_as_older_tools_saved_it_stays_fused(tmp_path):
    older = {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}, "novel": None}
    older |= {"_name_or_path": "x", "unsloth_version": "2025", "torch_dtype": "float32"}
    edit_config(save_tiny(tmp_path), without=["rope_parameters", "head_dim", "mlp_bias"], **older)
    model = load(tmp_path)
    assert is_fused(model)
    assert_matches(model, None, fresh(tmp_path))


def test_the_type_follows_the_path_that_is_really_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    folder = save_tiny(tmp_path, dtype="bfloat16")
    assert load(folder, torch_dtype=None, device="cpu").facts["dtype"] == "bfloat16"
    edit_config(folder, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    assert load(folder, torch_dtype=None, device="cpu").facts["dtype"] == "float32"


@pytest.mark.parametrize(
    "flags", [{"kernels": "portable"}, {"backend": "native"}, {"quantizer": "native", "bits": 8}]
)
def test_a_flag_that_asks_for_the_fused_decoder_gets_it_or_an_error(tiny, tmp_path, flags):
    assert is_fused(load(tiny, device="cpu", **flags))
    with pytest.raises(StartupError, match=r"cannot run .* lacks the gpt2 family; leave out"):
        load(save_tiny(tmp_path, "gpt2"), device="cpu", **flags)


def test_naming_transformers_runs_the_models_own_forward(tiny):
    model = load(tiny, backend="transformers")
    assert (model.facts["backend"], model.facts["path"]) == ("transformers", "paged")
    assert_matches(model, None, reference(tiny))
    with pytest.raises(StartupError, match="runs none of llmbus's own kernels; leave out"):
        load(tiny, backend="transformers", kernels="portable")
    with pytest.raises(StartupError, match="reads no GGUF file; leave out --backend"):
        load("owner/name-GGUF", backend="transformers")


def test_bits_fall_back_on_bitsandbytes(tiny, tmp_path):
    assert load(save_tiny(tmp_path, "phi"), bits=8).facts["path"] == "paged"
    assert load(tiny, bits=8, quantizer="bitsandbytes").facts["path"] == "paged"
    with pytest.raises(StartupError, match="--quantizer needs --bits"):
        load(tiny, quantizer="native")


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_yarn_extends_the_context(tmp_path, family):
    folder = save_tiny(tmp_path, family, max_position_embeddings=64, head_dim=8)
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    edit_config(folder, without=["rope_parameters"], rope_scaling=yarn)
    assert load(folder).context == 64
    model = load(folder, max_context=256)
    assert (model.context, is_fused(model)) == (256, family == "qwen2")
    assert_matches(model, None, fresh(folder), tokens_of(250))
    with pytest.raises(StartupError, match="at most 256"):
        load(folder, max_context=257)


def in_shards(model, folder):
    model.save_pretrained(folder, max_shard_size="50KB")


def pickled(model, folder):
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def without_its_head(model, folder):
    model.model.save_pretrained(folder)


def with_a_head_trained_apart(model, folder):
    model.save_pretrained(folder)
    weights = {key: w.clone() for key, w in load_file(folder / "model.safetensors").items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["lm_head.weight"][-2:] += 1  # as after training added tokens alone
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def whole_beside_old_shards(model, folder):
    in_shards(model, folder)
    weights = {key: 1.1 * w for key, w in model.state_dict().items() if key != "lm_head.weight"}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    "save",
    [in_shards, pickled, without_its_head, with_a_head_trained_apart, whole_beside_old_shards],
)
def test_checkpoints_as_people_save_them(tmp_path, save):
    folder = tmp_path / "saved"
    save(fresh(save_tiny(tmp_path / "base", tie_word_embeddings=True)), folder)
    tiny_tokenizer().save_pretrained(folder)
    model = load(folder)
    assert is_fused(model)
    assert_matches(model, None, fresh(folder))


def test_a_config_that_names_its_weights_gets_those(tmp_path):
    folder = save_tiny(tmp_path)
    tuned = {key: 1.1 * w for key, w in load_file(tmp_path / "model.safetensors").items()}
    save_file(tuned, tmp_path / "tuned.safetensors", {"format": "pt"})
    edit_config(folder, transformers_weights="tuned.safetensors")
    assert_matches(load(folder), None, fresh(folder))


def test_the_end_tokens_of_the_generation_config_count(tmp_path):
    save_tiny(tmp_path)
    transformers.GenerationConfig(eos_token_id=[0, 7]).save_pretrained(tmp_path)
    assert load(tmp_path).tokenizer.eos_ids == {0, 2, 7}


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_cut_off_file_is_named(tmp_path, name):
    save_tiny(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-100])
    with pytest.raises(StartupError, match=f"{name} is .*copy it again"):
        load(tmp_path)
