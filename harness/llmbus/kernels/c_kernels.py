"""The CPU kernels: the Python side of the C extension in `c/`, which the native back end uses.

Each operation, program and batch crosses to C as a flat list of fields. The order of the fields
here must match the order in which `c/boundary_operations.c` and `c/boundary_programs.c` read them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# After torch, so that the extension binds to the OpenMP runtime that torch has loaded.
from llmbus.kernels import _cpu
from llmbus.kernels.formats import BLOCK, FORMATS, Q8_N, round_up
from llmbus.kernels.interface import PAGE_TOKENS, ForwardBatch, Instruction, LoraUpdate, Register
from llmbus.kernels.memory import reserve
from llmbus.kernels.operations import (
    Attention,
    Combine,
    Convolution,
    DeltaRule,
    EncoderAttention,
    Experts,
    Gate,
    LayerNorm,
    Linear,
    Operation,
    Recurrent,
    Router,
    ScaledNorm,
    SelectiveScan,
    Stateful,
)

instruction_sets = _cpu.instruction_sets

_KINDS = get_args(Operation)
_PROGRAM = len(_KINDS)
_FORMAT_NUMBERS = {name: number for number, name in enumerate([*FORMATS, Q8_N.name])}
_STRIP = 32  # A head's recurrent state is padded to whole strips of this many columns.


@dataclass(frozen=True)
class COperation:
    """An operation that the C extension has checked, with its KV cache or states if it has any."""

    op: Operation
    handle: "_cpu.Handle"
    memory: NDArray[np.uint8] | None  # [page or slot, bytes]

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The numbers of outputs and of inputs of a linear operation."""
        assert isinstance(self.op, Linear)
        return sum(matrix.outputs for matrix in self.op.weight), self.op.weight[0].inputs

    @cached_property
    def alone(self) -> "CProgram":
        """A program of this linear operation alone. Its given registers are the result and `x`."""
        assert isinstance(self.op, Linear)
        outputs, inputs = self.shape
        instruction = Instruction(self, x=Register.GIVEN + 1, out=Register.GIVEN)
        return _link([instruction], [outputs, inputs * (2 if self.op.gate else 1)])


@dataclass(frozen=True)
class CProgram:
    """A program that the C extension has linked."""

    handle: "_cpu.Handle"
    # These say which parts of a batch the instructions need, so that only those are sent.
    chunks: bool
    pages: bool
    window_pages: bool
    slots: bool


