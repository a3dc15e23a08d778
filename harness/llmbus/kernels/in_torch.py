"""The kernels in torch: the specification of the C ones, the CUDA path and the fallback."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from llmbus.kernels.formats import GROUP, Floats, Matrix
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

_OUTPUTS_AT_ONCE = 1024  # of a matrix of integers, widened to floats


@dataclass(frozen=True)
class CachedAttention:
    shape: Attention
    cache: PagedCache


@dataclass(frozen=True)
class PlacedLinear:
    op: Linear  # without its weight
    parts: Sequence[Tensor | Matrix]  # integers stay packed, or they would save no memory


class TorchKernels:
    name = "torch"

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def prepare_linear(self, linear: Linear) -> PlacedLinear:
        placed = (replace(m, panels=m.panels.to(self._device)) for m in linear.weight)
        parts = [m.values().contiguous() if isinstance(m.format, Floats) else m for m in placed]
        bias, norm = self._place(linear.bias), self._place(linear.norm)
        return PlacedLinear(replace(linear, weight=(), bias=bias, norm=norm), parts)

    def prepare_attention(self, attention: Attention, pages: int) -> CachedAttention:
        query_norm, key_norm = self._place(attention.query_norm), self._place(attention.key_norm)
        placed = replace(attention, query_norm=query_norm, key_norm=key_norm)
        return CachedAttention(placed, PagedCache(pages))

    def page_bytes(self, attention: Attention) -> int:
        width = attention.kv_heads * attention.head_dim
        return 2 * PAGE_TOKENS * width * attention.format.dtype.itemsize

    def copy_page(self, attention: CachedAttention, source: int, target: int) -> None:
        attention.cache.copy_page(source, target)

    def weight_rows(self, linear: PlacedLinear, ids: Sequence[int]) -> Tensor:
        [weight] = linear.parts
        if isinstance(weight, Matrix):
            return torch.stack([weight.values(slice(i - i % GROUP, i + 1))[-1] for i in ids])
        return weight[torch.tensor(ids).to(self._device, non_blocking=True)].float()

    def linear(self, linear: PlacedLinear, x: Tensor) -> Tensor:
        op = linear.op
        x = _normalise(x, op.norm, op.epsilon)
        if op.gated:
            gate, up = x.chunk(2, dim=-1)
            x = functional.silu(gate) * up
        products = [_multiply(x, part) for part in linear.parts]
        out = products[0] if len(products) == 1 else torch.cat(products, dim=1)
        return out if op.bias is None else out + op.bias

    def attend(
        self, attention: CachedAttention, batch: Batch, rotation: Rotation, qkv: Tensor
    ) -> Tensor:
        return self._attend(attention, Plan(batch), rotation, qkv)

    def decode(
        self,
        layers: Sequence[Layer[PlacedLinear, CachedAttention]],
        updates: Sequence[Update[PlacedLinear]],
        batch: Batch,
        rotation: Rotation,
        hidden: Tensor,
    ) -> Tensor:
        plan = Plan(batch)
        updates_at = defaultdict(list)
        for layer, projection, first_row, rows, reduce, expand in updates:
            updates_at[layer, projection].append((first_row, first_row + rows, reduce, expand))

        def project(layer: int, projection: Projection, linear: PlacedLinear, x: Tensor) -> Tensor:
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
        query, key, value = (part.to(shape.format.dtype) for part in (query, key, value))
        return op.cache.attend(plan, query, key, value, shape.scale).flatten(1).float()

    def _place(self, vector: Tensor | None) -> Tensor | None:
        return None if vector is None else vector.to(self._device, torch.float32)


def _multiply(x: Tensor, weight: Tensor | Matrix) -> Tensor:
    if isinstance(weight, Tensor):
        return functional.linear(x.to(weight.dtype), weight).float()
    x = _round_activations(x)
    firsts = range(0, weight.outputs, _OUTPUTS_AT_ONCE)
    return torch.cat([x @ weight.values(slice(i, i + _OUTPUTS_AT_ONCE)).T for i in firsts], dim=1)


def _round_activations(x: Tensor) -> Tensor:
    """To 8 bits. A group's scale comes from that group alone, so no row depends on another."""
    groups: Tensor = functional.pad(x, (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    codes = (groups * (127 / peaks)).round()
    return (codes * (peaks / 127)).flatten(1)[:, : x.shape[1]]


def _normalise(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return x if weight is None else functional.rms_norm(x, x.shape[-1:], None, epsilon) * weight


def _rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = (part[:, None] for part in rotation)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
