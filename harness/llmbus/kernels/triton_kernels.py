"""The GPU kernels: Triton's from `triton/`, with cuBLAS for float matrices.

They keep weights and caches as the torch kernels do, which can therefore check them or take over.
Between instructions, activations stay in the dtype that their kernel gave. A register that is added
to, such as the residual stream, stays in fp32.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from llmbus.kernels.formats import Matrix
from llmbus.kernels.interface import ForwardBatch, Instruction
from llmbus.kernels.operations import (
    Attention,
    Combine,
    Convolution,
    DeltaRule,
    Experts,
    Gate,
    Linear,
    Router,
    ScaledNorm,
    SelectiveScan,
)
from llmbus.kernels.torch_kernels import TorchKernels, TorchOperation, execute
from llmbus.kernels.triton import attention, matmul, recurrent, rowwise
from llmbus.kernels.triton.batch_metadata import BatchMetadata
from llmbus.kernels.triton.graphs import CudaGraphs, Updates, can_replay


@dataclass(frozen=True)
class TritonProgram:
    instructions: Sequence[Instruction[TorchOperation]]
    graphs: CudaGraphs


class TritonKernels:
    """Implements `Kernels` on one GPU, and replays decode batches as CUDA graphs."""

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is the type that quantized weights are dequantized to."""
        self._device = device
        self._dtype = dtype
        self._sm_count = torch.cuda.get_device_properties(device).multi_processor_count
        self.specification = spec = TorchKernels(device)
        self.prepare, self.page_or_slot_bytes, self.copy_page = (
            spec.prepare,
            spec.page_or_slot_bytes,
            spec.copy_page,
        )

    def weight_rows(self, linear: TorchOperation, ids: Sequence[int] | Tensor) -> Tensor:
        [weight] = linear.parts
        if isinstance(weight, Tensor):
            return self.specification.weight_rows(linear, ids)
        with torch.cuda.device(self._device):  # Triton launches on the current device.
            return matmul.look_up(weight, torch.as_tensor(ids).to(self._device, non_blocking=True))

    def linear(self, linear: TorchOperation, x: Tensor) -> Tensor:
        with torch.cuda.device(self._device):
            return self._linear(linear, x).float()

    def link(
        self, instructions: Sequence[Instruction[TorchOperation]], widths: Sequence[int]
    ) -> TritonProgram:
        return TritonProgram(
            instructions, CudaGraphs(partial(self._forward, instructions), widths, self._device)
        )

    def run(
        self,
        program: TritonProgram,
        batch: ForwardBatch,
        given: Sequence[Tensor],
        updates: Updates = (),
    ) -> Tensor:
        with torch.cuda.device(self._device):
            if can_replay(batch, updates):
                return program.graphs.run(batch, given, updates)
            return self._forward(
                program.instructions, BatchMetadata.of(batch, self._device), given, updates
            )

    def _forward(
        self,
        instructions: Sequence[Instruction[TorchOperation]],
        metadata: BatchMetadata,
        given: Sequence[Tensor],
        updates: Updates,
    ) -> Tensor:
        return execute(instructions, given, updates, partial(self.perform, metadata))

    def perform(
        self, metadata: BatchMetadata, prepared: TorchOperation, x: Tensor, other: Tensor | None
    ) -> Tensor:
        """Launches the kernels of one operation."""
        match prepared.op, other:
            case Linear(), _:
                return self._linear(prepared, x)
            case Experts(), Tensor() as routing:
                return self._experts(prepared, routing, x)
            case Router() as router, _:
                return rowwise.route(router, metadata, x)
            case Combine(top_k=top_k), Tensor() as routing:
                return rowwise.combine(top_k, x, routing)
            case Attention() as op, rotation if prepared.cache:
                return attention.attend(op, prepared.cache, metadata, x, rotation, self._sm_count)
            case Convolution() as convolution, _:
                return recurrent.convolve(convolution, prepared.states, metadata, x)
            case DeltaRule() as rule, Tensor() as gates:
                return recurrent.delta_rule(rule, prepared.states, metadata, x, gates, self._dtype)
            case SelectiveScan() as scan, Tensor() as gates:
                states = prepared.states
                return recurrent.selective_scan(scan, states, metadata, x, gates, self._dtype)
            case ScaledNorm(norm=norm, epsilon=epsilon, scale=scale), _:
                return rowwise.norm_and_gate(x, norm=norm, epsilon=epsilon, scale=scale)
            case Gate(activation=activation, first=first, width=width), Tensor() as values:
                own = values[:, first : first + width]
                return rowwise.norm_and_gate(own, gates=x, activation=activation)
        raise ValueError(f"{type(prepared.op).__name__} needs a second input")

    def _experts(self, prepared: TorchOperation, routing: Tensor, x: Tensor) -> Tensor:
        """Runs the experts as a grouped matmul, on weights with a first dimension of experts."""
        first = prepared.experts[0]
        assert isinstance(first.op, Linear)
        groups = matmul.group(routing, len(prepared.experts))
        rows = x.reshape(-1, first.width)
        stack = replace(first, op=replace(first.op, bias=None), parts=prepared.parts)
        out = self._linear(stack, rows, groups)
        if prepared.biases is not None:
            rowwise.add_biases(out, prepared.biases, routing)
        return out.view(len(x), -1)

    def _linear(
        self, linear: TorchOperation, x: Tensor, groups: matmul.ExpertGroups | None = None
    ) -> Tensor:
        op = linear.op
        assert isinstance(op, Linear)
        activated: dict[torch.dtype, Tensor] = {}
        results = []
        for part in linear.parts:
            dtype = self._dtype if isinstance(part, Matrix) else part.dtype
            if dtype not in activated:
                activated[dtype] = _activate(op, x, dtype)
            if isinstance(part, Tensor) and groups is None:
                results.append(functional.linear(activated[dtype], part))
            else:
                results.append(matmul.multiply(activated[dtype], part, groups))
        out = results[0] if len(results) == 1 else torch.cat(results, dim=1)
        return out if op.bias is None else out + op.bias


def _activate(op: Linear, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Applies a linear operation's norm, gate or activation to `x`, and casts it to `dtype`."""
    if op.gate:
        gates, values = x.chunk(2, dim=1)
        return rowwise.norm_and_gate(values, dtype, gates=gates, activation=op.gate)
    if op.norm is not None or op.activation:
        return rowwise.norm_and_gate(
            x, dtype, norm=op.norm, epsilon=op.epsilon, activation=op.activation
        )
    return x.to(dtype)