class CKernels:
    """Implements `Kernels` in C for one instruction set, such as "avx2"."""

    def __init__(self, instruction_set: str) -> None:
        self.name = instruction_set
        self._number = instruction_sets().index(instruction_set)

    def prepare(
        self, op: Operation, capacity: int = 0, shared: COperation | None = None
    ) -> COperation:
        """Hands the operation to C. Weights are not copied, so they may stay in a mapped file."""
        fields, memory = self._fields(op), shared.memory if shared else None
        if isinstance(op, Stateful):
            if memory is None:
                # Every forward pass streams whole states.
                huge = isinstance(op, DeltaRule | SelectiveScan)
                memory = reserve(capacity * self.page_or_slot_bytes(op), huge=huge).reshape(
                    capacity, -1
                )
            fields += [len(memory), memory]
        return COperation(op, _cpu.make(_KINDS.index(type(op)), *fields), memory)

    def page_or_slot_bytes(self, op: Stateful) -> int:
        if isinstance(op, Convolution):
            return 4 * op.weight[:, 1:].numel()
        if isinstance(op, DeltaRule):
            return 4 * op.heads * op.key_dim * round_up(op.value_dim, _STRIP)
        if isinstance(op, SelectiveScan):
            return 4 * op.heads * op.state_dim * round_up(op.head_dim, _STRIP)
        padded = round_up(op.head_dim, BLOCK)
        return 2 * PAGE_TOKENS * op.kv_heads * padded * op.format.dtype.itemsize

    def copy_page(self, attention: COperation, source: int, target: int) -> None:
        assert attention.memory is not None
        attention.memory[target] = attention.memory[source]

    def weight_rows(self, linear: COperation, ids: Sequence[int] | Tensor) -> Tensor:
        out = np.empty((len(ids), linear.shape[1]), np.float32)
        _cpu.weight_rows(linear.handle, len(ids), np.asarray(ids).astype(np.int32), out)
        return torch.from_numpy(out)

    def linear(self, linear: COperation, x: Tensor) -> Tensor:
        out = np.empty((len(x), linear.shape[0]), np.float32)
        self._run(linear.alone, len(x), out, x.numpy(), 0)
        return torch.from_numpy(out)

    def link(
        self, instructions: Sequence[Instruction[COperation]], widths: Sequence[int]
    ) -> CProgram:
        return _link(instructions, widths)

    def run(
        self,
        program: CProgram,
        batch: ForwardBatch,
        given: Sequence[Tensor],
        updates: Sequence[LoraUpdate[COperation]] = (),
    ) -> Tensor:
        fields = [*(rows.numpy() for rows in given), *_batch_fields(program, batch), len(updates)]
        for each in sorted(updates, key=lambda update: update.instruction):
            fields += (
                each.instruction,
                each.first_row,
                each.rows,
                each.shrink.handle,
                each.expand.handle,
            )
        self._run(program, len(given[0]), *fields)
        return given[0]

    def _run(self, program: CProgram, rows: int, *fields: object) -> None:
        _cpu.run(self._number, torch.get_num_threads(), program.handle, rows, *fields)

    def _fields(self, op: Operation) -> list[object]:
        """Flattens an operation into the fields that `c/boundary_operations.c` reads."""
        fields: list[object]
        match op:
            case Linear():
                fields = [op.weight[0].inputs, len(op.weight)]
                for part in op.weight:
                    fields += _FORMAT_NUMBERS[part.format.name], part.outputs, part.panels.numpy()
                fields += *_floats(op.bias, op.norm), float(op.epsilon)
                fields += op.gate or 0, op.activation or 0
            case Experts():
                fields = [len(op.linears), op.top_k]
                fields += (self.prepare(linear).handle for linear in op.linears)
            case Router():
                fields = [op.experts, op.top_k, op.groups, op.top_groups, op.sigmoid, op.normalises]
                fields += float(op.epsilon), float(op.scale), *_floats(op.bias, op.scales)
            case Combine():
                fields = [op.top_k]
            case Attention():
                fields = [op.heads, op.kv_heads, op.head_dim, float(op.scale), float(op.epsilon)]
                fields += _FORMAT_NUMBERS[op.format.name], op.window or 0, op.kv_inputs
                fields += op.value_norm, op.gated, op.bidirectional
                fields += _floats(op.query_norm, op.key_norm, op.sinks)
            case Convolution():
                fields = [*op.weight.shape, op.gated, op.first, *_floats(op.weight.T, op.bias)]
            case DeltaRule():
                fields = [op.heads, op.key_heads, op.key_dim, op.value_dim, op.tiled]
                fields += float(op.epsilon), *_floats(op.rates, op.time_bias, op.norm)
            case SelectiveScan():
                fields = [op.heads, op.groups, op.state_dim, op.head_dim, float(op.epsilon)]
                fields += _floats(op.rates, op.time_bias, op.skip, op.norm)
            case ScaledNorm():
                fields = [1 if op.norm is None else len(op.norm), *_floats(op.norm)]
                fields += float(op.epsilon), float(op.scale), float(op.after)
            case Gate():
                fields = [op.activation, op.first, op.width]
            case LayerNorm():
                fields = [len(op.weight), *_floats(op.weight, op.bias), float(op.epsilon)]
            case EncoderAttention():
                longest = 0 if op.bias is None else op.bias.shape[1] // 2 + 1
                fields = [op.heads, op.head_dim, float(op.scale)]
                fields += -1 if op.reach is None else op.reach, longest, *_floats(op.bias)
        return fields


def _link(instructions: Sequence[Instruction[COperation]], widths: Sequence[int]) -> CProgram:
    fields: list[object] = [len(widths), *widths, len(instructions)]
    for instruction in instructions:
        other = -1 if instruction.other is None else instruction.other
        fields += instruction.op.handle, instruction.x, instruction.out, other, instruction.add
    ops = [instruction.op.op for instruction in instructions]
    windows = {bool(op.window) for op in ops if isinstance(op, Attention)}
    slots = any(isinstance(op, Recurrent) for op in ops)
    chunks = any(isinstance(op, Stateful | EncoderAttention) for op in ops)
    return CProgram(_cpu.make(_PROGRAM, *fields), chunks, False in windows, True in windows, slots)


def _batch_fields(program: CProgram, batch: ForwardBatch) -> list[object]:
    """Flattens those parts of a batch that the program needs, as `read_run` in C expects them."""
    fields: list[object] = []
    if program.chunks:
        fields += len(batch.chunks), batch.starts, batch.positions, batch.last_seen
    if program.pages:
        fields += len(batch.pages), batch.pages, batch.tables
    if program.window_pages:
        fields += len(batch.windowed.pages), batch.windowed.pages, batch.windowed.tables
    if program.slots:
        fields += batch.state_reads, batch.state_writes
    return fields


def _floats(*tensors: Tensor | None) -> list[NDArray[np.float32] | None]:
    return [
        None if each is None else each.detach().float().contiguous().numpy() for each in tensors
    ]
