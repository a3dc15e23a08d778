"""Quantizes a checkpoint into other libraries' layouts, with no code of llmbus's or theirs.

Each quantizer returns a matrix's tensors by the ends of their names, and the values that they mean.
Those come from the codes before any packing, so a reader has to undo the packing by itself.
"""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

WHOLE = 1 << 20


def spread(by_block, block, shape):
    """Gives each weight its block's value."""
    rows, columns = (torch.arange(size) // each for size, each in zip(shape, block, strict=True))
    return by_block[rows][:, columns]


def by_block(weight, block, reduce):
    block = [min(each, size) for each, size in zip(block, weight.shape, strict=True)]
    padding = 0, -weight.shape[1] % block[1], 0, -weight.shape[0] % block[0]
    padded = torch.nn.functional.pad(weight.float(), padding)
    return reduce(padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])), dim=(1, 3))


def to_integers(weight, bits, group, symmetric, dtype):
    """Returns unsigned codes, scales and zero points, and the values that they mean."""
    block, top = (1, group if group > 0 else WHOLE), 2**bits - 1
    low = by_block(weight, block, torch.amin).clamp(max=0)
    high = by_block(weight, block, torch.amax).clamp(min=1e-4)
    scales = ((2 * high.maximum(-low) if symmetric else high - low) / top).to(dtype)
    zeros = (-low / scales).round().clamp(0, top)
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    scale, zero = (spread(each.float(), block, weight.shape) for each in (scales, zeros))
    codes = (weight / scale + zero).round().clamp(0, top)
    return codes.long(), scales, zeros.long(), scale * (codes - zero)


def packed(codes, bits, order=None, less=0):
    """Packs each row into int32 words, with code `order[i]` of a word in its `i`th field."""
    count = 32 // bits
    fields = np.pad(codes.numpy(), [(0, 0), (0, -codes.shape[1] % count)]) - less
    words = sum(
        fields[:, source::count] * 2 ** (bits * place)
        for place, source in enumerate(order or range(count))
    )
    return torch.from_numpy((words % 2**32).astype(np.uint32).view(np.int32))


def awq(weight, group=128):
    codes, scales, zeros, values = to_integers(weight, 4, group, False, torch.float16)
    pack = partial(packed, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}, values


def gptq(weight, bits=4, group=128, symmetric=False, version=1):
    codes, scales, zeros, values = to_integers(weight, bits, group, symmetric, torch.float16)
    return {
        "qweight": packed(codes, bits).T,
        "qzeros": packed(zeros.T, bits, less=2 - version),
        "scales": scales.T,
        "g_idx": (torch.arange(weight.shape[1]) // (group if group > 0 else WHOLE)).int(),
    }, values


def autogptq(weight):
    """It saves a bias even for a module that has none."""
    tensors, values = gptq(weight, symmetric=True)
    return tensors | {"bias": torch.zeros(len(weight), dtype=torch.float16)}, values


def pack_quantized(weight, bits=4, group=128, symmetric=True, dtype=torch.bfloat16, old=False):
    codes, scales, zeros, values = to_integers(weight, bits, group, symmetric, dtype)
    tensors = {"weight_packed": packed(codes, bits), "weight_scale": scales}
    if not symmetric:
        signed = (zeros - 2 ** (bits - 1)).to(torch.int8)
        tensors["weight_zero_point"] = signed if old else packed(zeros.T, bits).T
    return tensors | {"weight_shape": torch.tensor(weight.shape)}, values


def int_quantized(weight, group=-1, symmetric=True, dtype=torch.bfloat16):
    codes, scales, zeros, values = to_integers(weight, 8, group, symmetric, dtype)
    tensors = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}
    if not symmetric:
        tensors["weight_zero_point"] = (zeros - 128).to(torch.int8)
    return tensors, values


