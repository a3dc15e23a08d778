"""Runs the layers of a tower on a set of kernels, in slices that each take a short time.

A slice is bounded by its arithmetic. Matmuls are cut by rows and attention by heads, which changes
no result.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from llmbus.backends.native.encoders.spec import NormSpec
from llmbus.backends.native.packed_cache import Matrices
from llmbus.backends.native.source import LoadedVectors
from llmbus.backends.native.spec import LinearSpec, Vector
from llmbus.backends.native.vision.long_attention import long_attention
from llmbus.kernels.interface import ForwardBatch, Instruction, Kernels, Register, SequenceChunk
from llmbus.kernels.operations import EncoderAttention, LayerNorm, Linear

WIDE, _, _, SPARE, _, FIRST = Register
# The multiplications in a slice. Two cores need about 30 ms for them.
_SLICE_ON_CPU, _SLICE_ON_GPU = 4 * 10**9, 10**12


@dataclass(frozen=True)
class Block:
    """A pre-norm transformer layer. An RMS norm is part of the linear operation that follows it."""

    attention_norm: NormSpec | None
    qkv: LinearSpec
    out: LinearSpec
    mlp_norm: NormSpec | None
    up: LinearSpec
    down: LinearSpec
    heads: int


class TowerLayers:
    """A tower's weights, prepared for one set of kernels. All activations are fp32 on `device`."""

    def __init__(
        self,
        linears: Sequence[LinearSpec],
        vectors: LoadedVectors,
        matrices: Matrices,
        kernels: Kernels[Any],
        device: torch.device,
        epsilon: float,
    ) -> None:
        self.device = device
        self._kernels = kernels
        self._vectors = vectors
        self._epsilon = epsilon
        self._slice = _SLICE_ON_CPU if device.type == "cpu" else _SLICE_ON_GPU
        self._linears = {each: self._prepare(each, matrices) for each in linears}
        self.vector = cache(self._on_device)
        self._programs = cache(self._link_block)
        self._attentions = cache(self._link_attention)

    def linear(self, linear: LinearSpec, x: Tensor) -> Tensor:
        return self._kernels.linear(self._linears[linear], x.contiguous())

    def layer_norm(self, norm: NormSpec, x: Tensor, epsilon: float | None = None) -> Tensor:
        weight, bias = self.vector(norm.weight), norm.bias and self.vector(norm.bias)
        return torch.layer_norm(x, weight.shape, weight, bias, epsilon or self._epsilon)

    def row_slices(self, rows: int, *linears: LinearSpec) -> Iterator[slice]:
        """Cuts rows into equal parts, each of which these linear operations take in one slice."""
        work = rows * sum(each.inputs * _outputs(each) for each in linears)
        size = -(-rows // -(-work // self._slice))
        return (slice(first, first + size) for first in range(0, rows, size))

    def block(
        self, block: Block, x: Tensor, lengths: Sequence[int], rotation: Tensor | None = None
    ) -> Iterator[None]:
        """Applies a layer to `x`, [rows, width], in place. `attention` explains the rest."""
        before, after = self._programs(block)
        qkv = x.new_empty(len(x), _outputs(block.qkv))
        for rows in self.row_slices(len(x), block.qkv):
            self._run(before, qkv[rows], x[rows])
            yield
        mixed = yield from self.attention(qkv, block.heads, lengths, rotation)
        for rows in self.row_slices(len(x), block.out, block.up, block.down):
            self._run(after, x[rows], mixed[rows])
            yield

    def attention(
        self,
        qkv: Tensor,
        heads: int,
        lengths: Sequence[int],
        rotation: Tensor | None = None,
        scale: float | None = None,
    ) -> Generator[None, None, Tensor]:
        """Returns bidirectional attention within each run of rows, whose `lengths` are given.

        `qkv` is [queries | keys | values], and is overwritten. `rotation` is as `EncoderAttention`
        takes it.
        """
        dim = qkv.shape[1] // 3 // heads
        if len(lengths) == 1 and dim * len(qkv) ** 2 > self._slice:  # One head is two slices.
            return (yield from long_attention(qkv, heads, rotation, scale, self._slice))
        batch = ForwardBatch([SequenceChunk(0, length) for length in lengths])
        # A thread takes whole heads, so a slice has some for each.
        at_once = self._slice // (2 * dim * sum(length**2 for length in lengths))
        at_once = min(heads, max(1, at_once // torch.get_num_threads()) * torch.get_num_threads())
        parts = []
        for first in range(0, heads, at_once):
            some = qkv.view(len(qkv), 3, heads, dim)[:, :, first : first + at_once]
            given = [qkv.new_empty(len(qkv), some.shape[2] * dim), some.flatten(1).contiguous()]
            given += [] if rotation is None else [rotation]
            widths = tuple(each.shape[1] for each in given)
            program = self._attentions(dim, scale or dim**-0.5, widths)
            parts.append(self._kernels.run(program, batch, given))
            yield
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def _run(self, program: Any, out: Tensor, x: Tensor) -> None:
        result = self._kernels.run(program, ForwardBatch([SequenceChunk(0, len(x))]), [out, x])
        if result is not out:
            out.copy_(result)

    def _link_block(self, block: Block) -> tuple[Any, Any]:
        """Returns the programs before and after a block's attention.

        The first makes [qkv, x] of [_, x]. The second adds to `x`, and is given [x, mixed].
        """
        linears, width = self._linears, block.qkv.inputs

        def normed(norm: NormSpec | None, linear: LinearSpec, x: int, out: int) -> list[Any]:
            if norm is None:
                return [Instruction(linears[linear], x, out)]
            op = LayerNorm(self._vectors(norm.weight), self._vectors(norm.bias), self._epsilon)
            first = Instruction(self._kernels.prepare(op), x, SPARE)
            return [first, Instruction(linears[linear], SPARE, out)]

        before = normed(block.attention_norm, block.qkv, FIRST + 1, FIRST)
        after = [
            Instruction(linears[block.out], FIRST + 1, FIRST, add=True),
            *normed(block.mlp_norm, block.up, FIRST, WIDE),
            Instruction(linears[block.down], WIDE, FIRST, add=True),
        ]
        return (
            self._kernels.link(before, [_outputs(block.qkv), width]),
            self._kernels.link(after, [width, block.out.inputs]),
        )

    def _link_attention(self, dim: int, scale: float, widths: tuple[int, ...]) -> Any:
        op = self._kernels.prepare(EncoderAttention(widths[0] // dim, dim, scale))
        rotation = FIRST + 2 if len(widths) > 2 else None
        return self._kernels.link([Instruction(op, FIRST + 1, FIRST, other=rotation)], widths)

    def _prepare(self, linear: LinearSpec, matrices: Matrices) -> Any:
        bias = torch.cat([self._vectors(each) for each in linear.biases]) if linear.bias else None
        norm = self._vectors(linear.norm)
        op = Linear(matrices(linear), bias, norm, self._epsilon, linear.gate, linear.activation)
        return self._kernels.prepare(op)

    def _on_device(self, vector: Vector) -> Tensor:
        return self._vectors(vector).to(self.device)


def _outputs(linear: LinearSpec) -> int:
    return sum(outputs for _, outputs in linear.modules)
