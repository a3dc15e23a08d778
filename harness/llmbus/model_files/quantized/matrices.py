"""Finds the quantized matrices among a checkpoint's tensors."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from llmbus.model_files.quantized import layouts
from llmbus.model_files.quantized.layouts import Layout, Parts, TensorHeader
from llmbus.model_files.quantized.schemes import Scheme
from llmbus.model_files.tensor_names import first_unknown
from llmbus.protocol.errors import NotFused
from llmbus.protocol.values import shorten

# These say how to round activations, keys and values, which we keep more exactly.
_FOR_ACTIVATIONS = re.compile(
    r"[._]((input|output|activation|[qkv]|kv|prob)_(scale|zero_point)|input_scale_ub)$"
)
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(\w+)\.weight")
_BYTE_CODES = torch.float8_e4m3fn, torch.int8
_OTHER_FLOATS = {torch.float8_e5m2: "E5M2", torch.float8_e4m3fnuz: "E4M3FNUZ"}


def find_matrices(
    scheme: Scheme,
    config: Mapping[str, Any],
    headers: Mapping[str, TensorHeader],
    mapped: Callable[[str], Tensor],
) -> dict[str, Layout]:
    """Returns the quantized matrices, by the names that they would have as floats.

    Raises NotFused for one that no format holds, unless the text model can do without it.
    """
    text = config.get("text_config")
    width = (text if isinstance(text, dict) else config).get("hidden_size")
    found = {}
    for key in headers:
        try:
            if matrix := _matrix_at(key, scheme, width, headers, mapped):
                found[matrix[0]] = matrix[1]
        except NotFused:
            if first_unknown([key], read=["lm_head.weight"]):
                raise
    _check_experts(found, headers)
    return found


def rounds_activations(name: str) -> bool:
    return bool(_FOR_ACTIVATIONS.search(name))


def _matrix_at(
    key: str,
    scheme: Scheme,
    width: object,
    headers: Mapping[str, TensorHeader],
    mapped: Callable[[str], Tensor],
) -> tuple[str, Layout] | None:
    """Returns the name and the layout of the matrix whose codes are in `key`, if there is one."""
    dtype, shape = headers[key]
    if key.endswith(".qweight") and scheme.method in ("awq", "gptq", "gptq_v2"):
        parts = Parts(key.removesuffix("qweight"), headers, mapped)
        kind = layouts.Awq if scheme.method == "awq" else layouts.Gptq
        return f"{parts.prefix}weight", kind(parts, scheme)
    if key.endswith(".weight_packed") and scheme.method == "compressed-tensors":
        parts = Parts(key.removesuffix("_packed"), headers, mapped)
        return parts.prefix, layouts.PackQuantized(parts, scheme)
    if key.endswith("_blocks") and scheme.method == "mxfp4":
        parts = Parts(key.removesuffix("_blocks"), headers, mapped)
        return parts.prefix, layouts.Mxfp4(parts)
    if not key.endswith((".weight", "_proj")):
        return None
    if dtype in _OTHER_FLOATS:
        raise NotFused(f"it lacks FP8 in {_OTHER_FLOATS[dtype]}, which {shorten(key, 200)} has")
    if dtype not in _BYTE_CODES:
        return None
    # Qwen3-VL stores its stacks of experts with the inputs first, and only the shape shows that.
    inputs_first = len(shape) == 3 and shape[1 if key.endswith("down_proj") else 2] != width
    return key, layouts.Unpacked(Parts(key, headers, mapped), scheme, inputs_first=inputs_first)


def _check_experts(found: Mapping[str, Layout], headers: Mapping[str, TensorHeader]) -> None:
    """Refuses a layer whose experts differ in format, since one kernel reads them all."""
    formats: dict[tuple[str, str], object] = {}
    for name in *found, *headers:
        if expert := _EXPERT.fullmatch(name):
            own = found[name].format if name in found else None
            differs = formats.setdefault((expert[1], expert[2]), own) is not own
            if differs and first_unknown([name], read=[]):
                raise NotFused(f"it needs all of {shorten(expert[1], 200)} quantized alike")
