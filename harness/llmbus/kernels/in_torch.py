"""The kernels in torch: the specification of the C ones, the CUDA path and the fallback."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from llmbus.kernels.interface import (
    PAGE_TOKENS,
    Attention,
    Batch,
    Layer,
    Linear,
    Projection,
    Rotation,
    Update,
)
from llmbus.kernels.paged_attention import PagedCache, Plan


@dataclass(frozen=True)
class CachedAttention:
    shape: Attention
    cache: PagedCache


class TorchKernels:
    name = "torch"

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def prepare_linear(self, linear: Linear) -> Linear:
        bias = None if linear.bias is None else linear.bias.to(self._dtype)
        return replace(linear, weight=linear.weight.to(self._dtype), bias=bias)

    def prepare_attention(self, attention: Attention, pages: int) -> CachedAttention:
        return CachedAttention(attention, PagedCache(pages))

    def page_bytes(self, attention: Attention) -> int:
        return 2 * PAGE_TOKENS * attention.kv_heads * attention.head_dim * self._dtype.itemsize

    def copy_page(self, attention: CachedAttention, source: int, target: int) -> None:
        attention.cache.copy_page(source, target)

    def weight_rows(self, linear: Linear, ids: Sequence[int]) -> Tensor:
        return linear.weight[torch.tensor(ids).to(linear.weight.device, non_blocking=True)].float()

    def linear(self, linear: Linear, x: Tensor) -> Tensor:
        x = _normalise(x, linear.norm, linear.epsilon)
        if linear.gated:
            gate, up = x.chunk(2, dim=-1)
            x = functional.silu(gate) * up
        return functional.linear(x.to(self._dtype), linear.weight, linear.bias).float()

    def attend(
        self, attention: CachedAttention, batch: Batch, rotation: Rotation, qkv: Tensor
    ) -> Tensor:
        return self._attend(attention, Plan(batch), rotation, qkv)

    def decode(
        self,
        layers: Sequence[Layer[Linear, CachedAttention]],
        updates: Sequence[Update[Linear]],
        batch: Batch,
        rotation: Rotation,
        hidden: Tensor,
    ) -> Tensor:
        plan = Plan(batch)
        updates_at = defaultdict(list)
        for layer, projection, first_row, rows, reduce, expand in updates:
            updates_at[layer, projection].append((first_row, first_row + rows, reduce, expand))

        def project(layer: int, projection: Projection, linear: Linear, x: Tensor) -> Tensor:
            out = self.linear(linear, x)
            for first, end, reduce, expand in updates_at.get((layer, projection), ()):
                out[first:end] += self.linear(expand, self.linear(reduce, x[first:end]))
            return out

        for index, (qkv, attention, out, gate_up, down) in enumerate(layers):
            projected = project(index, Projection.QKV, qkv, hidden)
            mixed = self._attend(attention, plan, rotation, projected)
            hidden += project(index, Projection.OUT, out, mixed)
            wide = project(index, Projection.GATE_UP, gate_up, hidden)
            hidden += project(index, Projection.DOWN, down, wide)
        return hidden

    def _attend(self, op: CachedAttention, plan: Plan, rotation: Rotation, qkv: Tensor) -> Tensor:
        shape = op.shape
        heads = qkv.view(len(qkv), -1, shape.head_dim)
        query, key, value = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        query = _rotate(_normalise(query, shape.query_norm, shape.epsilon), rotation)
        key = _rotate(_normalise(key, shape.key_norm, shape.epsilon), rotation)
        query, key, value = (part.to(self._dtype) for part in (query, key, value))
        return op.cache.attend(plan, query, key, value, shape.scale).flatten(1).float()


def _normalise(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return x if weight is None else functional.rms_norm(x, x.shape[-1:], None, epsilon) * weight


def _rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = (part[:, None] for part in rotation)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
