"""The fused decoder: a program with its weights, prepared for one set of kernels.

It also does what comes before and after the program: the embedding look-up, the rotations for RoPE,
and the logits. `runner.py` calls it for each step.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmbus.backends.native.kv_cache_size import CacheNeeds
from llmbus.backends.native.lora import Lora, LowRank, net_update
from llmbus.backends.native.packed_cache import Matrices
from llmbus.backends.native.program import CachedOperation, DecoderProgram, Matmul, Planned
from llmbus.backends.native.rope import Rotation
from llmbus.backends.native.spec import LinearSpec
from llmbus.engine.step_batch import CacheSpec
from llmbus.execution.kv_cache_memory import MemoryDemand
from llmbus.kernels.formats import Matrix
from llmbus.kernels.interface import ForwardBatch, Instruction, Kernels
from llmbus.kernels.operations import Attention, Experts, Linear


@dataclass(frozen=True, eq=False)
class PreparedLora:
    """A LoRA adapter whose matrices the kernels have prepared."""

    digest: str
    updates: Mapping[int, tuple[Any, Any]]  # the shrink and the expand, by instruction index


class Preparer:
    """Gives a program's operations their weights, and hands them to the kernels."""

    def __init__(self, kernels: Kernels[Any], program: DecoderProgram, matrices: Matrices) -> None:
        self.kernels = kernels
        self._program = program
        self._matrices = matrices

    def without_caches(self, instructions: Iterable[Planned]) -> list[Instruction[Any]]:
        """Prepares all but the operations with a cache, which must wait until its size is known."""
        return [
            each
            if isinstance(each.op, CachedOperation)
            else replace(each, op=self.prepare(each.op))
            for each in instructions
        ]

    def low_rank(self, matmul: Matmul, terms: Sequence[LowRank], rank: int) -> tuple[Any, Any]:
        """Prepares the shrink and the expand of an update, which has a term for each matrix."""
        shrinks, expands = zip(*self._lora_linears(matmul, terms, rank), strict=True)
        return self._prepare_linears(matmul, shrinks), self._prepare_linears(matmul, expands)

    def _lora_linears(
        self, matmul: Matmul, terms: Sequence[LowRank], rank: int
    ) -> Iterator[tuple[Linear, Linear]]:
        """Yields the shrink and the expand for each matrix of the matmul, padded to one rank."""
        dtype = self._program.floats.dtype
        for linear, term in zip(matmul.linears, terms, strict=True):
            shrink, expand = (Matrix.of(half.to(dtype)) for half in term.padded(rank))
            yield self._linear(linear, [shrink], None), Linear([expand])

    def prepare(self, op: Any) -> Any:
        if not isinstance(op, Matmul):
            return self.kernels.prepare(op)
        linears = []
        for linear in op.linears:
            biases = [self._program.vector(bias) for bias in linear.biases]
            bias = torch.cat(biases) if biases else None
            linears.append(self._linear(linear, self._matrices(linear), bias))
        return self._prepare_linears(op, linears)

    def _prepare_linears(self, matmul: Matmul, linears: Sequence[Linear]) -> Any:
        """Prepares all the linears as experts if the matmul is routed, or else its only one."""
        top_k = matmul.top_k
        return self.kernels.prepare(Experts(linears, top_k) if top_k else linears[0])

    def _linear(self, linear: LinearSpec, weight: Sequence[Matrix], bias: Tensor | None) -> Linear:
        norm = self._program.vector(linear.norm)
        epsilon = self._program.spec.epsilon
        return Linear(weight, bias, norm, epsilon, linear.gate, linear.activation)


