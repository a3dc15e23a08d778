"""The kernels in Triton, with cuBLAS for plain matrices.

They keep weights and caches as the torch kernels do, which can therefore check them or take over.
Rows between steps stay in the type that their kernel gave, except for what is added to.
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
    Blend,
    Combine,
    Convolution,
    DeltaRule,
    Experts,
    Gate,
    Linear,
    Router,
)
from llmbus.kernels.torch_kernels import Placed, TorchKernels, execute
from llmbus.kernels.triton import attention, matmul, recurrent, rowwise
from llmbus.kernels.triton.batch_metadata import BatchMetadata
from llmbus.kernels.triton.graphs import Graphs, Updates, can_replay


@dataclass(frozen=True)
class TritonProgram:
    steps: Sequence[Instruction[Placed]]
    graphs: Graphs


class TritonKernels:
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is what integer weights are widened to."""
        self._device = device
        self._dtype = dtype
        self._processors = torch.cuda.get_device_properties(device).multi_processor_count
        self.specification = spec = TorchKernels(device)
        self.prepare, self.unit_bytes, self.copy_page = (
            spec.prepare,
            spec.unit_bytes,
            spec.copy_page,
        )

    def weight_rows(self, linear: Placed, ids: Sequence[int]) -> Tensor:
        [weight] = linear.parts
        if isinstance(weight, Tensor):
            return self.specification.weight_rows(linear, ids)
        with torch.cuda.device(self._device):  # Triton launches on the current one
            return matmul.look_up(weight, torch.tensor(ids).to(self._device, non_blocking=True))

    def linear(self, linear: Placed, x: Tensor) -> Tensor:
        with torch.cuda.device(self._device):
            return self._linear(linear, x).float()

    def link(self, steps: Sequence[Instruction[Placed]], widths: Sequence[int]) -> TritonProgram:
        return TritonProgram(steps, Graphs(partial(self._forward, steps), widths, self._device))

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
                program.steps, BatchMetadata.of(batch, self._device), given, updates
            )

    def _forward(
        self,
        steps: Sequence[Instruction[Placed]],
        layout: BatchMetadata,
        given: Sequence[Tensor],
        updates: Updates,
    ) -> Tensor:
        return execute(steps, given, updates, partial(self.perform, layout))

    def perform(
        self, layout: BatchMetadata, placed: Placed, x: Tensor, other: Tensor | None
    ) -> Tensor:
        match placed.op, other:
            case Linear(), _:
                return self._linear(placed, x)
            case Experts(), Tensor() as routing:
                return self._experts(placed, routing, x)
            case Router() as router, _:
                return rowwise.route(router, layout, x)
            case Combine(chosen=chosen), Tensor() as routing:
                return rowwise.combine(chosen, x, routing)
            case Attention() as op, rotation if placed.cache:
                return attention.attend(op, placed.cache, layout, x, rotation, self._processors)
            case Convolution() as convolution, _:
                return recurrent.convolve(convolution, placed.states, layout, x)
            case DeltaRule() as rule, Tensor() as gates:
                return recurrent.delta_rule(rule, placed.states, layout, x, gates, self._dtype)
            case Blend(norm=norm, epsilon=epsilon, scale=scale), _:
                return rowwise.blend(x, norm=norm, epsilon=epsilon, scale=scale)
            case Gate(activation=activation, first=first, width=width), Tensor() as values:
                own = values[:, first : first + width]
                return rowwise.blend(own, gates=x, activation=activation)
        raise ValueError(f"{type(placed.op).__name__} needs a second input")

    def _experts(self, placed: Placed, routing: Tensor, x: Tensor) -> Tensor:
        """As one linear operation, whose weights have a first dimension of experts."""
        first = placed.experts[0]
        assert isinstance(first.op, Linear)
        assert first.op.bias is None
        groups = matmul.group(routing, len(placed.experts))
        rows = x.reshape(-1, first.width)
        return self._linear(replace(first, parts=placed.parts), rows, groups).view(len(x), -1)

    def _linear(self, linear: Placed, x: Tensor, groups: matmul.Groups | None = None) -> Tensor:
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
    if op.gate:
        gates, values = x.chunk(2, dim=1)
        return rowwise.blend(values, dtype, gates=gates, activation=op.gate)
    if op.norm is not None:
        return rowwise.blend(x, dtype, norm=op.norm, epsilon=op.epsilon)
    return x.to(dtype)
