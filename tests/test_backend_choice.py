"""Which back end serves a model, and what is said when it cannot."""

import sys

import pytest

from llmbus.backends.choose import fallback_backend, load_model
from llmbus.protocol import StartupError
from llmbus.settings import Settings


@pytest.mark.parametrize(
    ("model", "backend"),
    [
        ("owner/name", "transformers"),
        ("gguf-fan/name", "transformers"),
        ("owner/name-GGUF", "llamacpp"),
        ("owner/name:Q4_K_M", "llamacpp"),
        ("owner/name/file.gguf", "llamacpp"),
    ],
)
def test_a_name_decides(model, backend):
    assert fallback_backend(Settings(model=model)) == backend


def test_a_checkpoint_wins_over_a_gguf_file_beside_it(tmp_path):
    (tmp_path / "model.gguf").touch()
    assert fallback_backend(Settings(model=str(tmp_path))) == "llamacpp"
    (tmp_path / "config.json").touch()
    assert fallback_backend(Settings(model=str(tmp_path))) == "llamacpp"
    (tmp_path / "model.safetensors").touch()
    assert fallback_backend(Settings(model=str(tmp_path))) == "transformers"


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"gpu_layers": 0}, "--gpu-layers"),
        ({"backend": "llamacpp", "bits": 4}, "--bits"),
        ({"backend": "vllm", "time_slice": 1.0}, "--time-slice"),
    ],
)
def test_another_back_ends_flag_is_refused(settings, flag):
    with pytest.raises(StartupError, match=f"has no {flag}"):
        load_model(Settings(**settings))


@pytest.mark.parametrize(("backend", "package"), [("llamacpp", "llama_cpp"), ("vllm", "vllm")])
def test_a_missing_extra_names_its_install_command(monkeypatch, backend, package):

    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"llmbus.backends.{backend}.loading", raising=False)
    with pytest.raises(StartupError, match=rf"needs {package}: pip install '.*\[{backend}\]'"):
        load_model(Settings(backend=backend))
