"""Attention over so many patches that even one head must be cut into slices.

A photograph has 47,000 patches in Qwen3-VL. The kernels take a query for every key, so this gives
torch a few queries at a time.
"""

from collections.abc import Generator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_LEAST_QUERIES = 256  # With fewer, reading the keys takes longer than multiplying by them.


def long_attention(
    qkv: Tensor, heads: int, rotation: Tensor | None, scale: float | None, work: int
) -> Generator[None, None, Tensor]:
    """Does as `TowerLayers.attention` for one run of rows, in slices of `work` multiplications."""
    parts = qkv.view(len(qkv), 3, heads, -1)
    result = torch.empty_like(parts[:, 0])
    at_once = max(_LEAST_QUERIES, work // (2 * parts.shape[-1] * len(qkv)))
    for head in range(heads):
        own = parts[:, :, head].transpose(0, 1).contiguous()
        if rotation is not None:
            cos, sin = rotation[:, :-1].chunk(2, 1)
            low, high = own[:2].chunk(2, 2)
            own[:2] = torch.cat([low * cos - high * sin, high * cos + low * sin], 2)
        queries, keys, values = own[:, None, None]
        for first in range(0, len(qkv), at_once):
            rows = slice(first, first + at_once)
            mixed = scaled_dot_product_attention(queries[:, :, rows], keys, values, scale=scale)
            result[rows, head] = mixed[0, 0]
            yield
    return result.flatten(1)