def fp8(weight, block=(128, 128), scale="weight_scale", shape=None, dtype=torch.float32, also=()):
    """`shape` gives the scales' stored shape from their grid's. `also` are activations' scales."""
    scales = by_block(weight.abs(), block, torch.amax) / 448
    scales = (scales.log2().ceil().exp2() if dtype.itemsize == 1 else scales).to(dtype)
    each = spread(scales.float(), block, weight.shape)
    codes = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, scale: scales.reshape(shape(*scales.shape)) if shape else scales}
    return tensors | {name: torch.tensor(0.1) for name in also}, codes.float() * each


def compressed(layout, *weights, **fields):
    """Returns compressed-tensors' config, with a group for each of `weights`."""
    usual = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    usual |= {"group_size": None, "block_structure": None, "actorder": None, "dynamic": False}
    groups = {
        f"group_{number}": {"targets": ["Linear"], "weights": usual | own, "format": layout}
        for number, own in enumerate(weights)
    }
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    config |= {"ignore": ["lm_head"], "quantization_status": "compressed", "kv_cache_scheme": None}
    return config | {"sparsity_config": {}, "transform_config": {}} | fields


def modelopt(algorithm):
    """Returns the content of hf_quant_config.json."""
    own = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    return {"producer": {"name": "modelopt", "version": "0.33.0"}, "quantization": own}


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
AWQ |= {"modules_to_not_convert": None}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": False}
GPTQ |= {"damp_percent": 0.01, "static_groups": False, "true_sequential": True}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
FP8_BLOCKS = FP8 | {"weight_block_size": [128, 128]}
FLOAT = {"num_bits": 8, "type": "float"}
PACKED = partial(compressed, "pack-quantized")
BY_TENSOR = partial(fp8, block=(WHOLE, WHOLE), shape=lambda *_: ())
BY_ROW = partial(fp8, block=(1, WHOLE))

