"""A fingerprint changes with whatever decides the tokens, and with nothing else."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from llmbus.backends.choose import load_model
from llmbus.model_files import digests
from llmbus.settings import Settings
from tests.support.adapters import save_adapter
from tests.support.workers import thread_worker


@pytest.fixture(scope="module")
def fingerprint(server):
    def fingerprint(*flags):
        with thread_worker(server.url, *flags, load=load_model) as bus:
            return bus.ask(op="info")["info"]["fingerprint"]

    return fingerprint


@pytest.fixture(scope="module")
def usual(fingerprint, tiny):
    return fingerprint(tiny)


@pytest.fixture
def copy(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "elsewhere"))


def nudge_one_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][50, 20] += 0.01
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def swap_two_tokens(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def change_the_template(folder):
    template = folder / "chat_template.jinja"
    template.write_text(f"Be brief.{template.read_text()}")


def test_a_copy_elsewhere_with_other_limits_has_the_same(fingerprint, usual, copy):
    (copy / "README.md").write_text("notes")
    assert fingerprint(copy, "--max-batch", 3, "--served-model-name", "other") == usual


@pytest.mark.parametrize("change", [nudge_one_weight, swap_two_tokens, change_the_template])
def test_a_changed_file_changes_it(fingerprint, usual, copy, change, monkeypatch):
    monkeypatch.setattr(
        digests, "_CACHED_FROM_BYTES", 0
    )  # as for large files, whose digests are kept
    assert fingerprint(copy) == usual
    change(copy)
    assert fingerprint(copy) != usual


@pytest.mark.parametrize(
    "name",
    [
        "merges.txt",
        "added_tokens.json",
        "special_tokens_map.json",
        "additional_chat_templates/a.jinja",
    ],
)
def test_the_files_of_older_tokenizers_and_further_templates_count(tmp_path, name):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    found = set()
    for content in "ab":
        (tmp_path / name).write_text(content)
        found.add(digests.files_digest(Settings(model=str(tmp_path))))
    assert len(found) == 2


def test_quantization_template_and_adapter_change_it(fingerprint, usual, tiny, tmp_path):
    for seed in (1, 2):
        save_adapter(tmp_path / f"{seed}/final", tiny, seed=seed)
    others = [
        fingerprint(tiny, "--bits", 8),
        fingerprint(tiny, "--bits", 4),
        fingerprint(tiny, "--prompt-template", "raw"),
        fingerprint(tiny, "--system", "Be brief."),
        fingerprint(tiny, "--adapter", tmp_path / "1/final"),
        fingerprint(tiny, "--adapter", tmp_path / "2/final"),
    ]
    assert len({usual, *others}) == 7