class FusedDecoder:
    """Holds a model's prepared weights. It has no KV cache: `with_caches` allocates one."""

    def __init__(
        self,
        program: DecoderProgram,
        matrices: Matrices,
        kernels: Kernels[Any],
        device: torch.device,
    ) -> None:
        self.kernels = kernels
        self.device = device
        self._program = program
        self._spec = spec = program.spec
        self.matrices = matrices
        self._preparer = Preparer(kernels, program, matrices)
        self.dtype = program.floats.dtype

        prepare = self._preparer.prepare
        self.head = prepare(Matmul((spec.head,)))
        self._embedding = self.head if spec.tied else prepare(Matmul((spec.embedding,)))
        self._per_layer = spec.per_layer and prepare(Matmul((spec.per_layer.table,)))
        self.tables: list[Any] = [self._embedding, *filter(None, [self._per_layer])]
        self.vocabulary = spec.vocabulary
        self._instructions = self._preparer.without_caches(program.instructions)
        self._rotations = [Rotation(*each, device) for each in program.ropes]
        self.has_mrope = any(rope.mrope_section for rope, _ in program.ropes)
        self.layer_ends = program.layer_ends
        per_layer = [spec.per_layer.table.inputs] if spec.per_layer else []
        self.widths = [spec.embedding.inputs, *per_layer, *(each.width for each in self._rotations)]
        self.needs = self._needs()

    @property
    def final_norm(self) -> Tensor:
        """The weights of the norm before the head, on the CPU."""
        assert self._spec.head.norm
        return self._program.vector(self._spec.head.norm)

    def with_caches(self, cache: CacheSpec) -> list[Instruction[Any]]:
        """Returns the prepared instructions, with a newly allocated KV cache and state slots."""
        # By layer, this has the attention that fills that layer's KV cache.
        writers: dict[int, Any] = {}

        def prepare(cached: CachedOperation) -> Any:
            if not isinstance(op := cached.op, Attention):
                return self.kernels.prepare(op, cache.states)
            pages = cache.window_pages if op.window else cache.pages
            prepared = self.kernels.prepare(op, pages, shared=writers.get(cached.layer))
            writers.setdefault(cached.layer, prepared)
            return prepared

        return [
            replace(instruction, op=prepare(instruction.op))
            if isinstance(instruction.op, CachedOperation)
            else instruction
            for instruction in self._instructions
        ]

    def demand(self, context: int) -> MemoryDemand:
        """Says how much working memory a step needs, so that the KV cache leaves room for it."""

        def width(matmul: Matmul) -> int:
            linear = matmul.linears[0]
            outputs = sum(size for _, size in linear.modules)
            return (matmul.top_k or 1) * (linear.inputs * (2 if linear.gate else 1) + outputs)

        widest = max(width(i.op) for i in self._program.instructions if isinstance(i.op, Matmul))
        kv_width = max((2 * a.kv_heads * a.head_dim for a in self._spec.attentions), default=0)
        gathered = kv_width * self.dtype.itemsize * context if self.kernels.name == "torch" else 0
        return MemoryDemand({self.device: 1}, widest + sum(self.widths), self.vocabulary, gathered)

    def inputs(
        self,
        tokens: Sequence[int] | Tensor,
        batch: ForwardBatch,
        long: Sequence[bool],
        mrope: NDArray[np.int32] | None = None,
    ) -> list[Tensor]:
        """Returns the program's given registers, each [rows, width]: embeddings, then rotations.

        `long` says for each chunk whether its text is past LongRoPE's original context. `mrope`,
        [rows, 3], replaces the positions of the batch.
        """
        given = [self.embeddings(tokens)]
        if inputs := self._spec.per_layer:
            scale = inputs.norm.shape[0] ** 0.5
            given.append(self.kernels.weight_rows(self._per_layer, tokens).mul_(scale))
        return given + self.rotations(batch, long, mrope)

    def embeddings(self, tokens: Sequence[int] | Tensor) -> Tensor:
        rows = self.kernels.weight_rows(self._embedding, tokens)
        return _scaled(rows, self._spec.embedding_scale)

    def rotations(
        self, batch: ForwardBatch, long: Sequence[bool], mrope: NDArray[np.int32] | None
    ) -> list[Tensor]:
        places = batch.positions[:, None] if mrope is None else mrope
        positions = torch.from_numpy(places).to(self.device, non_blocking=True)
        long_rows = None
        if any(long):
            lengths = torch.from_numpy(batch.starts).diff()
            long_rows = torch.tensor(long).repeat_interleave(lengths)[:, None]
            long_rows = long_rows.to(self.device, non_blocking=True)
        return [rotation.at(positions, long_rows) for rotation in self._rotations]

    def logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        """Returns the logits, [len(rows), vocabulary], for those rows of `hidden`."""
        if not rows:
            return hidden[:0, :0]
        if rows != list(range(len(hidden))):
            hidden = hidden[torch.tensor(rows).to(self.device, non_blocking=True)]
        logits = _scaled(self.kernels.linear(self.head, hidden), self._spec.logit_scale)
        cap = self._spec.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def normalised(self, hidden: Tensor, rows: list[int]) -> Tensor:
        """Returns those rows of `hidden` after the final norm, as fp32 on the CPU."""
        selected, weight = hidden[rows].float().cpu(), self.final_norm
        return torch.rms_norm(selected, selected.shape[1:], weight, self._spec.epsilon)

    def prepare_lora(self, lora: Lora | None, merged: Lora | None) -> PreparedLora:
        """Prepares the updates that turn the packed weights into those of the adapter `lora`.

        None stands for the base model. The updates subtract `merged`, the adapter that was merged
        into the weights.
        """
        updates = {}
        for index, instruction in enumerate(self._program.instructions):
            if isinstance(matmul := instruction.op, Matmul):
                terms = [net_update(lora, merged, linear) for linear in matmul.linears]
                if rank := max(len(term.shrink) for term in terms):
                    updates[index] = self._preparer.low_rank(matmul, terms, rank)
        return PreparedLora(lora.digest if lora else "base", updates)

    def _needs(self) -> CacheNeeds:
        needs = CacheNeeds()
        for op in (
            instruction.op.op
            for instruction in self._instructions
            if isinstance(instruction.op, CachedOperation)
        ):
            if not isinstance(op, Attention):
                needs.state += self.kernels.page_or_slot_bytes(op)
            elif op.kv_inputs and op.window:
                needs.window_page += self.kernels.page_or_slot_bytes(op)
                needs.window = max(needs.window, op.window)
            elif op.kv_inputs:
                needs.page += self.kernels.page_or_slot_bytes(op)
        for rope, _ in self._program.ropes:
            if rope.rope_type == "longrope":
                needs.short_rope_limit = rope.original_max_position_embeddings
        return needs


def _scaled(rows: Tensor, scale: float) -> Tensor:
    return rows if scale == 1 else rows.mul_(scale)
