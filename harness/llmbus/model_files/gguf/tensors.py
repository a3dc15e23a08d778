"""Reads a GGUF file's tensors for the native back end.

The blocks of all common types are unpacked into their exact codes and scales. Those of the rarer
types, which all have under 4.6 bits a weight, are widened to Q8_0.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmbus.kernels import bit_planes
from llmbus.kernels.formats import (
    FLOATS,
    GROUP,
    IQ3_S,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    Q2_K,
    Q3_K,
    Q4_0,
    Q4_1,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    FloatFormat,
    Format,
    Quantized,
    QuantizedFormat,
)
from llmbus.model_files.gguf.file import GgufTensor


def read_rows(tensor: GgufTensor, rows: Any) -> Tensor | Quantized:
    """Reads the rows that `rows` indexes, of the tensor viewed as [rows, last dimension]."""
    format, count = FORMAT_OF_TYPE[tensor.type], math.prod(tensor.shape[:-1])
    mapped = np.memmap(tensor.path, np.uint8, "r", tensor.offset, (count, tensor.size // count))
    raw = np.array(mapped[rows])
    if isinstance(format, FloatFormat):
        return torch.from_numpy(raw).view(format.dtype)
    if tensor.type in WIDENED_TYPES:
        raw = _as_q8_0(raw, tensor.type)
    return read_blocks(format, torch.from_numpy(raw), tensor.shape[-1])


def read_blocks(format: QuantizedFormat, raw: Tensor, inputs: int) -> Quantized:
    """Unpacks the bytes [rows, bytes in a row] of quantized rows of `inputs` weights each."""
    return _READERS[format](raw.unflatten(1, (inputs // (GROUP * (format.nest or 1)), -1)))


def _as_q8_0(raw: np.ndarray, type: str) -> np.ndarray:
    import gguf  # It is slow to import, and few files need it.

    types = gguf.GGMLQuantizationType
    with np.errstate(all="ignore"):  # Packing refuses a scale that is not finite, by its name.
        return gguf.quantize(gguf.dequantize(raw, types[type]), types.Q8_0)


def _plain(format: QuantizedFormat, blocks: Tensor) -> Quantized:
    """Unpacks blocks of a scale, any offset, any fifth bits and 32 codes, as in Q4_0 and IQ4_NL."""
    start = 4 if format.offset else 2
    factors = _halves(blocks[..., :start])
    if format == Q8_0:
        return Quantized(format, blocks[..., start:] ^ 0x80, factors)
    codes = _fields(blocks[..., -16:], 4).flatten(-2)
    if format.bits == 5:
        codes |= _fields(blocks[..., start:-16], 1).transpose(-1, -2).flatten(-2) << 4
    return Quantized(format, codes, factors)


def _q4_k_or_q5_k(format: QuantizedFormat, blocks: Tensor) -> Quantized:
    """Unpacks blocks of 2 multipliers, 8 scales, 8 minimums, any fifth bits and 256 codes.

    The scales and the minimums have 6 bits each.
    """
    multipliers = _halves(blocks[..., :4])
    multipliers[..., 1] *= -1  # the file subtracts its minimums
    early = blocks[..., 4:12].unflatten(-1, (2, 4))
    late = _fields(blocks[..., 12:16], 4) | early >> 6 << 4
    factors = torch.cat([early & 63, late], dim=-1).transpose(-1, -2).flatten(1, 2)
    codes = _fields(blocks[..., -128:].unflatten(-1, (4, GROUP)), 4).flatten(2, 3)
    if format == Q5_K:
        codes |= _fields(blocks[..., 16:48], 1) << 4
    return Quantized(format, codes.flatten(1, 2), factors.view(torch.int8), multipliers)


def _q6_k(blocks: Tensor) -> Quantized:
    """Unpacks blocks of 256 codes (low four bits, then high two), 16 scales and a multiplier."""
    low, high, scales, multiplier = blocks.split([128, 64, 16, 2], dim=-1)
    codes = _fields(low.unflatten(-1, (2, 64)), 4).flatten(1)
    codes |= _fields(high.unflatten(-1, (2, 32)), 2).flatten(1) << 4
    factors = scales.reshape(len(blocks), -1, 2).view(torch.int8)
    return Quantized(Q6_K, codes.unflatten(1, (-1, GROUP)), factors, _halves(multiplier))


def _q3_k(blocks: Tensor) -> Quantized:
    """Unpacks blocks of 256 codes (third bits, then low two), 16 scales and a multiplier.

    The scales have 6 bits, the low four of all before the high two, and are centred on 32.
    """
    high, low, low_scales, high_scales, multiplier = blocks.split([32, 64, 8, 4, 2], dim=-1)
    codes = _fields(low.unflatten(-1, (2, GROUP)), 2).flatten(2, 3) | _fields(high, 1) << 2
    scales = _fields(low_scales, 4).flatten(1) | _fields(high_scales, 2).flatten(1) << 4
    factors = scales.view(torch.int8).unflatten(1, (-1, 2)) - 32
    return Quantized(Q3_K, codes.flatten(1, 2), factors, _halves(multiplier))


def _q2_k(blocks: Tensor) -> Quantized:
    """Unpacks blocks of 16 bytes that are a scale and a minimum, 256 codes and 2 multipliers."""
    factors, codes, both = blocks.split([16, 64, 4], dim=-1)
    multipliers = _halves(both)
    multipliers[..., 1] *= -1  # the file subtracts its minimums
    codes = _fields(codes.unflatten(-1, (2, GROUP)), 2).flatten(1, 3)
    return Quantized(Q2_K, codes, factors.reshape(len(blocks), -1, 2), multipliers)


def _iq4_xs(blocks: Tensor) -> Quantized:
    """Unpacks blocks of a multiplier, 8 scales (high two bits, then low four) and 256 codes."""
    multiplier, high, low, codes = blocks.split([2, 2, 4, 128], dim=-1)
    factors = (_in_order(low, 4) | _in_order(high, 2) << 4).view(torch.int8) - 32
    codes = _fields(codes.unflatten(-1, (8, 16)), 4).reshape(len(blocks), -1, GROUP)
    return Quantized(IQ4_XS, codes, factors[..., None], _halves(multiplier))


def _iq3_s(blocks: Tensor) -> Quantized:
    """Unpacks blocks of a multiplier, 64 indexes into the grid, 256 signs and 8 scales."""
    multiplier, low, ninth_bits, signs, scales = blocks.split([2, 64, 8, 32, 4], dim=-1)
    indexes = low.flatten(1) | _in_order(ninth_bits, 1).int() << 8
    codes = bit_planes.grid()[indexes].view(torch.uint8) | _in_order(signs, 1) << 3
    factors = (2 * _in_order(scales, 4) + 1).view(torch.int8)
    return Quantized(
        IQ3_S, codes.unflatten(1, (-1, GROUP)), factors[..., None], _halves(multiplier)
    )


def _mxfp4(blocks: Tensor) -> Quantized:
    """Unpacks blocks of an exponent and 32 codes."""
    return Quantized(MXFP4, _fields(blocks[..., 1:], 4).flatten(-2), blocks[..., :1])


def _halves(raw: Tensor) -> Tensor:
    return raw.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _in_order(packed: Tensor, bits: int) -> Tensor:
    """Splits the bytes [rows, ...] into bit fields [rows, fields], a byte at a time."""
    return _fields(packed, bits).transpose(-1, -2).flatten(1)


def _fields(packed: Tensor, bits: int) -> Tensor:
    """Splits bytes [..., n] into bit fields [..., 8 / bits, n], the lowest first."""
    return torch.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=-2)


_READERS: dict[QuantizedFormat, Callable[[Tensor], Quantized]] = {
    **{each: partial(_plain, each) for each in (Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL)},
    **{each: partial(_q4_k_or_q5_k, each) for each in (Q4_K, Q5_K)},
    Q6_K: _q6_k,
    Q3_K: _q3_k,
    Q2_K: _q2_k,
    IQ4_XS: _iq4_xs,
    IQ3_S: _iq3_s,
    MXFP4: _mxfp4,
}
WIDENED_TYPES = "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S", "TQ2_0", "TQ1_0", "NVFP4"
# The format that holds each of the GGUF types that can be read.
FORMAT_OF_TYPE: dict[str, Format] = {
    **{each.name: each for each in FLOATS.values()},
    **{each.name: each for each in _READERS},
    **dict.fromkeys(WIDENED_TYPES, Q8_0),
}
