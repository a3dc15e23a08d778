"""Builds what the contract suite needs, once: `python -m tests.backends.prepare`."""

import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_VERSION = re.search(r"llama-cpp-python==([\d.]+)", (ROOT / "pyproject.toml").read_text())[1]
VLLM_REQUIREMENTS = Path(__file__).with_name("vllm-requirements.txt")


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _processor():
    """llama.cpp is compiled for the processor at hand, and a cache may move to another."""
    info = Path("/proc/cpuinfo")
    flags = re.search(r"(?m)^(flags|Features).*", info.read_text() if info.exists() else "")
    return _digest(flags[0] if flags else platform.processor())


CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llmbus"
LLAMA_SOURCE = CACHE / f"llama-source-{LLAMA_VERSION}"
LLAMA_WHEEL = CACHE / f"llama-wheel-{LLAMA_VERSION}-{_processor()}"
VLLM_VENV = CACHE / f"vllm-{sys.implementation.cache_tag}-{_digest(VLLM_REQUIREMENTS.read_text())}"
VLLM_PYTHON = VLLM_VENV / "bin/python"
MODELS = CACHE / f"models-{LLAMA_VERSION}"
TINY_MODELS = CACHE / f"tiny-models-{LLAMA_VERSION}"
_UNPACKED = LLAMA_SOURCE / f"llama_cpp_python-{LLAMA_VERSION}"
LLAMA_CPP = _UNPACKED / "vendor/llama.cpp"


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


def pip(*arguments, python=sys.executable, **options):
    run(python, "-m", "pip", "-qq", "--disable-pip-version-check", *arguments, **options)


def once(folder, build):
    """A folder without the mark is what an interrupted build left."""
    if not (folder / ".complete").exists():
        print(f"building {folder}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        build(folder)
        (folder / ".complete").touch()


def fetch_llama(folder):
    wanted = f"llama-cpp-python=={LLAMA_VERSION}"
    pip("download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder, wanted)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    # Most of the build is a library for llama.cpp's own programs, which the package forces on.
    cmake = _UNPACKED / "CMakeLists.txt"
    cmake.write_text(cmake.read_text().replace("LLAMA_BUILD_COMMON ON", "LLAMA_BUILD_COMMON OFF"))


def compile_llama(folder):
    options = {"CMAKE_ARGS": "-DLLAVA_BUILD=OFF"}
    pip("wheel", "--no-deps", "--wheel-dir", folder, _UNPACKED, env=os.environ | options)


def install_vllm(folder):
    run(sys.executable, "-m", "venv", folder)
    pip("install", "--no-deps", "-r", VLLM_REQUIREMENTS, python=VLLM_PYTHON)


def convert_models(folder):
    from llmbus.model_files.hub import local_folder

    base = local_folder(SMOL, ["*.json", "*.txt", "model.safetensors"])
    save_lora(folder / "lora", json.loads((base / "config.json").read_text()))
    for kind in ("bf16", "q8_0"):
        convert("hf", base, kind, folder / f"smol-{kind}.gguf")
    convert("lora", folder / "lora", "f32", folder / "lora/adapter.gguf", "--base", base)


def convert_tiny_models(folder):
    """Random models whose caches are unlike Llama's: a sliding window, and a recurrent state."""
    from transformers import AutoTokenizer

    from tests.support.models import save_tiny

    tokenizer = AutoTokenizer.from_pretrained(SMOL)  # the converter knows only real tokenizers
    window = {"sliding_window": 16, "num_hidden_layers": 6, "head_dim": 32}
    window["query_pre_attn_scalar"] = window["head_dim"]
    state = {"hidden_size": 64, "intermediate_size": 128}
    for kind, sizes in {"gemma3_text": window, "mamba": state}.items():
        save_tiny(folder / kind, kind, vocab_size=len(tokenizer), **sizes)
        tokenizer.save_pretrained(folder / kind)
        convert("hf", folder / kind, "f32", folder / f"{kind}.gguf")


def convert(what, source, kind, target, *more, program=None):
    # The converters import sentencepiece, which vLLM's environment happens to have.
    program = program or LLAMA_CPP / f"convert_{what}_to_gguf.py"
    command = [VLLM_PYTHON, program, source, "--outtype", kind, "--outfile", target, *more]
    done = subprocess.run(command, cwd=LLAMA_CPP, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{done.stderr[-3000:]}\ncannot convert {source}")


def save_lora(folder, config):
    """A random one, strong enough to change every log-probability."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    width, rank, weights = config["hidden_size"], 8, {}
    for layer in range(config["num_hidden_layers"]):
        for module in ("q_proj", "o_proj"):
            name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            weights[f"{name}.lora_A.weight"] = 0.05 * torch.randn(rank, width)
            weights[f"{name}.lora_B.weight"] = 0.05 * torch.randn(width, rank)
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    about = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 12 * rank}
    about["target_modules"] = ["q_proj", "o_proj"]
    (folder / "adapter_config.json").write_text(json.dumps(about))


def install_llama():
    # A build that is there already, perhaps for a GPU, is the one to test.
    if not any(d.version == LLAMA_VERSION for d in distributions(name="llama-cpp-python")):
        once(LLAMA_WHEEL, compile_llama)
        pip("install", "-c", ROOT / "constraints.txt", *LLAMA_WHEEL.glob("*.whl"))


def main():
    once(LLAMA_SOURCE, fetch_llama)
    with ThreadPoolExecutor() as pool:  # one waits for the compiler, the other for downloads
        llama = pool.submit(install_llama)
        once(VLLM_VENV, install_vllm)
        once(MODELS, convert_models)
        once(TINY_MODELS, convert_tiny_models)
        llama.result()


if __name__ == "__main__":
    main()
