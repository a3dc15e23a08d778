"""Reads a GGUF file's tensors for the native back end.

Quantized blocks are unpacked into their exact codes and scales, and never rounded again.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmbus.kernels.formats import (
    FORMATS,
    GROUP,
    Q4_K,
    Q5_K,
    Q6_K,
    Q8_0,
    FloatFormat,
    IntegerFormat,
    Quantized,
)
from llmbus.model_files.gguf.file import GgufTensor


def read_rows(tensor: GgufTensor, rows: Any) -> Tensor | Quantized:
    """Reads the rows that `rows` indexes, of the tensor viewed as [rows, last dimension]."""
    format, count = FORMATS[tensor.type], math.prod(tensor.shape[:-1])
    mapped = np.memmap(tensor.path, np.uint8, "r", tensor.offset, (count, tensor.size // count))
    raw = torch.from_numpy(np.array(mapped[rows]))
    if isinstance(format, FloatFormat):
        return raw.view(format.dtype)
    return read_blocks(format, raw, tensor.shape[-1])


def read_blocks(format: IntegerFormat, raw: Tensor, inputs: int) -> Quantized:
    """Unpacks the bytes [rows, bytes in a row] of quantized rows of `inputs` weights each."""
    blocks = raw.unflatten(1, (inputs // (256 if format.nested else GROUP), -1))
    if format == Q6_K:
        return _q6_k(blocks)
    return _q4_k_or_q5_k(format, blocks) if format in (Q4_K, Q5_K) else _plain(format, blocks)


def _plain(format: IntegerFormat, blocks: Tensor) -> Quantized:
    """Unpacks blocks of a scale, any offset, any fifth bits and 32 codes, as in Q4_0 to Q8_0."""
    start = 4 if format.offset else 2
    factors = blocks[..., :start].contiguous().view(torch.float16)
    if format == Q8_0:
        return Quantized(format, blocks[..., start:] ^ 0x80, factors)
    codes = _fields(blocks[..., -16:], 4).flatten(-2)
    if format.bits == 5:
        codes |= _fields(blocks[..., start:-16], 1).transpose(-1, -2).flatten(-2) << 4
    return Quantized(format, codes, factors)


def _q4_k_or_q5_k(format: IntegerFormat, blocks: Tensor) -> Quantized:
    """Unpacks blocks of 2 multipliers, 8 scales, 8 minimums, any fifth bits and 256 codes.

    The scales and the minimums have 6 bits each.
    """
    multipliers = blocks[..., :4].contiguous().view(torch.float16)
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
    multipliers = multiplier.contiguous().view(torch.float16)
    return Quantized(Q6_K, codes.unflatten(1, (-1, GROUP)), factors, multipliers)


def _fields(packed: Tensor, bits: int) -> Tensor:
    """Splits bytes [..., n] into bit fields [..., 8 / bits, n], the lowest first."""
    return torch.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=-2)
