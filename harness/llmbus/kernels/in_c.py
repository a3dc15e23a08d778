"""The kernels in C: packs weights as `c/kernels.h` describes and hands tensors across."""

import contextlib
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

# After torch, so that the extension binds to the OpenMP runtime that torch has loaded.
from llmbus.kernels import _cpu
from llmbus.kernels.interface import PAGE_TOKENS, Attention, Batch, Layer, Linear, Rotation, Update

instruction_sets = _cpu.instruction_sets

_BLOCK = 16
_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 128 << 20


@dataclass(frozen=True)
class PackedLinear:
    handle: "_cpu.Linear"
    panels: NDArray[Any]  # [panel, depth, 16 columns] of 32-bit words
    inputs: int
    outputs: int


@dataclass(frozen=True)
class PackedAttention:
    handle: "_cpu.Attention"
    cache: NDArray[np.uint8]  # [page, bytes]
    outputs: int


class CKernels:
    def __init__(self, instruction_set: str, dtype: torch.dtype) -> None:
        self.name = instruction_set
        self._dtype = dtype
        self._bf16 = dtype == torch.bfloat16
        self._arena = np.empty(0, np.uint8)

    def prepare_linear(self, linear: Linear) -> PackedLinear:
        outputs, inputs = linear.weight.shape
        weight = linear.weight.to(self._dtype)
        if inputs % _BLOCK or outputs % _BLOCK:
            weight = functional.pad(weight, (0, -inputs % _BLOCK, 0, -outputs % _BLOCK))
        # As 32-bit words, a pair of bf16 moves like one fp32: both layouts are one transpose.
        words = weight.contiguous().view(torch.int32).unflatten(0, (-1, _BLOCK)).transpose(1, 2)
        packed = self._allocate(weight.nbytes).view(np.int32).reshape(words.shape)
        torch.from_numpy(packed).copy_(words)
        bias, norm = _floats(linear.bias), _floats(linear.norm)
        handle = _cpu.make_linear(
            packed, bias, norm, linear.epsilon, inputs, outputs, linear.gated, self._bf16
        )
        return PackedLinear(handle, packed, inputs, outputs)

    def prepare_attention(self, attention: Attention, pages: int) -> PackedAttention:
        cache = _reserve(pages * self.page_bytes(attention))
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
            self._bf16,
        )
        return PackedAttention(
            handle, cache.reshape(pages, -1), attention.heads * attention.head_dim
        )

    def page_bytes(self, attention: Attention) -> int:
        padded = attention.head_dim + -attention.head_dim % _BLOCK
        return 2 * PAGE_TOKENS * attention.kv_heads * padded * self._dtype.itemsize

    def copy_page(self, attention: PackedAttention, source: int, target: int) -> None:
        attention.cache[target] = attention.cache[source]

    def weight_rows(self, linear: PackedLinear, ids: Sequence[int]) -> Tensor:
        panel, column = np.divmod(ids, _BLOCK)
        words = torch.from_numpy(np.ascontiguousarray(linear.panels[panel, :, column]))
        return words.view(self._dtype)[:, : linear.inputs].float().contiguous()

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

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        """Weights go on huge pages: every step streams them all, and TLB misses slow that."""
        if size < _HUGE_PAGE // 8:  # adapters come and go, and should not pin an arena
            return _reserve(size)
        if size > len(self._arena):
            self._arena = _reserve(max(size, _ARENA_BYTES), huge=True)
        taken, self._arena = self._arena[:size], self._arena[size:]
        return taken


def _reserve(size: int, *, huge: bool = False) -> NDArray[np.uint8]:
    """Page-aligned memory that the system provides only when it is first written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge:
        with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def _floats(vector: Tensor | None) -> NDArray[np.float32] | None:
    return None if vector is None else vector.detach().float().numpy().copy()


def _rows(batch: Batch, rotation: Rotation) -> "_cpu._Batch":
    return batch.positions, batch.tables, batch.pages, rotation[0].numpy(), rotation[1].numpy()
