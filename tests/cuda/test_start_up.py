"""Which device, type and path a model gets on a machine with a GPU."""

import logging

import pytest
import torch

from llmbus.backends.native import hardware, loading
from llmbus.execution import devices
from llmbus.kernels.triton import rowwise
from llmbus.protocol import StartupError
from llmbus.protocol.errors import NotFused
from llmbus.settings import Settings
from tests.support.adapters import tokens_of
from tests.support.families import save_family
from tests.support.gguf_models import save_gguf
from tests.support.models import load, logprobs, save_tiny

FLAGS = {"device": "cuda", "kernels": "torch", "cache_memory": 1 << 20}


@pytest.mark.parametrize("asked", [None, "fp16"])
def test_a_family_that_overflows_in_fp16_gets_bf16(stand_in, tmp_path, tiny, asked):
    gemmas = save_family(tmp_path / "3", "gemma3-vl"), save_tiny(tmp_path / "2", "gemma2")
    gpus = stand_in()
    types = [load(each, **FLAGS, torch_dtype=asked).facts["dtype"] for each in (*gemmas, tiny)]
    assert types == ["bfloat16", "bfloat16", "float16"]
    gpus.major = 7
    with pytest.raises(
        StartupError, match=r"overflow in fp16.*has no bf16; use --torch-dtype fp32"
    ):
        load(gemmas[0], **FLAGS, torch_dtype=asked)
    assert load(gemmas[0], **FLAGS, torch_dtype="fp32").facts["dtype"] == "float32"


def test_cudnn_builds_no_plans(stand_in, tiny):
    torch.backends.cuda.enable_cudnn_sdp(True)
    stand_in()
    load(tiny, **FLAGS)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("built_for", "cure"), [(None, "has no CUDA"), ("13.0", "a driver for CUDA 13")]
)
def test_a_gpu_that_torch_does_not_see_is_reported(monkeypatch, tmp_path, caplog, built_for, cure):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    for driver, reported in (tmp_path / "absent", False), (tmp_path, True):
        monkeypatch.setattr(devices, "_NVIDIA_DRIVER", driver)
        with caplog.at_level(logging.WARNING):
            assert devices.choose_device(Settings()).type == "cpu"
        assert (cure in caplog.text) == reported
    with pytest.raises(StartupError, match=cure):
        devices.choose_device(Settings(device="cuda"))


def fail(size):
    raise RuntimeError("CUDA error: no kernel image is available\nfor execution on the device")


def test_a_gpu_that_torch_has_no_kernels_for(stand_in, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(devices, "_NVIDIA_DRIVER", tmp_path)
    stand_in().on_allocation = fail
    with pytest.raises(StartupError, match=r"cannot use cuda:0 .*no kernel image.*--device cpu"):
        devices.choose_device(Settings(device="cuda"))
    assert devices.choose_device(Settings()).type == "cpu"
    assert "no kernel image" in caplog.text


def test_a_kernel_that_leaves_the_gpu_unusable_names_the_flag(stand_in, tiny, monkeypatch):
    def stray(*_, **__):
        gpus.on_allocation = fail
        raise RuntimeError("an illegal memory access was encountered")

    gpus = stand_in()
    monkeypatch.setattr(rowwise, "norm_and_gate", stray)
    with pytest.raises(StartupError, match=r"illegal memory access.*use --kernels torch"):
        load(tiny, device="cuda")


def test_bits_mean_bitsandbytes_unless_the_quantizer_is_native(stand_in, tiny):
    stand_in()
    with pytest.raises(NotFused, match="means bitsandbytes"):
        loading.load(Settings(model=tiny, bits=4))
    assert load(tiny, **FLAGS, bits=4, quantizer="native").facts["dtype"] == "Q4_K"


@pytest.mark.extended
def test_a_gguf_file_runs_on_the_gpu_if_it_fits(stand_in, tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    file, text = save_gguf(tmp_path / "m.gguf", save_tiny(tmp_path, **sizes), "Q8_0"), tokens_of(9)
    flags = {"device": "auto", "torch_dtype": None, "cache_memory": 1 << 20}
    gpus = stand_in(gpus=2)
    on_gpu = load(file, **flags)
    assert (on_gpu.facts["path"], on_gpu.facts["device"]) == ("fused/triton", "cuda:0")
    found = logprobs(on_gpu.backend, text)

    assert load(file, **flags, kernels="portable").facts["device"] == "cpu"
    with monkeypatch.context() as patch:
        patch.setattr(rowwise, "norm_and_gate", None)
        assert load(file, **flags).facts["device"] == "cpu"
    gpus.memory, gpus.used[1] = gpus.used[0] + 50_000, gpus.used[0]
    on_cpu = load(file, **flags)
    assert on_cpu.facts["device"] == "cpu"
    torch.testing.assert_close(found, logprobs(on_cpu.backend, text), atol=0.1, rtol=0)

    monkeypatch.setattr(hardware, "_llamacpp_has_gpu", lambda: True)
    with pytest.raises(NotFused, match=r"llama\.cpp was built for a GPU"):
        loading.load(Settings(model=str(file), device="cuda:7"))
