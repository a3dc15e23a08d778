"""Where a model goes on a machine with several GPUs."""

import pytest
import torch
import transformers

from benchmarks.random_models import SHAPES
from llmbus.backends.native import loading
from llmbus.backends.transformers.weights import load_weights
from llmbus.engine.jobs import Job
from llmbus.execution.devices import choose_device
from llmbus.protocol.errors import NotFused
from llmbus.settings import Settings
from tests.support.gguf_models import save_gguf
from tests.support.models import generate, load, reference, reference_greedy, save_tiny
from tests.support.stand_in import GIB

MIB = 1 << 20
FLAGS = {"device": "auto", "kernels": "torch"}


def with_free(stand_in, *free):
    gpus = stand_in(gpus=len(free), memory=max(free))
    gpus.used.update({gpu: gpus.memory - size for gpu, size in enumerate(free)})
    return gpus


def test_a_model_that_fits_runs_fused_on_the_freest_gpu(stand_in, tiny):
    expected = reference_greedy(reference(tiny), [5, 6], 3)
    gpus = with_free(stand_in, 20 * MIB, 40 * MIB, 30 * MIB)
    before = gpus.used.copy()
    model = load(tiny, **FLAGS)
    assert (model.facts["path"], model.facts["device"]) == ("fused/torch", "cuda:1")
    assert generate(model.backend, [Job([5, 6], 3)]) == [expected]
    assert list(gpus.used - before) == [1]


@pytest.mark.extended
def test_a_gguf_file_runs_on_the_freest_gpu(stand_in, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    file = save_gguf(tmp_path / "m.gguf", save_tiny(tmp_path, **sizes), "Q8_0")
    with_free(stand_in, 1000, 40 * MIB)
    assert load(file, device="auto").facts["device"] == "cuda:1"


@pytest.mark.parametrize(
    ("limits", "chosen"), [((), 1), (("5MiB",), 1), (("1=5MiB",), 2), (("0=1GiB",), 1)]
)
def test_the_gpu_with_the_most_room_is_chosen(stand_in, limits, chosen):
    with_free(stand_in, 20 * MIB, 40 * MIB, 30 * MIB, 30 * MIB)
    assert choose_device(Settings(max_memory=limits)).index == chosen
    assert choose_device(Settings(device="cuda")).index == 0


def test_gpus_that_cannot_be_used_are_passed_over(stand_in, monkeypatch):
    def free_unless_busy(gpu):
        if gpu == 0:
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
        return free(gpu)

    def no_kernels_for_the_second(size):
        if gpus.target == 1:
            raise RuntimeError("CUDA error: no kernel image is available")

    gpus = with_free(stand_in, 40 * MIB, 30 * MIB, 20 * MIB)
    free, gpus.on_allocation = torch.cuda.mem_get_info, no_kernels_for_the_second
    monkeypatch.setattr(torch.cuda, "mem_get_info", free_unless_busy)
    assert choose_device(Settings()).index == 2


@pytest.mark.parametrize(
    ("free", "flags"),
    [
        (100_000, {}),
        (40 * MIB, {"max_memory": ("100KB",)}),
        (40 * MIB, {"max_memory": ("0=1GiB", "1=1GiB")}),
        (40 * MIB, {"cache_memory": 39 * MIB}),
    ],
)
def test_the_fused_decoder_leaves_a_model_that_needs_several(stand_in, tiny, free, flags):
    with_free(stand_in, free, free)
    with pytest.raises(NotFused, match=r"several GPUs.*--backend vllm"):
        loading.load(Settings(model=tiny, **FLAGS, **flags))


class Placed(Exception):
    pass


class ConfigOnly(transformers.AutoModelForCausalLM):
    @classmethod
    def from_pretrained(cls, name, **options):
        raise Placed(options["device_map"])


# Qwen3-8B takes 15.3 GiB in 16 bits. Its embeddings and its head, which are never quantized, take
# 2.3 GiB of that, so it takes 9.0 GiB in 8 bits and 5.8 GiB in 4.
@pytest.mark.parametrize(
    ("gibibytes", "flags", "stated", "stays"),
    [
        (20, {}, None, True),
        (18, {}, None, False),
        (12, {"bits": 8}, None, True),
        (11, {"bits": 8}, None, False),
        (8, {"bits": 4}, None, True),
        (7, {"bits": 4}, None, False),
        (8, {}, {"quant_method": "gptq", "bits": 4}, True),
        (8, {}, {"load_in_4bit": True}, True),
        (18, {}, {"quant_method": "fp8"}, False),
        (24, {"cache_memory": 6 * GIB}, None, True),
        (24, {"cache_memory": 8 * GIB}, None, False),
        (24, {"max_memory": ("16GiB",)}, None, True),
        (24, {"max_memory": ("1=20GiB,cpu=1GiB",)}, None, False),
    ],
)
def test_transformers_decides_from_the_config(stand_in, tmp_path, gibibytes, flags, stated, stays):
    config = transformers.AutoConfig.for_model(**SHAPES["Qwen3-8B"])
    config.update({"quantization_config": stated} if stated else {})
    with_free(stand_in, 4 * GIB, gibibytes * GIB)
    settings = Settings(model=str(tmp_path), **flags)
    with pytest.raises(Placed) as placed:
        load_weights(settings, ConfigOnly, config, choose_device(settings), torch.float16)
    assert placed.value.args[0] == ({"": torch.device("cuda:1")} if stays else "auto")
