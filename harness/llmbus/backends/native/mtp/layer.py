"""Runs the MTP layer on the decoder's kernels, with a KV cache of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from llmbus.backends.native.decoder import FusedDecoder, Preparer
from llmbus.backends.native.mtp.spec import MtpSpec
from llmbus.backends.native.packed_cache import Matrices
from llmbus.backends.native.program import CachedOperation, DecoderProgram, Matmul
from llmbus.kernels.interface import ForwardBatch, Instruction, Register
from llmbus.kernels.operations import Attention, Linear, ScaledNorm

_HIDDEN, _ROTATION, _JOINED = range(Register.GIVEN, Register.GIVEN + 3)


class MtpLayer:
    """The layer's prepared weights. It can run once `allocate` has given it a KV cache.

    Both ways to run it take the rows' embeddings, their rotations, and the hidden state before each
    row. That state has only the weights of its final norm multiplied in. Dividing by its size would
    change nothing, since the layer normalises it again.
    """

    def __init__(
        self, spec: MtpSpec, program: DecoderProgram, matrices: Matrices, decoder: FusedDecoder
    ) -> None:
        """`program` has the instructions of `spec.layer`."""
        self._kernels = kernels = decoder.kernels
        preparer, epsilon = Preparer(kernels, program, matrices), program.spec.epsilon
        self._widths = [*decoder.widths, spec.projection.inputs]
        self._norm = program.vector(spec.norm).to(decoder.device)
        # Once each half is normalised, a norm of the whole row only multiplies by its weights.
        halves = program.vector(spec.embedding_norm), program.vector(spec.hidden_norm)
        each_half = kernels.prepare(ScaledNorm(torch.ones_like(halves[0]), epsilon))
        projection = Linear(matrices(spec.projection), norm=torch.cat(halves), epsilon=epsilon)
        self._projecting = [
            Instruction(each_half, _JOINED, Register.WIDE),
            Instruction(kernels.prepare(projection), Register.WIDE, _HIDDEN),
        ]
        self._cache_projection = preparer.prepare(Matmul((spec.cache_projection,)))
        self._instructions = preparer.without_caches(program.instructions)
        [attention] = (i.op.op for i in self._instructions if isinstance(i.op, CachedOperation))
        assert isinstance(attention, Attention)
        self._attention = attention
        self.page_bytes = self._kernels.page_or_slot_bytes(attention)

    def allocate(self, pages: int) -> None:
        kernels, op = self._kernels, self._attention
        self._cache: Any = kernels.prepare(op, pages)
        layer = [
            replace(each, op=self._cache) if isinstance(each.op, CachedOperation) else each
            for each in self._instructions
        ]
        self._whole = kernels.link([*self._projecting, *layer], self._widths)
        # With a window of one token, attention does little but write the cache.
        writer = replace(op, heads=op.kv_heads, window=1, gated=False, query_norm=None)
        prepared = kernels.prepare(writer, pages, shared=self._cache)
        filling = [
            Instruction(self._cache_projection, _HIDDEN, Register.WIDE),
            Instruction(prepared, Register.WIDE, Register.MIXED, _ROTATION),
        ]
        self._filling = kernels.link([*self._projecting, *filling], self._widths)

    def copy_page(self, source: int, target: int) -> None:
        self._kernels.copy_page(self._cache, source, target)

    def fill_cache(self, batch: ForwardBatch, given: Sequence[Tensor], before: Tensor) -> None:
        """Writes the rows' keys and values, and skips the rest of the layer.

        The batch must have its block tables as `window_pages`.
        """
        self._run(self._filling, batch, given, before)

    def forward(self, batch: ForwardBatch, given: Sequence[Tensor], before: Tensor) -> Tensor:
        """Returns the rows' hidden states, [rows, hidden], in the form that it takes them."""
        return self._run(self._whole, batch, given, before) * self._norm

    def _run(
        self, program: Any, batch: ForwardBatch, given: Sequence[Tensor], before: Tensor
    ) -> Tensor:
        return self._kernels.run(program, batch, [*given, torch.cat([given[0], before], 1)])
