"""The kernels in C: hands tensors across."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# After torch, so that the extension binds to the OpenMP runtime that torch has loaded.
from llmbus.kernels import _cpu
from llmbus.kernels.formats import BLOCK, round_up
from llmbus.kernels.interface import PAGE_TOKENS, Attention, Batch, Layer, Linear, Rotation, Update
from llmbus.kernels.memory import reserve

instruction_sets = _cpu.instruction_sets


@dataclass(frozen=True)
class PackedLinear:
    handle: "_cpu.Linear"
    inputs: int
    outputs: int


@dataclass(frozen=True)
class PackedAttention:
    handle: "_cpu.Attention"
    cache: NDArray[np.uint8]  # [page, bytes]
    outputs: int


class CKernels:
    def __init__(self, instruction_set: str) -> None:
        self.name = instruction_set

    def prepare_linear(self, linear: Linear) -> PackedLinear:
        """The weights stay where they are, which may be a mapped file."""
        parts = tuple((m.format.name, m.outputs, m.panels.numpy()) for m in linear.weight)
        inputs, outputs = linear.weight[0].inputs, sum(m.outputs for m in linear.weight)
        bias, norm = _floats(linear.bias), _floats(linear.norm)
        handle = _cpu.make_linear(parts, bias, norm, linear.epsilon, inputs, linear.gated)
        return PackedLinear(handle, inputs, outputs)

    def prepare_attention(self, attention: Attention, pages: int) -> PackedAttention:
        cache = reserve(pages * self.page_bytes(attention)).reshape(pages, -1)
        handle = _cpu.make_attention(
            cache,
            _floats(attention.query_norm),
            _floats(attention.key_norm),
            attention.epsilon,
            attention.scale,
            attention.heads,
            attention.kv_heads,
            attention.head_dim,
            pages,
            attention.format.name,
        )
        return PackedAttention(handle, cache, attention.heads * attention.head_dim)

    def page_bytes(self, attention: Attention) -> int:
        padded = round_up(attention.head_dim, BLOCK)
        return 2 * PAGE_TOKENS * attention.kv_heads * padded * attention.format.dtype.itemsize

    def copy_page(self, attention: PackedAttention, source: int, target: int) -> None:
        attention.cache[target] = attention.cache[source]

    def weight_rows(self, linear: PackedLinear, ids: Sequence[int]) -> Tensor:
        out = np.empty((len(ids), linear.inputs), np.float32)
        _cpu.look_up(linear.handle, np.array(ids, np.int32), out, len(ids))
        return torch.from_numpy(out)

    def linear(self, linear: PackedLinear, x: Tensor) -> Tensor:
        out = np.empty((len(x), linear.outputs), np.float32)
        _cpu.linear(self._cpu(), linear.handle, x.numpy(), out, len(x))
        return torch.from_numpy(out)

    def attend(
        self, attention: PackedAttention, batch: Batch, rotation: Rotation, qkv: Tensor
    ) -> Tensor:
        out = np.empty((len(qkv), attention.outputs), np.float32)
        _cpu.attend(self._cpu(), attention.handle, _rows(batch, rotation), qkv.numpy(), out)
        return torch.from_numpy(out)

    def decode(
        self,
        layers: Sequence[Layer[PackedLinear, PackedAttention]],
        updates: Sequence[Update[PackedLinear]],
        batch: Batch,
        rotation: Rotation,
        hidden: Tensor,
    ) -> Tensor:
        ordered = sorted(updates, key=lambda update: update[:2])
        _cpu.decode(
            self._cpu(),
            tuple((q.handle, a.handle, o.handle, g.handle, d.handle) for q, a, o, g, d in layers),
            tuple((*update[:4], update[4].handle, update[5].handle) for update in ordered),
            _rows(batch, rotation),
            hidden.numpy(),
        )
        return hidden

    def _cpu(self) -> tuple[str, int]:
        return self.name, torch.get_num_threads()


def _floats(vector: Tensor | None) -> NDArray[np.float32] | None:
    return None if vector is None else vector.detach().float().numpy().copy()


def _rows(batch: Batch, rotation: Rotation) -> "_cpu._Batch":
    return batch.positions, batch.tables, batch.pages, rotation[0].numpy(), rotation[1].numpy()
