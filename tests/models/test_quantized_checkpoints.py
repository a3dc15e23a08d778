"""Checkpoints that other libraries quantized, against transformers on the values that they mean."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from llmbus.backends.transformers import weights
from llmbus.kernels.formats import Matrix, pack
from llmbus.model_files.quantized.schemes import scheme_of
from llmbus.model_files.safetensors import CheckpointFiles
from llmbus.protocol import StartupError
from llmbus.protocol.errors import NotFused
from llmbus.settings import Settings
from tests.support import vision
from tests.support.adapters import TEXT, adapter_named, assert_matches, fresh, save_adapter
from tests.support.families import extended_except, fresh_reference, save_family
from tests.support.models import load, logprobs, reference_logprobs, save_tiny
from tests.support.quantized_checkpoints import (
    AWQ,
    BY_ROW,
    BY_TENSOR,
    FLOAT,
    FP8,
    FP8_BLOCKS,
    GPTQ,
    PACKED,
    PROJECTIONS,
    VARIANTS,
    awq,
    compressed,
    fp8,
    gptq,
    pack_quantized,
    save_quantized,
    save_tensors,
    save_variant,
    state_quantization,
)
from tests.support.workers import thread_worker

pytestmark = pytest.mark.usefixtures("unrounded")

# Neither width is a multiple of 128, so the last block of each row and column is partial.
WIDE = {"hidden_size": 192, "intermediate_size": 328, "initializer_range": 0.05}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("source"), **WIDE)


def opened(folder):
    files = CheckpointFiles(Settings(model=str(folder)))
    return files, files.open(lambda name: name)


def only(folder, tensors, stated, **config):
    """A checkpoint of these tensors alone."""
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    state_quantization(folder, stated)
    save_tensors(folder, tensors)
    return folder


def random_weight(*shape):
    """Some of its groups have no negative weight, and so a zero point of 0."""
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight[..., ::3, :128].abs_()
    return weight


def module_of(tensors):
    return {f"m.{end}": tensor for end, tensor in tensors.items()}


@pytest.mark.parametrize("name", VARIANTS)
def test_any_rows_have_exactly_the_values_that_the_codes_mean(tmp_path, name):
    stated, quantize, format = VARIANTS[name]
    tensors, values = quantize(random_weight(200, 328))
    files, stored = opened(only(tmp_path, module_of(tensors), stated))
    assert (stored["m.weight"].format.name, stored["m.weight"].shape) == (format, (200, 328))
    files.refuse_the_rest(read=["m.weight"])
    assert "quantization_config" not in files.config
    for rows in slice(0, 32), slice(123, 131), slice(192, 999), slice(1, 200, 2):
        assert torch.equal(files.read_floats("m.weight", rows), values[rows])
    whole = files.read("m.weight", slice(None))
    assert torch.equal(Matrix(whole.format, 200, 328, pack(whole)).values(), values)


def test_gpt_oss_s_blocks_are_one_stack(tmp_path):
    dice, name = torch.Generator().manual_seed(0), "model.layers.0.mlp.experts.down_proj"
    blocks = torch.randint(0, 256, (3, 40, 2, 16), generator=dice, dtype=torch.uint8)
    exponents = torch.randint(110, 135, (3, 40, 2), generator=dice, dtype=torch.uint8)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.empty(3, 40, 2, 32)
    for first, codes in enumerate([blocks.long() % 16, blocks.long() // 16]):
        values[..., first::2] = sizes[codes % 8] * (-1) ** (codes // 8)
    values = (values * 2 ** (exponents[..., None] - 127.0)).flatten(2)

    tensors = {f"{name}_blocks": blocks, f"{name}_scales": exponents}
    files, stored = opened(only(tmp_path, tensors, {"quant_method": "mxfp4"}))
    assert (stored[name].format.name, stored[name].shape) == ("MXFP4", (3, 40, 64))
    files.refuse_the_rest(read=[name])
    for index in (0, slice(None)), (2, slice(1, 33, 2)):
        assert torch.equal(files.read_floats(name, index), values[index])


def assert_equal_in_fp32_and_near_in_c(quantized, expected):
    assert_matches(load(quantized, kernels="torch", backend="native"), None, expected)
    model = load(quantized, torch_dtype=None, device="cpu")
    assert model.facts["path"].startswith("fused/") and model.facts["path"] != "fused/torch"
    errors = logprobs(model.backend, TEXT) - reference_logprobs(expected, TEXT)
    # These kernels round activations to 8 bits, which now and then changes a choice of experts.
    assert errors.abs().median() < 0.06
    return model


ONE_OF_EACH = ["awq", "autogptq", "gptq-8", "w4a16-g32", "w4a16-g64-fp16", "fp8-qwen", "modelopt"]


@pytest.mark.parametrize("name", extended_except(ONE_OF_EACH, "awq", "fp8-qwen"))
def test_a_model_runs_fused(source, tmp_path, name):
    quantized, floats = save_variant(tmp_path, source, name)
    model = assert_equal_in_fp32_and_near_in_c(quantized, fresh(floats))
    assert model.facts["dtype"] == VARIANTS[name][2]
    with pytest.raises(StartupError, match="is quantized already; leave out --bits"):
        load(quantized, bits=4, device="cpu")


MIXED = {
    "gptq": (
        GPTQ
        | {"dynamic": {"-:.*k_proj": {}, "+:.*mlp.*": {"bits": 8}, ".*o_proj": {"group_size": 32}}},
        {
            ".*k_proj.*": None,
            ".*mlp.*": partial(gptq, bits=8),
            ".*o_proj.*": partial(gptq, group=32),
            f"lm_head.weight|{PROJECTIONS}": gptq,
        },
    ),
    "compressed-tensors": (
        PACKED(
            {"strategy": "channel"},
            {"strategy": "channel", "num_bits": 8},
            FLOAT | {"strategy": "channel"},
        ),
        {
            ".*(embed_tokens|up_proj).*": partial(pack_quantized, bits=8, group=-1),
            ".*v_proj.*": BY_ROW,
            PROJECTIONS: partial(pack_quantized, group=-1),
        },
    ),
}


@pytest.mark.parametrize("name", extended_except(MIXED, "gptq"))
def test_each_module_may_have_its_own_grouping_or_none(source, tmp_path, name):
    quantized, floats = save_quantized(tmp_path, source, *MIXED[name])
    assert_matches(load(quantized, kernels="torch", backend="native"), None, fresh(floats))


EXPERTS = {"moe_intermediate_size": 160}
FAMILIES = {
    ("qwen3-moe", "awq"): EXPERTS,
    ("qwen3-moe", "fp8-qwen"): EXPERTS,
    ("qwen3.5-moe-vl", "gptq"): EXPERTS | {"intermediate_size": ...},
    ("gemma3-vl", "w4a16"): {},
    ("mistral3", "fp8-mistral"): {},
    ("phi4", "w8a8"): {},
}


@pytest.mark.parametrize(("family", "name"), extended_except(FAMILIES, ("qwen3-moe", "awq")))
def test_experts_and_wrappers(tmp_path, family, name):
    source = save_family(tmp_path / "source", family, **WIDE | FAMILIES[family, name])
    quantized, floats = save_variant(tmp_path, source, name)
    assert_equal_in_fp32_and_near_in_c(quantized, fresh_reference(floats))


@pytest.mark.parametrize("inputs_first", [False, True])
@pytest.mark.parametrize("quantize", [fp8, BY_TENSOR])
def test_a_stack_of_fp8_experts_lies_either_way(tmp_path, quantize, inputs_first):
    name, weight = "model.layers.0.mlp.experts.gate_up_proj", random_weight(3, 320, 192)
    each, values = zip(*map(quantize, weight.mT if inputs_first else weight), strict=True)
    codes, scales = (torch.stack([t[end] for t in each]) for end in ("weight", "weight_scale"))
    tensors = {name: codes, f"{name}_scale_inv": scales}
    files, stored = opened(only(tmp_path, tensors, FP8_BLOCKS, text_config={"hidden_size": 192}))
    assert stored[name].shape == (3, 320, 192)
    wanted = values[2].T if inputs_first else values[2]
    assert torch.equal(files.read_floats(name, (2, slice(100, 260))), wanted[100:260])


@pytest.mark.extended
def test_qwen3_vl_with_stacks_in_fp8(tmp_path):
    source = save_family(tmp_path / "source", "qwen3-moe-vl", **WIDE | EXPERTS)
    pattern = rf".*experts\.\w+_proj|{PROJECTIONS}"
    quantized, floats = save_variant(tmp_path, source, "fp8-qwen", pattern)
    assert any(
        name.endswith("gate_up_proj_scale_inv")
        for name in load_file(f"{quantized}/model.safetensors")
    )
    assert_equal_in_fp32_and_near_in_c(quantized, fresh_reference(floats))


@pytest.mark.extended
def test_a_quantized_tower_sees(server, tmp_path):
    processor = vision.save_idefics3(tmp_path / "source")
    pattern = r".*layers.*(_proj|fc\d)\.weight"
    quantized, floats = save_variant(tmp_path, tmp_path / "source", "fp8-dynamic", pattern)
    flags = "--torch-dtype", "fp32", "--kernels", "torch", "--device", "cpu"
    with thread_worker(server.url, quantized, *flags) as bus:
        asked = [vision.asks(vision.picture(50, 40), "What is it?")]
        vision.assert_like_transformers(bus, vision.reference_model(floats), processor, asked)


@pytest.mark.parametrize("name", extended_except(["gptq", "fp8-dynamic"], "gptq"))
def test_adapters_are_added_to_the_exact_weights(source, tmp_path, name):
    quantized, floats = save_variant(tmp_path, source, name)
    expected = save_adapter(tmp_path / "lora", floats, noise=0.02)
    model = load(quantized, kernels="torch", backend="native", adapter=(f"{tmp_path}/lora",))
    assert_matches(model, None, expected)
    assert_matches(model, "base", fresh(floats))
    in_c = load(quantized, device="cpu", backend="native", adapter=(f"a={tmp_path}/lora",))
    found = logprobs(in_c.backend, TEXT, adapter=adapter_named(in_c, "a"))
    assert (found - reference_logprobs(expected, TEXT)).abs().mean() < 0.03


@pytest.mark.extended
def test_a_matrix_may_lie_across_shards_or_in_a_pytorch_file(source, tmp_path):
    quantized, floats = save_variant(tmp_path, source, "gptq")
    tensors = load_file(whole := Path(quantized, "model.safetensors"))
    shards = {name: f"{name.rpartition('.')[2]}.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_tensors(tmp_path, {name: tensors[name] for name in shards if shards[name] == shard})
        shutil.move(tmp_path / "model.safetensors", Path(quantized, shard))
    (index := Path(f"{whole}.index.json")).write_text(json.dumps({"weight_map": shards}))
    torch.save(
        {name: each.clone() for name, each in tensors.items()}, Path(quantized, "pytorch_model.bin")
    )
    for file in whole, index:
        file.unlink()
        assert_matches(load(quantized, kernels="torch", backend="native"), None, fresh(floats))


GROUPS = {"group_size": 128}
MIXED_MODELOPT = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
LACKING = {
    "GPTQ with act-order (desc_act)": GPTQ | {"desc_act": True},
    "GPTQ with act-order": GPTQ | {"dynamic": {"x": {"desc_act": True}}},
    "3-bit weights": GPTQ | {"bits": 3},
    "2-bit weights": GPTQ | {"dynamic": {"x": {"bits": 2}}},
    "4-bit weights in groups of 16": GPTQ | {"group_size": 16},
    "8-bit weights in groups of 32": GPTQ | {"bits": 8, "group_size": 32},
    "GPTQ's marlin layout": GPTQ | {"checkpoint_format": "marlin"},
    "GPTQ packed in int16": GPTQ | {"pack_dtype": "int16"},
    "GPTQ with a rotation": GPTQ | {"rotation": "hadamard"},
    "two layouts of GPTQ": GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"},
    "AWQ's gemv layout": AWQ | {"version": "gemv"},
    "AWQ's llm-awq layout": AWQ | {"backend": "llm-awq"},
    "AWQ in 8 bits": AWQ | {"bits": 8},
    "FP8 in E5M2": FP8 | {"fmt": "e5m2"},
    "FP8 with a scale for each 64 inputs": FP8 | {"weight_block_size": [64, 64]},
    "ModelOpt's NVFP4": {"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4"}},
    "ModelOpt's W4A16_NVFP4": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    | {"quantized_layers": MIXED_MODELOPT},
    "nvfp4-pack-quantized layout": compressed("nvfp4-pack-quantized", {"type": "float"}),
    "marlin-24 layout": compressed("marlin-24", GROUPS),
    "act-order by group": PACKED(GROUPS | {"actorder": "group"}),
    "tensor_group strategy": PACKED({"strategy": "tensor_group"}),
    "sparse-24-bitmask": PACKED(GROUPS, sparsity_config={"format": "sparse-24-bitmask"}),
    "compressed-tensors' transforms": PACKED(GROUPS, transform_config={"config_groups": {}}),
    "quantized by hqq": {"quant_method": "hqq"},
    "a method that its config does not name": {"group_size": 64, "bits": 4},
    "cannot follow the quantization's config: Expected `int`": AWQ | {"bits": "four"},
    "cannot follow the quantization's config: Expected `object`": "awq",
}


def test_a_variant_that_no_format_holds_is_refused_by_name_from_its_config():
    for cause, stated in LACKING.items():
        with pytest.raises(NotFused, match=re.escape(cause)):
            scheme_of(stated)


def without(end):
    return lambda tensors: {name: each for name, each in tensors.items() if name != end}


def changing(end, change):
    return lambda tensors: tensors | {end: change(tensors.get(end))}


DAMAGED = {
    "it lacks act-order, which m.g_idx has": ("gptq", changing("g_idx", lambda g: g.flip(0))),
    "the tensor m.bias": ("autogptq", changing("bias", lambda bias: bias + 1)),
    "it finds no m.qzeros": ("awq", without("qzeros")),
    "it finds no m.weight_scale": ("fp8-block", without("weight_scale")),
    "m.scales, which is float16 in the shape (2, 200)": (
        "gptq",
        changing("scales", lambda s: s[1:]),
    ),
    "m.qzeros, which is int64": ("awq", changing("qzeros", torch.Tensor.long)),
    "m.weight_scale, which is float32 in the shape (3, 2)": (
        "fp8-block",
        changing("weight_scale", torch.t),
    ),
    "it lacks FP8 in E5M2": ("fp8-block", changing("weight", lambda w: w.to(torch.float8_e5m2))),
    "m.weight_scale, which": ("fp8-block", changing("weight", lambda w: w.view(torch.int8))),
    "weights with float32 scales": ("w4a16", changing("weight_scale", torch.Tensor.float)),
    "in groups of 32, but for": ("w8a16-g32-fp16", changing("weight_scale", torch.Tensor.bfloat16)),
    "the tensor m.pre_quant_scale": (
        "modelopt",
        changing("pre_quant_scale", lambda _: torch.ones(328)),
    ),
}


def test_tensors_that_would_be_misread_are_refused(tmp_path_factory):
    for cause, (name, change) in DAMAGED.items():
        stated, quantize, _ = VARIANTS[name]
        tensors = module_of(change(quantize(random_weight(200, 328))[0]))
        with pytest.raises(NotFused, match=re.escape(cause)):
            files, _ = opened(only(tmp_path_factory.mktemp("damaged"), tensors, stated))
            files.refuse_the_rest(read=["m.weight"])
            files.read("m.weight", slice(0, 32))


def test_a_tower_may_be_beyond_us_but_experts_must_be_alike(tmp_path):
    weight, expert = random_weight(64, 256), "model.layers.0.mlp.experts.{}.up_proj."
    tensors = {f"model.visual.x.{end}": t for end, t in awq(weight, group=16)[0].items()}
    tensors |= {expert.format(0) + end: t for end, t in awq(weight)[0].items()}
    _, stored = opened(only(tmp_path, tensors, AWQ))
    assert "model.visual.x.weight" not in stored
    with pytest.raises(NotFused, match=r"all of model\.layers\.0\.mlp\.experts quantized alike"):
        opened(only(tmp_path, tensors | {expert.format(1) + "weight": weight}, AWQ))


def test_a_refusal_names_the_variant_and_its_cures(tiny, tmp_path):
    state_quantization(folder := shutil.copytree(tiny, tmp_path / "m"), GPTQ | {"bits": 3})
    cures = "pip install .*; install that, or serve the unquantized model"
    with pytest.raises(StartupError, match=f"it lacks 3-bit weights; and transformers.*{cures}"):
        load(folder)


def test_what_only_transformers_reads_still_goes_there_if_it_fits(tmp_path, monkeypatch):
    source = save_tiny(
        tmp_path / "source", hidden_size=192, intermediate_size=64, num_key_value_heads=6
    )
    quantize = partial(fp8, block=(64, 64), scale="weight_scale_inv")
    stated = FP8 | {"weight_block_size": [64, 64]}
    quantized, floats = save_quantized(tmp_path, source, stated, {PROJECTIONS: quantize})
    model = load(quantized, device="cpu")
    assert model.facts["backend"] == "transformers"
    assert_matches(model, None, fresh(floats))
    monkeypatch.setattr(weights, "free_memory", lambda: 1000)
    with pytest.raises(StartupError, match=r"each 64 inputs; and \S+ needs 0.0 GiB"):
        load(quantized, device="cpu")