# For each variant: its config, its quantizer, and the format that llmbus holds it in.
VARIANTS = {
    "awq": (AWQ, awq, "INT4_G128"),
    "awq-g64": (AWQ | {"group_size": 64, "version": "GEMM"}, partial(awq, group=64), "INT4_G32"),
    "gptq": (GPTQ, gptq, "INT4_G128"),
    "autogptq": (GPTQ | {"sym": True}, autogptq, "INT4_G128"),
    "gptq-v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, partial(gptq, version=2), "INT4_G128"),
    "gptq-g32": (
        GPTQ | {"group_size": 32, "sym": True, "desc_act": True, "static_groups": True},
        partial(gptq, group=32, symmetric=True),
        "INT4_G32",
    ),
    "gptq-8": (GPTQ | {"bits": 8}, partial(gptq, bits=8), "INT8_G128"),
    "gptq-rows": (
        GPTQ | {"group_size": -1, "desc_act": True},
        partial(gptq, group=-1),
        "INT4_G128",
    ),
    "w4a16": (PACKED({"group_size": 128, "actorder": "static"}), pack_quantized, "INT4_G128"),
    "w4a16-g32": (PACKED({"group_size": 32}), partial(pack_quantized, group=32), "INT4_G32"),
    "w4a16-g64-fp16": (
        PACKED({"group_size": 64}),
        partial(pack_quantized, group=64, dtype=torch.float16),
        "Q4_0",
    ),
    "w4a16-asymmetric": (
        PACKED({"group_size": 128, "symmetric": False}),
        partial(pack_quantized, symmetric=False),
        "INT4_G128",
    ),
    "w4a16-asymmetric-old": (
        PACKED({"group_size": 128, "symmetric": False}),
        partial(pack_quantized, symmetric=False, old=True),
        "INT4_G128",
    ),
    "w8a16": (
        PACKED({"num_bits": 8, "strategy": "channel"}),
        partial(pack_quantized, bits=8, group=-1),
        "INT8_G128",
    ),
    "w8a16-g32-fp16": (
        PACKED({"num_bits": 8, "group_size": 32}),
        partial(pack_quantized, bits=8, group=32, dtype=torch.float16),
        "Q8_0",
    ),
    "w8a8": (
        compressed("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        int_quantized,
        "INT8_G128",
    ),
    "w8a8-asymmetric": (
        compressed("int-quantized", {"num_bits": 8, "group_size": 128, "symmetric": False}),
        partial(int_quantized, group=128, symmetric=False),
        "INT8_G128",
    ),
    "fp8-qwen": (FP8_BLOCKS, partial(fp8, scale="weight_scale_inv", dtype=torch.bfloat16), "FP8"),
    "fp8-ue8m0": (
        FP8_BLOCKS | {"scale_fmt": "ue8m0"},
        partial(fp8, scale="weight_scale_inv", dtype=torch.float8_e8m0fnu),
        "FP8",
    ),
    "fp8-mistral": (
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        partial(BY_TENSOR, scale="weight_scale_inv", also=["activation_scale"]),
        "FP8",
    ),
    "fp8-fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, BY_ROW, "FP8"),
    "modelopt": (modelopt("FP8"), partial(BY_TENSOR, also=["input_scale", "k_scale"]), "FP8"),
    "modelopt-rows": (
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        partial(BY_ROW, shape=lambda rows, _: (rows,)),
        "FP8",
    ),
    "modelopt-blocks": (
        {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"},
        partial(fp8, shape=lambda rows, columns: (rows, 1, columns, 1)),
        "FP8",
    ),
    "fp8-static": (
        compressed("naive-quantized", FLOAT | {"strategy": "tensor"}),
        partial(BY_TENSOR, shape=lambda *_: (1,), also=["input_scale"]),
        "FP8",
    ),
    "fp8-dynamic": (
        compressed("float-quantized", FLOAT | {"strategy": "channel"}),
        partial(BY_ROW, dtype=torch.bfloat16),
        "FP8",
    ),
    "fp8-block": (
        compressed("float-quantized", FLOAT | {"strategy": "block", "block_structure": [128, 128]}),
        fp8,
        "FP8",
    ),
}
PROJECTIONS = r"(?!.*vis).*(_proj|_proj_qkv|_proj_z|\.w\d)\.weight"


def state_quantization(folder, stated):
    if "producer" in stated:
        Path(folder, "hf_quant_config.json").write_text(json.dumps(stated))
        return
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": stated}))


def save_tensors(folder, tensors):
    copies = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    save_file(copies, Path(folder, "model.safetensors"), {"format": "pt"})


def save_quantized(folder, source, stated, quantizers):
    """Returns the folders of the quantized checkpoint, and of one in floats with the same values.

    `quantizers` has one for each pattern of tensors' names, and the first that matches counts.
    """
    ignore = shutil.ignore_patterns("*.safetensors", "onnx", "runs")
    folders = [shutil.copytree(source, Path(folder, name), ignore=ignore) for name in "qf"]
    quantized, floats = {}, load_file(Path(source, "model.safetensors"))
    for name, weight in floats.items():
        quantize = next((q for p, q in quantizers.items() if re.fullmatch(p, name)), None)
        if quantize is None or weight.ndim == 1:
            quantized[name] = weight
        elif weight.ndim == 2:
            tensors, floats[name] = quantize(weight)
            quantized |= {name.removesuffix("weight") + end: t for end, t in tensors.items()}
        else:  # A stack of experts has no ".weight" in its name.
            each, values = zip(*map(quantize, weight), strict=True)
            floats[name] = torch.stack(values)
            for end in each[0]:
                quantized[name + end.removeprefix("weight")] = torch.stack([t[end] for t in each])
    save_tensors(folders[0], quantized)
    save_tensors(folders[1], floats)
    state_quantization(folders[0], stated)
    return tuple(map(str, folders))


def save_variant(folder, source, name, pattern=PROJECTIONS):
    stated, quantize, _ = VARIANTS[name]
    return save_quantized(folder, source, stated, {pattern: quantize})
